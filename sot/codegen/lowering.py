"""Turn a kernel into loops and direct calls, if a rule has some that are right and faster."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from sot.codegen import composites, moves, pointwise, products, rows
from sot.codegen.composites import Piece
from sot.codegen.loops import Loop, Memory, Unfusable, Value
from sot.codegen.pointwise import Arguments
from sot.ir.plan import Kernel, View
from sot.ops import operator_name

_FEW_ELEMENTS = 256
"""Up to here, calling the C library for each element beats one call through the dispatcher."""
_CACHED_ELEMENTS = 16 << 10
"""Beyond this, torch's blocked kernels beat a loop whose neighbouring elements lie apart."""
_NEAR = 4
_LONGEST_ROW = 16 << 10
"""Values that wait for a reduction should stay in the cache."""
_ONE_THREAD = 32 << 10
"""Torch's own grain size. Loops that add across rows cannot use more threads."""
_FOREACH = "_foreach_"
_FOREACH_NAMES = {"tensors1": "end", "weights": "weight"}


def lower(kernel: Kernel, memory: Memory) -> list[Piece]:
    """What to run in the kernel's place. Nothing, if it stays with torch."""
    try:
        pieces = _pieces(kernel, memory)
    except Unfusable:
        return []
    return pieces if all(_pays(piece) for piece in pieces if isinstance(piece, Loop)) else []


def _pieces(kernel: Kernel, memory: Memory) -> list[Piece]:
    name = operator_name(kernel.op)
    if name in products.FACTORS:
        return [products.lower(kernel, memory)]
    if name in moves.OPERATORS:
        return [moves.lower(kernel, memory)]
    if name in composites.RULES:
        return [*composites.RULES[name](kernel, memory)]
    return [loop for call in _calls(kernel) for loop in _loops(memory, *call)]


def _calls(kernel: Kernel) -> Iterator[tuple[str, Arguments, list[View | None]]]:
    """The calls on single tensors that a kernel stands for, each with its targets."""
    name, given = operator_name(kernel.op), kernel.arguments
    in_place = name.endswith("_")
    if bool(kernel.writes) != in_place:
        raise Unfusable
    name = name.removesuffix("_")
    targets: list[View | None] = [*kernel.writes] if in_place else kernel.results
    if not name.startswith(_FOREACH):
        yield name, given, targets
        return
    name = name.removeprefix(_FOREACH)
    if name not in pointwise.FORMULAS and name not in ("zero", "copy", "norm"):
        raise Unfusable
    if len(targets) != len(given["self"]):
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
        return rows.RULES[name](name, memory, given, targets)
    if name not in pointwise.RULES or len(targets) != 1 or targets[0] is None:
        raise Unfusable
    loops = pointwise.RULES[name](name, memory, given, targets[0])
    if any(store.access.overlaps_itself() for loop in loops for store in loop.stores):
        raise Unfusable
    return loops


def _pays(loop: Loop) -> bool:
    if loop.row > _LONGEST_ROW:
        return False
    if loop.count > _FEW_ELEMENTS and any(map(_is_scalar, loop.values)):
        return False
    if loop.count > _CACHED_ELEMENTS:
        accesses = [*loop.loads(), *(store.access for store in loop.stores)]
        if any(access.stride_after(1) > _NEAR for access in accesses):
            return False
    serial = any(store.adds for store in loop.stores)
    return not (serial and loop.count > _ONE_THREAD and torch.get_num_threads() > 1)


def _is_scalar(value: Value) -> bool:
    return _calls_the_library(value.text, value.dtype)


@cache
def _calls_the_library(text: str, dtype: torch.dtype) -> bool:
    """`prelude.h` has vectorised functions for floats only."""
    pattern = "LIBM" if dtype == torch.float32 else "LIBM|EXP|LOG|TANH|ERF|SIGMOID"
    return re.search(pattern, text) is not None
