"""Every fact about torch's functions and operators. All of it is data."""

from functools import cache

from sot.private_torch import Operator


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@cache
def operator_name(op: Operator) -> str:
    return op.__name__.partition(".")[0]
