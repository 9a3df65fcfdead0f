"""Loops for the kernels that compute each element by itself: formulas, fills and copies."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from sot.codegen.loops import Builder, Loop, Memory, Unfusable
from sot.ir.plan import Slot, View
from sot.ops import names

Arguments = dict[str, Any]

# C expressions over the schema's argument names. `T` is the type that the operands promote to,
# and the functions are those of `prelude.h`.
_ON_ANY_TYPE = {
    "add": "{self} + {other}",
    "sub": "{self} - {other}",
    "rsub": "{other} - {self}",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "abs": "ABS({self})",
    "sign": "(0 < {self}) - ({self} < 0)",
    "sgn": "(0 < {self}) - ({self} < 0)",
    "maximum": "MOST({self}, {other})",
    "minimum": "LEAST({self}, {other})",
    "clamp": "LEAST(MOST({self}, {min}), {max})",
    "clamp_min": "MOST({self}, {min})",
    "clamp_max": "LEAST({self}, {max})",
    "relu": "{self} < 0 ? 0 : {self}",
    "where": "{condition} ? {self} : {other}",
    "masked_fill": "{mask} ? {value} : {self}",
    "threshold_backward": "{self} <= {threshold} ? 0 : {grad_output}",
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "bitwise_xor": "{self} ^ {other}",
    "bitwise_not": "~{self}",
}
_TESTS = {
    "eq": "{self} == {other}",
    "ne": "{self} != {other}",
    "lt": "{self} < {other}",
    "le": "{self} <= {other}",
    "gt": "{self} > {other}",
    "ge": "{self} >= {other}",
    "isnan": "{self} != {self}",
    "logical_not": "{self} == 0",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_or": "({self} != 0) | ({other} != 0)",
}
_CDF = "(T)0.5 * (1 + ERF({self} * (T)0.7071067811865476))"
_TANH = "TANH((T)0.7978845608028654 * ({self} + (T)0.044715 * ({self} * {self} * {self})))"
_ON_FLOATS = {
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "sqrt": "SQRT({self})",
    "rsqrt": "1 / SQRT({self})",
    "exp": "EXP({self})",
    "log": "LOG({self})",
    "tanh": "TANH({self})",
    "erf": "ERF({self})",
    "sigmoid": "SIGMOID({self})",
    "silu": "{self} / (1 + EXP(-{self}))",
    "gelu": "{self} * (" + _CDF + ")",
    "gelu tanh": "(T)0.5 * {self} * (1 + " + _TANH + ")",
    "sin": "LIBM(sin)({self})",
    "cos": "LIBM(cos)({self})",
    "log1p": "LIBM(log1p)({self})",
    "expm1": "LIBM(expm1)({self})",
    "pow": "LIBM(pow)({self}, {exponent})",
    "pow 0": "1",
    "pow 1": "{self}",
    "pow 2": "{self} * {self}",
    "pow 3": "{self} * {self} * {self}",
    "pow 0.5": "SQRT({self})",
    "pow -0.5": "1 / SQRT({self})",
    "pow -1": "1 / {self}",
    "pow -2": "1 / ({self} * {self})",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "hardtanh": "LEAST(MOST({self}, {min_val}), {max_val})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "LERP({self}, {end}, {weight})",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "silu_backward": "{grad_output} * SIGMOID({self}) * (1 + {self} * (1 - SIGMOID({self})))",
    "gelu_backward": "{grad_output} * ("
    + _CDF
    + " + {self} * (T)0.3989422804014327 * EXP((T)-0.5 * {self} * {self}))",
}
FORMULAS = _ON_ANY_TYPE | _TESTS | _ON_FLOATS

_DEFAULTS = {"value": 1, "negative_slope": 0.01, "min_val": -1, "max_val": 1}
_MASKS = names("condition mask")
_SCALED = {"add": "other", "sub": "other", "rsub": "self"}
"""The operand that `alpha` multiplies."""
_PROMOTED = names("self other end tensor1 tensor2 min max exponent grad_output output")
_LAYOUT = names("dtype layout device pin_memory memory_format non_blocking")
"""Arguments that the recorded result already accounts for."""
_FILLS: dict[str, Any] = {
    **dict.fromkeys(names("zero zeros zeros_like new_zeros"), 0),
    **dict.fromkeys(names("ones ones_like new_ones"), 1),
    **dict.fromkeys(names("full full_like new_full"), "fill_value"),
    **{"fill": "value", "scalar_tensor": "s", "copy": "src", "clone": "self", "_to_copy": "self"},
}
"""The number, or the name of the argument, that each element becomes."""


def formula(name: str, memory: Memory, given: Arguments, target: View) -> list[Loop]:
    given = {key: value for key, value in given.items() if value is not None}
    name, alpha = _variant(name, given), given.pop("alpha", 1)
    text, fields = _parsed(name)
    if not given.keys() <= set(fields) | ({"self"} if name == "pow 0" else set()):
        raise Unfusable
    operands = [given.get(key, _DEFAULTS.get(key)) for key in fields]
    dtype = _computing_type(name, memory, given, target)
    if isinstance(value := given.get("value"), View) and memory.dtype(value) != dtype:
        raise Unfusable  # torch raises for a value that does not fit
    loop = Builder(memory, target)
    values = [
        loop.read(operand, torch.bool if key in _MASKS else dtype)
        for key, operand in zip(fields, operands, strict=True)
    ]
    if alpha != 1:
        at = fields.index(_SCALED[name])
        values[at] = loop.compute("{0} * {1}", dtype, loop.read(alpha, dtype), values[at])
    if dtype == torch.bool and name not in _TESTS:
        text = "{0} == 0" if name == "bitwise_not" else f"({text}) != 0"
    loop.store(target, loop.compute(text, torch.bool if name in _TESTS else dtype, *values))
    return [loop.loop]


def _variant(name: str, given: Arguments) -> str:
    """Choose among an operator's formulas, and take out the arguments that made the choice."""
    if name == "clamp" and ("min" in given) != ("max" in given):
        return "clamp_min" if "min" in given else "clamp_max"
    if given.pop("approximate", "none") != "none":
        name = f"{name} tanh"
    if name == "pow" and isinstance(exponent := given["exponent"], int | float | Slot):
        if isinstance(exponent, Slot):
            raise Unfusable  # torch picks its formula by the exponent's value
        if exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
            name = f"pow {given.pop('exponent') + 0:g}"
    if name not in FORMULAS:
        raise Unfusable
    return name


