"""The ATen operators that a device graph may hold, and the libraries behind them.

`tools/capturable` writes the list, `capturable.txt`, from what it sees each operator do.
"""

import re
from functools import cache
from pathlib import Path

import torch

from sot.ops import names, operator_name
from sot.private_torch import Operator

LIST = Path(__file__).with_name("capturable.txt")
LISTED = names(LIST.read_text())
"""Stems, and after a `-`, those of their overloads that cannot be captured."""

# cuFFT frees a plan when it leaves a cache. The solvers choose their library by size, and MAGMA
# works on streams of its own.
KEEPS_OWN_STATE = re.compile(
    "_fft_|_?linalg_(?!vector_norm|cross)|_?cholesky|triangular_solve|lu_|ormqr|geqrf"
)
_WRITES_CHOSEN_ELEMENTS = re.compile("index|scatter|put$")
MAY_USE_CUDNN = re.compile("cudnn|conv|batch_norm|grid|attention|transformer")
MAY_USE_CUBLAS = re.compile("mm|mv$|dot|addr|linear|dist|conv|rnn|attention|transformer")


def stem(op: Operator) -> str:
    """An in-place or foreach form counts as its plain one."""
    name = operator_name(op).removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def is_listed(op: Operator) -> bool:
    is_known = stem(op) in LISTED or torch.Tag.pointwise in op.tags
    return (
        is_known and f"-{op.__name__}" not in LISTED and torch.Tag.cudagraph_unsafe not in op.tags
    )


def writes_chosen_elements(op: Operator) -> bool:
    """Whether other tensors' values decide which of its target's elements it writes."""
    return bool(_WRITES_CHOSEN_ELEMENTS.search(stem(op)))
