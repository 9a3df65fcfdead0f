"""What instructions and handlers may ask of the executor that runs them."""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from sot.executor import handlers
from sot.executor.frames import Frame, Stub, is_tracer_file, place_among
from sot.executor.pytorch import blocks, subclasses
from sot.executor.pytorch.tensor_table import TensorOperation
from sot.executor.table import Keywords, Result
from sot.flags import Settings
from sot.instructions import polls
from sot.report import Place, StrictModeError, note
from sot.trace.finalizers import has_finalizer, is_lasting
from sot.trace.history import History
from sot.trace.signals import Break, Fallback, Operation, Split, Stop
from sot.trace.symbols import Node, Parameter
from sot.trace.trace import Trace
from sot.trace.values import SCALARS, Var

BUDGET = 100_000
"""How many instructions may run without a tensor operation."""
DEEPEST = 250
LARGEST_UNROLLED = 20_000
"""The number of tensor operations from which on a loop's turns are segments."""
MOST_POLLS = 32
"""The number of turns from which on a loop that waits for a flag reads it anew each time."""


class Executor(ABC):
    """The state of one trace. `OpcodeExecutor` adds the loop that runs instructions on it."""

    def __init__(self, history: History, settings: Settings, is_native: bool = False) -> None:
        subclasses.load()
        self.trace: Trace = Trace(history, settings.allow_dynamic_shape, self._site)
        self.settings = settings
        self.is_native = is_native
        self.is_reusable = True
        self.finish_natively: Callable[[Any], Any]
        """Has CPython finish a nested call from its outcome. The runtime sets it."""
        self.frames: list[Frame] = []
        self.arity = 0
        self.inherited: set[int] = set()
        """The ids of the values that crossed a break, which nothing else may hold."""
        self.generators: dict[int, weakref.ref[Var]] = {}
        self.abandoned: list[Frame] = []
        """The frames of dropped generators that must be closed."""
        self._has_finalizers = False
        self._first_handlers: set[Hashable] = set()
        self._steps = self._progressed = 0
        self._limit = -1 if is_native else BUDGET
        self._pending: Stop | None = None
        self._turns: Counter[Hashable] = Counter()
        self._stacks: dict[Hashable, tuple[Stub, ...]] = {}
        self._activations: Counter[int] = Counter()

    @abstractmethod
    def call(self, callee: Var, args: Sequence[Var], kwargs: Keywords) -> Result:
        """Give the result of a call, or None after pushing a frame that will produce it."""

    @abstractmethod
    def run(self, polyfill: Callable[..., Any], *args: Var) -> Result:
        """Go on in one of the tracer's own Python functions."""

    @abstractmethod
    def execute(self) -> NoReturn:
        """Run instructions until something raises `Stop` or `Finished`."""

    def turn(self, frame: Frame) -> None:
        """Note a jump back to the head of a loop."""
        trace, head = self.trace, frame.pc
        if trace.doubts != frame.doubts and head not in frame.rolled:
            frame.doubts, code = trace.doubts, id(frame.program.code)
            if not frame.ordinal:
                self._activations[code] += 1
                frame.ordinal = self._activations[code]
            site = code, frame.ordinal, head
            self._turns[site] += 1
            if trace.history.rolls(site):
                frame.rolled |= {head}
        frame.turns += 1
        waits = frame.turns > MOST_POLLS and trace.graph.size and _awaits_flag(frame)
        if waits or trace.graph.size > LARGEST_UNROLLED:
            frame.rolled |= {head}
        if head in frame.rolled and not self.is_native:
            self._pending = Split("loop", "the number of turns of this loop is large or changes")
            self._limit = -1
        elif self._steps - max(self._progressed, frame.born) > BUDGET:
            self._pending = Fallback("budget", "this loop runs long without a tensor operation")
            self._limit = -1

    def fault(self, error: Exception) -> Break:
        """Turn an error in the executor's own code into a break. Raise any other again."""
        entry = error.__traceback__
        while entry is not None and entry.tb_next is not None:
            entry = entry.tb_next
        if isinstance(error, RecursionError):
            self.is_reusable = False
            return Break("depth", "the stack is too deep to trace")
        ours = entry is not None and is_tracer_file(entry.tb_frame.f_code.co_filename)
        if not ours or isinstance(error, StrictModeError):
            raise error
        assert entry is not None
        where = f"{Path(entry.tb_frame.f_code.co_filename).name}:{entry.tb_lineno}"
        record = note("fault", "executor", f"{error!r} at {where}", self.place())
        if self.settings.strict:
            raise StrictModeError(str(record)) from error
        self.is_reusable = False
        return Break("fault", "the tracer failed at this operation")

    def push(self, frame: Frame) -> None:
        if len(self.frames) >= DEEPEST and not frame.trusted and frame.generator is None:
            raise Break("depth", "calls are nested too deeply to trace")
        if not frame.pc:
            frame.born, frame.doubts = self._steps, self.trace.doubts
        self.frames.append(frame)

    def stop_at(self, stop: Break, pops: int, operation: Operation) -> NoReturn:
        """End the segment with a break that runs the instruction's operation."""
        if pops:
            del self.frames[-1].stack[-pops:]
        stop.operation = operation
        raise stop

    def drop(self, var: Var, successor: Var | None = None) -> None:
        """A frame lets go of a value. One that crossed a break lives until the segment ends."""
        is_inherited = type(var.symbol) is Parameter and bool(self.inherited)
        if (is_inherited or var.fresh) and self._has_finalizers and has_finalizer(var.value):
            self._pending = Split("finalizer", "an object that has a finalizer is dropped")
            self._limit = -1
        elif is_inherited and not var.known:
            values = var.value, (successor or var).value
            if not any(type(value) in SCALARS or is_lasting(value) for value in values):
                self.trace.dropped.append(var.symbol)

    def drop_locals(self, frame: Frame) -> None:
        """A frame has ended, and its caller goes on."""
        if self._has_finalizers:
            held = {id(var.value) for other in self.frames for var in other.vars()}
            for var in frame.slots:
                if id(var.value) not in held and has_finalizer(var.value):
                    self.drop(var)

    def progress(self) -> None:
        """Note a tensor operation."""
        self._progressed = self._steps
        if self._pending is None:
            self._limit = self._steps + BUDGET

    def may_catch(self) -> bool:
        return any(f.current.handler is not None or f.generator is not None for f in self.frames)

    def operate(
        self, op: TensorOperation, function: Any, args: list[Any], kwargs: Any, written: list[Var]
    ) -> Any:
        """Run a tensor operation on the witnesses."""
        return function(*args, **kwargs)

    def keep_interruptible(self) -> None:
        """An interrupt of a graph goes to the handlers of the segment's start."""
        if not self._first_handlers.issuperset(handlers.for_interrupts(self.frames)):
            raise Split("interrupt-handler", "this starts a block that handles interrupts")

    def keep_failure_exact(self, op: TensorOperation) -> None:
        """A graph that has written cannot restart, so no handler may wait for its failure."""
        # No polyfill's handler catches an operator's error.
        handled = any(f.current.handler is not None and not f.trusted for f in self.frames)
        # A graph that fails gets its first modes back, which may be all that the handlers would do.
        handled = handled and not blocks.only_restore_modes(
            self.frames, self._first_handlers, self.trace.graph.modes
        )
        # Only CPython gives the error the context of an exception that is being handled.
        handled = handled or any(frame.handled is not None for frame in self.frames)
        if self.trace.effects.needs_graph or handled and self.trace.graph.wrote_outer:
            reason = f"{op.name} can fail, and follows a write to an outer tensor"
            raise Split("failure-after-write", reason)
        if handled:
            raise Break("failure-after-write", "a write to an outer tensor can fail half-way")

    def note_lasting(self, node: Node) -> None:
        """If the graph stops at this node or later, its writes stay, so the journal's must too."""
        graph, effects = self.trace.graph, self.trace.effects
        if not (effects.is_settled or effects.needs_graph or handlers.runs_users_code(self.frames)):
            effects.settle(graph.early_effects)
            graph.pauses.append(node.order)

    def call_stack(self) -> tuple[Stub, ...]:
        """The nodes that a loop makes at one line share theirs."""
        shown = [frame for frame in reversed(self.frames) if not frame.hidden]
        key = tuple([(frame.program, frame.pc, id(frame.globals.value)) for frame in shown])
        stack = self._stacks.get(key)
        if stack is None:
            stack = self._stacks[key] = tuple([frame.stub() for frame in shown])
        return stack

    def place(self) -> Place | None:
        return place_among(self.frames)

    def _site(self) -> Hashable:
        return tuple([(id(frame.program.code), frame.pc) for frame in self.frames[-4:]])


def _awaits_flag(frame: Frame) -> bool:
    """torch's own loops test only their options, as an optimizer does for each parameter."""
    return not frame.is_torch and polls(frame.program, frame.pc)
