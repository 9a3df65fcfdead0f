"""When a host replay is optimised: once its graph is hot, and as soon as its loops are compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sot import flags
from sot.codegen import launches, library
from sot.codegen.loops import Memory
from sot.codegen.work import Launch, Work
from sot.collector import uncollected
from sot.drivers import budget, host_program
from sot.drivers.frozen import Derivation
from sot.drivers.host_program import NativeProgram
from sot.ir.formulas import Formulas
from sot.ir.modes import must_be_exact
from sot.ir.plan import Kernel, Plan, Tally
from sot.ir.sizes import Example
from sot.report import counters
from sot.rewrites import freezing, passes

HOT = 16
"""Replays of a graph, under any keys, before it is optimised."""


class _Prepared(NamedTuple):
    program: NativeProgram
    work: Sequence[Work]
    codes: set[str]
    derivation: Derivation | None


class Upgrade:
    """A plan on its way to a faster program. Each replay polls it, from any thread."""

    def __init__(
        self, plan: Plan, frozen: frozenset[int] = frozenset(), predecessors: int = 0
    ) -> None:
        self._plan, self._frozen, self._predecessors = plan, frozen, predecessors
        self._tally = Tally() if predecessors else plan.tally
        self._prepared: _Prepared | None = None

    def successor(self) -> "Upgrade":
        """For the sizes of a general plan that this one's program does not serve."""
        return Upgrade(self._plan, self._frozen, self._predecessors + 1)

    def poll(
        self, numbers: Sequence[Any], sizes: Sequence[Any] = ()
    ) -> tuple[NativeProgram, Sequence[Work], Derivation | None] | None:
        if not flags.SOT_TRACING.get():
            return None
        waits = not flags.SOT_TIERING.get()
        if self._prepared is None:
            self._tally.replays += 1
            if self._tally.replays <= HOT << max(self._predecessors - 1, 0) and not waits:
                return None
        program, work, codes, derivation = self._prepared or self.prepare(numbers, sizes)
        if waits:
            library.shared.settle()
        library.shared.poll()
        addresses = library.shared.addresses
        if not all(code in addresses for code in codes):
            if not library.shared.failed:
                return None
            return host_program.lower(program.plan), program.plan.kernels, derivation
        for item in work:
            if isinstance(item, Launch):
                item.address = addresses[item.code]
        counters.fused += any(not isinstance(item, Kernel) for item in work)
        return program, work, derivation

    @uncollected
    def prepare(self, numbers: Sequence[Any], sizes: Sequence[Any] = ()) -> _Prepared:
        """Run the passes, and ask for the loops."""
        with Example(sizes[: self._plan.variables]) as example:
            plan = passes.simplify(self._plan)
            memory = Memory(plan, numbers)
            if self._frozen:
                plan = self._hoist(plan, memory)
            work: Sequence[Work] = plan.kernels
            # The moment of the switch depends on the compiler, and fusion changes the last bits.
            if not must_be_exact():
                work = launches.fuse(plan, memory)
            codes = {item.code for item in work if isinstance(item, Launch)}
            library.shared.request(codes)
            library.shared.poll()
            derivation = Derivation(plan, memory, work) if memory.derived else None
            plan = derivation.plan if derivation else plan
            program = host_program.lower(plan, work, memory.buffers, memory.constants)
        program.formulas = Formulas(example.conditions)
        prepared = self._prepared = _Prepared(program, work, codes, derivation)
        return prepared

    def _hoist(self, plan: Plan, memory: Memory) -> Plan:
        """A quarter of the budget is left to other replays, so a larger model is packed in part."""
        memory.frozen = freezing.frozen_buffers(plan, self._frozen)
        plan, hoisted, memory.room = freezing.hoist(plan, memory.frozen, budget.limit() * 3 // 4)
        for kernel in hoisted:
            memory.derive(kernel)
        return plan
