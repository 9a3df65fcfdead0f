"""Turn a kernel into loops and direct calls, if a rule has some that are right and faster."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch

from sot.codegen import composites, gathers, moves, pointwise, printer, products, rows
from sot.codegen.composites import Piece
from sot.codegen.loops import Access, Loop, Memory, Unfusable
from sot.codegen.pointwise import Arguments
from sot.ir.plan import Kernel, Slot, View
from sot.ir.sizes import exceeds, hint, may_overlap, require
from sot.ops import operator_name

_FEW_ELEMENTS = 256
"""Up to here, calling the C library for each element beats one call through the dispatcher."""
_FEW_HALVES = {torch.float16: 512, torch.bfloat16: 2048}
"""Beyond this, converting them costs a loop more than it saves."""
_CACHED_ELEMENTS = 16 << 10
"""Beyond this, torch's blocked kernels beat a loop whose neighbouring elements lie apart."""
_NEAR = 4
_LONGEST_ROW = 16 << 10
"""Values that wait for a reduction should stay in the cache."""
_ONE_THREAD = 32 << 10
"""Torch's own grain size. Loops that add across rows cannot use more threads."""
_LONGEST_ROW_OF_A_BLOCK, _LONGEST_COLUMN, _ROWS_TO_FILL_A_GPU = 32 << 10, 4 << 10, 128
"""One block reduces a row, where torch would share a long one among many."""
_MOST_ON_A_GPU = 1 << 36
"""Any such loop fits in a grid."""
_FOREACH = "_foreach_"
_FOREACH_NAMES = {"tensors1": "end", "weights": "weight"}


class Lowerer:
    """Applies a rule once for all of a plan's calls that differ only in buffers and slots."""

    def __init__(self, memory: Memory, device: torch.device) -> None:
        self._memory, self._device = memory, device
        self._seen: dict[Hashable, tuple[list[Loop], dict[Any, int]]] = {}

    def lower(self, kernel: Kernel) -> list[Piece]:
        """What to run in the kernel's place. Nothing, if it stays with torch."""
        name = operator_name(kernel.op)
        try:
            if self._device.type == "cuda":
                return [*self._on_gpu(name, kernel)]
            if name in products.OPERATORS:
                return [products.lower(kernel, self._memory)]
            if name in moves.OPERATORS:
                return [moves.lower(kernel, self._memory)]
            if name not in composites.RULES:
                return [loop for call in _calls(kernel) for loop in self._reuse(*call)]
            pieces = [*composites.RULES[name](kernel, self._memory)]
        except Unfusable:
            return []
        return pieces if all(_pays(piece) for piece in pieces if isinstance(piece, Loop)) else []

    def _on_gpu(self, name: str, kernel: Kernel) -> list[Loop]:
        if name in gathers.RULES:
            loops = gathers.RULES[name](kernel, self._memory)
        else:
            loops = [loop for call in _calls(kernel) for loop in self._reuse(*call)]
        return loops if all(loop.device == self._device and _pays(loop) for loop in loops) else []

    def _reuse(self, name: str, given: Arguments, targets: list[View | None]) -> list[Loop]:
        found: dict[Any, int] = {}
        key = name, *given, self._outline([*given.values(), *targets], found)
        if (seen := self._seen.get(key)) is None:
            seen = self._seen[key] = _loops(self._memory, name, given, targets), found
        renamed = dict(zip(seen[1], found, strict=True))
        return [_moved(loop, renamed) for loop in seen[0]]

    def _outline(self, value: Any, found: dict[Any, int]) -> object:
        """All that a rule can tell of an argument. Buffers and slots are numbered in `found`."""
        if type(value) is View:
            buffer = self._memory.buffers[value.buffer]
            number = found.setdefault(value.buffer, len(found))
            return number, buffer.dtype, buffer.device, value.size, value.stride, value.offset
        if type(value) is Slot:
            return found.setdefault(value, len(found)), type(self._memory.numbers[value.slot])
        if isinstance(value, list | tuple):
            return tuple([self._outline(item, found) for item in value])
        # 1, 1.0 and True differ, and so do the two zeros.
        return id(value) if isinstance(value, torch.Tensor) else repr(value)


