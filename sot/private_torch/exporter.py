"""The parts of torch's exporter that have no public name. Their imports are slow, so they wait."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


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


def require(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def is_fixed(size: Any) -> bool:
    return bool(size.node.expr.is_number)
