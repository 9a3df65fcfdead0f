"""Turn the ATen calls of a real run into a plan, by following storages.

A value's name is its view: a window on a buffer, which one kernel makes. So the calls that only
make views can be left out to replay the rest, or be put back to write the run as a graph.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from sot import private_torch
from sot.ir.dry_run import Operand
from sot.ir.plan import Buffer, Kernel, Plan, View, is_plain, layout_of
from sot.ops import kernels
from sot.ops.calls import RECURRENT
from sot.ops.kernels import OperatorFacts, facts_of
from sot.private_torch import Operator
from sot.record import judging
from sot.record.target import Target
from sot.refusals import Refusal, Refused, refusal_for
from sot.report import logger
from sot.trees import leaves, map_leaves, tensors_in

_aten = torch.ops.aten


class Tape(private_torch.Interceptor):
    """Runs every call for real. It keeps no tensor alive, so peak memory is eager's."""

    def __init__(
        self, target: Target, inputs: Sequence[torch.Tensor], banned: Mapping[Any, Refusal]
    ) -> None:
        self.plan = Plan()
        self.node, self._is_recurrent = 0, False
        self.calls = 0
        """ATen calls of the current node, views included."""
        self.lifted = False
        """Whether the current node made a tensor of Python data."""
        self.refusal: Refusal | None = None
        self.refused_in: int | None = None
        """The sequence number of the autograd node in whose backward a call was last refused."""
        self.script: list[tuple[Operator, Any]] = []
        """Each call that became a kernel, with its result in terms of views and operands."""
        self.called: list[Kernel] = []
        """The kernel of each of those calls."""
        self.passed: set[Operator] = set()
        """The operators of all other calls, which touch no values."""
        self.unread: set[Any] = set()
        """Outside storages that no kernel reads: cuDNN passes its dropout's to every network."""
        self._target, self._banned = target, banned
        self._keeps_views = target.keeps_views or logger.isEnabledFor(logging.DEBUG)
        self._first_buffer = 0
        # Each storage's buffer, and the element at which the buffer starts.
        self._storages: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()
        self._layouts: dict[int, tuple[ref[torch.Tensor], View]] = {}
        """By id: the tensors whose views are known."""
        self.positions: dict[int, list[int]] = {}
        """By buffer: the input tensors on it."""
        self._add_inputs(inputs)

    def begin(self, node: int, name: str) -> None:
        """The calls that follow belong to the node with this position and this name."""
        self.node, self.calls, self.lifted, self.refusal = node, 0, False, None
        self._is_recurrent = name in RECURRENT
        self._first_buffer = len(self.plan.buffers)

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Let other nodes run in the middle of the current one, which is being watched."""
        state = self.calls, self.lifted, self.refusal, self._is_recurrent, self._first_buffer
        with self.paused():
            yield
        self.calls, self.lifted, self.refusal, self._is_recurrent, self._first_buffer = state

    def forget_layouts(self) -> None:
        self._layouts.clear()

    def living_roots(self, plan: Plan) -> list[torch.Tensor] | None:
        """The recorded run's own results on a plan's bases, unless one has been freed."""
        storages = {buffer: storage for storage, (buffer, _) in self._storages.items()}
        roots = []
        for index in plan.bases:
            if index not in storages:
                return None
            buffer = plan.buffers[index]
            empty = torch.empty(0, dtype=buffer.dtype, device=buffer.device)
            roots.append(empty.set_(storages[index], 0, *buffer.root.layout[:2]))
        return roots

    def view(self, tensor: torch.Tensor) -> View:
        known = self._layouts.get(id(tensor))
        return known[1] if known and known[0]() is tensor else self._measure(tensor)

    def buffers_of(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        found = [self._storages.get(t.untyped_storage()) for t in tensors if is_plain(t)]
        return {buffer for buffer, _ in filter(None, found)}

    def _measure(self, tensor: torch.Tensor) -> View:
        if not is_plain(tensor):
            raise Refused("tensor-kind", "a tensor is not plain, dense and strided")
        known = self._storages.get(tensor.untyped_storage())
        if known is None:
            raise Refused("outside-tensor", "a tensor comes from outside the graph")
        view, buffer = layout_of(tensor, *known), self.plan.buffers[known[0]]
        if tensor.dtype != buffer.dtype:
            raise Refused("tensor-kind", "a tensor's memory is read as another dtype")
        if view.offset < 0 or (view.end > buffer.length and tensor.numel()):
            raise Refused("storage", "a view reaches outside the tensor that it was made from")
        self._layouts[id(tensor)] = ref(tensor), view
        return view

    def adopt(self, tensor: torch.Tensor) -> View | None:
        """Give a buffer to a tensor whose storage is new."""
        if not is_plain(tensor) or (storage := tensor.untyped_storage()) in self._storages:
            return None
        root = layout_of(tensor, len(self.plan.buffers))
        self.plan.buffers.append(Buffer(tensor.dtype, tensor.device, root.end, root))
        self._storages[storage], self._layouts[id(tensor)] = (root.buffer, 0), (ref(tensor), root)
        return root

    def tolerate(self, tensor: torch.Tensor) -> None:
        """Know the result of a refused node, so that later nodes are judged on their own."""
        if self.adopt(tensor):
            self._span_storage(tensor)

    def _span_storage(self, root: torch.Tensor) -> None:
        length = root.untyped_storage().nbytes() // root.itemsize
        self.plan.buffers[self.view(root).buffer].length = length

    def intercept(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        facts = facts_of(op)
        points = self._is_recurrent and op.__name__ in kernels.POINTS_AT_STORAGE
        if points:
            self._layouts.pop(id(args[0]), None)
        if facts.is_view or points or self.refusal is not None:
            result = facts.call(*args, **kwargs)  # whoever uses a view checks it
            self._pass(op, args, kwargs, result)
            return result
        given = facts.named(args, kwargs)
        try:
            kernel = self._before(op, facts, given)
        except Exception as error:
            self.refusal = refusal_for(error)
        result = facts.call(*args, **kwargs)
        if self.refusal is None:
            try:
                result = _with_seeds_on_device(op, given, result)
                if self._after(kernel, facts, given, result):
                    result = (
                        self._separate(result) if facts.name in kernels.RETURN_PARTS else result
                    )
                    self._write_script(op, kernel, given, result)
                    self.called.append(kernel)
                else:
                    self._pass(op, args, kwargs, result)
            except Exception as error:
                self.refusal = refusal_for(error)
        if self.refusal is not None:
            self.refused_in = private_torch.running_sequence_number()
        return result

    def _pass(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Note a call that touches no values."""
        self.passed.add(op)
        if op is _aten._unsafe_view.default:  # a view that only its schema denies
            op = _aten.view.default
        if not self._keeps_views or self.refusal is not None or not op.is_view:
            return
        # What `as_strided` is given depends on where an input lies in its storage.
        if op is _aten.as_strided.default or len(tensors_in([args, [*kwargs.values()]])) != 1:
            return
        with suppress(Refused):
            given = facts_of(op).named(args, kwargs)
            arguments = {name: self._operand(value) for name, value in given.items()}
            made = list(map(self.view, tensors_in(result)))
            call = Kernel(op, arguments, [*made], [], self.node)
            self.plan.views.setdefault(call.operands()[0], None)
            for view in made:
                self.plan.views.setdefault(view, call)

    def _write_script(
        self, op: Operator, kernel: Kernel, given: dict[str, Any], result: Any
    ) -> None:
        if type(result) is torch.Tensor and kernel.results[0] is not None:
            self.script.append((op, kernel.results[0]))
            return
        operands = list(map(id, leaves(list(given.values())))) if result is not None else []

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return Operand(operands.index(id(value))) if id(value) in operands else self.view(value)

        self.script.append((op, map_leaves(describe, result)))

    def _separate(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give each of the parts a buffer of its own, so that it can be an output."""
        *others, parts = result
        clones = [part.clone() for part in parts]
        for part, clone in zip(parts, clones, strict=True):
            operands, results = {"self": self.view(part)}, [self.adopt(clone)]
            self.plan.kernels.append(Kernel(_aten.clone.default, operands, results, [], self.node))
        return *others, clones

    def _add_inputs(self, inputs: Sequence[torch.Tensor]) -> None:
        """Inputs that share a storage share a buffer, which spans just those inputs."""
        self.plan.inputs = [None] * len(inputs)
        groups: dict[Any, list[int]] = {}
        for position, tensor in enumerate(inputs):
            if is_plain(tensor):
                groups.setdefault(tensor.untyped_storage(), []).append(position)
        for storage, positions in groups.items():
            buffer, first = len(self.plan.buffers), inputs[positions[0]]
            start = min(int(inputs[position].storage_offset()) for position in positions)
            views = [layout_of(inputs[position], buffer, start) for position in positions]
            length = max(view.end for view in views)
            self.plan.buffers.append(
                Buffer(first.dtype, first.device, length, views[0], positions[0])
            )
            self._storages[storage], self.positions[buffer] = (buffer, start), positions
            for position, view in zip(positions, views, strict=True):
                self.plan.inputs[position] = view

    def _before(self, op: Operator, facts: OperatorFacts, given: dict[str, Any]) -> Kernel:
        if not self._target.admits(op):
            raise Refused("unknown-operator", f"{op} is not one of torch's own operators")
        if refusal := self._banned.get(op) or judging.kernel_objection(facts, given):
            raise Refused(*refusal)
        if op is _aten.lift_fresh.default:
            self.lifted = True
            return Kernel(_aten.clone.default, {"self": given["self"].clone()}, [], [], self.node)
        if given.get("dropout_state") is not None and not (given["train"] and given["dropout"]):
            self.unread.add(given["dropout_state"].untyped_storage())
            given = given | {"dropout_state": None}
        arguments = {name: self._operand(value) for name, value in given.items()}
        written = facts.written(arguments)
        writes = [view for view in leaves(written) if view is not None] if written else []
        grad_mode = facts.name in kernels.READ_GRAD_MODE and torch.is_grad_enabled()
        return Kernel(op, arguments, [], writes, self.node, grad_mode)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.view(value)
        return map_leaves(self._operand, value) if isinstance(value, list | tuple) else value

    def _after(
        self, kernel: Kernel, facts: OperatorFacts, given: dict[str, Any], result: Any
    ) -> bool:
        """Return whether the call has become a kernel of the plan."""
        op, returned = kernel.op, leaves(result)
        if facts.name in kernels.SHAPE_QUERIES:
            return False
        if facts.changes_layout:
            if self._measure(given["self"]).buffer < self._first_buffer:
                raise Refused("metadata-write", f"{op} changes a tensor's layout in place")
            return False
        if facts.name in kernels.RETURN_SIZES:
            returned = [None if type(value) is int else value for value in returned]
        if not all(value is None or isinstance(value, torch.Tensor) for value in returned):
            raise Refused("host-read", f"{op} returns a Python value")
        if kernel.writes:
            targets = tensors_in(facts.written(given))
            if [self._measure(tensor) for tensor in targets] != kernel.writes:
                raise Refused("metadata-write", f"{op} resizes a tensor")
        kernel.results = [None if value is None else self.adopt(value) for value in returned]
        if facts.name in kernels.RETURN_PARTS and result[-1]:
            self._span_storage(result[-1][0])
        aliases = [
            self.view(value)
            for value, new in zip(returned, kernel.results, strict=True)
            if value is not None and new is None
        ]
        if any(view.offset for view in filter(None, kernel.results)):
            raise Refused("storage", f"{op} returns a part of a larger tensor")
        if aliases and not (kernel.writes or any(kernel.results)):
            return False
        if any(kernel.results) and aliases and facts.name not in kernels.RETURN_PARTS:
            operands = set(map(id, leaves(list(given.values()))))
            pairs = zip(returned, kernel.results, strict=True)
            if not all(new or value is None or id(value) in operands for value, new in pairs):
                raise Refused("storage", f"{op} returns both new tensors and views")
        if refusal := self._target.objection(kernel, self.plan):
            raise Refused(*refusal)
        self.plan.kernels.append(kernel)
        return True


def _with_seeds_on_device(op: Operator, given: dict[str, Any], result: Any) -> Any:
    """Efficient attention returns its seed on the device in a capture, and otherwise on the host.

    Without dropout nothing reads it, so the recording may go on with what a capture would get.
    """
    if op is not _aten._scaled_dot_product_efficient_attention.default or given.get("dropout_p"):
        return result
    return *result[:2], *[result[0].new_empty(seed.shape, dtype=seed.dtype) for seed in result[2:]]
