"""The memory budget that all replays share, and the choice of what to evict."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from sot import flags
from sot.drivers.driver import Replay
from sot.ir.plan import Plan

MOST_KEYS = 64
"""Replays for one region."""
SIGHTINGS_TO_EVICT = 16
"""Calls that a new key needs before it may replace a replay that none of that time used."""

clock = itertools.count()


@dataclass(slots=True)
class Entry:
    replay: Replay
    harness: Callable[[Replay, Sequence[Any]], tuple[Any, ...] | None] | None
    used: int
    plan: Plan | None
    """Kept while the native runtime may still arrive."""
    static: list[bool]


class Table(dict[Hashable, Entry]):
    """One region's replays, by key. It counts towards the budget for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        name = id(self)
        tables = _tables  # module globals may be gone when the callback runs at exit
        tables[name] = weakref.ref(self, lambda _: tables.pop(name, None))


_tables: dict[int, weakref.ref[Table]] = {}


def limit() -> int:
    return flags.SOT_REPLAY_MEMORY.get() << 20


def in_use() -> int:
    return _total([entry.replay for _, _, entry in _oldest_first()])


def _total(replays: list[Replay]) -> int:
    pools = {pool for replay in replays for pool in replay.pools}
    return sum(replay.nbytes for replay in replays) + sum(pool.nbytes for pool in pools)


def make_room(table: Table, nbytes: int, idle_since: int) -> bool:
    """Make room for one more replay, evicting only those unused since that tick of the clock."""
    if len(table) >= MOST_KEYS:
        _, key, entry = _oldest_first(table)[0]
        if entry.used > idle_since:
            return False
        table.pop(key, None)
    return free(nbytes, idle_since)


def free(nbytes: int, idle_since: int) -> bool:
    """Free this much of the budget, evicting only replays unused since that tick of the clock."""
    return _evict(limit() - nbytes, idle_since)


def enforce() -> None:
    """Evict the least recently used replays until the rest fit."""
    _evict(limit(), next(clock))


def _evict(allowed: int, idle_since: int) -> bool:
    entries = _oldest_first()
    excess = _total([entry.replay for _, _, entry in entries]) - allowed
    users = Counter(pool for _, _, entry in entries for pool in entry.replay.pools)
    victims = []
    for table, key, entry in entries:
        if excess <= 0 or entry.used > idle_since:
            break
        victims.append((table, key))
        users.subtract(pools := entry.replay.pools)
        excess -= entry.replay.nbytes + sum(pool.nbytes for pool in pools if not users[pool])
    if excess <= 0:
        for table, key in victims:
            table.pop(key, None)
    return excess <= 0


def _oldest_first(only: Table | None = None) -> list[tuple[Table, Hashable, Entry]]:
    # Each copy is one atomic step, so other threads and finalizers need no lock.
    tables = [ref() for ref in _tables.copy().values()] if only is None else [only]
    found = [(t, key, entry) for t in tables if t for key, entry in dict.copy(t).items()]
    return sorted(found, key=lambda item: item[2].used)
