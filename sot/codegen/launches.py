"""Give each group one body and the arguments to run it with. Unused stores are dropped."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, pairwise

import torch

from sot.codegen import grouping, printer
from sot.codegen.grouping import Group
from sot.codegen.loops import Access, LoopBody, Memory, Store, Value
from sot.codegen.work import Launch, Product, Work, touched
from sot.ir.plan import Plan, Slot
from sot.ir.sizes import Size, dense_count, hint, known, require

_Parts = tuple[tuple[LoopBody, tuple[int, ...]], ...]
"""Each loop's body, and where its operands are among the group's."""
_HOST = torch.device("cpu")


@dataclass(slots=True, eq=False)
class Nest:
    """A group as one nest of loops, for a printer of any language."""

    group: Group
    body: LoopBody
    operands: list[Access]
    numbers: list[Size | float | Slot]
    bounds: list[Size]
    """The elements inside each level of loops, from 1 to all. There are two levels or more."""
    gaits: tuple[tuple[torch.dtype, printer.Gait], ...]

    @property
    def sizes(self) -> list[Size]:
        return [outer // inner for inner, outer in pairwise(self.bounds)]

    @property
    def stored(self) -> list[Access]:
        return [self.operands[store.operand] for store in self.body.stores]

    def origins(self, access: Access, storing: bool = False) -> list[int]:
        """The positions of the plan's kernels that take this operand, or of those that store it."""
        return [
            loop.origin
            for loop in self.group.loops
            if access
            in ([loop.operands[s.operand] for s in loop.body.stores] if storing else loop.operands)
        ]


def nests(
    plan: Plan, memory: Memory, device: torch.device, barred: Container[int] = ()
) -> list[Work | Nest]:
    needed = {*plan.bases, *plan.written()}
    work: list[Work | Nest] = []
    for step in reversed(grouping.schedule(plan, memory, device, barred)):
        if not isinstance(step, Group):
            needed.update(touched(step))
            work.append(step)
        elif nest := _nest(step, needed, memory):
            needed.update(access.buffer for access in nest.operands)
            work.append(nest)
    return work[::-1]


def fuse(plan: Plan, memory: Memory) -> list[Work]:
    """The work of a host replay."""
    items = nests(plan, memory, _HOST)
    work: list[Work] = []
    needed = set(plan.bases)
    while items:
        item = items.pop()
        if isinstance(item, Nest):
            if items and isinstance(items[-1], Product):
                item = _follow(items[-1], item, needed, memory)
            item = _launch(item)
        needed.update(touched(item))
        work.append(item)
    return work[::-1]


def _follow(product: Product, nest: Nest, needed: Container[int], memory: Memory) -> Nest:
    """Let a product run the loop after it, if that takes the result element by element."""
    result, (*outer, columns, _) = product.buffers[0], product.sizes
    whole = Access(result, 0, ((nest.group.count, 1),))
    if [access for access in nest.operands if access.buffer == result] != [whole]:
        return nest
    if memory.buffers[result].dtype != torch.float32 or nest.group.row is not None:
        return nest
    if (count := dense_count([*outer, columns], [*product.strides[:3], 1])) is None:
        return nest
    written = {access.buffer for access in nest.stored}
    if not known(count == nest.group.count) or any(store.adds for store in nest.body.stores):
        return nest
    if any(memory.buffers[b].input is not None or b in product.buffers[1:] for b in written):
        return nest
    cuts = sorted({*nest.bounds[1:]} - {columns}, key=hint)
    if not cuts or known(columns == 1) or not all(known(cut % columns == 0) for cut in cuts):
        return nest
    product.lead = nest.operands.index(whole)
    product.is_needed = result in needed or result in written
    return replace(nest, bounds=[1, columns, *cuts])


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
            if op in ("number", "gather"):
                source = next(numbers) if op == "number" else operands[source]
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
    operands: dict[int, int] = {}
    numbers: dict[int, int] = {}
    sources = {"load": operands, "gather": operands, "number": numbers}
    kept = []
    for op, dtype, args, source, literal in (values[index] for index in names):
        if op in sources:
            source = sources[op].setdefault(source, len(sources[op]))
        kept.append(Value(op, dtype, tuple(names[arg] for arg in args), source, literal))
    stores = [Store(operands.setdefault(k, len(operands)), names[v], adds) for k, v, adds in stores]
    return LoopBody(tuple(kept), tuple(stores)), list(operands), list(numbers)


def _nest(group: Group, needed: Container[int], memory: Memory) -> Nest | None:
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
    gaits = tuple([(memory.buffers[access.buffer].dtype, _gait(access)) for access in operands])
    return Nest(group, body, operands, [numbers[at] for at in numbered], bounds, gaits)


def _launch(nest: Nest) -> Launch:
    typed = [(a, dtype.itemsize) for a, (dtype, _) in zip(nest.operands, nest.gaits, strict=True)]
    adds = any(store.adds for store in nest.body.stores)
    return Launch(
        code=printer.function_body(nest.body, nest.gaits),
        buffers=[access.buffer for access in nest.operands],
        offsets=[access.offset * width for access, width in typed],
        sizes=nest.sizes,
        strides=[a.stride_after(at) * width for at in nest.bounds[:-1] for a, width in typed],
        numbers=nest.numbers,
        divisible=0 if adds else 2 if nest.group.row is None else 1,
        written=[access.buffer for access in nest.stored],
    )


def _gait(access: Access) -> printer.Gait:
    step = access.step
    return "dense" if known(step == 1) else "fixed" if require(step == 0) else "strided"
