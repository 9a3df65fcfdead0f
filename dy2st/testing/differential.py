"""Run a callable eagerly and wrapped, side by side, and fail at the first difference."""

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import sot
from dy2st.api import to_static
from dy2st.testing.cells import failure, report_uncompiled, traced_in_vain
from dy2st.testing.compare import Comparison
from dy2st.testing.gradients import gradient_difference
from dy2st.testing.outcome import Arguments, Outcome, observe
from dy2st.wrappers import unwrap
from sot.report import Stats

Errors = type[BaseException] | tuple[type[BaseException], ...]

_TRACING_COUNTERS = ("translations", "hits", "graphs", "compiled", "breaks", "fallbacks")
_MOST_FRESH_ROUNDS, _MOST_ROUNDS = 5, 8
"""Tracing, recording, splitting and a backward pass can each take a round."""


def assert_same_as_eager(
    target: Callable[..., Any],
    inputs: Iterable[Any],
    *,
    raises: Errors | None = None,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    final_tier: bool = True,
    **options: Any,
) -> Stats:
    """Call `target` on each input, eagerly and wrapped, and return `sot.stats()`.

    An input is one argument, a tuple of them, or `Arguments`. Each side has its own deep copy of
    the target and the inputs; globals and closures are shared. `raises` names what eager is
    expected to raise. With `final_tier`, the calls are repeated until all have run in the final
    tier; the counters of tracing leave those repeats out. `options` go to `to_static`.
    """
    __tracebackhide__ = True
    calls = list(map(_as_arguments, inputs))
    if not calls:
        raise ValueError("assert_same_as_eager() needs inputs. For no arguments, pass [()] * 3.")
    new_round = partial(_Round, target, calls, Comparison(rtol, atol), options)
    uses_before = _cache_uses()
    with sot.tiering_guard(False) if final_tier else nullcontext():
        first = new_round()
        _require_expected_errors(first.compare(), raises)
        once = sot.stats()
        if final_tier:
            _repeat(first, new_round)
    if _cache_uses() == uses_before or traced_in_vain():
        report_uncompiled()
    return replace(sot.stats(), **{name: getattr(once, name) for name in _TRACING_COUNTERS})


def _as_arguments(given: Any) -> Arguments:
    if isinstance(given, Arguments):
        return given
    return Arguments(*given) if type(given) is tuple else Arguments(given)


class _Round:
    """Each side's own copy of the target and the inputs."""

    def __init__(
        self,
        target: Callable[..., Any],
        calls: list[Arguments],
        comparison: Comparison,
        options: dict[str, Any],
    ) -> None:
        self._eager, self._eager_calls = copy.deepcopy((target, calls))
        self._subject, self._static_calls = copy.deepcopy((target, calls))
        self._static = to_static(self._subject, **options)
        self._comparison = comparison

    def compare(self, label: str = "") -> list[Outcome]:
        """Make every call on both sides, and return eager's outcomes."""
        __tracebackhide__ = True
        outcomes, count = [], len(self._eager_calls)
        for index in range(count):
            with sot.enable_to_static_guard(False):
                want = observe(self._eager, self._eager_calls[index], seed=index)
            got = observe(self._static, self._static_calls[index], seed=index)
            got.target, want.target = unwrap(self._subject)[0], unwrap(self._eager)[0]
            found = got.difference(want, self._comparison.afresh())
            found = found or gradient_difference(got, want, self._comparison.afresh())
            if found:
                raise failure(f"{label}call {index + 1} of {count}: {found}") from got.error
            outcomes.append((got, want))
        together = self._comparison.afresh()
        for index, (got, want) in enumerate(outcomes):
            if found := together.difference(got.result, want.result, f"result {index + 1}"):
                raise failure(f"{label}after the last call: {found}")
        return [want for _, want in outcomes]


def _repeat(first: _Round, new_round: Callable[[], _Round]) -> None:
    """Go through the calls again, until a round has had nothing left to trace or to build."""
    __tracebackhide__ = True
    rounds, retraces = [first], 0  # Replays are dropped with their parameters, so all are kept.
    for number in range(2, _MOST_ROUNDS + 1):
        before = sot.stats()
        # New copies bring the same states again, but some objects are known by their identity.
        rounds.append(rounds[-1] if retraces or number > _MOST_FRESH_ROUNDS else new_round())
        rounds[-1].compare(f"round {number}, ")
        after = sot.stats()
        retraces += after.translations > before.translations
        if _work(after) == _work(before) or retraces > 1:
            return


def _work(stats: Stats) -> tuple[int, ...]:
    return stats.translations, stats.compiled, stats.recordings, stats.fused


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
