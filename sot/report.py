"""Counters, and the record of every break, fallback and refused capture."""

import logging
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple

logger = logging.getLogger("sot")

Kind = Literal["break", "fallback", "fault", "small", "retrace", "refusal"]
_HEADINGS: dict[Kind, tuple[str, int]] = {
    "break": ("Graph break", logging.INFO),
    "fallback": ("Fallback", logging.INFO),
    "fault": ("Fault in dy2st, please report it", logging.WARNING),
    "small": ("Small graph", logging.INFO),
    "retrace": ("Retrace", logging.INFO),
    "refusal": ("No replay", logging.INFO),
}
_MOST_RECORDS = 10_000


class Place(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Record(NamedTuple):
    """Why something ran slower than it might have. `code` is stable, `reason` is prose."""

    kind: Kind
    code: str
    reason: str
    place: Place | None = None

    def __str__(self) -> str:
        text = f"{_HEADINGS[self.kind][0]} [{self.code}]: {self.reason}"
        return text if self.place is None else f"{self.place}\n{text}"


class StrictModeError(RuntimeError):
    """A fallback, or a fault of the tracer's own, happened under STRICT_MODE."""


@dataclass(slots=True)
class Stats:
    """What has happened since the cache was last cleared."""

    translations: int = 0
    """Segments traced."""
    hits: int = 0
    """Lookups that a cached segment served."""
    graphs: int = 0
    """Traced subgraphs that reach MIN_GRAPH_SIZE."""
    compiled: int = 0
    """Those of them that a backend has built, which happens on their first hit."""
    breaks: int = 0
    """Traced segments that end in a break."""
    fallbacks: int = 0
    """Decisions to hand a frame to CPython."""
    replays: int = 0
    """Runs of a captured CUDA graph or host graph."""
    recordings: int = 0
    """Calls of a graph that were watched, to make a replay."""
    general: int = 0
    """General plans made, each of which serves many sizes."""
    fused: int = 0
    """Plans whose kernels have been replaced by fused code."""
    records: list[Record] = field(default_factory=list)
    """The reasons, oldest first, each once."""


counters = Stats()
_noted: set[Record] = set()


def note(kind: Kind, code: str, reason: str, place: Place | None = None) -> Record:
    """Keep and log a record, unless the same one is there already."""
    record = Record(kind, code, reason, place)
    if record not in _noted and len(_noted) < _MOST_RECORDS:
        _noted.add(record)
        counters.records.append(record)
        logger.log(_HEADINGS[kind][1], "%s", record)
    return record


def stats() -> Stats:
    """Return a snapshot of the counters and records."""
    return replace(counters, records=list(counters.records))


def reset(earlier: Stats | None = None) -> None:
    """Go back to zero, or to an earlier snapshot."""
    blank = earlier or Stats()
    for counter in fields(Stats):
        setattr(counters, counter.name, getattr(blank, counter.name))
    _noted.clear()
    _noted.update(counters.records)
