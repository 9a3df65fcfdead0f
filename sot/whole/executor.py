"""The executor that traces a call as one graph, or refuses it.

It only rehearses: whatever it writes is undone, and the segment that it records then runs the call.
Where a way around a refusal exists, it adds that to its hints, and the caller starts again.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

import torch

from sot import private_torch
from sot.executor import OpcodeExecutor, Shape
from sot.executor.escape import reach
from sot.executor.exits import Arrival, Translation
from sot.executor.frames import Frame
from sot.executor.python import sequences
from sot.executor.pytorch import modes
from sot.executor.pytorch.tensor_table import Operation, operation_of
from sot.executor.table import Keywords, Result
from sot.flags import Settings
from sot.instructions import Program, decode
from sot.ir.control import HostNode
from sot.report import Place
from sot.trace.history import History
from sot.trace.signals import Break, Finished, Stop
from sot.trace.symbols import START, Constant, Node, Symbol
from sot.trace.trace import values_of
from sot.trace.values import NULL, SCALARS, TENSORS, TRUE, Var
from sot.whole import casts, changes, counting, growing, printing, steps, witnesses  # noqa: F401
from sot.whole.backups import Backup
from sot.whole.errors import NoSource, Refusal
from sot.whole.stand_ins import is_growing
from sot.whole.table import HANDLERS, PASS, whole
from sot.whole.trace import Region, WholeTrace

Convert = Callable[[CodeType, dict[str, Any]], CodeType]
LARGEST = 200_000
"""The number of tensor operations from which on an unrolled loop is taken to be endless."""

_HOST_READS = ("tensor-branch", "tensor-value")


@dataclass
class Hints:
    """What earlier attempts at one function have learned."""

    remedies: set[Hashable] = field(default_factory=set)
    programs: dict[int, tuple[CodeType, Program]] = field(default_factory=dict)
    """By the id of a code object: that object, and its converted form."""

    is_for_saving: bool = False
    branches_on_sizes: bool = False
    """Whether a test of a free size is a `cond`, and not a guard or a check."""

    def __contains__(self, remedy: Hashable) -> bool:
        return remedy in self.remedies


class WholeExecutor(OpcodeExecutor):
    trace: WholeTrace
    steps = steps.wrap(OpcodeExecutor.steps)

    def __init__(
        self, history: History, settings: Settings, hints: Hints, convert: Convert
    ) -> None:
        super().__init__(history, settings)
        self.trace = WholeTrace(history, settings.allow_dynamic_shape, self._site)
        self.hints, self.trace.is_for_saving = hints, hints.is_for_saving
        self.changed: list[str] = []
        """The outer places that the call leaves changed."""
        self.error: str | None = None
        """What the call raises, if it does."""
        self.short_circuits: dict[tuple[Frame, int], Var] = {}
        """The value of an `and` or `or` whose test has been answered with a plain bool."""
        self.peeled: set[tuple[Frame, int]] = set()
        self.unrollable: list[Hashable] = []
        """The remedies that would unroll the loops that have become nodes."""
        self.moved: dict[int, tuple[Var, Region]] = {}
        """The iterators that a region has advanced."""
        self.printed = sequences.make_list(self.trace, [])
        self.printing_to: Var | None = None
        self.prints = False
        self._convert = convert
        self._draws = witnesses.Draws()

    def rehearse(self, shape: Shape, state: list[Any]) -> Translation:
        trace = self.trace
        with contextlib.ExitStack() as stack:
            if (
                private_torch.has_saved_tensor_hooks()
            ):  # Checkpointing counts the tensors that are saved.
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
                )
            try:
                translation = self.translate(shape, Arrival.CONTINUE, list(state))
            finally:
                for setter, args in reversed(trace.graph.modes):
                    setter(*args)
                self._draws.rewind()
                self.changed = trace.undo.run()
        if not all(iterator.virtual for iterator, _ in self.moved.values()):
            raise changes.refusal("the position of an iterator")
        steps.ensure_usable(translation.recording)
        _allow_restart(trace)
        return translation

    def _run_to_end(self, shape: Shape, arrival: Arrival, state: list[Any]) -> Finished:
        try:
            self._arrive(shape, arrival, state)
            self.go_on()
        except Finished as end:
            if end.raised:
                error = end.result.value
                self.error = f"{type(error).__name__}: {BaseException.__str__(error)}"
            if not self.trace.unordered.keys().isdisjoint(
                reach(self.trace, [end.result, *self.trace.written.values()])
            ):
                reason = "the call goes through a set whose order it cannot know, and keeps the set"
                raise Refusal("set-order", reason) from None
            end.__context__ = None
            return end.with_traceback(None)

    def go_on(self) -> NoReturn:
        try:
            self._run()
        except Stop as stop:
            raise self._rewound(stop) from None
        except Refusal as refusal:
            self.locate(refusal)
            raise

    # Refusals

    def _rewound(self, stop: Stop) -> NoReturn:
        refusal = steps.refusal_for(self, stop)
        self.locate(refusal)
        raise refusal from None

    def locate(self, refusal: Refusal) -> None:
        if refusal.place is None:
            refusal.stubs = self.call_stack()
            frames = [frame for frame in self.frames if not frame.hidden]
            own = [frame for frame in frames if not _is_library(frame.globals.value)] or frames
            if own:
                code = own[-1].program.code
                refusal.place = Place(code.co_filename, own[-1].current.line, code.co_qualname)
        if refusal.code == "growing-list" and self.unrollable and not self.is_new(refusal.remedy):
            refusal.remedy = self.unrollable[-1]

    def is_new(self, remedy: Hashable) -> bool:
        return remedy is not None and remedy not in self.hints

    def site_of(self, label: int) -> Hashable:
        return self.frames[-1].program, label

    def convert(self, frame: Frame, is_needed: bool) -> None:
        """Start again with this frame's function converted, unless it is so already."""
        code, programs = frame.program.code, self.hints.programs
        if any(program is frame.program for _, program in programs.values()):
            return
        try:
            programs[id(code)] = code, decode(self._convert(code, frame.globals.value))
        except NoSource as error:
            if is_needed:
                reason = f"{code.co_qualname} branches on a tensor's value, but {error}"
                raise Refusal("no-source", reason) from None
        else:
            raise Refusal(
                "unconverted", f"{code.co_qualname} is not converted", ("convert", id(code))
            )

    # What differs from tracing a segment

    def push(self, frame: Frame) -> None:
        found = self.hints.programs.get(id(frame.program.code))
        if found is not None:
            _switch_program(frame, found[1])
        super().push(frame)

    def turn(self, frame: Frame) -> None:
        if self.trace.graph.size > LARGEST:
            raise Refusal("too-deep", f"this loop unrolls to more than {LARGEST} operations")

    def drop(self, var: Var, successor: Var | None = None) -> None:
        """The caller holds every argument until the call ends."""

    def keep_interruptible(self) -> None:
        """A whole graph has one start."""

    def note_lasting(self, node: Node) -> None:
        """A whole graph that fails is undone."""

    def call(self, callee: Var, args: Sequence[Var], kwargs: Keywords) -> Result:
        trace = self.trace
        handler = HANDLERS.get(id(callee.value))
        if handler is not None:
            trace.fix(callee)
        everything = [*args, *kwargs.values()] if trace.runs else ()
        if any(map(is_growing, everything)):
            if (result := growing.call(self, callee, args, kwargs)) is not PASS:
                return result
        if handler is not None and (result := _handle(self, handler, args, kwargs)) is not PASS:
            if self.printing_to is not None and not trace.regions:
                printing.flush(self)
            return result
        if self.hints.branches_on_sizes and operation_of(callee.value):
            if casts.split(self, callee, args, kwargs):
                return None
        try:
            return super().call(callee, args, kwargs)
        except Break as stop:
            if stop.code in _HOST_READS and all(_is_operand(arg) for arg in args):
                if (result := casts.read(self, callee.value, args, kwargs)) is not None:
                    return result
            elif stop.code == "error" and casts.tame(self, args):
                return super().call(callee, args, kwargs)
            elif stop.code == "data-dependent-value" and casts.split(self, callee, args, kwargs):
                return None
            elif stop.code in ("cache-miss", "import"):
                _warm_up(self, stop, callee, args, kwargs)
            raise

    def operate(
        self, op: Operation, function: Any, values: list[Any], keywords: Any, written: list[Var]
    ) -> Any:
        given = [*values, *keywords.values()]
        self._draws.keep(modes.save_generators([v for v in given if type(v) is torch.Generator]))
        return witnesses.operate(self.trace, op, function, [*values, keywords], written)

    def keep_failure_exact(self, op: Operation) -> None:
        trace = self.trace
        is_handled = any(f.current.handler is not None and not f.trusted for f in self.frames)
        if trace.effects or trace.regions or is_handled:
            trace.graph.needs_restart = True

    def emit(self, node: Node) -> None:
        """Add a node that runs on the host, and may fail."""
        graph = self.trace.graph
        if isinstance(node.target, HostNode):
            node.target.place = self.place()
        graph.nodes.append(node)
        graph.size += 1
        self.progress()
        if graph.wrote_outer:
            graph.needs_restart, node.stack = True, self.call_stack()