@cache
def _parsed(name: str) -> tuple[str, list[str]]:
    fields = list(dict.fromkeys(re.findall(r"\{(\w+)\}", FORMULAS[name])))
    return FORMULAS[name].format_map({key: f"{{{i}}}" for i, key in enumerate(fields)}), fields


def _computing_type(name: str, memory: Memory, given: Arguments, target: View) -> torch.dtype:
    """Torch's promotion: an operand of a lower rank counts only if it is of a higher kind."""
    ranks: list[torch.dtype | None] = [None, None, None]
    for key, operand in given.items():
        if key not in _PROMOTED:
            continue
        if isinstance(operand, View | torch.Tensor):
            rank, dtype = 0 if memory.view(operand).size else 1, memory.dtype(operand)
        else:
            number = memory.numbers[operand.slot] if isinstance(operand, Slot) else operand
            kinds = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
            rank, dtype = 2, kinds.get(type(number), torch.complex128)
        known = ranks[rank]
        ranks[rank] = (
            dtype if known in (None, dtype) else torch.promote_types(known or dtype, dtype)
        )
    result, *lower = [dtype for dtype in ranks if dtype is not None]
    for dtype in lower:
        if _kind(dtype) > _kind(result):
            result = dtype
    if name in _ON_FLOATS and not result.is_floating_point:
        result = memory.dtype(target)
    if name in _ON_FLOATS and not result.is_floating_point:
        raise Unfusable
    return result


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else dtype != torch.bool


def assign(memory: Memory, target: View, source: Any) -> Loop:
    loop = Builder(memory, target)
    loop.store(target, loop.read(source, memory.dtype(target)))
    return loop.loop


def fill(name: str, memory: Memory, given: Arguments, target: View) -> list[Loop]:
    source = _FILLS[name]
    if not given.keys() <= _LAYOUT | {"self", "size", source}:
        raise Unfusable
    return [assign(memory, target, given[source] if isinstance(source, str) else source)]


def part(view: View, dim: int, start: int, length: int | None, step: int = 1) -> View:
    """A slice of one dimension, or with no length, the selection of one index."""
    size, stride = list(view.size), list(view.stride)
    offset = view.offset + start * stride[dim]
    if length is None:
        del size[dim], stride[dim]
    else:
        size[dim], stride[dim] = length, stride[dim] * step
    return View(view.buffer, tuple(size), tuple(stride), offset)


def join(name: str, memory: Memory, given: Arguments, target: View) -> list[Loop]:
    dim, start, loops = given.get("dim", 0), 0, []
    for piece in map(memory.view, given["tensors"]):
        if 0 not in piece.size:
            length = None if name == "stack" else piece.size[dim]
            loops.append(assign(memory, part(target, dim, start, length), piece))
            start += length or 1
    if not loops:
        raise Unfusable
    return loops


def embed(name: str, memory: Memory, given: Arguments, target: View) -> list[Loop]:
    """The gradient of a slice or of a selection: zeros, with the given gradient in one part."""
    dim = given["dim"]
    if name == "select_backward":
        filled = part(target, dim, given["index"] % target.size[dim], None)
    else:
        taken = range(target.size[dim])[given["start"] : given["end"] : given["step"]]
        filled = part(target, dim, taken.start, len(taken), taken.step)
    return [assign(memory, target, 0), assign(memory, filled, given["grad_output"])]


RULES: dict[str, Callable[[str, Memory, Arguments, View], list[Loop]]] = {
    **dict.fromkeys(FORMULAS, formula),
    **dict.fromkeys(_FILLS, fill),
    **dict.fromkeys(("cat", "stack"), join),
    **dict.fromkeys(("slice_backward", "select_backward"), embed),
}
