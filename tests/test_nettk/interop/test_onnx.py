"""Exported graphs, checked by onnx and run by onnxruntime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from support import graphs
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
    "large_eps": (lambda: [nt.BatchNorm(0.5), nt.LayerNorm(0.25), nt.RMSNorm(eps=1)], (3, 4)),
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


def test_every_built_in_layer_is_among_the_cases():
    nets = [nt.Net(layers(), shape[1:], device="numpy") for layers, shape, _ in CASES.values()]
    nets += [nt.Net(layers(), shape, device="numpy") for layers, shape, _ in FREE_CASES.values()]
    public = {x for x in vars(nt).values() if isinstance(x, type) and issubclass(x, nt.Layer)}
    assert {type(x) for net in nets for x in net.select("*").values()} >= public - {nt.Layer, nt.Activation}


def assert_same_on(net, runtime, x):
    inputs, expected = (
        each if isinstance(each, dict) else {name: each} for each, name in ((x, "input"), (net(x), "output"))
    )
    assert [output.name for output in runtime.get_outputs()] == list(expected)
    for theirs, ours in zip(runtime.run(None, inputs), expected.values(), strict=True):
        assert theirs.shape == ours.shape
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4)


@pytest.mark.parametrize("make", graphs.CASES)
def test_inputs_are_named_by_key_and_heads_by_path(make, tmp_path):
    case = make("numpy")
    assert_same_on(case.net, session(case.net, tmp_path / "net.onnx"), case.x)


def test_each_head_has_its_classes_and_may_not_share_an_inputs_name(tmp_path):
    def net(head):
        return nt.Net([nt.Dense(2, name=head)], {"x": 3}, {head: nt.SoftmaxCrossEntropy()}, device="numpy")

    (named := net("kind")).classes = {"kind": ["a", "b"]}
    metadata = session(named, tmp_path / "net.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == {"kind": ["a", "b"]}
    with pytest.raises(ValueError, match="an input and an output called 'x'"):
        nt.export_onnx(net("x"), tmp_path / "net.onnx")


def test_columns_of_indices_beside_columns_of_numbers(tmp_path):
    branches = [[nt.Take(-1), nt.Embedding(5, 2)], [nt.Take([2, 0])], [nt.Take(slice(None, None, -2))]]
    net, x = (
        nt.Net([nt.Concat(branches)], 4, device="numpy"),
        np.float32([[0.5, 1.5, -2.5, 4], [3.25, 2, 1, 0]]),
    )
    assert_same_on(net, session(net, tmp_path / "net.onnx"), x)


class Across(nt.Layer):
    def function(self, x):
        return nt.ops.softmax(x[0] @ x[1].swapaxes(1, 2) / x[1].shape[1]) @ x[1] + x[1].mean(1, keepdims=True)


IMAGES, LENGTHS = [(9, 14), (32, 5), (4, 4)], [(1,), (7,), (30,)]
FREE_CASES = {
    "transformer": (
        lambda: [
            nt.Embedding(5, 4),
            nt.Positions(30),
            nt.Residual([nt.LayerNorm(), nt.Attention(2, causal=True)]),
        ],
        (None,),
        LENGTHS,
    ),
    "recurrent": (
        lambda: [
            nt.Concat([[nt.GRU(3)], [nt.LSTM(2, reverse=True)]]),
            nt.Multiply([[], [nt.GlobalAvgPool()]]),
        ],
        (None, 4),
        [*LENGTHS, (1500,)],
    ),
    "final_state": (
        lambda: [nt.Conv(3, 3, 2, "causal"), nt.Transpose(), nt.GRU(2, False)],
        (2, None),
        LENGTHS,
    ),
    "same": (
        lambda: [nt.Conv(3, 4, (3, 2), "same", 2), nt.GroupNorm(1), nt.Flatten()],
        (2, None, None),
        IMAGES,
    ),
    "resizing": (
        lambda: [
            nt.Concat([[], [nt.MaxPool(2), nt.ConvTranspose(2, 3, 2)], [nt.Resize(3)]], resize=True),
            nt.Residual([nt.AvgPool(3), nt.Upsample(2, "bilinear")], pad=True),
            nt.Reshape((6, -1)),
        ],
        (2, None, None),
        IMAGES,
    ),
    "crop": (lambda: [nt.RandomCrop(3, 1), nt.L2Normalize()], (2, None, None), IMAGES),
    "far_down": (lambda: [nt.MaxPool(32), nt.GlobalAvgPool()], (1, None, None), [(32, 70), (200, 97)]),
    "at_most_ten": (lambda: [nt.Take(slice(10)), nt.GlobalAvgPool(axis=-1)], (None, 2), LENGTHS),
    "two_lengths": (
        lambda: [nt.From("a", "b"), Across()],
        {"a": (None, 3), "b": (None, 3)},
        [(1, 5), (9, 2)],
    ),
    "one_length": (
        lambda: [nt.Concat([[nt.From("a")], [nt.From("b")]], axis=-1), nt.GlobalAvgPool(axis=-1)],
        {"a": (None, 3), "b": (None, 2)},
        [(1, 1), (9, 9)],
    ),
}


@pytest.mark.parametrize("case", FREE_CASES)
def test_sizes_of_none_stay_free(case, tmp_path):
    (layers, shape, trials), rng = FREE_CASES[case], np.random.default_rng(0)
    net = nt.Net(layers(), shape, device="numpy")
    runtime = session(net, tmp_path / "net.onnx")
    for sizes in map(iter, trials):
        x = {}
        for given in runtime.get_inputs():
            full = (3, *(next(sizes) if isinstance(size, str) else size for size in given.shape[1:]))
            x[given.name] = (
                rng.integers(5, size=full) if "int" in given.type else np.float32(rng.normal(size=full))
            )
        assert_same_on(net, runtime, x.get("input", x))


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
    "function",
    [
        lambda x: x * ~((x > 0) * (x < 1)),
        lambda x: nt.ops.softmax(x, (1, 2)),
        lambda x: nt.ops.log_softmax(x, (-1, 1)),
        lambda x: x[:, :1500].mean(1),
        lambda x: x[:, -2000:].max(1),
        lambda x: x[:, :1500].reshape(len(x), -1),
    ],
)
def test_several_axes_and_long_windows(function, tmp_path):
    net = nt.Net([layer_of(function), nt.Tanh()], (None, 2), device="numpy")
    runtime = session(net, tmp_path / "net.onnx")
    for length in 3, 2500:
        assert_same_on(net, runtime, np.float32(np.random.default_rng(0).normal(size=(2, length, 2))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype(np.uint8) - 100,
        lambda x: (x.astype(np.uint8) ** 2).sum(1),
        lambda x: x.astype(np.int16) * 300 < 0,
        lambda x: (x.astype(int) + 50).astype(np.int8),
    ],
)
def test_narrow_integers_wrap_around_as_in_numpy(function, tmp_path):
    runtime = session(nt.Net([layer_of(function)], 3, device="numpy"), tmp_path / "net.onnx")
    x = np.float32([[3, 90, 120], [255, 0, 17]])
    np.testing.assert_array_equal(runtime.run(None, {"input": x})[0], function(x))


@pytest.mark.parametrize("shift, axis", [(1, 1), (-1, 1), (1, 0)])
def test_a_roll_along_a_free_axis_of_one(shift, axis, tmp_path):
    net = nt.Net([layer_of(lambda x: np.roll(x, shift, axis))], (None, 2), device="numpy")
    runtime = session(net, tmp_path / "net.onnx")
    for sizes in (1, 1), (3, 1), (1, 4):
        x = np.random.default_rng(0).standard_normal((*sizes, 2), np.float32)
        np.testing.assert_array_equal(runtime.run(None, {"input": x})[0], np.roll(x, shift, axis))


@pytest.mark.parametrize("function", [np.diagonal, np.trace])
@pytest.mark.parametrize("fixed", [2, 5])
def test_a_diagonal_ends_with_the_shorter_axis(function, fixed, tmp_path):
    net = nt.Net([layer_of(lambda x: function(x, 0, 1, 2))], (None, fixed), device="numpy")
    runtime = session(net, tmp_path / "net.onnx")
    for length in 1, 3, 9:
        x = np.random.default_rng(0).standard_normal((2, length, fixed), np.float32)
        np.testing.assert_allclose(
            runtime.run(None, {"input": x})[0], function(x, 0, 1, 2), 1e-6, strict=True
        )


def behind_a_start(x):
    x = np.pad(x, ((0, 0), (1, 0), (0, 0)))
    return np.tri(x.shape[1]) @ x


def guarded(x):
    assert x.shape[1] <= 4096
    return 2 * x


@pytest.mark.parametrize("function", [behind_a_start, guarded])
def test_a_function_that_cannot_take_great_lengths_is_exported(function, tmp_path):
    net = nt.Net([layer_of(function)], (None, 2), device="numpy")
    assert_same_on(net, session(net, tmp_path / "net.onnx"), np.ones((2, 5, 2), np.float32))


def test_a_limit_on_a_long_length_is_not_lost(tmp_path):
    net = nt.Net([layer_of(lambda x: x / min(x.shape[1], 5000))], (None, 2), device="numpy")
    with pytest.raises(ValueError, match="ONNX cannot follow"):
        nt.export_onnx(net, tmp_path / "net.onnx")


@pytest.mark.parametrize("function", [np.expm1, np.log1p])
def test_small_arguments_are_not_lost_beside_1(function, tmp_path):
    x = np.float32([np.geomspace(1e-12, 0.9, 200)]) * np.float32([[1], [-1]])
    runtime = session(nt.Net([layer_of(function)], 200, device="numpy"), tmp_path / "net.onnx")
    np.testing.assert_allclose(runtime.run(None, {"input": x})[0], function(np.float64(x)), rtol=1e-5)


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


def test_a_net_that_takes_only_long_signals_keeps_its_length_free(tmp_path):
    blocks = [layer for _ in range(4) for layer in (nt.Conv(4, 3), nt.ReLU(), nt.MaxPool(4))]
    layers = [
        nt.Conv(4, 80, 16),
        *blocks,
        layer_of(lambda x: x - x.mean(2, keepdims=True) / 2),
        nt.GlobalAvgPool(),
    ]
    net = nt.Net(layers, (1, None), device="numpy")
    runtime = session(net, tmp_path / "net.onnx")
    for length in 8000, 44_100:
        x = np.random.default_rng(0).standard_normal((2, 1, length), np.float32)
        np.testing.assert_allclose(runtime.run(None, {"input": x})[0], net(x), atol=1e-5)
