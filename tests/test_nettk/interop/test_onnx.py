"""Exported graphs, checked by onnx and run by onnxruntime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from support.layer_cases import CASES
from support.random_functions import SEEDS, RandomFunction

import nettk as nt


def session(net, path):
    nt.export_onnx(net, path)
    onnx.checker.check_model(path, full_check=True)  # which also holds our shapes against those it infers
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def assert_same_outputs(net, path):
    rng = np.random.default_rng(0)
    shapes = {name: array.shape for name, array in net.state_dict().items()}
    net.load_state_dict(
        {
            name: rng.uniform(0.5, 2, shape) if name.endswith("_var") else rng.normal(size=shape) / 2
            for name, shape in shapes.items()
        }
    )
    runtime = session(net, path)
    for count in 1, 7:
        shape, is_indices = (count, *net.input_shape), runtime.get_inputs()[0].type == "tensor(int64)"
        x = rng.integers(5, size=shape) if is_indices else np.float32(rng.normal(size=shape) * 2)
        (theirs,), ours = runtime.run(["output"], {"input": x}), net(x)
        assert theirs.shape == ours.shape
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4)


def shared_twice():
    layer = nt.Dense(4, name="input")
    return [layer, nt.Tanh(name="output"), nt.Sequential([layer], name="层 1")]


MORE_CASES = {
    "no_layers": (lambda: [], (3,)),
    "empty_containers": (lambda: [nt.Sequential([]), nt.Residual([]), nt.Concat([[], []])], (3,)),
    "shared_and_oddly_named": (shared_twice, (4,)),
    "dropout_is_off": (lambda: [nt.Dropout(0.5)], (9,)),
    "large_eps": (lambda: [nt.BatchNorm(0.5), nt.LayerNorm(0.25), nt.RMSNorm(1)], (3, 4)),
    "softmax_after_conv_1d": (lambda: [nt.Conv(3, 2), nt.Softmax()], (2, 5)),
    "same_with_stride": (lambda: [nt.Conv(3, 4, 2, "same", 2)], (2, 9, 8)),
    "upsample_1d": (lambda: [nt.Upsample(7), nt.GlobalAvgPool(), nt.Normalize(1, 2)], (2, 41)),
    "crop_with_padding": (lambda: [nt.RandomFlip(1), nt.RandomCrop((3, 6), 2)], (2, 4, 5)),
    "interpolation_1d": (lambda: [nt.Upsample(3, "bilinear"), nt.Resize(1)], (2, 5)),
    "resized_sequences": (
        lambda: [nt.Concat([[nt.GRU(2)], [nt.AvgPool(2)], [nt.Reshape((2, 6))]], resize=True)],
        (3, 4),
    ),
    "axis_given": (lambda: [nt.Concat([[], [nt.Tanh()]], axis=-1), nt.BatchNorm(axis=-1)], (2, 3, 4)),
    "upsample_by_odd_factors": (lambda: [nt.Upsample((41, 47))], (1, 3, 3)),
    "indices_beside_an_embedding": (
        lambda: [nt.Concat([[nt.Embedding(5, 2), nt.Flatten()], [], [nt.Tanh()]]), nt.Dense(2)],
        (3,),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_our_outputs(case, tmp_path):
    layers, shape, _ = CASES[case]
    assert_same_outputs(nt.Net(layers(), shape[1:], device="numpy"), tmp_path / "net.onnx")


@pytest.mark.parametrize("case", MORE_CASES)
def test_unusual_nets(case, tmp_path):
    layers, shape = MORE_CASES[case]
    assert_same_outputs(nt.Net(layers(), shape, device="numpy"), tmp_path / "net.onnx")


def test_every_built_in_layer_was_among_them():
    nets = [nt.Net(layers(), shape[1:], device="numpy") for layers, shape, _ in CASES.values()]
    public = {x for x in vars(nt).values() if isinstance(x, type) and issubclass(x, nt.Layer)}
    assert {type(x) for net in nets for x in net.select("*").values()} == public - {nt.Layer, nt.Activation}


def test_from_any_device(device, tmp_path):
    assert_same_outputs(nt.Net([nt.Dense(3)], 4, device=device), tmp_path / "net.onnx")


def test_float64_becomes_float32_and_the_classes_go_along(tmp_path):
    net = nt.Net([nt.Conv(2, 3), nt.Flatten()], (1, 3), nt.SoftmaxCrossEntropy(), device="numpy", dtype=float)
    net.classes = ["chat", "犬"]
    assert_same_outputs(net, tmp_path / "net.onnx")
    metadata = session(net, tmp_path / "net.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["chat", "犬"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function(seed, tmp_path):
    net, x = nt.Net([RandomFunction(seed)], 1, device="numpy"), np.float32([[1], [2]])
    (theirs,) = session(net, tmp_path / "net.onnx").run(None, {"input": x})
    np.testing.assert_allclose(theirs, net(x), 1e-4, 1e-4)


def layer_of(function):
    return type("Mine", (nt.Layer,), {"function": lambda self, x: function(x)})()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[np.arange(len(x)), (x[:, 0, 0] > 0).astype(int)],
        lambda x: x - x.mean(0) + x.var(0, keepdims=True) / np.sqrt(len(x)),
        lambda x: np.einsum("ab,bcd->acd", np.tri(len(x)) + 2 * np.eye(len(x)), x),
        lambda x: x + x[len(x) // 2] + x.reshape(-1, 4)[::2].mean(0),
    ],
)
def test_a_function_may_use_the_size_of_the_batch(function, tmp_path):
    runtime = session(nt.Net([layer_of(function)], (3, 4), device="numpy"), tmp_path / "net.onnx")
    for count in 1, 6, 37:
        x = np.random.default_rng(0).standard_normal((count, 3, 4), np.float32)
        np.testing.assert_allclose(runtime.run(None, {"input": x})[0], function(x), atol=1e-4)


def test_a_subclass_is_exported_by_its_own_function_and_present_options(tmp_path):
    class Capped(nt.ReLU):
        top: float = 6.0

        def function(self, x):
            return np.clip(x, 0, self.top)

    net = nt.Net([Capped()], 3, device="numpy")
    net["capped1"].top = 0.5
    (y,) = session(net, tmp_path / "net.onnx").run(None, {"input": np.float32([[-1, 0.25, 2]])})
    assert y.tolist() == [[0, 0.25, 0.5]]


def test_random_numbers_stay_random(tmp_path):
    noisy = type("Blurred", (nt.Layer,), {"function": lambda self, x, rng: x + rng.standard_normal(x.shape)})
    runtime = session(nt.Net([noisy()], 500, device="numpy"), tmp_path / "net.onnx")
    (y,) = runtime.run(None, {"input": np.ones((40, 500), np.float32)})
    assert abs(y.mean() - 1) < 0.05 and abs(y.std(0).mean() - 1) < 0.05


@pytest.mark.parametrize(
    "layer, words",
    [
        (type("Mine", (nt.Layer,), {"forward": lambda self, x: (x, lambda dy: dy)})(), "no function"),
        (type("Mine", (nt.Dense,), {})(2), "no function"),
        (layer_of(lambda x: x * min(len(x), 5)), "a number .* ONNX cannot follow"),
        (layer_of(lambda x: x * np.cos(np.arange(len(x)))[:, None]), "a NumPy array .* nt.ops.positions"),
        (layer_of(lambda x: np.stack([2 * row for row in x])), "nt.ops.scan"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_kept(layer, words, tmp_path):
    (path := tmp_path / "net.onnx").write_text("old")
    with pytest.raises(ValueError, match=f"layer 'body.mine1' is a Mine.*{words}"):
        nt.export_onnx(nt.Net([nt.Sequential([layer], name="body")], 3, device="numpy"), path)
    assert path.read_text() == "old"


def test_without_onnx_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        nt.export_onnx(nt.Net([], 3, device="numpy"), tmp_path / "net.onnx")
