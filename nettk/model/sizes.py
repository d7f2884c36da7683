"""Inputs with None for some sizes. Layers only ever see numbers, so such a net is wired for two sets of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import ne
from typing import Any

from solvers.checks import Count, checked, warn

from ..layers import Layer
from ..layers.axes import marked_like
from ..layers.layer import Name, Shape, inside
from ..layers.windows import Sliding, TooShort
from .wiring import Wiring, shapes_of

FreeShape = tuple[Any, ...]  # with None for a size that may differ between batches

# Only for windows that need them, as in a net for sound. A user's layer may build a matrix of that size squared.
LONG_SIZES = (2**12, 2**13, 2**14, 2**15, 2**16)
# Tried in turn. Most nets take powers of two; the rest are for those that want an odd size or a factor of 3 or 5.
POWERS = (64, 128, 32, 16, 256, 512, 8, 4, 1024, 2048, *LONG_SIZES)
TRIAL_SIZES = (*POWERS, 65, 129, 33, 257, 60, 120, 240, 480, 6, 3, 2, 1)


def checked_inputs(input_shape: Any) -> dict[str, FreeShape]:
    """Each input's shape by its name, which is "" if the net has just one."""

    def one(what: str, shape: Any) -> FreeShape:
        sizes = checked(what, int | tuple[int | None, ...], shape)
        checked("the shape of a sample", Count | tuple[Count | None, ...], sizes)
        return (sizes,) if isinstance(sizes, int) else marked_like(shape, sizes)

    if not isinstance(input_shape, Mapping):
        return {"": one("input_shape", input_shape)}
    if not input_shape:
        raise ValueError("input_shape names no input; give one shape, or {name: shape}")
    return {
        checked("an input's name", Name, k): one(f"input_shape[{k!r}]", x) for k, x in input_shape.items()
    }


def wired(layers: Sequence[Layer], inputs: Mapping[str, FreeShape]) -> Wiring:
    """The net's wiring. If any size is free, it is for the first trial size that fits, with a twin for the second."""
    for layer in inside(*layers):
        layer._forget_shapes()
    if not any(None in shape for shape in inputs.values()):
        return Wiring(layers, inputs)

    def at(size: int) -> Wiring:
        return Wiring(layers, {k: filled(x, [size] * len(x)) for k, x in inputs.items()})

    found: dict[int, Wiring] = {}
    fault, is_short = "", False
    for size in (size for size in TRIAL_SIZES if is_short or size not in LONG_SIZES):
        try:
            found[size] = at(size)
        except ValueError as error:
            fault = fault or f"with {size} for each None in input_shape, {error}"
            is_short = isinstance(error.__cause__, TooShort)
        if len(found) == 2:
            break
    else:
        raise ValueError(fault)
    if size == 1:  # which fits by broadcasting alone
        warn(f"the net fits hardly any size of input, and may take the wrong axis for channels: {fault}")
    first, twin = found.values()
    require_same_parameters(first, twin)
    size = max(found)
    with suppress(ValueError):
        while _hides_a_free_size(first, twin) and (size := 2 * size) <= LONG_SIZES[-1]:
            require_same_parameters(first, larger := at(size))
            twin = larger
    first.twin = twin
    return first


def _hides_a_free_size(first: Wiring, second: Wiring) -> bool:
    """Whether strides bring two sizes of input down to the same one, which would pass for fixed."""
    for node, other in zip(first.nodes, second.nodes, strict=True):
        if isinstance(node.layer, Sliding):
            given = first.shape_of(node.sources), second.shape_of(node.sources)
            if sum(map(ne, *given)) > sum(map(ne, node.shape, other.shape)):
                return True
    return False


def filled(shape: FreeShape, sizes: Sequence[int]) -> Shape:
    """The shape with each None replaced by the size in its place."""
    return marked_like(shape, (own or size for own, size in zip(shape, sizes, strict=True)))


def require_same_parameters(first: Wiring, second: Wiring) -> None:
    for path, declared in first.declared.items():
        if (has := shapes_of(declared)) != (needs := shapes_of(second.declared[path])):
            raise ValueError(
                f"layer {path!r} needs {has} for one size of input and {needs} for another, so the size cannot be "
                "None; remove the free axes before it, as with GlobalAvgPool, or give input_shape their sizes"
            )
