"""Exported graphs, checked by onnx and run by onnxruntime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from support.layer_cases import CASES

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


def test_a_users_layer_is_named_and_the_old_file_kept(tmp_path):
    class Capped(nt.ReLU):
        def function(self, x):
            return np.clip(x, 0, 6)

    (path := tmp_path / "net.onnx").write_text("old")
    with pytest.raises(ValueError, match="layer 'body.capped1' is a Capped"):
        nt.export_onnx(nt.Net([nt.Sequential([Capped()], name="body")], 3, device="numpy"), path)
    assert path.read_text() == "old"


def test_without_onnx_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        nt.export_onnx(nt.Net([], 3, device="numpy"), tmp_path / "net.onnx")