def _moved(loop: Loop, renamed: dict[Any, Any]) -> Loop:
    operands = [Access(renamed.get(b, b), offset, dims) for b, offset, dims in loop.operands]
    numbers = [renamed[n] if type(n) is Slot else n for n in loop.numbers]
    return Loop(loop.device, loop.count, loop.row, loop.body, operands, numbers)


def _calls(kernel: Kernel) -> Iterator[tuple[str, Arguments, list[View | None]]]:
    """The calls on single tensors that a kernel stands for, each with its targets."""
    name, given = operator_name(kernel.op), kernel.arguments
    in_place = name.endswith("_")
    if bool(kernel.writes) != in_place:
        raise Unfusable
    name = name.removesuffix("_")
    targets: list[View | None] = [*kernel.writes] if in_place else kernel.results
    if name in rows.RULES or name in pointwise.RULES:
        yield name, given, targets
        return
    name = name.removeprefix(_FOREACH)
    if name not in pointwise.FORMULAS and name not in ("zero", "copy", "norm"):
        raise Unfusable
    if not isinstance(given["self"], list | tuple) or len(targets) != len(given["self"]):
        raise Unfusable
    number = "value" if name.startswith("addc") else name.partition("clamp_")[2] or "other"
    renamed = {"scalar": number, "scalars": number, **_FOREACH_NAMES}
    if name.startswith("addc") and isinstance(given.get("scalars"), View | torch.Tensor):
        raise Unfusable  # one tensor holds a number for each call
    for index, target in enumerate(targets):
        yield name, {renamed.get(k, k): _item(v, index) for k, v in given.items()}, [target]


def _item(value: Any, index: int) -> Any:
    return value[index] if isinstance(value, list | tuple) else value


def _loops(memory: Memory, name: str, given: Arguments, targets: list[View | None]) -> list[Loop]:
    if name in rows.RULES:
        loops = rows.RULES[name](name, memory, given, targets)
    elif len(targets) == 1 and targets[0] is not None:
        loops = pointwise.RULES[name](name, memory, given, targets[0])
        stored = [loop.operands[store.operand] for loop in loops for store in loop.body.stores]
        if any(may_overlap(access.dims) for access in stored):
            raise Unfusable
    else:
        raise Unfusable
    if not all(map(_pays, loops)):
        raise Unfusable
    return loops


def _pays_on_gpu(loop: Loop) -> bool:
    if require(loop.count > _MOST_ON_A_GPU):
        return False
    if loop.row is None:
        return True
    if any(hint(access.step) > _NEAR for access in loop.operands):
        return not exceeds(loop.row, _LONGEST_COLUMN)
    is_long = exceeds(loop.row, _LONGEST_ROW_OF_A_BLOCK)
    return not is_long or exceeds(loop.count // loop.row, _ROWS_TO_FILL_A_GPU)


def _pays(loop: Loop) -> bool:
    if loop.device.type == "cuda":
        return _pays_on_gpu(loop)
    if loop.row is not None and exceeds(loop.row, _LONGEST_ROW):
        return False
    if any(map(printer.calls_the_library, loop.body.values)) and exceeds(loop.count, _FEW_ELEMENTS):
        return False
    limits = [_FEW_HALVES[value.dtype] for value in loop.body.values if value.dtype in _FEW_HALVES]
    if limits and exceeds(loop.count, min(limits)):
        return False
    is_scattered = any(hint(access.step) > _NEAR for access in loop.operands)
    if is_scattered and exceeds(loop.count, _CACHED_ELEMENTS):
        return False
    return not (loop.adds and torch.get_num_threads() > 1 and exceeds(loop.count, _ONE_THREAD))
