"""Run calls again without their kernels, so that autograd sees them but nothing is computed."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sot.private_torch import Interceptor, Operator
from sot.refusals import Refused
from sot.trees import leaves, map_leaves


@dataclass(frozen=True, slots=True)
class Operand:
    """In a script, a result that is one of the call's own flattened arguments."""

    position: int


class DryRun(Interceptor):
    """Answers each call of a script, in order, with its result.

    Other calls are real. If there is `passed`, they must be of its operators.
    """

    def __init__(
        self, script: Sequence[tuple[Operator, Any]], passed: Container[Operator] | None = None
    ) -> None:
        self._script, self._passed = list(reversed(script)), passed

    @property
    def is_finished(self) -> bool:
        return not self._script

    def expects(self, op: Operator) -> bool:
        return bool(self._script) and op is self._script[-1][0]

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.expects(op):
            if self._passed is None or op in self._passed or op.is_view:
                return op(*args, **kwargs)
            raise Refused("gradient", f"{op} came in a dry run, but not in the recording")

        def answer(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return leaves([args, list(kwargs.values())])[leaf.position]
            return self.realise(leaf)

        return map_leaves(answer, self._script.pop()[1])

    def realise(self, result: Any) -> Any:
        """What to give for one of the script's results."""
        return result.detach() if isinstance(result, Tensor) else result
