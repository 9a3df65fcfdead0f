"""The ATen operators that a device graph may hold. What is not listed runs eagerly.

`tools/capturable` writes the list, `capturable.txt`, from what it sees each operator do.
"""

import re
from functools import cache
from pathlib import Path

import torch

from sot import ops
from sot.ir.plan import Kernel, Plan, View
from sot.ops import names, operator_name
from sot.private_torch import Operator
from sot.refusals import Refusal
from sot.trees import leaves

LIST = Path(ops.__file__).with_name("capturable.txt")
LISTED = names(LIST.read_text())
"""Stems, and after a `-`, those of their overloads that cannot be captured."""

# cuFFT frees a plan when it leaves a cache. The solvers choose their library by size, and MAGMA
# works on streams of its own.
_KEEPS_OWN_STATE = re.compile(
    "_fft_|_?linalg_(?!vector_norm|cross)|_?cholesky|triangular_solve|lu_|ormqr|geqrf"
)
_WRITES_CHOSEN_ELEMENTS = re.compile("index|scatter|put$")
_MAY_USE_CUDNN = re.compile("cudnn|conv|batch_norm|grid|attention|transformer")
_MAY_USE_CUBLAS = re.compile("mm|mv$|dot|addr|linear|dist|conv|rnn|attention|transformer")


def stem(op: Operator) -> str:
    """An in-place or foreach form counts as its plain one."""
    name = operator_name(op).removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


def objection(kernel: Kernel, plan: Plan) -> Refusal | None:
    op, name, arguments = kernel.op, stem(kernel.op), kernel.arguments
    if name in ("index_put", "_index_put_impl") and _has_mask(arguments["indices"], plan):
        return Refusal("host-read", "writing through a mask counts its elements on the host")
    if name == "searchsorted" and arguments.get("sorter") is not None:
        return Refusal("host-read", "searchsorted checks its sorter on the host")
    if name == "_cudnn_rnn" and arguments["dropout"] and arguments["train"]:
        return Refusal("uncapturable", "cuDNN keeps its own random state for dropout")
    is_efficient = name == "_scaled_dot_product_efficient_attention"
    if is_efficient and arguments["compute_log_sumexp"] and arguments.get("dropout_p"):
        # Its backward takes the seed from the host outside a capture, and from the device inside.
        return Refusal("uncapturable", "efficient attention saves its dropout's seed on the host")
    if _KEEPS_OWN_STATE.match(name):
        return Refusal("uncapturable", f"{op} uses a library that keeps state of its own")
    if torch.Tag.cudagraph_unsafe in op.tags or not is_listed(op):
        return Refusal("uncapturable", f"{op} is not known to be safe in a CUDA graph")
    return None


@cache
def is_listed(op: Operator) -> bool:
    is_known = stem(op) in LISTED or torch.Tag.pointwise in op.tags
    return is_known and f"-{op.__name__}" not in LISTED


def needs_a_warm_thread(plan: Plan) -> bool:
    """cuDNN sets itself up, and chooses its algorithms, once in each thread."""
    return any(_MAY_USE_CUDNN.search(operator_name(kernel.op)) for kernel in plan.kernels)


def may_use_cublas(plan: Plan) -> bool:
    """So may a kernel that is not torch's own."""
    ops = {kernel.op for kernel in plan.kernels}
    return any(op.namespace != "aten" or _MAY_USE_CUBLAS.search(stem(op)) for op in ops)


def writes_chosen_elements(op: Operator) -> bool:
    """Whether other tensors' values decide which of its target's elements it writes."""
    return bool(_WRITES_CHOSEN_ELEMENTS.search(stem(op)))


def _has_mask(indices: list[View | None], plan: Plan) -> bool:
    views = [view for view in leaves(indices) if view is not None]
    return any(plan.buffers[view.buffer].dtype in (torch.bool, torch.uint8) for view in views)
