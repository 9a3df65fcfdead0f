"""The journal entries that write outer objects, and those of them that outlast a failed graph."""

from collections.abc import Iterator

from sot.trace.symbols import START, Symbol, symbols_in


class Journal:
    """Every operation asks it questions, so none of its methods goes through all the entries."""

    def __init__(self) -> None:
        self._entries: dict[Symbol, None] = {}
        self._late: set[Symbol] = set()
        self._unsettled: set[Symbol] = set()
        """What was added or removed since `settle`."""

    def __iter__(self) -> Iterator[Symbol]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, entry: Symbol) -> None:
        self._entries[entry] = None
        self._unsettled.add(entry)
        if any(symbol.stage != START for symbol in symbols_in(entry.args)):
            self._late.add(entry)

    def remove(self, entry: Symbol) -> None:
        del self._entries[entry]
        self._late.discard(entry)
        self._unsettled ^= {entry}

    @property
    def needs_graph(self) -> bool:
        """Whether an entry uses something that the segment makes."""
        return bool(self._late)

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def settle(self, copy: set[Symbol]) -> None:
        """Bring a copy of the entries, which only this method changes, up to date."""
        copy ^= self._unsettled
        self._unsettled.clear()
