"""Replay through device graphs, which freeze addresses: static buffers, copy-in and cloning out.

Nothing here knows CUDA. A `GraphDevice` only captures and replays.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from sot import private_torch
from sot.backends.replay import budget, device_numbers, graph_rules
from sot.backends.replay.driver import Refusal, Refused, Replay, foreign_device, report
from sot.backends.replay.python_replay import footprint, kernel_function, output_function
from sot.ir.plan import Kernel, Plan, View, leaves, tensors_in

T = TypeVar("T")
Tensors = Sequence[torch.Tensor]

_ALIGNMENT = 16
_MOVES_BEFORE_COPYING = 2
_MOST_ADDRESS_SETS = 256
_MOST_LEASES = 8
"""Forwards with one set of addresses that may wait for their backward at once."""
# Estimates, not measurements: a launch saved is worth about one extra kernel, or this much copying.
_FEWEST_SAVED_LAUNCHES = 4
_BYTES_PER_LAUNCH = 1 << 20


class Graph(Protocol):
    """It is destroyed with its last reference."""

    def replay(self) -> None: ...


class GraphDevice(Protocol):
    def owns(self, device: torch.device) -> bool: ...

    def is_capturing(self) -> bool:
        """Whether the caller is inside a capture of its own."""

    def warm_up(self, function: Callable[[], T]) -> T: ...

    def capture(
        self, function: Callable[[], T], generators: Sequence[torch.Generator], own_pool: bool
    ) -> tuple[Graph, T] | None:
        """Record, running no kernel. Results survive other graphs' replays only in an own pool.

        A failure raises `Refused`. None means that another thread is capturing.
        """

    def turn(self) -> AbstractContextManager[bool]:
        """Take the pool for one call. Gives False if another thread has it."""


@dataclass(frozen=True)
class GraphDriver:
    device: GraphDevice

    def objection(self, kernel: Kernel, plan: Plan) -> Refusal | None:
        return foreign_device(kernel, plan, self.device.owns) or graph_rules.objection(kernel, plan)

    def can_vary(self, kernel: Kernel, argument: str, plan: Plan) -> bool:
        return device_numbers.can_vary(kernel, argument, plan)

    def available(self) -> bool:
        return not self.device.is_capturing()

    def warm_up(self, function: Callable[[], T]) -> T:
        return self.device.warm_up(function)

    def pays(self, plan: Plan, static: Sequence[bool]) -> bool:
        copied = [b for b, at in _read_inputs(plan).items() if not all(static[i] for i in at)]
        nbytes = sum(plan.buffers[buffer].nbytes for buffer in (*copied, *plan.bases))
        saved = len(plan.kernels) - len(plan.bases) - bool(copied) - nbytes / _BYTES_PER_LAUNCH
        return saved >= _FEWEST_SAVED_LAUNCHES

    def load(self, plan: Plan, static: Sequence[bool]) -> Replay:
        if not all(self.device.owns(plan.buffers[buffer].device) for buffer in plan.bases):
            raise Refused("device", "an output lies on another device")
        return GraphReplay(self.device, plan, static)


@dataclass
class _Capture:
    graph: Graph
    roots: list[torch.Tensor]
    watchers: list[weakref.ref[Any]]
    lease: Callable[[], torch.Tensor | None] = lambda: None
    """Gives a tensor while a backward pass may still read this graph's results in place."""


