"""What the replay layer asks of a driver."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Node

from sot import flags
from sot.backends.replay.pools import Pool
from sot.ir.plan import Kernel, Plan
from sot.private_torch import Operator
from sot.report import Place, StrictModeError, note


class Refusal(NamedTuple):
    """Why something runs eagerly."""

    code: str
    reason: str


class Refused(Exception):
    """A plan cannot be replayed after all. Nothing of the call has taken effect."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.refusal = Refusal(code, reason)


class Unreplayable(Exception):
    """These nodes or operators turn out to need eager. Nothing of the call has taken effect."""

    def __init__(self, refusals: dict[Node | Operator, Refusal]) -> None:
        super().__init__("; ".join(refusal.reason for refusal in refusals.values()))
        self.refusals = refusals


def refusal_for(error: Exception) -> Refusal:
    """Any error but `Refused` is a fault of ours, which must not cost the caller a result."""
    if isinstance(error, Refused):
        return error.refusal
    if isinstance(error, torch.OutOfMemoryError):
        return Refusal("budget", "there is no memory to prepare a replay")
    return Refusal("fault", f"recording a replay raised {error!r}")


def report(refusal: Refusal, place: Place | None) -> None:
    record = note("fault" if refusal.code == "fault" else "refusal", *refusal, place)
    if record.kind == "fault" and flags.STRICT_MODE.get():
        raise StrictModeError(str(record))


class Replay(Protocol):
    """A plan, ready to run."""

    @property
    def nbytes(self) -> int:
        """The memory that it alone holds between calls."""

    @property
    def pools(self) -> Collection[Pool]:
        """The memory that it holds together with other replays."""

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        """Return the plan's outputs, or None, with nothing done, if this call must run eagerly."""


class Driver(Protocol):
    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        """Say why this kernel cannot be replayed, if it cannot."""

    def can_vary(self, kernel: Kernel, argument: str, plan: Plan) -> bool:
        """Whether a replay can be given a new number for this argument."""

    def available(self) -> bool:
        """Whether this thread may record now."""

    def pays(self, plan: Plan, static: Sequence[bool]) -> bool:
        """Whether replay is likely to beat calling the operators from Python."""

    def load(self, plan: Plan, static: Sequence[bool]) -> Replay:
        """`static` tells, for each input tensor, whether its address is likely to stay."""


def foreign_device(
    kernel: Kernel, plan: Plan, owns: Callable[[torch.device], bool]
) -> Refusal | None:
    """Object to a kernel that touches a device other than the driver's.

    Later results may lie elsewhere: CUDA's attention returns an unused seed on the host.
    """
    for view in (*kernel.operands(), *filter(None, kernel.results[:1])):
        if not owns(device := plan.buffers[view.buffer].device):
            return Refusal("device", f"{kernel.op} uses a tensor on another device, {device}")
    return None
