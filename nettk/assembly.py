"""Gives a net's layers their arrays, swaps one for another, and moves them all. Each is all or nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from solvers.kernels import Array, Backend
from solvers.options import Edits, checked

from .layers import Layer
from .layers.initializers import initial_values
from .layers.layer import LayerParameter, Shape, is_bias
from .losses import Loss
from .wiring import Wiring, shapes_of

if TYPE_CHECKING:
    from .net import Net


def initialize(net: Net, path: str, name: str, declared: Any, array: Array) -> None:
    chosen = net._wiring.layers[path].init
    is_weight = not (declared.statistic or is_bias(name))
    try:
        init = chosen if is_weight and chosen is not None else declared.init
        net._backend.write(array, initial_values(init, declared.shape, net._seed, f"{path}.{name}"))
    except ValueError as error:
        raise ValueError(f"layer {path!r}: {error}") from error


def give_arrays(net: Net, fill: Callable[[str, str, Any, Array], None]) -> None:
    """Give the new layers their paths and arrays; or, on an error, change none of them."""
    wiring = net._wiring
    fresh = {path: layer for path, layer in wiring.layers.items() if not layer._path}
    arrays, backend = {}, net._backend
    for path in fresh:
        for name, declared in wiring.declared.get(path, {}).items():
            dtype = np.int64 if declared.statistic and not declared.shape else net._dtype
            order = declared.order or range(len(declared.shape))
            fill(path, name, declared, array := backend.zeros_in_order(declared.shape, dtype, order))
            arrays[path, name] = array
    for (path, name), array in arrays.items():
        if wiring.declared[path][name].statistic:
            fresh[path]._buffers[name], fresh[path]._staged[name] = array, backend.zeros_like(array)
        else:
            fresh[path]._params[name] = LayerParameter(fresh[path], is_bias(name), array, backend)
    for path, layer in fresh.items():
        layer.name = path.rpartition(".")[2]  # fixed, so that replacing a layer renames no other
        layer._path = path


def replace(net: Net, path: str, layer: Layer) -> None:
    old, before = net[path], (net._layers, net._wiring)
    refuse_owned(list(checked("layer", Layer, layer)._inside()))
    if layer.name not in (None, old.name):
        raise ValueError(f"the new layer takes the path {path!r}, so it cannot be named {layer.name!r}")
    holders = {
        p.container: p.container._values() for p in net._wiring.places if p.layer is old and p.container
    }
    given_name = layer.name
    with net._lock:
        try:
            layer.name = old.name
            net._layers = tuple(layer if x is old else x for x in net._layers)
            for holder in holders:
                vars(holder).update(holder._mapped(lambda x: layer if x is old else x))
            net._wiring = Wiring(net._layers, net._input_shape)
            _check_others_fit(net, before[1])
            give_arrays(net, partial(initialize, net))
        except BaseException:
            (net._layers, net._wiring), vars(layer)["name"] = before, given_name
            for holder, options in holders.items():
                vars(holder).update(options)
            raise
        last = [place.layer for place in net._wiring.places if place.layer._params][-1:]
        if net._wiring.output_shape != before[1].output_shape or set(last) & set(layer._inside()):
            net._classes = None  # a new head answers a new question
        net._loads += 1
        Edits.count += 1


def _check_others_fit(net: Net, before: Wiring) -> None:
    check_loss_fits(net._loss, net.output_shape)
    for path, layer in net._wiring.layers.items():
        if layer._path and layer._path != path:
            raise ValueError(f"layer {layer._path!r} is also used at {path!r}; replace it first")
        if layer._path and path in before.declared:
            has, needs = shapes_of(before.declared[path]), shapes_of(net._wiring.declared[path])
            if has != needs:
                raise ValueError(f"layer {path!r} has {has} but would need {needs}; keep the output's shape")


def move(net: Net, backend: Backend) -> None:
    """Everything is copied before anything is changed, in case memory runs out."""
    layers = net._wiring.layers.values()
    values = {p: (backend.copy_of(p.value), backend.copy_of(p.grad)) for p in net.params.values()}
    held = [arrays for layer in layers for arrays in (layer._buffers, layer._staged)]
    moved = [{name: backend.copy_of(array) for name, array in arrays.items()} for arrays in held]
    for parameter, (value, grad) in values.items():
        parameter._value, parameter._grad, parameter._device = value, grad, backend.name
    for arrays, copies in zip(held, moved, strict=True):
        arrays.update(copies)
    net._backend, net._moves = backend, net._moves + 1
    Edits.count += 1


def refuse_owned(layers: Sequence[Layer]) -> None:
    for layer in layers:
        if layer._path:
            raise ValueError(
                f"layer {layer._path!r} already belongs to a net; use layer.clone() for a fresh one"
            )


def check_loss_fits(loss: Loss | None, shape: Shape) -> None:
    try:
        if loss:
            loss.target_shape(shape)
    except ValueError as error:
        raise ValueError(f"{type(loss).__name__} cannot take outputs of shape {shape}: {error}") from None