class GraphReplay:
    """One plan, with a graph for each set of addresses that its bound inputs keep coming at.

    A training forward lends its activations to the backward, and has a graph for each open lease.
    """

    def __init__(self, device: GraphDevice, plan: Plan, static: Sequence[bool]) -> None:
        self._device = device
        self._numbers = device_numbers.DeviceNumbers(plan)
        self._plan = self._numbers.plan
        self._lent = [buffer in plan.lent for buffer in plan.bases]
        self._kernels, self._outputs = kernel_function(self._plan), output_function(plan)
        self._members, self._written = _read_inputs(plan), plan.written()
        self._extents = [
            (positions[0], buffer.root.offset * buffer.dtype.itemsize, buffer.nbytes, index)
            for index, positions in self._members.items()
            if (buffer := plan.buffers[index]).length
        ]
        """For each: its first tensor, the bytes before that one's start, and its size."""
        for index, positions in self._members.items():
            if index in self._written and len(positions) > 1:
                raise Refused("aliased-inputs", "an input that is written shares its memory")
        self._bound = [b for b, at in self._members.items() if all(static[i] for i in at)]
        self._copied: dict[int, torch.Tensor] = {}
        """By input position: its stand-in at a fixed address."""
        self._captures: dict[tuple[int, ...], list[_Capture]] = {}
        self._candidates: set[tuple[int, ...]] = set()
        self._moves: Counter[int] = Counter()
        self._watchers_of_lost: list[weakref.ref[Any]] = []
        """They go on counting, so that inputs which move together are found out together."""
        self._ever_captured = False
        temporaries = _peak_temporaries(plan)
        self._fixed_nbytes = footprint(plan) + (0 if plan.lent else temporaries)
        self._graph_nbytes = sum(plan.buffers[buffer].nbytes for buffer in plan.bases)
        self._graph_nbytes += temporaries if plan.lent else 0
        self._copy_in(sorted(self._members.keys() - self._bound))

    @property
    def nbytes(self) -> int:
        graphs = sum(map(len, self._captures.copy().values()))
        return self._fixed_nbytes + self._graph_nbytes * max(1, graphs)

    def run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> tuple[Any, ...] | None:
        tensors = tensors_in(inputs)
        if self._device.is_capturing() or not self._numbers.fit(scalars):
            return None
        with self._device.turn() as mine:
            if not mine or not self._can_copy(tensors):
                return None
            capture = self._free_capture(tensors) or self._capture(tensors)
            if capture is None:
                return None
            with private_torch.kernels_only():
                roots = self._replay(capture, tensors, scalars)
        if self._plan.bumped:
            torch.autograd.graph.increment_version([tensors[i] for i in self._plan.bumped])
        return self._outputs(tensors, roots)

    def _replay(self, capture: _Capture, tensors: Tensors, scalars: Sequence[Any]) -> Tensors:
        pairs = {i: (_once(mine), _once(tensors[i])) for i, mine in self._copied.items()}
        if pairs:
            targets, sources = zip(*pairs.values(), strict=True)
            private_torch.foreach_copy(targets, sources)
        self._numbers.write(scalars)
        capture.graph.replay()
        for position, (mine, theirs) in pairs.items():
            if self._plan.input_view(position).buffer in self._written:
                theirs.copy_(mine)
        marks = zip(capture.roots, self._lent, strict=True)
        clones = iter(_clones([root for root, is_lent in marks if not is_lent]))
        marks = zip(capture.roots, self._lent, strict=True)
        roots = [root if is_lent else next(clones) for root, is_lent in marks]
        if self._plan.lent:
            first = self._lent.index(True)
            roots[first] = roots[first].detach()
            capture.lease = weakref.ref(roots[first])
        return roots

    def _free_capture(self, tensors: Tensors) -> _Capture | None:
        captures = self._captures.get(self._addresses(tensors), ())
        return next((capture for capture in captures if capture.lease() is None), None)

    def _addresses(self, tensors: Tensors) -> tuple[int, ...]:
        return tuple([tensors[self._members[buffer][0]].data_ptr() for buffer in self._bound])

    def _can_copy(self, tensors: Tensors) -> bool:
        """Alignment steers kernel choice, and a copy would hide writes from overlapping inputs."""
        for position, mine in self._copied.items():
            if (tensors[position].data_ptr() - mine.data_ptr()) % _ALIGNMENT:
                self._note("misaligned-input", "an input lies off a 16-byte boundary")
                return False
        if not self._written or not self._copied:
            return True
        overlap = self._copy_hides_a_write(tensors)
        if overlap:
            self._note("aliased-inputs", "an input that is written shares its memory")
        return not overlap

    def _note(self, code: str, reason: str) -> None:
        places = (kernel.node.meta.get("place") for kernel in self._plan.kernels)
        report(Refusal(code, reason), next(places, None))

    def _copy_hides_a_write(self, tensors: Tensors) -> bool:
        spans = sorted([(tensors[at].data_ptr() - lead, n, b) for at, lead, n, b in self._extents])
        reach = 0
        for index, (start, nbytes, buffer) in enumerate(spans):
            for before, length, other in spans[:index] if start < reach else ():
                is_copied = buffer not in self._bound or other not in self._bound
                if start < before + length and is_copied and self._written & {buffer, other}:
                    return True
            reach = max(reach, start + nbytes)
        return False

    def _capture(self, tensors: Tensors) -> _Capture | None:
        self._copy_what_moves()
        addresses = self._addresses(tensors)
        if len(self._captures.get(addresses, ())) >= _MOST_LEASES:
            self._note("leased", f"{_MOST_LEASES} forwards are waiting for their backward already")
            return None
        if self._ever_captured and addresses not in self._candidates:
            self._candidates.add(addresses)
            return None
        if not self._can_copy(tensors):
            return None
        fixed = [self._copied.get(position, tensor) for position, tensor in enumerate(tensors)]

        def kernels() -> list[torch.Tensor]:
            with private_torch.kernels_only():
                return self._kernels(fixed, self._numbers.tensors)

        captured = self._device.capture(kernels, _generators(self._plan), bool(self._plan.lent))
        if captured is None:
            return None
        siblings = self._captures.setdefault(addresses, [])
        watchers = [self._watch(b, tensors, addresses) for b in self._bound if not siblings]
        siblings.append(capture := _Capture(*captured, watchers))
        self._ever_captured = True
        self._candidates.discard(addresses)
        budget.enforce()
        return capture

    def _watch(self, buffer: int, tensors: Tensors, addresses: tuple[int, ...]) -> weakref.ref[Any]:
        """A graph goes when memory that it reads is freed."""
        this = weakref.ref(self)

        def freed(_: object) -> None:
            if (replay := this()) is not None:
                replay._moves[buffer] += 1
                if lost := replay._captures.pop(addresses, None):
                    replay._watchers_of_lost = lost[0].watchers

        return weakref.ref(tensors[self._members[buffer][0]].untyped_storage(), freed)

    def _copy_what_moves(self) -> None:
        moving = {b for b in self._bound if self._moves[b] >= _MOVES_BEFORE_COPYING}
        seen = [*self._candidates, *self._captures.copy()]
        if len(seen) >= _MOST_ADDRESS_SETS:
            columns = zip(self._bound, zip(*seen, strict=True), strict=True)
            moving |= {buffer for buffer, column in columns if len(set(column)) > 1}
        if moving:
            self._note("moving-input", "weights keep changing address, so each call copies them")
            self._bound = [buffer for buffer in self._bound if buffer not in moving]
            self._captures.clear()
            self._candidates.clear()
            self._copy_in(sorted(moving))

    def _copy_in(self, buffers: Sequence[int]) -> None:
        for index in buffers:
            buffer = self._plan.buffers[index]
            # A tensor made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                memory = _allocate((buffer.length,), buffer.dtype, buffer.device)
                for position in self._members[index]:
                    view = self._plan.input_view(position)
                    if _overlaps_itself(view):
                        raise Refused("overlapping-input", "an input's elements overlap in memory")
                    self._copied[position] = memory.as_strided(view.size, view.stride, view.offset)
            self._fixed_nbytes += buffer.nbytes


