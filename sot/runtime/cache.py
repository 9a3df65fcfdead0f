"""The cache: for each function a set of points, and for each point a list of segments."""

import contextlib
import os
import weakref
from collections.abc import Hashable
from typing import Any, Self

from sot import backends, report
from sot.executor import Arrival, Exit, Shape
from sot.flags import Settings
from sot.runtime.segment import Segment
from sot.trace.history import History
from sot.trace.values import is_global

MOST_POINTS = 2048
_MOST_FUNCTIONS = 4096


class Point:
    """A place in the whole stack of frames at which a segment starts."""

    def __init__(self, shape: Shape, arrival: Arrival, exit: Exit | None = None) -> None:
        self.shape = shape
        self.arrival = arrival
        self.exit = exit
        """The first exit that led here. The point that starts a call has none."""
        self.segments: list[Segment] = []
        """Most recently hit first. The list is replaced, never changed, so threads need no lock."""
        self.handovers: list[Segment] = []
        """Segments that only hand the top frame to CPython."""
        self.history = History()
        self.traces = 0
        self.errors: set[Hashable] = set()
        """Where an operation has raised while tracing."""
        self.tracer: dict[int, object] = {}
        """A claim on tracing, under the id of the process, so that a fork does not inherit it."""

    def claim(self) -> bool:
        ticket = object()
        return self.tracer.setdefault(os.getpid(), ticket) is ticket

    def release(self) -> None:
        self.tracer.clear()


class Root:
    """The points of one function, called in one way under one set of flags."""

    __slots__ = ("backend", "is_shared", "keep", "maker", "points", "settings", "start")

    def __init__(
        self,
        shape: Shape,
        settings: Settings,
        backend: backends.Backend,
        keep: Any,
    ) -> None:
        self.settings = settings
        self.backend = backend
        self.keep = keep
        """What the ids in this root's key belong to."""
        self.maker, self.is_shared = 0, False
        """The id of the first entry that came here, and whether another has."""
        self.start = Point(shape, Arrival.CONTINUE)
        self.points: dict[tuple[Shape, Arrival], Point] = {}

    def point_after(self, exit: Exit, arrival: Arrival) -> Point:
        point = self.points.get((exit.shape, arrival))
        if point is None:
            point = Point(exit.shape, arrival, exit)
            if len(self.points) >= MOST_POINTS:
                point.traces = self.settings.cache_size
                return point
            point = self.points.setdefault((exit.shape, arrival), point)
        for path in exit.changing:
            point.history.expect_change(path)
        exit.targets[arrival] = point
        return point


Table = dict[Any, Root]

roots: Table = {}
"""What entries share."""


class OwnTable(Table):
    """The roots of an entry that has stopped sharing. They go when it does."""


_own_tables: weakref.WeakValueDictionary[int, OwnTable] = weakref.WeakValueDictionary()
_orphans: list[Hashable] = []
"""The keys of methods whose class is gone."""


def own_table() -> Table:
    table = OwnTable()
    _own_tables[id(table)] = table
    return table


def remember(table: Table, key: Hashable, root: Root, owner: type | None) -> Root:
    with contextlib.suppress(IndexError):  # Another thread may take the last one.
        while _orphans:
            roots.pop(_orphans.pop(), None)
    if len(table) >= _MOST_FUNCTIONS:
        for oldest in list(table)[: _MOST_FUNCTIONS // 4]:
            table.pop(oldest, None)
    if owner is not None and not is_global(owner):
        weakref.finalize(owner, _orphans.append, key)
    return table.setdefault(key, root)


def all_roots() -> list[Root]:
    return [root for table in (roots, *_own_tables.values()) for root in list(table.values())]


def forget_all() -> None:
    for table in (roots, *_own_tables.values()):
        table.clear()


class OpcodeExecutorCache:
    """The one cache of traced segments. Calling the class gives the same object every time."""

    _instance: Any = None

    def __new__(cls) -> Self:
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    def clear(self) -> None:
        """Forget every segment, and zero the counters."""
        forget_all()
        report.reset()

    @property
    def translate_count(self) -> int:
        """How many segments have been traced since the cache was cleared."""
        return report.counters.translations
