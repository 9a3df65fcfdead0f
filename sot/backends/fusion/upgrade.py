"""When a host replay is optimised: once its graph is hot, and as soon as its loops are compiled."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph

from sot import flags
from sot.backends.fusion import launches, library, passes
from sot.backends.fusion.loops import Memory
from sot.backends.replay import host_program
from sot.backends.replay.host_program import Launch, Program, Work
from sot.ir.plan import Plan

HOT = 16
"""Replays of a graph, under any keys, before it is optimised. That takes about as long again."""

_replays: WeakKeyDictionary[Graph, Iterator[int]] = WeakKeyDictionary()


class Upgrade:
    """A plan on its way to a faster program. Each replay polls it."""

    def __init__(self, plan: Plan) -> None:
        node = plan.kernels[0].node
        self.place = node.meta.get("place")
        self._plan = plan
        self._replays = _replays.setdefault(node.graph, itertools.count())
        self._fused: tuple[Plan, Sequence[Work], Memory] | None = None
        self._waiting: list[Launch] = []

    def poll(self, numbers: Sequence[Any]) -> tuple[Program, Sequence[Work]] | None:
        if self._fused is None:
            if next(self._replays) < HOT:
                return None
            self.prepare(numbers)
        assert self._fused is not None
        plan, work, memory = self._fused
        if self._is_compiled():
            return host_program.lower(plan, work, memory.buffers, memory.constants), work
        return (host_program.lower(plan), plan.kernels) if library.shared.failed else None

    def prepare(self, numbers: Sequence[Any]) -> Sequence[Work]:
        """Run the passes, and ask for the loops."""
        plan = passes.simplify(self._plan)
        memory = Memory(plan, numbers)
        work: Sequence[Work] = plan.kernels
        # The moment of the switch depends on the compiler, and fusion changes the last bits.
        if flags.SOT_FUSION.get() and not torch.are_deterministic_algorithms_enabled():
            work = launches.fuse(plan, memory)
        memory.numbers = ()
        self._waiting = [item for item in work if isinstance(item, Launch)]
        library.shared.request(launch.code for launch in self._waiting)
        self._fused = plan, work, memory
        return work

    def _is_compiled(self) -> bool:
        library.shared.poll()
        addresses = library.shared.addresses
        if not all(launch.code in addresses for launch in reversed(self._waiting)):
            return False
        for launch in self._waiting:
            launch.address = addresses[launch.code]
        return True