def _allocate(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=dtype, device=device)
    except torch.OutOfMemoryError:
        raise Refused("budget", "there is no memory for a graph's input buffers") from None


def _clones(roots: list[torch.Tensor]) -> Tensors:
    """A backward pass has a result for each parameter, so one call copies them all."""
    clones = [root.new_empty_strided(root.shape, root.stride()) for root in roots]
    if clones:
        private_torch.foreach_copy(clones, roots)
    return clones


def _read_inputs(plan: Plan) -> dict[int, list[int]]:
    """The input buffers that kernels use, each with the positions of the tensors on it."""
    used = {view.buffer for kernel in plan.kernels for view in kernel.operands()}
    members: dict[int, list[int]] = {}
    for position, view in enumerate(plan.inputs):
        if view is not None and view.buffer in used:
            members.setdefault(view.buffer, []).append(position)
    return members


def _once(tensor: torch.Tensor) -> torch.Tensor:
    """Narrow expanded dimensions, which cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    size = [n if s else min(n, 1) for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(size, tensor.stride(), tensor.storage_offset())


def _overlaps_itself(view: View) -> bool:
    reach = 1
    for stride, size in sorted(zip(view.stride, view.size, strict=True)):
        if stride and size > 1:
            if stride < reach:
                return True
            reach += stride * (size - 1)
    return False


def _generators(plan: Plan) -> list[torch.Generator]:
    values = leaves([list(kernel.arguments.values()) for kernel in plan.kernels])
    found = [value for value in values if isinstance(value, torch.Generator)]
    return list({private_torch.generator_identity(g): g for g in found}.values())


def _peak_temporaries(plan: Plan) -> int:
    live = peak = 0
    for kernel, dead in zip(plan.kernels, plan.deaths(), strict=True):
        made = [view.buffer for view in kernel.results if view and view.buffer not in plan.bases]
        live += sum(plan.buffers[buffer].nbytes for buffer in made)
        peak = max(peak, live)
        live -= sum(plan.buffers[buffer].nbytes for buffer in dead)
    return peak
