"""The base class of tests that run on the matrix."""

import copy
import unittest
from collections.abc import Callable, Iterable
from typing import Any

import sot
from dy2st.api import to_static
from dy2st.testing.compare import Comparison
from dy2st.testing.matrix import Dy2StTestMeta, ToStaticMode, cell, cell_name, mode_of
from dy2st.testing.outcome import Outcome, observe
from dy2st.wrappers import unwrap
from sot.report import Stats


class Dy2StTestBase(unittest.TestCase, metaclass=Dy2StTestMeta):
    """A test case whose tests, with their `setUp` and `tearDown`, run once in each cell."""

    @property
    def mode(self) -> ToStaticMode:
        """The mode of the running cell."""
        return mode_of(getattr(self, self._testMethodName, None))

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        with cell(self.mode):
            return super().run(result)

    def debug(self) -> None:
        with cell(self.mode):
            super().debug()

    def assert_same_as_eager(
        self,
        target: Callable[..., Any],
        inputs: Iterable[Any],
        *,
        rtol: float = 1e-4,
        atol: float = 1e-5,
        **options: Any,
    ) -> Stats:
        """Call `target` on each input, eagerly and wrapped, and fail at the first difference.

        An input is one argument, or a tuple of them. Each side has its own deep copy of the
        target and the inputs; globals and closures are shared. `options` go to `to_static`.
        """
        __tracebackhide__ = True
        calls = [each if type(each) is tuple else (each,) for each in inputs]
        eager, eager_calls = copy.deepcopy((target, calls))
        subject, static_calls = copy.deepcopy((target, calls))
        static = to_static(subject, **options)
        hits_before = sot.stats().hits
        outcomes = []
        for index in range(len(calls)):
            with sot.enable_to_static_guard(False):
                want = observe(eager, eager_calls[index], seed=index)
            got = observe(static, static_calls[index], seed=index)
            outcomes.append((got, want))
            compare, where = Comparison(rtol, atol), f"call {index + 1} of {len(calls)}"
            self._require(where, got.difference(want, compare), got)
            state = compare.difference(unwrap(subject)[0], unwrap(eager)[0], "target")
            self._require(where, state, got)
        for index, (got, want) in enumerate(outcomes):
            later = Comparison(rtol, atol).difference(got.result, want.result, "result")
            self._require(f"call {index + 1}, changed by a later call", later, got)
        return self._require_hits(hits_before)

    def _require(self, where: str, difference: str | None, got: Outcome) -> None:
        __tracebackhide__ = True
        if difference is not None:
            message = f"[{cell_name(self.mode)}] {where}: {difference}"
            raise self.failureException(message) from got.error

    def _require_hits(self, before: int) -> Stats:
        __tracebackhide__ = True
        stats = sot.stats()
        small = any(record.kind == "small" for record in stats.records)
        if stats.hits == before and not (small and self.mode is ToStaticMode.SOT_MGS10):
            self.fail(
                f"[{cell_name(self.mode)}] no cached segment was hit, so only eager code was "
                "compared. Add an input that can reuse an earlier trace."
                + "".join(f"\n{record}" for record in stats.records)
            )
        return stats
