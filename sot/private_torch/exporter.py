"""The parts of torch's exporter that have no public name. Their imports are slow, so they wait."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from types import FrameType
from typing import Any

import torch
from torch.fx import Node, map_arg


def operator(name: str) -> Any:
    """A control-flow operator. `torch.cond` itself would run TorchDynamo on the bodies."""
    import torch._higher_order_ops.cond
    import torch._higher_order_ops.while_loop

    return getattr(torch.ops.higher_order, name)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Run on the exporter's fake tensors, and leave no trace in its graph."""
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mode: Any = detect_fake_mode()
    sizes = mode.shape_env
    asserts = {symbol: list(found) for symbol, found in sizes.deferred_runtime_asserts.items()}
    with disable_proxy_modes_tracing(), sizes.ignore_fresh_unbacked_symbols():
        yield
    sizes.deferred_runtime_asserts = asserts


def small_sizes() -> Any:
    """A context in which the exporter does not take every free size to be 2 or more."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


@contextlib.contextmanager
def shaped_by(op: Any, results: Callable[..., Any]) -> Iterator[None]:
    """Inside, `results` replaces a composite operator's expansion on this thread's fake tensors."""
    from torch._decomp import decomposition_table
    from torch._subclasses.fake_tensor import is_fake

    key, thread = torch._C.DispatchKey.CompositeImplicitAutograd, threading.get_ident()

    def kernel(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and is_fake(args[0])
        return (results if is_ours else originals[0])(*args, **kwargs)

    def install(expansion: Any, decomposition: Any) -> None:
        op.py_kernels[key], decomposition_table[op] = expansion, decomposition
        op._dispatch_cache.clear()

    originals = op.py_kernels[key], decomposition_table[op]
    try:
        install(kernel, kernel)
        yield
    finally:
        install(*originals)


@contextlib.contextmanager
def one_allowed() -> Iterator[None]:
    """Inside, an operator's question whether a size is 1 does not rule that size out.

    Such a question chooses strides or a kernel, and is asked again when the program runs. An `if`
    in Python code around the operators is not, so its answer stays a condition of the program.
    """
    import sympy  # type: ignore[import-untyped]
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode()
    sizes, evaluate = mode.shape_env, mode.shape_env.evaluate_expr

    def is_size_and_one(size: Any, one: Any) -> bool:
        """A common factor comes from a test of strides, as in `4 * size == 4`."""
        return bool(one == 1 or size.is_Mul and set(sympy.Mul.make_args(one)) < set(size.args))

    def is_above_one(test: Any) -> bool:
        """torch's C++ asks this to find a tensor's layout."""
        limits = {sympy.Gt: 1, sympy.Le: 1, sympy.Ge: 2, sympy.Lt: 2}
        return bool(test.func in limits and test.rhs == limits[test.func])

    def evaluate_expr(test: Any, *args: Any, **kwargs: Any) -> Any:
        # With this frame there would be a cycle, and torch copies a new tensor that is held twice.
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        names = {frame.f_code.co_name for frame in stack}
        orders_strides = "_bound_stride" in names  # of cond's results
        if orders_strides or is_above_one(test) and "__bool__" not in names:
            with sizes.suppress_guards():
                return _guess(sizes, evaluate, test, *args, **kwargs)
        sides = [atom.args for atom in test.atoms(sympy.Eq, sympy.Ne)]
        asks_for_one = any(is_size_and_one(a, b) or is_size_and_one(b, a) for a, b in sides)
        if asks_for_one and _is_an_operators(stack):
            with sizes.suppress_guards():
                answer = evaluate(test, *args, **kwargs)
            if not isinstance(test, sympy.Eq | sympy.Ne) or bool(answer) == (test.func is sympy.Ne):
                return answer
        return evaluate(test, *args, **kwargs)

    sizes.evaluate_expr = evaluate_expr
    try:
        yield
    finally:
        del sizes.evaluate_expr


@contextlib.contextmanager
def guessing() -> Iterator[None]:
    """Inside, sizes that tensors decide pass for equal and large, and no check comes of that.

    This suits an operator whose questions only choose its kernel, and are asked again at each call.
    """
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode()
    sizes, evaluate = mode.shape_env, mode.shape_env.evaluate_expr
    sizes.evaluate_expr = partial(_guess, sizes, evaluate)
    try:
        yield
    finally:
        sizes.evaluate_expr = evaluate


def _guess(sizes: Any, evaluate: Any, test: Any, *args: Any, **kwargs: Any) -> Any:
    import sympy
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    unknown = free_unbacked_symbols(test) if test.is_Boolean or test.is_Relational else ()
    if not unknown or kwargs.get("fallback_value", [*args[3:], None][0]) is not None:
        return evaluate(test, *args, **kwargs)
    with sizes.suppress_guards():
        return evaluate(test.xreplace(dict.fromkeys(unknown, sympy.Integer(64))))


def _is_an_operators(stack: list[FrameType]) -> bool:
    askers = (frame.f_back for frame in stack if frame.f_code.co_name == "__bool__")
    asker = next(askers, None)
    home = "torch._C" if asker is None else asker.f_globals.get("__name__", "")
    return home.startswith("torch.") and not home.startswith("torch.nn")


def drop_unused_ranges(program: Any) -> None:
    """Tracing a body leaves sizes behind that no node has. Loading would warn of each."""
    from torch.fx.experimental.symbolic_shapes import free_symbols
    from torch.utils._pytree import tree_leaves

    graphs = [module.graph for module in program.graph_module.modules() if hasattr(module, "graph")]
    numbers = (torch.SymInt, torch.SymFloat, torch.SymBool)
    used = set()
    for node in (node for graph in graphs for node in graph.nodes):
        for value in tree_leaves(node.meta.get("val")):
            is_outermost = node.graph is program.graph
            if isinstance(value, torch.Tensor) or is_outermost and isinstance(value, numbers):
                used |= set(free_symbols(getattr(value, "shape", value)))
    for expression in [each for each in program.range_constraints if not each.free_symbols <= used]:
        del program.range_constraints[expression]


def spell_out_constants(program: Any) -> None:
    """The file has no place for a body's constants, as in `x[0] = 1`. So the body builds them."""
    for body in list(program.graph_module.modules())[1:]:
        for node in body.graph.find_nodes(op="get_attr"):
            if isinstance(constant := getattr(body, node.target), torch.Tensor):
                with body.graph.inserting_before(node):
                    node.replace_all_uses_with(_build(constant, like=next(iter(node.users))))
                body.graph.erase_node(node)


