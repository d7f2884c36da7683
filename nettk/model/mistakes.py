"""Warnings for nets that can be built and trained, but probably do not compute what was meant."""

from collections.abc import Mapping

from solvers.checks import warn
from solvers.registry import is_built_in

from ..layers import GroupNorm, RandomFlip, Sigmoid, Softmax, Transpose
from ..layers.axes import Channels, FeaturesLast, has_channels, members
from .heads import Head
from .wiring import Node, Wiring


def warn_of_mistakes(wiring: Wiring, heads: Mapping[str, Head]) -> None:
    """Warn of outputs that are squashed twice or never used, which shows only once the losses are known."""
    for loss, node, class_count in heads.values():
        if class_count and isinstance(wiring.nodes[node].layer, Sigmoid | Softmax):
            warn(
                f"{type(loss).__name__} takes raw outputs, so {wiring.nodes[node].path!r} squashes them twice; "
                "leave it out, and use predict_proba for probabilities"
            )
    used = wiring.ancestors([head.node for head in heads.values()] or [wiring.output])
    if unused := [node for number, node in enumerate(wiring.nodes) if number not in used]:
        names = [f"layer {x.path!r}" if x.layer else f"the input {x.path!r}" for x in unused[::-1][:8]]
        warn(
            f"nothing uses the output of {', '.join(names)}, so no gradient comes there; "
            "give it a loss, take it with From, or leave it out"
        )


def warn_of_mixed_up_axes(wiring: Wiring) -> None:
    """Names each layer that takes a sample's positions for its channels, or the reverse."""
    for node in (node for node in wiring.nodes if node.layer and is_built_in(type(node.layer))):
        wants_channels = isinstance(node.shape, Channels) or isinstance(node.layer, GroupNorm | RandomFlip)
        wants_channels |= isinstance(node.layer, Softmax) and has_channels(node.shape)
        if wants_channels and isinstance(wiring.shape_of(node.sources), FeaturesLast):
            shape = tuple(wiring.free_shape(node.sources))
            axes = tuple(range(len(shape)))
            warn(
                f"layer {node.path!r} takes channels first, but the features of samples of shape {shape} are last; "
                f"put Transpose({(axes[-1], *axes[:-1])}) before it, or Transpose({axes}) if this is meant"
            )
        elif isinstance(node.layer, Softmax) and (hider := _hider_of_channels(wiring, node)):
            warn(
                f"layer {node.path!r} works along the last axis, since {hider.path!r} does not say that its channels "
                "are still first; have its build return the shape that it is given, or follow it with AvgPool(1). "
                "If this is meant, follow it with Transpose((0, 1))"
            )


def _hider_of_channels(wiring: Wiring, node: Node) -> Node | None:
    """Any user's layer before this node that took (channels, length), and lost the mark of where the channels are."""
    while node.layer and type(node.shape) is tuple and len(node.shape) == 2:
        source = wiring.nodes[members(node.sources)[0]]
        if not is_built_in(type(node.layer)) and isinstance(source.shape, Channels):
            return node if source.shape == node.shape else None
        if source.shape != node.shape or isinstance(node.layer, Transpose):
            break
        node = source
    return None
