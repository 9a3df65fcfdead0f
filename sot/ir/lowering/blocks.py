"""Group a forward graph's differentiable operations into blocks, one autograd node each.

A block is an operation, its *root*, with everything that feeds only that root. Outputs and values
that several blocks share are roots. So the blocks are eager's autograd graph with chains
contracted: each output has its own node, and edges only to what it really depends on.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from sot.ir.lowering import nodes
from sot.ir.lowering.saving import Unit


@dataclass(eq=False)
class Block:
    operations: list[Node] = field(default_factory=list)
    """In the order of the program, so the root comes last."""

    @property
    def roots(self) -> list[Node]:
        return differentiable(nodes.values(self.operations[-1]))

    def by_unit(self) -> dict[Unit, list[Node]]:
        found: dict[Unit, list[Node]] = {}
        for operation in self.operations:
            found.setdefault(operation.meta["unit"], []).append(operation)
        return found

    def sources(self, of: Iterable[Node]) -> list[Node]:
        """The differentiable values outside the block that these values in it depend on."""
        pending = dict.fromkeys(of)
        for operation in reversed(self.operations):
            reached = [value for value in nodes.values(operation) if value in pending]
            for value in reached:
                del pending[value]
            if reached:
                pending.update(dict.fromkeys(differentiable(operation.all_input_nodes)))
        return list(pending)


def differentiable(values: Iterable[Node]) -> list[Node]:
    return [v for v in values if "layout" in v.meta and nodes.layout(v).requires_grad]


def partition(graph: Graph, outputs: Collection[Node]) -> list[Block | Node]:
    """Return the blocks in the order of the program, among view operations to run eagerly.

    Only eager autograd can make a view that stays tied to its base through later writes.
    """
    exported = set(outputs)
    blocks: dict[Node, Block] = {}
    steps: list[Block | Node] = []
    for operation in reversed(nodes.operations(graph)):
        values = nodes.values(operation)
        tracked = differentiable(values)
        users = {blocks[user] for value in tracked for user in value.users if user in blocks}
        is_root = len(users) > 1 or not exported.isdisjoint(tracked)
        if operation.meta.get("aliases") and (is_root or _exposes_input(values, exported)):
            exported.update(operation.all_input_nodes)
            steps.append(operation)
        elif is_root or users:
            block = blocks[operation] = Block() if is_root else users.pop()
            block.operations.append(operation)
            if is_root:
                steps.append(block)
    for block in set(blocks.values()):
        block.operations.reverse()
    return steps[::-1]


def _exposes_input(values: list[Node], exported: set[Node]) -> bool:
    return any(value in exported and nodes.owner(value).op == "placeholder" for value in values)
