"""Calls into autograd that the executor captures."""

import torch
from torch.autograd import forward_ad
from torch.autograd.function import Function

from sot.executor import autograd_polyfills, mappings, modes
from sot.executor.fields import lookup
from sot.executor.table import Executor, Result, native
from sot.executor.tensor_guards import facts_of
from sot.trace.signals import Break
from sot.trace.trace import Trace
from sot.trace.values import TENSORS, Var


@native(vars(Function)["apply"].__func__)
def _apply(ex: Executor, cls: Var, /, *args: Var, **kwargs: Var) -> Result:
    """Where no gradient is wanted, a custom function is only its `forward`."""
    trace = ex.trace
    modes.guard_ambient(trace)
    trace.use(cls)
    setup = lookup(trace, cls, "setup_context")
    is_usual = setup is not None and setup.value.__func__ is Function.setup_context
    if kwargs or not is_usual or _is_differentiated(trace, args):
        raise Break("autograd-function", "a custom autograd function runs as it is")
    return ex.run(autograd_polyfills.apply_without_grad, cls, *args)


def _is_differentiated(trace: Trace, args: tuple[Var, ...]) -> bool:
    level = mappings.find_name(trace, trace.constant(vars(forward_ad)), "_current_level")
    if level is None or trace.pin(level) >= 0:
        return True
    for arg in args:
        kind = trace.use(arg)
        if kind in TENSORS:
            facts_of(trace, arg)
        elif issubclass(kind, torch.Tensor):
            return True
    wanted = any(type(arg.value) in TENSORS and arg.value.requires_grad for arg in args)
    return wanted and torch.is_grad_enabled()
