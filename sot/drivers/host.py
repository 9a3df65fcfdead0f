"""The host driver: replay a plan on the CPU, on the caller's own memory."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from sot import native
from sot.codegen.work import Launch, Move, Work
from sot.drivers import host_program, overlaps
from sot.drivers.driver import Driver, LoadedPlan, foreign_device
from sot.drivers.host_program import NativeProgram
from sot.drivers.python_replay import PythonReplay, footprint
from sot.drivers.upgrade import Upgrade
from sot.ir.culprits import accuse
from sot.ir.plan import Kernel, Plan
from sot.ops.kernels import facts_of
from sot.refusals import Refusal, Refused, report
from sot.trees import tensors_in

_FEWEST_KERNELS = 2


class HostDriver(Driver):
    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        if kernel.arguments.get("pin_memory"):
            return Refusal("storage", f"{kernel.op} allocates pinned memory")
        return foreign_device(kernel, plan, lambda device: device.type == "cpu")

    def pays(self, plan: Plan, static: Sequence[bool]) -> bool:
        return len(plan.kernels) >= _FEWEST_KERNELS

    def load(self, plan: Plan, static: Sequence[bool]) -> LoadedPlan:
        runtime = native.runtime()
        return PythonReplay(plan) if runtime is None else NativeReplay(runtime, plan)


class _Loaded(NamedTuple):
    program: object
    kernels: list[Kernel | None]
    """For each step. Nothing else can fail."""
    first_effect: int
    bumps: dict[int, int]
    """For each input tensor whose version advances: the first step that writes it."""


class NativeReplay:
    """Holds no tensor memory between calls: inputs are read in place, and the arena is per call."""

    pools = ()

    def __init__(self, runtime: ModuleType, plan: Plan) -> None:
        self.nbytes = footprint(plan)
        self._runtime, self._run = runtime, runtime.run
        try:
            self._loaded = self._load(host_program.lower(plan), plan.kernels)
        except (OverflowError, RuntimeError, TypeError) as error:
            raise Refused("runtime", f"the native runtime cannot call a kernel: {error}") from None
        self._upgrade = Upgrade(plan) if plan.kernels else None
        self._place = plan.place

    @property
    def is_improving(self) -> bool:
        """Whether an optimised program may yet take over."""
        return self._upgrade is not None

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        if self._upgrade is not None:
            self.improve(scalars)
        loaded = self._loaded
        try:
            outputs: tuple[Any, ...] | Literal[False] | None
            outputs = self._run(loaded.program, inputs, scalars)
        except Exception as error:
            step, diverged = self._runtime.last_failure()
            if diverged and step < loaded.first_effect:
                raise Refused("dynamic-shape", str(error)) from None
            tensors = tensors_in(inputs)
            written = [tensors[at] for at, first in loaded.bumps.items() if first < step]
            torch.autograd.graph.increment_version(written)
            accuse(error, loaded.kernels[step] if step >= 0 else None)
            raise
        if outputs is False:
            report(overlaps.REFUSAL, self._place)
            return None
        return outputs

    def improve(self, scalars: Sequence[Any]) -> None:
        if (upgrade := self._upgrade) is None:
            return
        try:
            if ready := upgrade.poll(scalars):
                self._loaded, self._upgrade = self._load(*ready), None
                self.nbytes = max(self.nbytes, footprint(ready[0].plan))
        except Exception as error:
            self._upgrade = None
            report(Refusal("fault", f"optimising a replay raised {error!r}"), self._place)

    def _load(self, program: NativeProgram, work: Sequence[Work]) -> _Loaded:
        written = set(program.written)
        work = [item.kernel if isinstance(item, Move) else item for item in work]
        effects = [_has_effect(item, written) for item in work]
        kernels = [item if isinstance(item, Kernel) else None for item in work]
        firsts = {b: step for step, item in reversed([*enumerate(work)]) for b in _written(item)}
        plan, first_effect = program.plan, [*effects, True].index(True)
        bumps = {at: firsts[plan.input_view(at).buffer] for at in plan.bumped_by(firsts)}
        return _Loaded(self._runtime.load(program), kernels, first_effect, bumps)


def _written(item: Work) -> list[int]:
    if isinstance(item, Kernel):
        return [view.buffer for view in item.writes]
    return item.written if isinstance(item, Launch) else []


def _has_effect(item: Work, outer: set[int]) -> bool:
    random = isinstance(item, Kernel) and facts_of(item.op).is_random
    return random or not outer.isdisjoint(_written(item))
