"""The binary formats of a code object's exception table and location table."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MORE = 0x40
_ENTRY_START = 0x80
_LONG_LOCATION = 14 << 3
_MAX_UNITS_PER_LOCATION = 8


class Protected(NamedTuple):
    """An entry of the exception table. Offsets are in bytes, and `end` is exclusive."""

    start: int
    end: int
    target: int
    depth: int
    push_offset: bool


class Location(NamedTuple):
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None


def read_exception_table(table: bytes) -> Iterator[Protected]:
    numbers = []
    number = 0
    for byte in table:
        number = number << 6 | byte & 0x3F
        if not byte & _MORE:
            numbers.append(number)
            number = 0
    for at in range(0, len(numbers), 4):
        start, size, target, packed = numbers[at : at + 4]
        yield Protected(2 * start, 2 * (start + size), 2 * target, packed >> 1, bool(packed & 1))


def write_exception_table(entries: Iterable[Protected]) -> bytes:
    table = bytearray()
    for start, end, target, depth, push_offset in entries:
        first = len(table)
        for number in (start // 2, (end - start) // 2, target // 2, depth << 1 | push_offset):
            table += _chained(_digits(number)[::-1])
        table[first] |= _ENTRY_START
    return bytes(table)


def write_location_table(first_line: int, spans: Iterable[tuple[int, Location]]) -> bytes:
    """Encode consecutive spans of code, each given by its size in bytes and its location."""
    table = bytearray()
    previous = first_line
    for size, (line, end_line, column, end_column) in spans:
        extent = (
            (end_line or line) - line,
            0 if column is None else column + 1,
            0 if end_column is None else end_column + 1,
        )
        encoded_extent = b"".join([_chained(_digits(number)) for number in extent])
        for units in range(size // 2, 0, -_MAX_UNITS_PER_LOCATION):
            table.append(_ENTRY_START | _LONG_LOCATION | min(units, _MAX_UNITS_PER_LOCATION) - 1)
            table += _chained(_digits(abs(line - previous) << 1 | (line < previous)))
            table += encoded_extent
            previous = line
    return bytes(table)


def _digits(number: int) -> list[int]:
    """Base 64, least significant first."""
    return [number >> shift & 0x3F for shift in range(0, number.bit_length() or 1, 6)]


def _chained(digits: list[int]) -> bytes:
    return bytes([digit | _MORE for digit in digits[:-1]] + digits[-1:])
