"""Finds layers by a path, a glob, a class or a list of those, and keeps such selectors in JSON's types."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from solvers.checks import nearest
from solvers.registry import class_named, saved_name

from ..layers.layer import Layer, inside, path_of

Selector = str | type[Layer] | Layer | Sequence["Selector"]
Layers = Mapping[str, Layer]  # a net's, by path


def select(layers: Layers, selector: Selector) -> dict[str, Layer]:
    """The layers that a selector matches and all inside them, in the net's order."""
    chosen = set(map(id, inside(*_matches(layers, selector))))
    return {path: layer for path, layer in layers.items() if id(layer) in chosen}


def select_with_params(layers: Layers, selector: Selector) -> dict[str, Layer]:
    selected = select(layers, selector)
    if found := {path: layer for path, layer in selected.items() if layer.params}:
        return found
    raise KeyError(f"{selector!r} matches only layers without parameters: {', '.join(list(selected)[:10])}")


def no_match(layers: Layers, selector: Any) -> KeyError:
    name = getattr(selector, "__name__", selector)
    return KeyError(f"no layer matches {name!r}; {nearest(name, layers)}")


def _matches(layers: Layers, selector: Selector) -> list[Layer]:
    if isinstance(selector, list | tuple | set | frozenset) and selector:
        return [layer for part in selector for layer in _matches(layers, part)]
    if found := _direct_matches(layers, selector):
        return found
    raise no_match(layers, selector)


def _direct_matches(layers: Layers, selector: Selector) -> list[Layer]:
    if isinstance(selector, str) and not set(selector) & set("*?["):
        return [layers[selector]] if selector in layers else []
    if isinstance(selector, str):
        return [layer for path, layer in layers.items() if fnmatchcase(path, selector)]
    if isinstance(selector, type) and issubclass(selector, Layer):
        return [layer for layer in layers.values() if isinstance(layer, selector)]
    if isinstance(selector, Layer | list | tuple):
        return [layer for layer in layers.values() if layer is selector]
    raise TypeError(f"a selector is a path, a glob, a layer class or a list of those, not {selector!r:.80}")


def encode_selector(selector: Selector) -> Any:
    """A selector in JSON's types."""
    if isinstance(selector, type):
        return {"layer_class": saved_name(selector)}
    if isinstance(selector, Layer):
        return path_of(selector)
    return selector if isinstance(selector, str) else sorted(map(encode_selector, selector), key=str)


def decode_selector(encoded: Any) -> Any:
    """The inverse of `encode_selector`, fit to be a dictionary's key. It raises for anything else."""
    if isinstance(encoded, list):
        return tuple(map(decode_selector, encoded))
    if isinstance(encoded, str):
        return encoded
    if not issubclass(cls := class_named(encoded["layer_class"], None), Layer):
        raise ValueError(f"{encoded!r:.200} selects no class of layer")
    return cls


def matching(layers: Layers, encoded: Any) -> set[str]:
    """The paths that an encoded selector matches now: none, if its layers have been replaced."""
    if isinstance(encoded, list):
        return set().union(*(matching(layers, part) for part in encoded))
    return set(map(path_of, inside(*_direct_matches(layers, decode_selector(encoded)))))
