"""The parts of torch's exporter that have no public name. Their imports are slow, so they wait."""

import contextlib
from collections.abc import Iterator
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
        body.recompile()


def _build(constant: torch.Tensor, like: Node) -> Node:
    aten, options = torch.ops.aten, {"dtype": constant.dtype, "device": constant.device}

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = like.graph.call_function(op, args, kwargs)
        with like.meta["val"].fake_mode:
            example = op(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
        node.meta = like.meta | {"val": example}
        return node

    parts = [call(aten.full.default, [1], item, **options) for item in constant.flatten().tolist()]
    flat = call(aten.cat.default, parts or [call(aten.zeros.default, [0], **options)])
    return call(aten.view.default, flat, list(constant.shape))


def require(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def is_fixed(size: Any) -> bool:
    return bool(size.node.expr.is_number)
