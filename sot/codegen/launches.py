"""Give each group its C function and the arguments to call it with. Unused stores are dropped."""

from collections.abc import Container
from functools import lru_cache
from itertools import count, pairwise

from sot.codegen import grouping, printer
from sot.codegen.grouping import Group
from sot.codegen.loops import Access, LoopBody, Memory, Store, Value
from sot.codegen.work import Launch, Work, touched
from sot.ir.plan import Plan
from sot.ir.sizes import hint, known, require

_Parts = tuple[tuple[LoopBody, tuple[int, ...]], ...]
"""Each loop's body, and where its operands are among the group's."""


def fuse(plan: Plan, memory: Memory) -> list[Work]:
    needed = {*plan.bases, *plan.written()}
    work: list[Work] = []
    for step in reversed(grouping.schedule(plan, memory)):
        if item := _launch(step, needed, memory) if isinstance(step, Group) else step:
            needed.update(touched(item))
            work.append(item)
    return work[::-1]


def _joined(parts: _Parts) -> LoopBody:
    """One body for all the loops, in which a load takes the value that was stored before it."""
    values: dict[Value, int] = {}
    stores: dict[int, Store] = {}
    numbers = count()  # Those that happen to be equal stay apart, so that no body depends on them.
    for body, operands in parts:
        names: list[int] = []
        for op, dtype, args, source, literal in body.values:
            if op == "load" and (source := operands[source]) in stores:
                names.append(stores[source].value)
                continue
            source = next(numbers) if op == "number" else source
            value = Value(op, dtype, tuple(names[arg] for arg in args), source, literal)
            names.append(values.setdefault(value, len(values)))
        for operand, stored, adds in body.stores:
            stores[operands[operand]] = Store(operands[operand], names[stored], adds)
    return LoopBody(tuple(values), tuple(stores.values()))


@lru_cache(maxsize=4096)
def _shared_body(parts: _Parts, needed: tuple[bool, ...]) -> tuple[LoopBody, list[int], list[int]]:
    """What the needed stores depend on, and which of the group's operands and numbers it takes."""
    values, joined_stores = _joined(parts)
    stores = [store for store in joined_stores if needed[store.operand]]
    used = {store.value for store in stores}
    for index in reversed(range(len(values))):
        if index in used:
            used.update(values[index].args)
    names = {index: name for name, index in enumerate(sorted(used))}
    sources: dict[str, dict[int, int]] = {"load": {}, "number": {}}
    kept = []
    for op, dtype, args, source, literal in (values[index] for index in names):
        if op in sources:
            source = sources[op].setdefault(source, len(sources[op]))
        kept.append(Value(op, dtype, tuple(names[arg] for arg in args), source, literal))
    operands, numbers = sources.values()
    stores = [Store(operands.setdefault(k, len(operands)), names[v], adds) for k, v, adds in stores]
    return LoopBody(tuple(kept), tuple(stores)), list(operands), list(numbers)


def _launch(group: Group, needed: Container[int], memory: Memory) -> Launch | None:
    places: dict[Access, int] = {}
    parts = tuple(
        (loop.body, tuple([places.setdefault(access, len(places)) for access in loop.operands]))
        for loop in group.loops
    )
    body, taken, numbered = _shared_body(parts, tuple([a.buffer in needed for a in places]))
    if not body.stores:
        return None
    accesses, numbers = list(places), [number for loop in group.loops for number in loop.numbers]
    operands = [accesses[at] for at in taken]
    cuts = {1, group.count, 1 if group.row is None else group.row}
    bounds = sorted(cuts.union(*[access.cuts() for access in operands]), key=hint)
    bounds += [group.count] * (3 - len(bounds))
    typed = [(access, memory.buffers[access.buffer].dtype) for access in operands]
    adds = any(store.adds for store in body.stores)
    return Launch(
        code=printer.function_body(body, tuple([(dtype, _gait(a)) for a, dtype in typed])),
        buffers=[access.buffer for access in operands],
        offsets=[access.offset * dtype.itemsize for access, dtype in typed],
        sizes=[outer // inner for inner, outer in pairwise(bounds)],
        strides=[a.stride_after(at) * dtype.itemsize for at in bounds[:-1] for a, dtype in typed],
        numbers=[numbers[at] for at in numbered],
        divisible=0 if adds else 2 if group.row is None else 1,
        written=[operands[store.operand].buffer for store in body.stores],
    )


def _gait(access: Access) -> printer.Gait:
    step = access.step
    return "dense" if known(step == 1) else "fixed" if require(step == 0) else "strided"
