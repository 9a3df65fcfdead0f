"""Loops for the kernels that reduce: sums, extremes, norms, softmax and layer norm."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sot.codegen.loops import COLUMN, LEAST, MOST, Builder, Loop, Memory, Unfusable
from sot.codegen.pointwise import Arguments, assign
from sot.ir.plan import View

Results = Sequence[View | None]
Rule = Callable[[str, Memory, Arguments, Results], list[Loop]]
RULES: dict[str, Rule] = {}

_MOST_ROWS_ADDED = 256
"""A sum over outer dimensions adds in the result's own type, so its error grows with the rows."""


def _rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _dims(source: View, dim: Any) -> list[int]:
    """The reduced dimensions. None, or an empty list, stands for all."""
    if not source.size:
        raise Unfusable
    chosen = [dim] if isinstance(dim, int) else dim or range(len(source.size))
    return [d % len(source.size) for d in chosen]


def _kept(result: View | None, source: View, dims: list[int]) -> View:
    """A reduction's result as it would be with `keepdim`."""
    assert result is not None
    if len(result.size) == len(source.size):
        return result
    size, stride = list(result.size), list(result.stride)
    for dim in sorted(dims):
        size.insert(dim, 1)
        stride.insert(dim, 0)
    return View(result.buffer, tuple(size), tuple(stride), result.offset)


def _float_type(memory: Memory, *operands: Any) -> torch.dtype:
    dtypes = {memory.dtype(operand) for operand in operands if operand is not None}
    if len(dtypes) > 1 or not (dtype := dtypes.pop()).is_floating_point:
        raise Unfusable
    return dtype


def row_mean(loop: Builder, value: int) -> int:
    dtype = loop.dtype(value)
    return loop.compute("{0} / {1}", dtype, loop.total(value), loop.read(loop.loop.row, dtype))


def row_centre(loop: Builder, value: int) -> int:
    """The mean for a normalisation, which would magnify any error in that of equal values."""
    dtype, wide = loop.dtype(value), torch.float64
    mean = row_mean(loop, loop.cast(value, wide))
    if dtype == wide:
        error = row_mean(loop, loop.compute("{0} - {1}", wide, value, mean))
        mean = loop.compute("{1} == {1} ? {0} + {1} : {0}", wide, mean, error)
    return loop.cast(mean, dtype)


