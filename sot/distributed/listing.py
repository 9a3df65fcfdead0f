"""A recorded graph as text, with each value's placements and each reshard."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from sot.ir.nodes import call_name
from sot.ir.plan import View
from sot.ir.subgraph import Subgraph
from sot.report import Place


@dataclass(eq=False)
class Listing:
    role: str
    graph: Subgraph = Subgraph((), (), ())
    specs: dict[View, Any] = field(default_factory=dict)
    """For each shard, the spec of its DTensor."""
    reshards: dict[View | None, Any] = field(default_factory=dict)
    """For each result, the change of placements that it is part of."""

    def __str__(self) -> str:
        lines = [f"def {self.role}("]
        lines += [f"    {node.name}{self._annotation(node)}," for node in self.graph.inputs]
        lines.append("):")
        reshard = None
        for node in self.graph.nodes:
            previous = reshard
            if made := next(filter(None, node.meta["origin"].results), None):
                reshard = self.reshards.get(made)
            if reshard is not None and (previous is None or previous[1] is not reshard[1]):
                before, after = (_placements(spec.placements) for spec in reshard)
                lines.append(f"    # reshard {before} -> {after}")
            arguments = [*map(repr, node.args), *[f"{k}={v!r}" for k, v in node.kwargs.items()]]
            call = f"{call_name(node)}({', '.join(arguments)})"
            is_named = node.users or "view" in node.meta
            lines.append(
                f"    {node.name}{self._annotation(node)} = {call}" if is_named else f"    {call}"
            )
        lines.append(f"    return {', '.join(map(repr, self.graph.outputs))}")
        return "\n".join(lines)

    def _annotation(self, node: Node) -> str:
        """The local dtype and shape, and for a shard the global shape and the placements."""
        if (local := node.meta.get("tensor_meta")) is None:
            return ""
        text = f": {str(local.dtype).removeprefix('torch.')}{list(local.shape)}"
        spec = self.specs.get(node.meta["view"])
        return (
            text if spec is None else f"{text} of {list(spec.shape)} {_placements(spec.placements)}"
        )


class Latest:
    """The graphs that a segment has used last, for one layout of its inputs."""

    def __init__(self) -> None:
        self._forward: dict[Place | None, Listing] = {}
        """By where each part of the segment starts."""
        self._backward: dict[Listing, None] = {}

    def use(self, listing: Listing) -> None:
        if listing.role == "backward":
            self._backward[listing] = None
        elif self._forward.setdefault(place := listing.graph.place, listing) is not listing:
            self._forward[place], self._backward = listing, {}

    def __str__(self) -> str:
        return "\n\n".join(map(str, [*self._forward.values(), *self._backward]))


def _placements(placements: Sequence[Any]) -> str:
    return f"[{', '.join(map(_placement, placements))}]"


def _placement(placement: Any) -> str:
    if placement.is_partial():
        return f"Partial({placement.reduce_op})"
    return repr(placement).replace("(dim=", "(").removesuffix("()")
