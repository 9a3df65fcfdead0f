"""Whether a function gains from being traced. One that does not runs as it is, for a while.

A function whose graphs nearly all replay is taken to gain. For any other, calls take turns between
the two ways until the difference is clear. The measured calls include guards, breaks and misses.
"""

import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

from sot.flags import SOT_TRACING
from sot.report import Place, counters, note

FIRST_REVIEW = 12
"""Calls until then. Later reviews come ever more rarely."""
_SAMPLES = 4
"""Traced calls that a review watches before it times any in eager."""
_REPLAYS_PER_STRAY, _MOST_STRAYS = 3, 2
"""A stray is a hit that does not replay, as at a loop's two ends. More can undo the gain."""
_LEAST_STAKE = 0.1
"""Seconds that the function must have run for in all, for a trial to be worth its eager calls."""
_FEWEST_TURNS, _MOST_TURNS = 4, 32
_FIRST_REST, _LONGEST_PAUSE = 64, 1 << 16
_RESTS_PER_CHANCE = 32
"""After a rest, the function runs traced for one call in this many of it, to get hot."""


class Ledger:
    """Threads may share one. They can only spoil a measurement, and never a result."""

    def __init__(self, place: Place | None) -> None:
        self.calm: float = FIRST_REVIEW
        """How many more calls run traced without passing through `call`."""
        self.trial: tuple[list[float], list[float]] = [], []
        """The seconds of the traced and of the eager calls that were last compared."""
        self.poor_points = self.raises = 0
        self.rests_until = 0.0
        """These three are the books of `allowance`."""
        self._place = place
        self._calls = FIRST_REVIEW
        self._rest = self._chance = 0
        self._begin()

    @property
    def calls(self) -> int:
        """About how many calls the function has had, or 0 if they are not being counted."""
        return 0 if self.calm == math.inf else max(self._calls - max(int(self.calm), 0), 0)

    def _begin(self) -> None:
        self._traced: list[float] = []
        self._eager: list[float] = []
        """The logarithms of calls' seconds."""
        self._replays_all, self._has_invested, self._turn = True, False, 0

    def wake(self) -> None:
        """End a rest, whose verdict was on an earlier tier."""
        self._rest = self.rests_until = 0

    def call(self, traced: Callable[[], Any], eager: Callable[[], Any]) -> Any:
        if not SOT_TRACING.get():  # The last verdict stands.
            if self._rest > 0 or self.rests_until:
                return eager()
            self.calm = FIRST_REVIEW
            self._calls += FIRST_REVIEW + 1
            return traced()
        self._calls += 1
        if self.rests_until and perf_counter() < self.rests_until:
            return eager()
        if self._rest > 0:
            self._rest -= 1
            self.calm = 0 if self._rest else self._chance
            return eager()
        self._turn += 1
        # An order without a period cannot fall in step with the inputs.
        if self._turn > _SAMPLES and self._turn.bit_count() % 2:
            start, result = perf_counter(), eager()
            self._eager.append(_log_since(start))
        else:
            invested, hits, replays = _investments(), counters.hits, counters.replays
            start, result = perf_counter(), traced()
            if _investments() == invested:
                self._traced.append(_log_since(start))
            else:  # The cache has judged that, and the function may be about to gain by it.
                self._has_invested = True
            replays = counters.replays - replays
            strays = counters.hits - hits - replays
            self._replays_all &= strays <= min(replays // _REPLAYS_PER_STRAY, _MOST_STRAYS)
        if self._turn >= _SAMPLES:
            self._review()
        return result

    def _review(self) -> None:
        traced, eager = self._traced.copy(), self._eager.copy()
        stake = self._calls * math.exp(statistics.fmean(traced)) if traced else 0
        if self._turn == _SAMPLES and (self._replays_all or stake < _LEAST_STAKE):
            return self._carry_on()
        is_over = self._turn >= 2 * _MOST_TURNS
        if min(len(traced), len(eager)) < _FEWEST_TURNS:
            return self._carry_on() if is_over else None
        self.trial = list(map(math.exp, traced)), list(map(math.exp, eager))
        loss = statistics.fmean(traced) - statistics.fmean(eager)
        doubt = math.sqrt(sum(statistics.variance(times) / len(times) for times in (traced, eager)))
        if loss + doubt < 0:
            self._carry_on()
        elif loss > 2 * doubt or is_over and not self._has_invested:
            self._give_up()  # eager cannot be slower than eager, so a doubt counts for it
        elif is_over:
            self._begin()

    def _carry_on(self) -> None:
        self.calm = pause = min(3 * self._calls, _LONGEST_PAUSE)
        self._calls += pause
        self._begin()

    def _give_up(self) -> None:
        self._rest = min(max(_FIRST_REST, 3 * self._calls), _LONGEST_PAUSE)
        self._chance = self._rest // _RESTS_PER_CHANCE
        self._begin()
        reason = "traced calls were no faster than eager ones, so it runs eagerly for a while"
        note("small", "slower", reason, self._place)


def _investments() -> int:
    return counters.translations + counters.compiled + counters.recordings + counters.fused


def _log_since(start: float) -> float:
    return math.log(max(perf_counter() - start, 1e-9))
