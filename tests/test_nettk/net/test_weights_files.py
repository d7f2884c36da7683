"""Weights to and from files that PyTorch, safetensors and NumPy write and read."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import nettk as nt

X = np.random.default_rng(0).normal(size=(5, 2, 6, 6)).astype(np.float32)


def ours(classes=10, device="numpy"):
    body = [nt.Conv(4, (3, 2), name="0"), nt.BatchNorm(name="1"), nt.PReLU(name="2")]
    body += [nt.ConvTranspose(3, 2, name="3"), nt.LayerNorm(name="4"), nt.Flatten(name="5")]
    return nt.Net(
        [nt.Sequential(body, name="body"), nt.Dense(classes, name="fc")], X.shape[1:], device=device
    )


def theirs():
    torch.manual_seed(0)
    body = [
        nn.Conv2d(2, 4, (3, 2)),
        nn.BatchNorm2d(4),
        nn.PReLU(),
        nn.ConvTranspose2d(4, 3, 2),
        nn.LayerNorm(6),
    ]
    model = nn.Sequential()
    model.body, model.fc = nn.Sequential(*body, nn.Flatten()), nn.Linear(90, 10)
    model(torch.tensor(X))  # which moves the statistics
    return model.eval()


def write(path, tensors):
    if path.suffix == ".npz":
        np.savez_compressed(path, **{name: tensor.numpy() for name, tensor in tensors.items()})
    else:
        safetensors.torch.save_file(dict(tensors), path)
    return path


def assert_same_outputs(net, model):
    np.testing.assert_allclose(net(X), model(torch.tensor(X)).detach(), rtol=0, atol=1e-5)


def assert_unchanged(net):
    np.testing.assert_equal(net.state_dict(), ours(net.output_shape[0]).state_dict())


@pytest.fixture(params=["w.safetensors", "w.npz"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_from_pytorch(path):
    net, model = ours(), theirs()
    assert net.load_weights(write(path, model.state_dict())) == (list(net.state_dict()), [])
    assert_same_outputs(net, model)


def test_to_pytorch(path):
    net, model = ours(), theirs()
    net.save_weights(path)
    is_npz = path.suffix == ".npz"
    tensors = (
        {k: torch.tensor(x) for k, x in np.load(path).items()}
        if is_npz
        else safetensors.torch.load_file(path)
    )
    model.load_state_dict(tensors)
    assert_same_outputs(net, model)


def test_on_any_device(device, tmp_path):
    net = ours(device=device)
    net.load_weights(write(tmp_path / "in.safetensors", theirs().state_dict()))
    net.save_weights(tmp_path / "out.npz")
    np.testing.assert_equal(
        dict(np.load(tmp_path / "out.npz")), {k: x.numpy() for k, x in theirs().state_dict().items()}
    )


@pytest.mark.parametrize(
    "name, dtype",
    [("w.safetensors", x) for x in (torch.half, torch.bfloat16, torch.double)] + [("w.npz", torch.half)],
)
def test_other_precisions(tmp_path, name, dtype):
    net, model = ours(), theirs().to(dtype)
    net.load_weights(write(tmp_path / name, model.state_dict()))
    np.testing.assert_equal(net.state_dict(), {k: x.numpy() for k, x in model.float().state_dict().items()})


def test_counters_may_be_absent_or_extra(path):
    tensors = theirs().state_dict()
    tensors["other.num_batches_tracked"] = tensors.pop("body.1.num_batches_tracked")
    assert (net := ours()).load_weights(write(path, tensors)).skipped == []
    assert_same_outputs(net, theirs())


@pytest.mark.parametrize(
    "rename",
    [
        {"module.body": "body", "module.classifier.": "fc.", "mask": None},
        {"module": "", "module.classifier": "fc", "mask": None},
        lambda name: None if name == "mask" else name.removeprefix("module.").replace("classifier", "fc"),
    ],
)
def test_rename(path, rename):
    tensors = {f"module.{name}".replace("fc", "classifier"): x for name, x in theirs().state_dict().items()}
    (net := ours()).load_weights(write(path, tensors | {"mask": torch.ones(3, dtype=torch.bool)}), rename)
    assert_same_outputs(net, theirs())


def test_rename_can_add_a_prefix(path):
    loaded = ours().load_weights(write(path, theirs().body.state_dict()), {"": "body"}, strict=False)
    assert loaded.skipped == ["fc.weight", "fc.bias"]


def test_another_head(path):
    net, model = ours(2), theirs()
    write(path, model.state_dict())
    with pytest.raises(
        ValueError, match=r"'fc.weight' has shape \(10, 90\) there, but \(2, 90\).*strict=False"
    ):
        net.load_weights(path)
    assert_unchanged(net)
    assert net.load_weights(path, strict=False).skipped == ["fc.weight", "fc.bias"]
    np.testing.assert_allclose(net(X, "body"), model.body(torch.tensor(X)).detach(), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(net.state_dict()["fc.weight"], ours(2).state_dict()["fc.weight"])


@pytest.mark.parametrize(
    "change, options, words",
    [
        ({"fc.bias": torch.zeros(1)}, {}, r"'fc.bias' has shape \(1,\)"),
        ({"fc.bias": torch.full((10,), torch.nan)}, {"strict": False}, "'fc.bias' .* not finite"),
        ({"fc.bias": torch.full((10,), 1e39, dtype=torch.double)}, {}, "not finite in float32"),
        ({"fc.bais": torch.zeros(10)}, {}, "'fc.bais' is not in this net.*'fc.bias'"),
        ({}, {"rename": {"fc": None}}, "'fc.weight' is missing"),
        ({}, {"rename": {"body.0": "fc"}}, "turns both"),
        ({}, {"rename": str.upper, "strict": False}, "no name and shape match"),
        ({}, {"rename": lambda name: name + "_" * ("num" not in name), "strict": False}, "no name and shape"),
    ],
)
def test_a_failed_load_changes_nothing(path, change, options, words):
    net = ours()
    with pytest.raises(ValueError, match=words):
        net.load_weights(write(path, theirs().state_dict() | change), **options)
    assert_unchanged(net)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_cut_file(path, share):
    data = write(path, theirs().state_dict()).read_bytes()
    path.write_bytes(data[: int(share * len(data))])
    with pytest.raises(nt.FileFormatError, match=path.name):
        ours().load_weights(path)


def test_no_flipped_bit_in_an_npz_gives_other_weights(tmp_path):
    net, path = nt.Net([nt.Dense(40, bias=False)], 40, device="numpy"), tmp_path / "w.npz"
    net.save_weights(path)
    data, expected, refused = path.read_bytes(), net.state_dict(), 0
    for place in [*range(200), *range(-100, 0)]:  # the headers, where a flip moves what is read
        changed = bytearray(data)
        changed[place] ^= 1 << place % 5
        path.write_bytes(changed)
        try:
            net.load_weights(path)
        except nt.FileFormatError:
            refused += 1
        np.testing.assert_equal(net.state_dict(), expected)
    assert refused > 150


def test_what_is_not_a_weights_file(tmp_path, monkeypatch):
    net = ours()
    np.savez(tmp_path / "pickle.npz", x=np.array([{}], object))
    write(tmp_path / "fp8.safetensors", {"x": torch.zeros(1).to(torch.float8_e5m2)})
    for name, words in ("pickle.npz", "plain arrays"), ("fp8.safetensors", "'x' has the type F8_E5M2"):
        with pytest.raises(nt.FileFormatError, match=words):
            net.load_weights(tmp_path / name)
    for action in net.save_weights, net.load_weights:
        with pytest.raises(ValueError, match="ends in .safetensors or .npz"):
            action(tmp_path / "w.pt")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"\[weights\]"):
        net.load_weights(tmp_path / "fp8.safetensors")
