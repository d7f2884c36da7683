"""Each path through the CUDA generators, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from support.traced import CASES, softmax, traced, windows

from solvers.compiler import Plan, backend_for
from solvers.compiler.cuda import Cuda, launch, loops, product, schedule, source
from solvers.compiler.cuda.schedule import Bundle

pytestmark = pytest.mark.usefixtures("without_spills")


def assert_matches_numpy(function, *shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    expected = function(*(array.astype(float) for array in arrays))
    tolerance = 16 * np.finfo(dtype).eps * abs(expected).max()
    np.testing.assert_allclose(traced("cuda", function, *arrays), expected, rtol=0, atol=tolerance)


def kinds(launches):
    return [job.function.kind for bundle in launches for job in bundle.jobs]


@pytest.mark.parametrize("tile", product.TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
@pytest.mark.parametrize("parts", [1, 3])
def test_every_tile_handles_ragged_edges_and_all_layouts(monkeypatch, launches, tile, parts):
    monkeypatch.setattr(product._Product, "quickest", lambda self: (tile, parts))
    rows, columns, depth = tile.rows + 5, tile.columns + 3, 83
    assert_matches_numpy(lambda a, b: a @ b, (rows, depth), (depth, columns))
    assert_matches_numpy(lambda a, b: a.T @ b.T, (depth, rows), (columns, depth))
    assert kinds(launches).count("product") == 2


def test_the_largest_tile_holds_float64_and_an_epilogue_in_registers(monkeypatch):
    tile = max(product.TILES, key=lambda tile: tile.own_rows * tile.own_columns)
    monkeypatch.setattr(product._Product, "quickest", lambda self: (tile, 1))
    shapes = (131, 20), (20, 70), (70,), (131, 70)
    assert_matches_numpy(lambda a, b, c, d: np.maximum(a @ b + c, 0) * d, *shapes, dtype=np.float64)


def test_a_grouped_convolution_with_bias_and_relu_is_one_launch(launches):
    def convolution(x, w, b):
        return np.maximum((windows(x, 3, 2)[:, :, None] * w[:, :, :, None]).sum((3, 5)) + b, 0)

    assert_matches_numpy(convolution, (2, 3, 4, 23), (3, 5, 4, 3), (3, 5, 1))
    assert kinds(launches) == ["product"]


def test_a_long_product_is_split(launches):
    assert_matches_numpy(lambda a, b: a.T @ b, (3001, 6), (3001, 25))
    assert kinds(launches) == ["product", "reduce"]
    assert launches[0].jobs[0].blocks > 16


def test_an_infinity_stays_in_its_own_row_of_a_product():
    a, b = np.ones((7, 21), np.float32), np.ones((21, 9), np.float32)
    a[-1, -1] = np.inf
    expected = np.full((7, 9), 21.0)
    expected[-1] = np.inf
    np.testing.assert_array_equal(traced("cuda", lambda a, b: a @ b, a, b), expected)


@pytest.mark.parametrize(
    "function, shapes, kind",
    [
        (lambda a, b, c: np.maximum(a @ b + c, 0), [(33, 20), (20, 45), (45,)], "map"),
        (lambda a, b: a.T @ b.T, [(20, 33), (45, 20)], "map"),
        (lambda a, b: a[:, ::2] @ b, [(33, 41), (21, 45)], "product"),  # the library would copy this one
    ],
)
def test_large_plain_products_go_to_the_library(monkeypatch, launches, function, shapes, kind):
    monkeypatch.setattr(product, "LARGE", 1000)
    assert_matches_numpy(function, *shapes)
    assert kinds(launches) == [kind]


def test_without_cublas_large_products_take_our_own_kernel(cupy, monkeypatch, launches):
    def refuse():
        raise ImportError("libcublas.so.13: cannot open shared object file")

    monkeypatch.setattr(product, "LARGE", 1000)
    monkeypatch.setattr(cupy.cuda.device, "get_cublas_handle", refuse)
    monkeypatch.setattr("support.traced.backend_for", lambda device: Cuda(0))
    assert_matches_numpy(lambda a, b: a @ b, (33, 20), (20, 45))
    assert kinds(launches) == ["product"]


def test_a_guard_covers_a_product_by_the_library(monkeypatch):
    monkeypatch.setattr(product, "LARGE", 1000)
    backend = backend_for("cuda")
    plan, out, stop = Plan(backend, np.float32), backend.zeros((20, 20), "f4"), backend.upload(np.int64(1))
    a, b = (plan.constant(np.ones((20, 20))) for _ in range(2))
    with plan.unless(plan.array(stop)):
        plan.assign((plan.array(out), a @ b))
    run = backend.program(plan.compile())
    run(1)
    assert not backend.read(out).any()
    backend.write(stop, 0)
    run(1)
    assert (backend.read(out) == 20).all()


@pytest.mark.parametrize("case", ["transpose", "column_sums", "convolution"])
def test_huge_arrays_get_64_bit_indices(monkeypatch, launches, case):
    monkeypatch.setattr(source, "NARROW", 1)
    assert_matches_numpy(CASES[case][0], *CASES[case][1])
    assert all(job.function.index_type == np.int64 for bundle in launches for job in bundle.jobs)


@pytest.mark.parametrize("seed", range(6))
def test_sums_over_any_axes_of_any_shape(seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        shape = tuple(rng.choice([2, 3, 17, 32, 67], 3).tolist())
        for axes in (0,), (2,), (0, 2), (0, 1), (0, 1, 2):
            if np.prod([shape[axis] for axis in axes]) > 9:
                assert_matches_numpy(lambda x, axes=axes: abs(x).sum(axes), shape)


@pytest.mark.parametrize(
    "function, wide",
    [
        (lambda a, b: a * b[0], 3),
        (lambda a, b: a + b.T, 2),  # b's neighbours are far apart
        (lambda a, b: a[:, 1:37] - b[:, 4:], 2),  # a starts in mid-piece
        (lambda a, b: a[:, :39] - b[:, :39], 0),
        (lambda a, b: (a * a + b * b).sum(), 2),
        (lambda a, b: (a[:, :36] * b[:, 1:37]).max(), 1),
    ],
)
def test_large_loops_take_four_neighbours_at_once_where_they_are_aligned(
    monkeypatch, launches, function, wide
):
    monkeypatch.setattr(loops, "FULL", 1024)
    assert_matches_numpy(function, (40, 40), (40, 40))
    assert launches[0].jobs[0].function.body.count(">*)(p") == wide


def test_a_users_array_may_start_anywhere(cupy, monkeypatch):
    monkeypatch.setattr(loops, "FULL", 1)
    backend, whole = backend_for("cuda"), cupy.zeros(44, np.float32)
    plan = Plan(backend, np.float32)
    plan.assign((x := plan.array(whole[3:-1]), x + 1))
    backend.program(plan.compile())(1)
    assert whole.get().tolist() == [0] * 3 + [1] * 40 + [0]


def test_many_sums_of_one_kernel_take_turns_in_shared_memory(launches):
    assert_matches_numpy(lambda x: sum(abs(x - k).sum() for k in range(19)), (250,))
    assert len(launches[0].jobs[0].kernel.reductions) == 19


def test_unlike_jobs_share_a_launch_whose_last_block_finishes_the_small_ones(launches):
    assert_matches_numpy(lambda a, b, c: softmax(a @ b) * abs(c).sum(), (70, 20), (20, 10), (9000,))
    (bundle,) = launches
    assert {group[0].function.kind for group in bundle.head} == {"product", "reduce"}
    assert len(bundle.tail) >= 3 and sum(job.blocks for (job,) in bundle.head) > 10


def test_independent_launches_are_branches_of_the_graph(monkeypatch, stand_in):
    monkeypatch.setattr(schedule, "WAVE", 1)
    edges, run = [], stand_in.run_graph
    monkeypatch.setattr(stand_in, "run_graph", lambda nodes: edges.extend(x for _, x in nodes) or run(nodes))
    assert_matches_numpy(lambda a: (b := a @ a).max(0) + (b @ b).T, (70, 70))
    assert edges[0] == set() and edges[1] == edges[2] == {0} and edges[3] == {1, 2}


def test_a_long_scatter_is_shared_out_and_still_adds_in_order(launches):
    rng = np.random.default_rng(0)
    index, values = rng.integers(0, 50, 900), rng.normal(size=(900, 37)).astype(np.float32)
    expected = np.zeros((50, 37), np.float32)
    np.add.at(expected, index, values)

    def scatter(table, index, values):
        table.plan.scatter(table, index, values, add=True)
        return table

    np.testing.assert_array_equal(traced("cuda", scatter, 0 * expected, index, values), expected)
    assert launches[0].jobs[0].blocks > 2


def test_like_kernels_share_a_launch_unless_one_needs_the_other(launches):
    backend = backend_for("cuda")
    plan = Plan(backend, np.float32)
    arrays = [backend.copy_of(np.ones(size, np.float32)) for size in (3, 700, 256, 257)]
    for factor, array in enumerate([*arrays, arrays[1]], 2):
        plan.fence()
        plan.assign((plan.array(array), plan.array(array) * factor))
    backend.program(plan.compile())(1)
    assert [[list(map(len, groups)) for groups in bundle] for bundle in launches] == [[[4], [1]]]
    assert [set(backend.read(array)) for array in arrays] == [{2}, {18}, {4}, {5}]


def test_nothing_moves_across_a_call():
    backend, seen = backend_for("cuda"), []
    plan = Plan(backend, np.float32)
    first, second = (backend.zeros((5,), np.float32) for _ in range(2))
    plan.assign((plan.array(first), 7))
    (out,) = plan.call(lambda out: seen.append((float(first[0]), float(second[0]))), [], [()])
    plan.assign((plan.array(second), 7))
    plan.assign((plan.array(backend.zeros((), np.float32)), out))
    backend.program(plan.compile())(2)
    assert seen == [(7, 0), (7, 7)]


@pytest.mark.parametrize(
    "spoil, error, words",
    [
        (lambda size, out, x: (size, out), TypeError, "takes 3 arguments, not 2"),
        (lambda size, out, x: (int(size), out, x), TypeError, "takes `int results`"),
        (lambda size, out, x: (size, out, x.astype(np.float64)), TypeError, "of float64"),
        (lambda size, out, x: (size, out, x.get()), TypeError, "numpy.ndarray"),
        (lambda size, out, x: (size, out, x[::2]), ValueError, "contiguous"),
    ],
)
def test_the_launcher_checks_every_argument(cupy, launches, spoil, error, words):
    traced("cuda", lambda x: -x, np.ones(8, np.float32))
    function, good = launches[0].jobs[0].function, (np.int32(8), cupy.zeros(8, "f4"), cupy.zeros(8, "f4"))
    launch.check_arguments(function, good, 0)
    with pytest.raises(error, match=words):
        launch.check_arguments(function, spoil(*good), 0)


def test_the_launcher_refuses_a_view_beyond_its_array(launches):
    traced("cuda", lambda x: -x, np.ones(8, np.float32))
    (job,) = launches[0].jobs
    *others, view = job.arguments
    with pytest.raises(IndexError, match="not all within"):
        launch.Launch(
            backend_for("cuda"),
            Bundle([[replace(job, arguments=(*others, view._replace(offset=1)))]], []),
            {},
        )