def _build(constant: torch.Tensor, like: Node) -> Node:
    aten, options = torch.ops.aten, {"dtype": constant.dtype, "device": constant.device}

    items = constant.flatten().tolist()
    parts = [call(like, aten.full.default, [1], item, **options) for item in items]
    flat = call(like, aten.cat.default, parts or [call(like, aten.zeros.default, [0], **options)])
    return call(like, aten.view.default, flat, list(constant.shape))


def call(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a node to an exported graph, at its insertion point."""
    from torch._guards import detect_fake_mode

    node = like.graph.call_function(op, args, kwargs)
    mode: Any = detect_fake_mode([each.meta.get("val") for each in [like, *node.all_input_nodes]])
    with mode, mode.shape_env.suppress_guards():
        example = op(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    node.meta = {k: v for k, v in like.meta.items() if k != "unbacked_bindings"} | {"val": example}
    return node


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def require(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def folded(value: Any) -> Any:
    """The plain number or bool, if no free size is left in the value's formula."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    if is_symbolic and not value.node.expr.free_symbols:
        return value.node.pytype(value.node.expr)
    return value


def differ(one: torch.Size, other: torch.Size, if_unknown: bool = False) -> bool:
    """Whether two shapes differ for the examples. No guard comes of it."""
    for pair in zip(one, other, strict=True):
        hints = {n.node.hint if isinstance(n, torch.SymInt) else n for n in pair}
        if len(set(map(str, pair))) > 1 and (if_unknown if None in hints else len(hints) > 1):
            return True
    return False


def bounds(left: Any, right: Any, least: int) -> tuple[float, float]:
    """The range of `left - right`, where the free sizes are at least `least`."""
    import sympy
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    known = next(n.node.shape_env for n in (left, right) if isinstance(n, torch.SymInt))
    one, other = (n.node.expr if isinstance(n, torch.SymInt) else n for n in (left, right))
    difference, ranges = sympy.expand(one - other), {}
    for symbol in difference.free_symbols:
        usual = known.var_to_range[symbol]
        if not known.is_unbacked_symint(symbol):  # No call is held to a lower bound of 1 or 2.
            usual = ValueRanges(usual.lower if usual.lower > 2 else least, usual.upper)
        ranges[symbol] = usual
    found = bound_sympy(difference, ranges)
    return float(found.lower), float(found.upper)


def needs_a_value(error: Exception) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def is_sized_by_values(value: torch.Tensor | int) -> bool:
    """Whether a size, or a tensor's sizes or place in memory, depend on what tensors hold."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(value))


def is_view_by_value(tensor: torch.Tensor) -> bool:
    return tensor._is_view() and is_sized_by_values(tensor)


def may_write(op: Any) -> bool:
    return bool(op._schema.is_mutable)


REQUIRE_NUMBER = torch.ops.aten._assert_scalar.default
REQUIRE_DTYPE = torch.ops.aten._assert_tensor_metadata.default


def assumed_so_far() -> tuple[int, list[Any], Any]:
    """Of the running export: how many guards it has, its assertions, and the sizes' ranges."""
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode()
    known = mode.shape_env
    assertions = [each.expr for found in known.deferred_runtime_asserts.values() for each in found]
    return len(known.guards), assertions, known.var_to_range


def numbered_guards(program: Any) -> list[tuple[str, int]]:
    """Each of `guards_of`, with its position among all guards, or -1."""
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    guards = guards_of(program)
    if not guards:
        return []
    known = mode.shape_env
    numbers = [
        at for at, g in enumerate(known.guards) if g.expr.free_symbols <= set(known.var_to_sources)
    ]
    return list(zip(guards, numbers if len(numbers) == len(guards) else repeat(-1), strict=False))


def guards_of(program: Any) -> list[str]:
    """The conditions on a program's inputs, as source."""
    return list(program._guards_code)


def set_guards(program: Any, guards: list[str]) -> None:
    program._guards_code = guards


def tell_apart(program: Any, sizes: list[Any]) -> None:
    """Give the inputs' sizes their own symbols again, where a guard has made two of them one.

    Otherwise torch checks that they are equal before that guard runs, which names its line.
    """
    for size in sizes:
        own, known = size.node._expr, size.node.shape_env
        if own.is_Symbol and known.replacements.pop(own, None) is not None:
            unknown = known.var_to_range[own].unknown_int()
            program.range_constraints[own] = type(unknown)(0, unknown.upper)
            if hasattr(known, "_replacements_version_counter"):
                known._replacements_version_counter += 1
            known._update_version_counter()


def source_of(size: Any) -> str:
    """How a guard spells a free size."""
    source = size.node.shape_env.var_to_sources[size.node.expr][0]
    return str(source.name() if callable(source.name) else source.name)


def assumptions_about(size: Any) -> list[Any]:
    """All that the export which made this free size has assumed, as sympy's expressions."""
    known = size.node.shape_env
    return [known.replace(guard.expr) for guard in known.guards]
