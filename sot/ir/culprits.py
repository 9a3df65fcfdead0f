"""What was running when an error was raised. It travels on the error, from the inside out."""

from collections.abc import Sequence
from traceback import walk_tb

from torch.fx import GraphModule, Node

from sot import private_torch
from sot.ir.plan import Kernel

Culprit = Node | Kernel
_MARK = "__dy2st_culprits__"


def accuse(error: BaseException, culprit: Culprit | None) -> None:
    if culprit is not None:
        vars(error).setdefault(_MARK, []).append(culprit)


def failed_kernel(error: BaseException) -> Kernel | None:
    """The kernel that raised, unless a node has answered for it."""
    latest = vars(error).get(_MARK, [None])[-1]
    return latest if isinstance(latest, Kernel) else None


def accuse_caller(error: BaseException, nodes: Sequence[Node]) -> None:
    """Add the node behind the failed kernel, given those that its plan was recorded from."""
    if kernel := failed_kernel(error):
        accuse(error, nodes[kernel.node])


def blame(error: BaseException, module: GraphModule) -> Node | None:
    """Return the node of this graph that raised, if one is known to have."""
    for culprit in vars(error).get(_MARK, ()):
        if isinstance(culprit, Node) and culprit.graph is module.graph:
            return culprit
    # A backend of the user's may run fx's own code. Calling the module discards the traceback.
    for frame, line in walk_tb(error.__traceback__):
        if frame.f_code is module.forward.__code__:
            return private_torch.node_at(module, line)
    return None


def acquit(error: BaseException) -> None:
    """Take our mark off an error, before the program gets it."""
    vars(error).pop(_MARK, None)
