"""Record and run the kernels and collectives that a graph on DTensors comes down to.

The recorded run is eager DTensor's own, so it applies torch's sharding rules, and a rank that
records sends what a rank that replays or runs eagerly sends.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sot import private_torch
from sot.distributed.listing import Listing
from sot.drivers.driver import Driver, LoadedPlan
from sot.drivers.export import Export, unexportable
from sot.drivers.handover import GraphCall
from sot.flags import IrMode
from sot.ir.modules import Handed, to_module
from sot.ir.plan import Kernel, Plan
from sot.ir.subgraph import Backend, Run, Stage, to_function
from sot.ops.kernels import facts_of
from sot.private_torch import Interceptor, Operator, dtensor
from sot.record.tape import Tape
from sot.refusals import Refusal, Refused
from sot.report import logger
from sot.trees import tensors_in


class LocalDriver(Driver):
    """Serves one recording. Runs of kernels between collectives go to `backend`."""

    keeps_views = True

    def __init__(
        self, backend: Backend, ir_mode: IrMode, role: str, on_use: Callable[[Listing], None]
    ) -> None:
        self._backend, self._ir_mode, self._on_use = backend, ir_mode, on_use
        self.listing = Listing(role)
        self.numbers_matter = False
        """Whether the sharding rules for the current node may look at a number's sign."""

    def admits(self, op: Operator) -> bool:
        return super().admits(op) or op.namespace in dtensor.FUNCTIONAL

    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        return unexportable(kernel)

    def can_vary(self, kernel: Kernel, argument: str, plan: Plan) -> bool:
        return not self.numbers_matter

    def watch(self, interceptor: Interceptor) -> AbstractContextManager[None]:
        self.numbers_matter = False
        return (
            _Annotator(interceptor, self) if isinstance(interceptor, Tape) else _Relay(interceptor)
        )

    def core(self, tensor: Tensor) -> Tensor:
        return dtensor.local_of(tensor)

    def label(self, tensor: Tensor) -> Any:
        return dtensor.spec_of(tensor) if type(tensor) is DTensor else None

    def wrap(self, core: Tensor, label: Any) -> Tensor:
        return core if label is None else dtensor.wrap(core, label)

    def load(self, plan: Plan, static: Sequence[bool]) -> LoadedPlan:
        if any(out.label is not None and dtensor.has_mask(out.label) for out in plan.outputs):
            raise Refused("tensor-kind", "an output is an embedding's result before it is reduced")
        self.listing.specs |= {out.view: out.label for out in plan.outputs if out.label is not None}
        export = Export(plan, static, lambda kernel: dtensor.is_collective(kernel.op))
        whole, role = export.subgraph, self.listing.role
        stages: list[Stage] = []
        for communicates, nodes in groupby(whole.nodes, lambda node: node.meta["group"]):
            part = whole.part(list(nodes))
            if communicates:
                stages.append((part, _below_autograd(to_function(part))))
            else:
                stages.append((part, Handed(to_module(part, self._ir_mode, role), self._backend)))
        self.listing.graph = whole
        logger.debug("Graph on local tensors:\n%s", self.listing)
        self._on_use(self.listing)
        call = GraphCall(plan, export.operands, to_function(whole, stages))
        return _OnShards(call, lambda: self._on_use(self.listing))


class _OnShards:
    """Takes DTensors apart for a plan, and gives its outputs the recorded placements."""

    pools = ()

    def __init__(self, call: GraphCall, on_use: Callable[[], None]) -> None:
        self._call, self._on_use, self.nbytes = call, on_use, call.nbytes
        firsts: dict[Any, int] = {}
        self._outputs = [
            (output, firsts.setdefault(output, at)) for at, output in enumerate(call.plan.outputs)
        ]
        """Each with the first that is the same tensor, whose version counter it must share."""

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        self._on_use()
        tensors = tensors_in(inputs)
        shards = list(map(dtensor.local_of, tensors))
        # A write advances the version of a DTensor, and not that of its shard.
        written = [at for at in self._call.plan.bumped if type(tensors[at]) is DTensor]
        for at in written:
            shards[at] = shards[at].data
        try:
            results = list(self._call.run(shards, scalars) or ())
        finally:
            reached = [tensors[at] for at in written if private_torch.version(shards[at])]
            torch.autograd.graph.increment_version(reached)
        for at, (output, first) in enumerate(self._outputs):
            if output.label is None:
                continue
            if output.input is not None:
                results[at] = tensors[output.input]
            else:
                results[at] = (
                    results[first] if first < at else dtensor.wrap(results[at], output.label)
                )
        return tuple(results)


def _below_autograd(run: Run) -> Run:
    """The collectives have autograd wrappers in Python, which cost more than launching them."""

    def call(*inputs: Any) -> tuple[Any, ...]:
        with private_torch.kernels_only():
            return run(*inputs)

    return call


class _Relay(dtensor.Observer):
    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._interceptor.intercept(op, args, kwargs)


class _Annotator(dtensor.Observer):
    """Feeds a tape, and notes what only the DTensors show."""

    def __init__(self, tape: Tape, driver: LocalDriver) -> None:
        self._tape, self._driver = tape, driver

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernels = self._tape.plan.kernels
        before, result = len(kernels), self._tape.intercept(op, args, kwargs)
        for view in (view for kernel in kernels[before:] for view in kernel.results):
            self._driver.listing.reshards[view] = self.reshard
        return result

    def on_dtensors(self, op: Operator, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        given = [tensor for tensor in tensors_in(args) if type(tensor) is DTensor]
        placements, result = [tensor.placements for tensor in given], run()
        self._driver.numbers_matter |= any(map(dtensor.is_nonlinear, given))
        if dtensor.seeds_on_host(op):
            self._refuse(f"{op} draws random numbers at offsets that DTensor sets on the host")
        if facts_of(op).writes and placements != [tensor.placements for tensor in given]:
            self._refuse(f"{op} changes a tensor's placements")
        for tensor in (*given, *tensors_in(result)):
            if type(tensor) is DTensor and self._tape.refusal is None:
                with suppress(Refused):
                    view = self._tape.view(dtensor.shard_of(tensor))
                    self._driver.listing.specs.setdefault(view, dtensor.spec_of(tensor))
        return result

    def _refuse(self, reason: str) -> None:
        self._tape.refusal = self._tape.refusal or Refusal("host-effect", reason)
