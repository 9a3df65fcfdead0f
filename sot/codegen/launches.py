"""Give each group its C function and the arguments to call it with. Unused stores are dropped."""

from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

from sot.codegen import codegen, grouping
from sot.codegen.grouping import Group
from sot.codegen.loops import LOAD, NUMBER, Access, Memory, Store, Value
from sot.codegen.work import Launch, Work, touched
from sot.ir.plan import Plan


def fuse(plan: Plan, memory: Memory) -> list[Work]:
    needed = {*plan.bases, *plan.written()}
    work: list[Work] = []
    for step in reversed(grouping.schedule(plan, memory)):
        if item := _launch(step, needed, memory) if isinstance(step, Group) else step:
            needed.update(touched(item))
            work.append(item)
    return work[::-1]


def _joined(group: Group) -> tuple[list[Value], list[Store]]:
    """One body for all the loops, in which a load takes the value that was stored before it."""
    values: list[Value] = []
    known: dict[Any, int] = {}
    stores: dict[Access, Store] = {}
    for loop in group.loops:
        names: list[int] = []
        for value in loop.values:
            if value.text == LOAD and value.source in stores:
                names.append(stores[value.source].value)
                continue
            if value.args:
                value = Value(value.text, value.dtype, tuple([names[arg] for arg in value.args]))
            # Numbers that happen to be equal stay apart, so that the text does not depend on them.
            name = len(values) if value.text == NUMBER else known.setdefault(value, len(values))
            if name == len(values):
                values.append(value)
            names.append(name)
        for access, stored, adds in loop.stores:
            stores[access] = Store(access, names[stored], adds)
    return values, list(stores.values())


def _used(values: Sequence[Value], stores: Sequence[Store]) -> dict[int, int]:
    """New positions for the values that the stores need, in an order that their uses decide."""
    positions: dict[int, int] = {}

    def visit(index: int) -> None:
        if index not in positions:
            for arg in values[index].args:
                visit(arg)
            positions[index] = len(positions)

    for store in stores:
        visit(store.value)
    return positions


def _launch(group: Group, needed: Container[int], memory: Memory) -> Launch | None:
    values, stores = _joined(group)
    stores = [store for store in stores if store.access.buffer in needed]
    if not stores:
        return None
    positions = _used(values, stores)
    operands: dict[Access, int] = {}
    numbers: list[Any] = []
    body = []
    for index in positions:
        text, dtype, args, source = values[index]
        if text == LOAD:
            source = operands.setdefault(source, len(operands))
        elif text == NUMBER:
            numbers.append(source)
            source = len(numbers) - 1
        body.append(Value(text, dtype, tuple([positions[arg] for arg in args]), source))
    writes = tuple((operands.setdefault(a, len(operands)), positions[v], s) for a, v, s in stores)
    cuts = {1, group.row or 1, group.count}.union(*[access.cuts() for access in operands])
    sizes = [outer // inner for inner, outer in pairwise(sorted(cuts))]
    starts = sorted(cuts)[:-1]
    while len(sizes) < 2:
        sizes, starts = [*sizes, 1], [*starts, group.count]
    dtypes = [memory.buffers[access.buffer].dtype for access in operands]
    typed = list(zip(operands, dtypes, strict=True))
    kinds = tuple((dtype, min(a.stride_after(1), codegen.STRIDED)) for a, dtype in typed)
    adds = any(store.adds for store in stores)
    return Launch(
        code=codegen.function_body(codegen.Shape(kinds, tuple(body), writes)),
        buffers=[access.buffer for access in operands],
        offsets=[access.offset * dtype.itemsize for access, dtype in typed],
        sizes=sizes,
        strides=[a.stride_after(start) * dtype.itemsize for start in starts for a, dtype in typed],
        numbers=numbers,
        divisible=0 if adds else 1 if group.row else 2,
        written=[store.access.buffer for store in stores],
    )
