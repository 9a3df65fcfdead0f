"""The host driver: replay a plan on the CPU, on the caller's own memory."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch

from sot.backends.replay import host_program, native
from sot.backends.replay.driver import Refusal, Refused, Replay, foreign_device
from sot.backends.replay.python_replay import PythonReplay, footprint
from sot.ir.plan import Kernel, Plan

T = TypeVar("T")
_FEWEST_KERNELS = 2


class HostDriver:
    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        if kernel.arguments.get("pin_memory"):
            return Refusal("storage", f"{kernel.op} allocates pinned memory")
        return foreign_device(kernel, plan, lambda device: device.type == "cpu")

    def can_vary(self, kernel: Kernel, argument: str, plan: Plan) -> bool:
        return True

    def available(self) -> bool:
        return True

    def warm_up(self, function: Callable[[], T]) -> T:
        return function()

    def pays(self, plan: Plan, static: Sequence[bool]) -> bool:
        return len(plan.kernels) >= _FEWEST_KERNELS

    def load(self, plan: Plan, static: Sequence[bool]) -> Replay:
        runtime = native.runtime()
        return PythonReplay(plan) if runtime is None else NativeReplay(runtime, plan)


class NativeReplay:
    """Holds no tensor memory between calls: inputs are read in place, and the arena is per call."""

    def __init__(self, runtime: ModuleType, plan: Plan) -> None:
        self.nbytes = footprint(plan)
        try:
            self._program = runtime.load(host_program.lower(plan))
        except (OverflowError, RuntimeError, TypeError) as error:
            raise Refused("runtime", f"the native runtime cannot call a kernel: {error}") from None
        self._runtime, self._run = runtime, runtime.run
        self._nodes = [kernel.node for kernel in plan.kernels]
        written = plan.written()
        effects = [
            torch.Tag.nondeterministic_seeded in kernel.op.tags
            or any(view.buffer in written for view in kernel.writes)
            for kernel in plan.kernels
        ]
        self._first_effect = [*effects, True].index(True)

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        try:
            outputs: tuple[Any, ...] | None = self._run(self._program, inputs, scalars)
        except Exception as error:
            step, diverged = self._runtime.last_failure()
            if diverged and step < self._first_effect:
                raise Refused("dynamic-shape", str(error)) from None
            failed_node = self._nodes[step] if step >= 0 else None  # noqa: F841 - for `blame`
            raise
        return outputs
