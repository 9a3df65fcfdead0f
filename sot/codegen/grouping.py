"""Decide which loops run as one, and in what order those groups and the other kernels run.

A group stays open until something depends on it. Open groups are independent of each other, so a
new loop may join any of them, and what cannot join closes the groups that it depends on.
"""

from dataclasses import dataclass
from itertools import pairwise

from sot.codegen import lowering
from sot.codegen.loops import Access, Loop, Memory
from sot.codegen.work import Move, Product
from sot.ir.plan import Kernel, Plan

_MOST_VALUES = 48
"""Larger groups spill registers, take longer to compile, and recur less often."""
_MOST_ELEMENTS_WAITING = 64 << 10
"""A group that waits keeps its operands alive."""


@dataclass(slots=True, eq=False)
class Group:
    count: int
    row: int
    loops: list[Loop]
    cuts: set[int]
    touched: dict[int, Access | None]
    """Each buffer's one access. None: there are several, or one that spans rows."""
    written: set[int]
    size: int

    @classmethod
    def of(cls, loop: Loop) -> "Group | None":
        """None, if an element would depend on what another one writes, or a row is not straight."""
        group = cls(loop.count, loop.row, [loop], set(), {}, set(), len(loop.values))
        for access in (*loop.loads(), *(store.access for store in loop.stores)):
            group.cuts |= access.cuts()
            if group.touched.setdefault(access.buffer, access) != access:
                group.touched[access.buffer] = None
        for access, _, adds in loop.stores:
            if group.touched[access.buffer] is None:
                return None
            group.written.add(access.buffer)
            if adds:
                group.touched[access.buffer] = None
        return group if _nest(group.cuts, group.row) else None

    def followed_by(self, later: "Group") -> "Group | None":
        row, cuts, size = self.row or later.row, self.cuts | later.cuts, self.size + later.size
        if self.count != later.count or later.row not in (0, row) or size > _MOST_VALUES:
            return None
        touched, written = self.touched | later.touched, self.written | later.written
        for buffer in self.touched.keys() & later.touched.keys():
            if self.touched[buffer] is None or self.touched[buffer] != later.touched[buffer]:
                if buffer in written:
                    return None
                touched[buffer] = None
        if not _nest(cuts, row):
            return None
        return Group(self.count, row, self.loops + later.loops, cuts, touched, written, size)


def _nest(cuts: set[int], row: int) -> bool:
    """Whether one nest of loops, with the row innermost, has all these boundaries."""
    chain = sorted(cuts | {row} if row else cuts)
    return (not row or chain[0] == row) and all(b % a == 0 for a, b in pairwise(chain))


Step = Kernel | Group | Product | Move


def schedule(plan: Plan, memory: Memory) -> list[Step]:
    scheduler = _Scheduler(plan.written())
    for kernel in plan.kernels:
        steps = [Group.of(p) if isinstance(p, Loop) else p for p in lowering.lower(kernel, memory)]
        for step in steps if steps and all(steps) else [kernel]:
            if isinstance(step, Group):
                scheduler.add_group(step)
            elif isinstance(step, Kernel):
                reads, writes = step.operands(), step.writes
                scheduler.add_call(step, [v.buffer for v in reads], {v.buffer for v in writes})
            elif step is not None:
                scheduler.add_call(step, step.buffers, {step.buffers[0]})
    return scheduler.finish()


class _Scheduler:
    def __init__(self, outer: set[int]) -> None:
        self._outer = outer
        self._steps: list[Step] = []
        # Dictionaries serve as ordered sets, so that equal plans give equal code.
        self._open: dict[Group, None] = {}
        self._urgent: dict[Group, None] = {}
        self._users: dict[int, dict[Group, None]] = {}

    def add_call(self, call: Step, buffers: list[int], written: set[int]) -> None:
        """A call may raise, and the caller must then see every earlier write and no later one."""
        for group in self._urgent | self._related(buffers, written):
            self._close(group)
        self._steps.append(call)

    def add_group(self, group: Group) -> None:
        related = self._related(list(group.touched), group.written)
        group = self._aligned(group, related)
        for earlier in related:
            if merged := earlier.followed_by(group):
                self._forget(earlier)
                group = merged
            else:
                self._close(earlier)
        self._open[group] = None
        if group.count > _MOST_ELEMENTS_WAITING or group.written & self._outer:
            self._urgent[group] = None
        for buffer in group.touched:
            self._users.setdefault(buffer, {})[group] = None

    def finish(self) -> list[Step]:
        return [*self._steps, *self._open]

    def _related(self, buffers: list[int], written: set[int]) -> dict[Group, None]:
        return {
            group: None
            for buffer in buffers
            for group in self._users.get(buffer, ())
            if buffer in written or buffer in group.written
        }

    def _aligned(self, group: Group, related: dict[Group, None]) -> Group:
        """Let a loop over the results of a row reduction run inside it, once for each row."""
        (loop,) = group.loops
        if not loop.row and not any(store.adds for store in loop.stores):
            for earlier in related:
                if earlier.row and earlier.count == loop.count * earlier.row:
                    spread = Group.of(loop.per_row(earlier.row))
                    if spread and earlier.followed_by(spread):
                        # Merging with it first makes sure that the spread loop never runs alone.
                        others = [other for other in related if other is not earlier]
                        related.clear()
                        related.update(dict.fromkeys([earlier, *others]))
                        return spread
        return group

    def _close(self, group: Group) -> None:
        self._forget(group)
        self._steps.append(group)

    def _forget(self, group: Group) -> None:
        del self._open[group]
        self._urgent.pop(group, None)
        for buffer in group.touched:
            del self._users[buffer][group]
