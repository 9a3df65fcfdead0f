"""Run a callable eagerly and wrapped, side by side, and fail at the first difference."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import sot
from dy2st.api import to_static
from dy2st.testing.cells import failure, report_uncompiled, traced_in_vain
from dy2st.testing.compare import Comparison
from dy2st.testing.gradients import gradient_difference
from dy2st.testing.outcome import Outcome, observe
from dy2st.wrappers import unwrap
from sot.report import Stats

Errors = type[BaseException] | tuple[type[BaseException], ...]


def assert_same_as_eager(
    target: Callable[..., Any],
    inputs: Iterable[Any],
    *,
    raises: Errors | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    **options: Any,
) -> Stats:
    """Call `target` on each input, eagerly and wrapped, and return `sot.stats()`.

    An input is one argument, or a tuple of them. Each side has its own deep copy of the target
    and the inputs; globals and closures are shared. `raises` names what eager is expected to
    raise. `options` go to `to_static`.
    """
    __tracebackhide__ = True
    calls = [each if type(each) is tuple else (each,) for each in inputs]
    if not calls:
        raise ValueError("assert_same_as_eager() needs inputs. For no arguments, pass [()] * 3.")
    eager, eager_calls = copy.deepcopy((target, calls))
    subject, static_calls = copy.deepcopy((target, calls))
    static = to_static(subject, **options)
    uses_before = _cache_uses()
    outcomes = []
    for index in range(len(calls)):
        with sot.enable_to_static_guard(False):
            want = observe(eager, eager_calls[index], seed=index)
        got = observe(static, static_calls[index], seed=index)
        got.target, want.target = unwrap(subject)[0], unwrap(eager)[0]
        found = got.difference(want, Comparison(rtol, atol))
        found = found or gradient_difference(got, want, Comparison(rtol, atol))
        if found:
            raise failure(f"call {index + 1} of {len(calls)}: {found}") from got.error
        outcomes.append((got, want))
    together = Comparison(rtol, atol)
    for index, (got, want) in enumerate(outcomes):
        if found := together.difference(got.result, want.result, f"result {index + 1}"):
            raise failure(f"after the last call: {found}")
    _require_expected_errors([want for _, want in outcomes], raises)
    if _cache_uses() == uses_before or traced_in_vain():
        report_uncompiled()
    return sot.stats()


def _cache_uses() -> int:
    """In AST mode the call that traces runs its graph too, which is no hit."""
    stats = sot.stats()
    return stats.hits + stats.compiled


def _require_expected_errors(outcomes: list[Outcome], raises: Errors | None) -> None:
    """Both sides agree on a typo in the test, too."""
    __tracebackhide__ = True
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if raises is None and len(errors) < len(outcomes):
        return
    for error in errors:
        if not isinstance(error, raises or ()):
            message = f"eager raised {error!r}. If that is intended, name its type in `raises`."
            raise failure(message) from error
    if raises and not errors:
        raise failure(f"no call raised {raises!r}.")
