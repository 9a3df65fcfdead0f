"""The memory budget that all replays share, and the choice of what to evict."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sot import flags
from sot.drivers.driver import LoadedPlan
from sot.ir.plan import Plan
from sot.record.keys import Key

MOST_KEYS = 64
"""Replays for one region."""
SIGHTINGS_TO_EVICT = 16
"""Calls that a new key needs before it may replace a replay that none of that time used."""

clock = itertools.count()

Outputs = tuple[Any, ...] | None
Harness = Callable[[Callable[..., Outputs], Sequence[Any], tuple[Any, ...]], Outputs]
"""It takes a replay's `run`, the inputs, and the values that a general plan's domain gave."""


@dataclass(slots=True)
class Stored:
    replay: LoadedPlan
    run: Harness | None = None
    """What calls the replay, if it needs help."""
    source: tuple[Plan, list[bool]] | None = None
    """What the replay was loaded from, while the native runtime may still arrive."""
    sizes: tuple[Any, ...] = ()
    """If it is a general plan made exact: the values that it was made for."""
    used: int = field(default_factory=clock.__next__)


class Shelf(dict[Key, Stored]):
    """One cache's replays, by key. It counts towards the budget for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        name = id(self)
        shelves = _shelves  # module globals may be gone when the callback runs at exit
        shelves[name] = weakref.ref(self, lambda _: shelves.pop(name, None))


_shelves: dict[int, weakref.ref[Shelf]] = {}


def limit() -> int:
    return flags.SOT_REPLAY_MEMORY.get() << 20


def in_use() -> int:
    return _total([stored.replay for _, _, stored in _oldest_first()])


def _total(replays: list[LoadedPlan]) -> int:
    pools = {pool for replay in replays for pool in replay.pools}
    return sum(replay.nbytes for replay in replays) + sum(pool.nbytes for pool in pools)


def make_room(shelf: Shelf, nbytes: int, idle_since: int) -> bool:
    """Make room for one more replay, evicting only those unused since that tick of the clock."""
    if len(shelf) >= MOST_KEYS:
        _, key, stored = _oldest_first(shelf)[0]
        if stored.used > idle_since:
            return False
        shelf.pop(key, None)
    return free(nbytes, idle_since)


def free(nbytes: int, idle_since: int) -> bool:
    """Free this much of the budget, evicting only replays unused since that tick of the clock."""
    return _evict(limit() - nbytes, idle_since)


def enforce() -> None:
    """Evict the least recently used replays until the rest fit."""
    _evict(limit(), next(clock))


def _evict(allowed: int, idle_since: int) -> bool:
    everything = _oldest_first()
    excess = _total([stored.replay for _, _, stored in everything]) - allowed
    users = Counter(pool for _, _, stored in everything for pool in stored.replay.pools)
    victims = []
    for shelf, key, stored in everything:
        if excess <= 0 or stored.used > idle_since:
            break
        victims.append((shelf, key))
        users.subtract(pools := stored.replay.pools)
        excess -= stored.replay.nbytes + sum(pool.nbytes for pool in pools if not users[pool])
    if excess <= 0:
        for shelf, key in victims:
            shelf.pop(key, None)
    return excess <= 0


def _oldest_first(only: Shelf | None = None) -> list[tuple[Shelf, Key, Stored]]:
    # Each copy is one atomic step, so other threads and finalizers need no lock.
    shelves = [ref() for ref in _shelves.copy().values()] if only is None else [only]
    found = [(t, key, stored) for t in shelves if t for key, stored in dict.copy(t).items()]
    return sorted(found, key=lambda item: item[2].used)
