"""Where DTensors go into a local graph and come out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Node

from sot import private_torch
from sot.distributed.tape import Tape, root_of
from sot.ir.lowering.layouts import Unlowerable, constant_key, is_plain
from sot.private_torch import dtensor
from sot.private_torch.dtensor import local_of
from sot.trees import map_leaves

_KEYED = (bool, str, type(None), torch.dtype, torch.device)


def unwrap(inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return a key for comparing with other calls, and the operands of the local graph.

    Of an int or a float, the key has only the type.
    """
    key: list[Any] = []
    operands: list[Any] = []
    seen: dict[int, int] = {}
    for value in inputs:
        kind = type(value)
        if kind is int or kind is float:
            key.append(kind)
            operands.append(value)
        elif isinstance(value, torch.Tensor):
            local = local_of(value)
            twins = seen.setdefault(id(value), len(key)), seen.setdefault(id(local), len(key))
            layout = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            sharding = kind is DTensor and dtensor.sharding_of(value)
            key.append((twins, layout, sharding, private_torch.tensor_kind(local)))
            operands.append(local)
        else:
            key.append(constant_key(value) if kind in _KEYED else kind)
    return key, operands


def check_inputs(inputs: Sequence[Any]) -> None:
    for value in inputs:
        if not isinstance(value, torch.Tensor):
            if type(value) not in (*_KEYED, int, float):
                raise Unlowerable(f"has a {type(value).__name__} as an input")
        elif not is_plain(local_of(value)):
            raise Unlowerable("has an input that is neither a plain tensor nor a DTensor of one")
        elif type(value) is DTensor and dtensor.has_mask(value):
            raise Unlowerable("has an input that is an embedding's unreduced result")


@dataclass(frozen=True, slots=True)
class _Item:
    index: int


class Outputs:
    """Rebuilds what a recorded run returned from the results of the local graph."""

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        numbers: Sequence[Node | None],
    ) -> None:
        """`numbers` has the local node of each output that is a changing number."""
        self.nodes: list[Node] = []
        """What the local graph must return."""
        self.tracked: list[int] = []
        """The items that get a history."""
        self._recipes: list[tuple[int | None, Any, bool]] = []
        """For each distinct item: the input that it is, or its spec and if it needs an alias."""
        positions = {id(value): at for at, value in enumerate(inputs)}
        items: dict[int, _Item] = {}

        def add(node: Node | None, *recipe: Any) -> _Item:
            self.nodes += [] if node is None else [node]
            self._recipes.append(recipe)
            return _Item(len(self._recipes) - 1)

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in positions and id(value) not in items:
                items[id(value)] = add(None, positions[id(value)], None, False)
            elif id(value) not in items:
                node = tape.node_of(value)
                is_taken = node.op == "placeholder" or node in self.nodes
                self.tracked += [len(self._recipes)] if value.requires_grad else []
                items[id(value)] = add(node, None, _spec(value), is_taken)
            return items[id(value)]

        self._template = [
            map_leaves(describe, value) if number is None else add(number, None, None, False)
            for value, number in zip(outputs, numbers, strict=True)
        ]

    def roots(self) -> list[Node | None]:
        """For each item that the local graph gives, the node that owns its memory."""
        nodes = iter(self.nodes)
        return [root_of(next(nodes)) if given is None else None for given, _, _ in self._recipes]

    def wrap(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Return the distinct items."""
        pending, items = iter(results), []
        for position, spec, needs_alias in self._recipes:
            if position is not None:
                items.append(inputs[position])
                continue
            value = next(pending).detach() if needs_alias else next(pending)
            items.append(value if spec is None else dtensor.wrap(value, spec))
        return items

    def arrange(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            map_leaves(lambda v: items[v.index] if type(v) is _Item else v, self._template)
        )


def _spec(tensor: torch.Tensor) -> Any:
    if type(tensor) is not DTensor:
        return None
    if dtensor.has_mask(tensor):
        raise Unlowerable("gives an embedding's result before it is reduced")
    return dtensor.spec_of(tensor)
