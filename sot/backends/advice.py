"""Name the setting of an optimizer that keeps a part of its step out of a replay."""

from pathlib import Path

import torch
from torch.fx import Node

from sot.ir.nodes import call_name
from sot.refusals import Refusal

_OPTIMIZERS = Path(torch.optim.__file__).parent


def extend(refusal: Refusal, node: Node) -> Refusal:
    files = [Path(stub.__code__.co_filename) for stub in node.meta.get("stack") or ()]
    if not files or files[0].parent != _OPTIMIZERS:
        return refusal
    if refusal.code == "device":
        advice = "with capturable=False, the optimizer counts its steps on the host"
    elif refusal.code == "changing-float" and call_name(node).startswith("_fused_"):
        advice = "with fused=True, the optimizer needs a changing lr as a tensor"
    elif refusal.code == "changing-float":
        advice = "for these parameters, the optimizer needs capturable=True and lr as a tensor"
    else:
        return refusal
    return Refusal(refusal.code, f"{refusal.reason}; {advice}")
