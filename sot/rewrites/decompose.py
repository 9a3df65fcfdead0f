"""Rewrite a plan in primitives, wherever only rounding could tell the difference."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from sot import private_torch
from sot.ir.plan import Kernel, Plan, View
from sot.ir.prims.registry import RULES
from sot.ir.sizes import hint
from sot.ops.kernels import positional
from sot.record.tape import Tape
from sot.record.target import Target
from sot.rewrites.decompositions import decomposition
from sot.trees import leaves, map_leaves

Fragment = tuple[Plan, list[View | None]]
"""What a decomposition does, as a plan of its own, and its results."""
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout)


def decompose(plan: Plan, target: Target) -> Plan:
    """Return a plan with the same outputs. Its new kernels are all of those that `target` takes."""
    return _Decomposer(target).rewritten(plan)


class _Decomposer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._fragments: dict[Hashable, Fragment | None] = {}
        """By the call and its layouts, so that a model's equal layers cost one recording."""

    def rewritten(self, plan: Plan) -> Plan:
        new = replace(plan, buffers=list(plan.buffers), kernels=[], views=dict(plan.views))
        views = {id(call): call for call in plan.views.values() if call is not None}
        for call in views.values():
            self._splice(call, new, is_view=True)
        for kernel in plan.kernels:
            if not self._splice(kernel, new, is_view=False):
                new.kernels.append(kernel)
        return new

    def _splice(self, call: Kernel, plan: Plan, is_view: bool) -> bool:
        """Add the call's decomposition to the plan, if there is one that gives its layouts."""
        operands = list(dict.fromkeys(call.operands()))
        if (fragment := self._fragment(call, operands, plan)) is None:
            return False
        inner, results = fragment
        # By the fragment's buffer: the plan's, and the element at which it starts there.
        places = {at: (view.buffer, view.offset) for at, view in enumerate(operands)}
        if len(results) != len(call.results) or is_view == bool(inner.kernels):
            return False
        for ours, theirs in zip(results, call.results, strict=True):
            if ours is None or theirs is None:
                if ours is not theirs:
                    return False
            elif not is_view:
                own, old = inner.buffers[ours.buffer], plan.buffers[theirs.buffer]
                is_like = (own.dtype, own.device, own.length) == (old.dtype, old.device, old.length)
                if ours.buffer in places or not is_like:
                    return False
                places[ours.buffer] = theirs.buffer, 0
        fresh = [at for at in range(len(inner.buffers)) if at not in places]
        places |= {at: (len(plan.buffers) + n, 0) for n, at in enumerate(fresh)}

        def moved(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            buffer, start = places[leaf.buffer]
            return View(buffer, leaf.size, leaf.stride, start + leaf.offset)

        def moved_call(own: Kernel) -> Kernel:
            arguments = {name: map_leaves(moved, value) for name, value in own.arguments.items()}
            made, writes = map_leaves(moved, [own.results, own.writes])
            return Kernel(own.op, arguments, made, writes, call.node)

        if list(map(moved, results)) != call.results:
            return False
        plan.buffers += [inner.buffers[at] for at in fresh]
        for at in range(len(operands), len(inner.buffers)):
            buffer = inner.buffers[at]
            plan.buffers[places[at][0]] = replace(buffer, root=moved(buffer.root))
        plan.kernels += map(moved_call, inner.kernels)
        if not is_view:  # a result may now be a view of what a kernel makes
            for result in filter(None, call.results):
                plan.views.pop(result, None)
        for view, maker in inner.views.items():
            if maker is not None and plan.views.get(moved(view), call) is call:
                plan.views[moved(view)] = moved_call(maker)
        return True

    def _fragment(self, call: Kernel, operands: list[View], plan: Plan) -> Fragment | None:
        function = None if call.op in RULES else decomposition(call.op)
        given = leaves(list(call.arguments.values()))
        if function is None or not all(
            isinstance(v, (View, torch.memory_format, *_PLAIN)) for v in given
        ):
            return None
        if not all(view.is_fixed for view in operands):
            return None  # only real kernels show their results' strides
        buffers = [plan.buffers[view.buffer] for view in operands]
        if any(buffer.dtype.is_complex for buffer in buffers):
            return None
        own = {view: View(at, view.size, view.stride, 0) for at, view in enumerate(operands)}
        spelled = map_leaves(lambda v: own.get(v, v), list(call.arguments.items()))
        key = call.op, repr(spelled), *[(buffer.dtype, buffer.device) for buffer in buffers]
        if key not in self._fragments:
            self._fragments[key] = None  # a decomposition may come back to its operator
            with torch.inference_mode(False), torch.no_grad(), private_torch.autocast_off():
                self._fragments[key] = self._record(function, call, own, plan)
        return self._fragments[key]

    def _record(
        self, function: Callable[..., Any], call: Kernel, own: dict[View, View], plan: Plan
    ) -> Fragment | None:
        """Run a decomposition on zeros, since only real kernels show their results' strides."""
        try:
            zeros = {}
            for view, layout in own.items():
                buffer = plan.buffers[view.buffer]
                memory = torch.zeros(hint(layout.end), dtype=buffer.dtype, device=buffer.device)
                zeros[view] = memory.as_strided(*layout.layout[:2])
            named = {k: map_leaves(lambda v: zeros.get(v, v), v) for k, v in call.arguments.items()}
            args, kwargs = positional(call.op, named)
            with (tape := Tape(self._target, list(zeros.values()), {})):
                result = function(*args, **kwargs)
            results = [None if value is None else tape.view(value) for value in leaves(result)]
        except Exception:  # it declines these arguments, or there is no memory to spare
            return None
        is_pure = not any(view.buffer < len(own) for k in tape.plan.kernels for view in k.writes)
        if tape.refusal or not is_pure or any(k.op is call.op for k in tape.plan.kernels):
            return None
        return self.rewritten(tape.plan), results
