"""Writing into an exported program what it would otherwise take from whoever calls it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sot.private_torch import exporter

aten = torch.ops.aten
_NEED_STRIDES = (aten.view, aten.view_as, aten.view_as_complex, aten.as_strided)
_COPY_IF_STRIDED = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous)


def _calls(program: Any) -> list[Node]:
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


def pin_dtypes(program: Any) -> None:
    """A float that is made from no other float has the default dtype of the calling process."""
    for node in filter(_is_aten, _calls(program)):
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


def pin_strides(program: Any) -> None:
    """What the target read of strides was read of contiguous inputs, so others are copied."""
    calls, names = _calls(program), program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    written = [base for node in calls for base in _written_through(node)]
    if any(base in inputs or _packet(base) in _COPY_IF_STRIDED for base in written):
        return  # A copy would change which tensors see the write.
    if any(_packet(node) in _NEED_STRIDES or not _is_aten(node) for node in calls):
        first = next(node for node in program.graph.nodes if node.op != "placeholder")
        for node in filter(_is_tensor, inputs):
            users = [user for user in node.users if user.op != "output"]
            if users:
                with program.graph.inserting_before(first):
                    dense = exporter.call(users[0], aten.contiguous.default, node)
                for user in users:
                    user.replace_input_with(node, dense)


def _written_through(node: Node) -> list[Node]:
    """The tensors that a call writes, and all of which they may be views."""
    found = exporter.written_arguments(node)
    for base in found:
        if base.op == "call_function" and (not _packet(base) or exporter.may_alias(base.target)):
            found += base.all_input_nodes[:1]
    return found