@whole(torch.compiler.is_compiling)
def _is_compiling(ex: WholeExecutor) -> Var:
    return TRUE


def _handle(ex: WholeExecutor, handler: Any, args: Sequence[Var], kwargs: Keywords) -> Result:
    try:
        return handler(ex, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
    return PASS


def _is_library(scope: dict[str, Any]) -> bool:
    package = str(scope.get("__name__")).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _is_operand(var: Var) -> bool:
    return type(var.value) in TENSORS or type(var.value) in SCALARS


def _warm_up(ex: WholeExecutor, stop: Break, callee: Var, args: Any, kwargs: Keywords) -> None:
    """Fill a cache or import a module for real, as only a first call would, and start again."""
    remedy = stop.code, ex.trace.site(), ex._steps
    if ex.is_new(remedy):
        with contextlib.suppress(Exception):
            callee.value(*values_of(args), **{name: var.value for name, var in kwargs.items()})
            raise Refusal(stop.code, stop.reason, remedy)


def _switch_program(frame: Frame, new: Program) -> None:
    """Make a frame that has yet to start run the converted function."""
    old = frame.program
    bound = len(old.slot_names) - len(old.code.co_freevars)
    given = dict(zip(old.slot_names[:bound], frame.slots, strict=False))
    cells = dict(zip(old.slot_names[bound:], frame.slots[bound:], strict=True))
    own = new.slot_names[: len(new.slot_names) - len(new.code.co_freevars)]
    frame.slots = [given.get(name, NULL) for name in own]
    frame.slots += [cells[name] for name in new.code.co_freevars]
    frame.program, frame.instructions = new, new.instructions


def _allow_restart(trace: WholeTrace) -> None:
    """A segment would split before an operation that may fail. A whole graph keeps copies."""
    graph = trace.graph
    if graph.needs_restart:
        for source in sorted(trace.overwritten, key=operator.attrgetter("order")):
            graph.generators.append(Symbol(START, "{0}({1})", (Constant(Backup), source)))
        graph.wrote_outer = False
    # The segment starts again after a failure unless the node has a stack.
    stack: tuple[Any, ...] = ()
    for node in graph.nodes:
        stack = node.stack = (node.stack or stack) if graph.wrote_outer else ()
