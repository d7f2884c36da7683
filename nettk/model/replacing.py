"""Puts other layers in the place of a model's own: a fresh one, or those of a saved model."""

from warnings import catch_warnings

from solvers.checks import checked
from solvers.options import attributes_of, is_alike, with_attributes

from ..data.columns import Role, Y
from ..layers.containers import swap_inside
from ..layers.layer import Layer, inside, path_of
from .heads import heads_of
from .mistakes import warn_of_mistakes, warn_of_mixed_up_axes
from .model import Model, refuse_owned
from .sizes import wired
from .wiring import Wiring, shapes_of


def replace(model: Model, path: str, layer: Layer) -> None:
    """Put a fresh layer at this path, or raise and leave the model as it was."""
    old, before = model.layer(path), model.wiring
    refuse_owned([checked("layer", Layer, layer)])
    if (given_name := layer.name) not in (None, old.name):
        raise ValueError(f"the new layer takes the path {path!r}, so it cannot be named {layer.name!r}")
    with model.changing():
        try:
            layer.name = old.name
            _swap(model, {old: layer})
            heads = heads_of(model.wiring, model.losses)
            _check_others_fit(model.wiring, before)
            warn_of_mixed_up_axes(model.wiring)
            if heads:
                warn_of_mistakes(model.wiring, heads)
            model.allocate()
        except BaseException:
            layer.name = given_name
            try:
                with catch_warnings(action="ignore"):  # as errors, they would leave it half wired
                    _swap(model, {layer: old})
            finally:
                model.wiring = before  # for which its plans were made
            raise
        for name, head in heads.items():
            leading = (model.wiring.nodes[k].layer for k in sorted(model.wiring.ancestors([head.node])))
            last = [each for each in leading if each and each.params][-1:]
            is_reshaped = model.wiring.free_shape(head.node) != before.free_shape(model.heads[name].node)
            if is_reshaped or set(last) & set(inside(layer)):
                model.classes.pop(name, None)  # a new head answers a new question
                model.column_names.pop(Role(Y, name), None)
        model.loads += 1
        model.take_heads(heads)


def _swap(model: Model, swaps: dict[Layer, Layer]) -> None:
    """Put layers in the place of others, wherever those are used."""
    model.chain = tuple(swaps.get(layer, layer) for layer in model.chain)
    for layer in model.layers.values():
        swap_inside(layer, swaps)
    model.wiring = wired(model.chain, model.inputs)


def _check_others_fit(now: Wiring, before: Wiring) -> None:
    for path, layer in now.layers.items():
        if path_of(layer) not in ("", path):
            raise ValueError(f"layer {path_of(layer)!r} is also used at {path!r}; replace it first")
        if path_of(layer) and path in before.declared:
            has, needs = shapes_of(before.declared[path]), shapes_of(now.declared[path])
            if has != needs:
                raise ValueError(f"layer {path!r} has {has} but would need {needs}; keep the output's shape")


def take_over(model: Model, saved: Model) -> None:
    """Make a model like a saved one, which is used up.

    The script's own layers, arrays and loss stay in use, but for any that were replaced in mid-run.
    """
    pairs = [(layer, model.layers.get(path)) for path, layer in saved.layers.items()]
    kept = {layer: own for layer, own in pairs if own and own._can_stand_for(layer)}
    for layer, own in kept.items():
        own._follow(layer, model.backend)
    for layer in saved.layers.values():
        swap_inside(kept.get(layer, layer), kept)
    model.chain = tuple(kept.get(layer, layer) for layer in saved.chain)
    model.wiring, losses = wired(model.chain, model.inputs), saved.losses
    for path, own_loss in model.losses.items():
        loss = losses.get(path)
        if loss and is_alike(own_loss, loss) and own_loss._feature_axis == loss._feature_axis:
            losses[path] = with_attributes(own_loss, attributes_of(loss))
    model.take_heads(heads_of(model.wiring, losses))
    model.loss_weights.assign(saved.loss_weights)
    model.classes, model.column_names, model.draws = saved.classes, saved.column_names, saved.draws
