"""The ways in which an operation stops the executor's normal course."""

from typing import Any, NamedTuple

from sot.trace.values import Var


class Operation(NamedTuple):
    """A call that the runtime makes between two segments."""

    function: Var
    args: list[Var]
    kwargs: dict[str, Var]


class Stop(BaseException):
    """The segment ends at this instruction, which has had no traced effect."""

    def __init__(self, code: str, reason: str) -> None:
        self.code = code
        self.reason = reason


class Break(Stop):
    """The instruction's operation must run for real."""

    outcome: tuple[bool, Any] | None = None
    operation: "Operation | None" = None

    def after(self, raised: bool, result: Any) -> "Break":
        """Note that the tracing call has already run the operation, with this result."""
        self.outcome = (raised, result)
        return self


class Split(Stop):
    """The next segment starts with this instruction."""


class Fallback(Stop):
    """CPython must run the rest of the top frame."""


class Abandon(Fallback):
    """CPython must run the rest of every frame."""


class Finished(BaseException):
    """The outermost frame returned `result`, or raised it."""

    def __init__(self, result: Var, raised: bool) -> None:
        self.result = result
        self.raised = raised


class Raised(BaseException):
    """The operation raises in the user's program."""

    def __init__(self, error: Var, chains: bool = True) -> None:
        self.error = error
        self.chains = chains
        """Whether the exception being handled becomes its context."""
