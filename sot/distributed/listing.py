"""A recorded graph as text, with each value's placements and each reshard."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from sot.ir.subgraph import Subgraph


def render(subgraph: Subgraph, name: str) -> str:
    lines = [f"def {name}("]
    lines += [f"    {node.name}{_annotation(node)}," for node in subgraph.inputs]
    lines.append("):")
    reshard = None
    for node in subgraph.nodes:
        previous, reshard = reshard, node.meta.get("reshard")
        if reshard is not None and (previous is None or previous[1] is not reshard[1]):
            before, after = (_placements(spec.placements) for spec in reshard)
            lines.append(f"    # reshard {before} -> {after}")
        arguments = [*map(repr, node.args), *[f"{k}={v!r}" for k, v in node.kwargs.items()]]
        call = f"{_callee(node.target)}({', '.join(arguments)})"
        lines.append(
            f"    {node.name}{_annotation(node)} = {call}"
            if node.users or "layout" in node.meta
            else f"    {call}"
        )
    lines.append(f"    return {', '.join(map(repr, subgraph.outputs))}")
    return "\n".join(lines)


def _callee(target: Any) -> str:
    return str(getattr(target, "__name__", target)).partition(".")[0]


def _annotation(node: Node) -> str:
    """The local dtype and shape, and for a DTensor's shard the global shape and the placements."""
    layout, spec = node.meta.get("layout"), node.meta.get("spec")
    if layout is None:
        return ""
    text = f": {str(layout.dtype).removeprefix('torch.')}{list(layout.shape)}"
    return text if spec is None else f"{text} of {list(spec.shape)} {_placements(spec.placements)}"


def _placements(placements: Sequence[Any]) -> str:
    return f"[{', '.join(map(_placement, placements))}]"


def _placement(placement: Any) -> str:
    if placement.is_partial():
        return f"Partial({placement.reduce_op})"
    return repr(placement).replace("(dim=", "(").removesuffix("()")
