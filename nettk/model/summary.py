"""The table of `Net.summary`."""

from ..layers import From
from ..layers.parameters import is_bias
from ..tables import Table
from .model import Model


def summary(model: Model) -> Table:
    rows, seen = [], set()
    for layer, path, *_, gives in model.wiring.places:
        shape = model.wiring.free_shape(gives)
        count, multipliers, notes = "", ["", "", "", ""], []
        if layer in seen:
            notes = ["shared"]
        elif layer.params:
            count = f"{sum(parameter.value.size for parameter in layer.params.values()):,}"
            multipliers[:2] = f"{layer.lr_mult:g}", f"{layer.wd_mult:g}"
            if any(map(is_bias, layer.params)):
                multipliers[2:] = f"{layer.bias_lr_mult:g}", f"{layer.bias_wd_mult:g}"
            notes = ["frozen"] if layer.frozen else []
            notes += [type(prior).__name__ for prior in layer.regularizers]
        if isinstance(layer, From):
            notes.append(f"from {' and '.join(layer.sources)}")
        if path in model.heads:
            notes.append(f"{model.loss_weights[path]:g} * {type(model.heads[path].loss).__name__}")
        rows.append([path, type(layer).__name__, str(tuple(shape)), count, *multipliers, ", ".join(notes)])
        seen.add(layer)
    total = sum(parameter.value.size for parameter in model.parameters.values())
    trained = sum(parameter.value.size for parameter in model.parameters.values() if parameter.is_trained)
    header = ["layer", "class", "output", "parameters", "lr_mult", "wd_mult", "bias_lr", "bias_wd", ""]
    note = f"{total:,} parameters, {trained:,} being trained; input {model.input_shape}"
    return Table(header, rows, "<<<>>>>><", [note])
