"""What `nettk info` shows. It is read from the settings alone, so a user's classes need not be defined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import isfinite, prod
from typing import Any

from .. import storage
from ..interop import dlib_files
from ..interop.dlib_layers import MULTIPLIERS
from ..layers.traceable import TUNABLE
from ..net.model_file import as_file_errors, outline
from ..storage import AnyPath
from ..tables import Table, printable

_MULTIPLIERS = TUNABLE[:4]
_BRANCHES = ("layers", "shortcut", "branches")
_EPOCHS_SHOWN = 10


def facts(path: AnyPath) -> dict[str, Any]:
    """Ready for strict JSON: a number that is not finite is None."""
    if dlib_files.is_from_dlib(path):
        return _finite(_dlib_facts(path))
    with storage.read(path) as file, as_file_errors(path):
        net, trainer = file.settings["net"], file.settings.get("trainer")
        shapes: dict[str, dict[str, tuple[int, ...]]] = {}
        for key, array in file.arrays.items():
            if key.startswith("layers/"):
                _, owner, name = key.split("/")
                shapes.setdefault(owner, {})[name] = array.shape
        layers, frozen = [_layer(*item) for item in outline(net["layers"]).items()], set(net["frozen"])
        for layer in layers:
            layer |= {"arrays": shapes.get(layer["path"], {}), "frozen": layer["path"] in frozen}
            if trainer and layer["arrays"]:  # with LBFGS, the first rule's solver is that of every layer
                layer["solver"] = trainer["solvers"].get(layer["path"]) or trainer["rules"][0][1]
        found: dict[str, Any] = {"kind": "checkpoint" if trainer else "model", "format_version": file.version}
        found |= {
            name: net[name] for name in ("input_shape", "dtype", "loss", "classes", "losses") if name in net
        }
        found["layers"] = layers
        if trainer:
            found |= {name: trainer["progress"][name] for name in ("steps", "epochs")}
            found |= {name: trainer[name] for name in ("batch_size", "lr_scale", "history")}
            found["schedule"] = trainer["schedule"] or trainer["schedule_function"]
        found = _finite(found)
        text(found)  # so that settings of the wrong type are blamed on the file here
        return found


def _dlib_facts(path: AnyPath) -> dict[str, Any]:
    """dlib's own list of layers, which needs neither the input's shape nor the wiring."""
    records, run = dlib_files.read(path)
    with dlib_files.as_import_errors(path):
        layers = [
            {
                "path": f"{x.kind}{x.index}",
                "class": x.kind,
                "arrays": {name: y.shape for name, y in {"parameters": x.numbers, **x.statistics}.items()},
                **{ours: x.number(theirs) for ours, theirs in MULTIPLIERS.items() if theirs in x.attributes},
                "attributes": x.attributes,
            }
            for x in records
        ]
    if not run:
        return {"kind": "dlib net", "layers": layers}
    found = {name: getattr(run, name) for name in ("steps", "batch_size", "rate")}
    return {"kind": "dlib trainer", "layers": layers, "solver": run.solvers[0][0], **found}


def _layer(path: str, settings: dict[str, Any]) -> dict[str, Any]:
    hidden = ("class", "version", "name", *_MULTIPLIERS, *_BRANCHES)
    return {
        "path": path,
        "class": settings["class"],
        "options": {name: value for name, value in settings.items() if name not in hidden},
        **{name: settings[name] for name in _MULTIPLIERS if name in settings},
    }


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value


def text(facts: Mapping[str, Any]) -> str:
    parts = ["\n".join(map(printable, _heading(facts))), _layer_table(facts["layers"])]
    if any(facts.get("history", {}).values()):
        parts.append(_history_table(facts["history"]))
    return "\n\n".join(parts)


def _heading(facts: Mapping[str, Any]) -> list[str]:
    if facts["kind"] == "dlib net":
        return ["A dlib net"]
    if facts["kind"] == "dlib trainer":
        return [
            "A dlib trainer",
            "step {steps}; batch size {batch_size}, {solver}, rate {rate}".format_map(facts),
        ]
    shape = facts["input_shape"]
    shape = {name: tuple(x) for name, x in shape.items()} if isinstance(shape, dict) else tuple(shape)
    losses = [f"{weight:g} * {_call(loss)} on {path!r}" for path, loss, weight in facts.get("losses", ())]
    lines = [
        f"A {facts['kind']} of format version {facts['format_version']}",
        f"input {shape}, {facts['dtype']}; loss {' + '.join(losses) or _call(facts['loss'])}",
    ]
    if facts["classes"]:
        lines.append(f"classes {_call(facts['classes'])}")
    if "steps" in facts:
        lines.append(
            f"step {facts['steps']}, epoch {facts['epochs']}; batch size {facts['batch_size']}, "
            f"lr_scale {facts['lr_scale']:g}, schedule {_call(facts['schedule'])}"
        )
    return lines


def _call(value: Any) -> str:
    """A saved object as the call that makes it."""
    if not (isinstance(value, dict) and "class" in value):
        return f"{value!r:.200}"
    options = (f"{name}={_call(item)}" for name, item in value.items() if name not in ("class", "version"))
    return f"{value['class']}({', '.join(options)})"


def _layer_table(layers: list[dict[str, Any]]) -> Table:
    rows, keys, kinds, total = [], {}, Counter[str](), 0
    for layer in layers:
        count, key = sum(map(prod, layer["arrays"].values())), ""
        if solver := layer.get("solver"):  # each distinct solver is spelt out once, below the table
            if (call := _call(solver)) not in keys:
                kinds[solver["class"]] += 1
                keys[call] = f"{solver['class']} {kinds[solver['class']]}"
            key = keys[call]
        multipliers = [
            f"{layer[name]:g}" if count and layer.get(name) is not None else "" for name in _MULTIPLIERS
        ]
        notes = (["frozen"] if layer.get("frozen") else []) + [
            x["class"] for x in layer.get("options", {}).get("regularizers", ())
        ]
        cells = [
            layer["path"],
            layer["class"],
            f"{count:,}" if count else "",
            *multipliers,
            key,
            ", ".join(notes),
        ]
        rows.append(list(map(_short, cells)))
        total += count
    header = [
        "layer",
        "class",
        "numbers",
        "lr_mult",
        "wd_mult",
        "bias_lr",
        "bias_wd",
        "solver" if keys else "",
        "",
    ]
    notes = [f"{total:,} parameters and statistics", *(f"{key}: {call}" for call, key in keys.items())]
    return Table(header, rows, "<<>>>>><<", notes)


def _history_table(history: Mapping[str, list[float | None]]) -> Table:
    count = max(map(len, history.values()))
    rows = [
        [str(epoch + 1), *(_figure(values[epoch : epoch + 1]) for values in history.values())]
        for epoch in range(max(0, count - _EPOCHS_SHOWN), count)
    ]
    notes = (
        [f"The last {_EPOCHS_SHOWN} of {count:,} epochs; --json gives them all"]
        if count > _EPOCHS_SHOWN
        else []
    )
    return Table(["epoch", *map(_short, history)], rows, ">" * (1 + len(history)), notes)


def _figure(values: list[float | None]) -> str:
    return "-" if values in ([], [None]) else format(values[0], "d" if isinstance(values[0], int) else ".5g")


def _short(cell: str) -> str:
    """One long name would otherwise widen every row."""
    return cell if len(cell) <= 80 else f"{cell[:30]}...{cell[-47:]}"