@_rule("sum", "mean")
def _sum(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    source = memory.view(given["self"])
    dims = _dims(source, given.get("dim"))
    target = _kept(results[0], source, dims)
    dtype, count = memory.dtype(target), math.prod(source.size[dim] for dim in dims)
    long = [dim for dim, size in enumerate(source.size) if size > 1]
    innermost = min(long, key=lambda dim: source.stride[dim] or math.inf, default=None)
    if dtype == torch.bool:
        raise Unfusable
    if count > 1 and innermost in dims:
        loop = Builder(memory, source, dims)
        value = loop.read(source, dtype)
        loop.store(target, row_mean(loop, value) if name == "mean" else loop.total(value))
        return [loop.loop]
    loop = Builder(memory, source)
    if count == 1:
        loop.store(target, loop.compute("{0} + 0", dtype, loop.read(source, dtype)))
        return [loop.loop]
    if count > _MOST_ROWS_ADDED:
        raise Unfusable
    loop.store(target, loop.read(source, dtype), adds=True)
    loops = [assign(memory, target, 0), loop.loop]
    if name == "mean":
        last = Builder(memory, target)
        quotient = last.compute("{0} / {1}", dtype, last.read(target), last.read(count, dtype))
        last.store(target, quotient)
        loops.append(last.loop)
    return loops


@_rule("amax", "amin", "max", "min", "argmax", "argmin", "all", "any", "_is_all_true")
def _extreme(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    if "other" in given or (name in ("all", "any") and given.get("dim") in ([], ())):
        raise Unfusable
    source = memory.view(given["self"])
    dims = _dims(source, given.get("dim"))
    loop = Builder(memory, source, dims)
    value = loop.read(source, None if "max" in name or "min" in name else torch.bool)
    best = loop.extreme(MOST if "max" in name or name == "any" else LEAST, value)
    if not name.startswith("arg"):
        loop.store(_kept(results[0], source, dims), best)
    if name.startswith("arg") or len(results) == 2:
        if sum(source.size[dim] > 1 for dim in dims) > 1:
            raise Unfusable  # a row runs in the order of memory, and indices do not
        column = loop.compute(COLUMN, torch.int32)
        text = "({0} == {1}) | ({0} != {0}) ? {2} : INT32_MAX"
        first = loop.extreme(LEAST, loop.compute(text, torch.int32, value, best, column))
        loop.store(_kept(results[-1], source, dims), first)
    return [loop.loop]


@_rule("linalg_vector_norm", "norm")
def _norm(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    if given.get("ord", given.get("p", 2)) != 2:
        raise Unfusable
    source = memory.view(given["self"])
    dims, dtype = _dims(source, given.get("dim")), _float_type(memory, source, results[0])
    loop = Builder(memory, source, dims)
    squares = loop.total(loop.compute("{0} * {0}", dtype, loop.read(source)))
    loop.store(_kept(results[0], source, dims), loop.compute("SQRT({0})", dtype, squares))
    return [loop.loop]


@_rule("_softmax", "_safe_softmax", "_log_softmax")
def _softmax(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    source, (target,) = memory.view(given["self"]), results
    assert target is not None
    dtype = _float_type(memory, source, target)
    loop = Builder(memory, source, _dims(source, given["dim"]))
    value = loop.read(source)
    most = loop.extreme(MOST, value)
    shifted = loop.compute("{0} - {1}", dtype, value, most)
    power = loop.compute("EXP({0})", dtype, shifted)
    total = loop.total(power)
    if name == "_log_softmax":
        result = loop.compute("{0} - {1}", dtype, shifted, loop.compute("LOG({0})", dtype, total))
    else:
        result = loop.compute("{0} * {1}", dtype, power, loop.compute("1 / {0}", dtype, total))
    if name == "_safe_softmax":
        result = loop.compute("{0} == -INFINITY ? 0 : {1}", dtype, most, result)
    loop.store(target, result)
    return [loop.loop]


@_rule("logsumexp")
def _logsumexp(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    source = memory.view(given["self"])
    dims, dtype = _dims(source, given["dim"]), _float_type(memory, source, results[0])
    loop = Builder(memory, source, dims)
    value = loop.read(source)
    most = loop.compute("ABS({0}) == INFINITY ? 0 : {0}", dtype, loop.extreme(MOST, value))
    total = loop.total(loop.compute("EXP({0} - {1})", dtype, value, most))
    loop.store(_kept(results[0], source, dims), loop.compute("LOG({0}) + {1}", dtype, total, most))
    return [loop.loop]


@_rule("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    source, (target,) = memory.view(given["output"]), results
    assert target is not None
    dtype = _float_type(memory, source, given["grad_output"], target)
    loop = Builder(memory, source, _dims(source, given["dim"]))
    gradient, output = loop.read(given["grad_output"]), loop.read(source)
    if name == "_softmax_backward_data":
        text, total = "{1} * ({0} - {2})", loop.compute("{0} * {1}", dtype, gradient, output)
    else:
        text, total = "{0} - EXP({1}) * {2}", gradient
    loop.store(target, loop.compute(text, dtype, gradient, output, loop.total(total)))
    return [loop.loop]


def _normalised(memory: Memory, given: Arguments) -> tuple[View, list[int]]:
    source = memory.view(given["input"])
    return source, _dims(source, range(-len(given["normalized_shape"]), 0))


@_rule("native_layer_norm")
def _layer_norm(name: str, memory: Memory, given: Arguments, results: Results) -> list[Loop]:
    (source, dims), weight, bias = _normalised(memory, given), given["weight"], given["bias"]
    dtype = _float_type(memory, source, weight, bias, *results)
    loop = Builder(memory, source, dims)
    value = loop.read(source)
    mean = row_centre(loop, value)
    centred = loop.compute("{0} - {1}", dtype, value, mean)
    variance = row_mean(loop, loop.compute("{0} * {0}", dtype, centred))
    scale = loop.compute("1 / SQRT({0} + {1})", dtype, variance, loop.read(given["eps"], dtype))
    result = loop.compute("{0} * {1}", dtype, centred, scale)
    for text, operand in (("{0} * {1}", weight), ("{0} + {1}", bias)):
        if operand is not None:
            result = loop.compute(text, dtype, result, loop.read(operand))
    for target, stored in zip(results, (result, mean, scale), strict=True):
        assert target is not None
        loop.store(target, stored)
    return [loop.loop]


@_rule("native_layer_norm_backward")
def _layer_norm_backward(
    name: str, memory: Memory, given: Arguments, results: Results
) -> list[Loop]:
    (source, dims), weight = _normalised(memory, given), given["weight"]
    operands = [given["grad_out"], source, given["mean"], given["rstd"]]
    dtype = _float_type(memory, weight, *operands, *results)
    loop = Builder(memory, source, dims)
    statistics = [memory.view(operand).size for operand in operands[2:]]
    if any(len(size) != len(source.size) for size in statistics) or not any(results):
        raise Unfusable
    gradient, value, mean, scale = map(loop.read, operands)
    unit = loop.compute("({0} - {1}) * {2}", dtype, value, mean, scale)
    loops = []
    terms = loop.compute("{0} * {1}", dtype, gradient, unit), gradient
    for target, term in zip(results[1:], terms, strict=True):
        if target is not None:
            if loop.loop.count > _MOST_ROWS_ADDED * loop.loop.row:
                raise Unfusable
            loops.append(assign(memory, target, 0))
            loop.store(target, term, adds=True)
    if results[0] is not None:
        if weight is not None:
            gradient = loop.compute("{0} * {1}", dtype, gradient, loop.read(weight))
        slope = row_mean(loop, loop.compute("{0} * {1}", dtype, gradient, unit))
        arguments = gradient, row_mean(loop, gradient), unit, slope, scale
        loop.store(results[0], loop.compute("({0} - {1} - {2} * {3}) * {4}", dtype, *arguments))
    return [*loops, loop.loop]
