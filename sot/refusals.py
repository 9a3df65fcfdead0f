"""Why something runs eagerly, and how that reaches the records."""

from typing import NamedTuple

import torch

from sot import flags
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
    """These operators, or nodes by position, need eager. Nothing of the call has taken effect."""

    def __init__(self, refusals: dict[int | Operator, Refusal]) -> None:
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
