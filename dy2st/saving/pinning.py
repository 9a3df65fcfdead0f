"""Mending an exported program, where it would depend on its caller or could not be loaded."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sot.private_torch import exporter

aten = torch.ops.aten


def calls(program: Any) -> list[Node]:
    """The calls of operators, in all branches and loops."""
    graphs = [module.graph for module in program.graph_module.modules() if hasattr(module, "graph")]
    return [node for graph in graphs for node in graph.nodes if _packet(node)]


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_aten(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "aten"


def _is_inexact(node: Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(v, Tensor) and (v.is_floating_point() or v.is_complex()) for v in values)


def drop_empty_splits(program: Any) -> None:
    """torch cannot load a call that gives no part, as `unbind` does for a tensor without rows."""
    for node in filter(_is_aten, calls(program)):
        parts = node.meta.get("val")
        if isinstance(parts, list | tuple) and not parts and not node.users:
            node.graph.erase_node(node)


def pin_dtypes(program: Any) -> None:
    """A float that is made from no other float has the default dtype of the calling process."""
    for node in filter(_is_aten, calls(program)):
        result = node.meta.get("val")
        is_first = _is_inexact(node) and not any(map(_is_inexact, node.all_input_nodes))
        if not is_first or not isinstance(result, Tensor):
            continue
        names = exporter.argument_names(node.target)
        if "dtype" in names:
            if names.index("dtype") < len(node.args):
                node.update_arg(names.index("dtype"), result.dtype)
            else:
                node.update_kwarg("dtype", result.dtype)
        elif _packet(node) is aten.where:
            options = {"dtype": result.dtype, "device": result.device}
            test, *choices = node.args
            with node.graph.inserting_before(node):
                choices = [
                    c
                    if _is_tensor(c)
                    else exporter.call(node, aten.scalar_tensor.default, c, **options)
                    for c in choices
                ]
            node.target, node.args = aten.where.self, (test, *choices)
        else:
            for operand in filter(_is_tensor, node.all_input_nodes):
                with node.graph.inserting_before(node):
                    cast = exporter.call(node, aten.to.dtype, operand, result.dtype.to_real())
                node.replace_input_with(operand, cast)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), Tensor)
