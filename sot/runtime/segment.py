"""A cached segment. Its source is made when it is first looked up, its graph when first hit."""

import linecache
import math
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import count
from types import SimpleNamespace
from typing import Any, Final

import torch

from sot import backends, native, private_torch
from sot.executor import Translation, exceptions
from sot.executor.pytorch import modes
from sot.flags import SOT_TIERING, IrMode, Settings
from sot.ir.checks import CheckFailed
from sot.report import StrictModeError, counters, note
from sot.runtime import debugging
from sot.runtime.interrupts import is_interrupt
from sot.runtime.isolation import BUILTINS
from sot.runtime.misses import explain_miss
from sot.runtime.native_guards import table_of
from sot.trace.codegen import Recording, Source, generate
from sot.trace.graph import build_graph

# A segment that does not finish returns an int: the line of the guard that failed, or one of these.
CHECK_FAILED: Final = 0
RESTART: Final = -1  # an operation raised; nothing has happened yet, so CPython can run the code
TOO_SMALL: Final = -2  # the guards hold, and the call should run the original function

# After this many runs, the native runtime takes over a segment's guards if it has this many.
_HOT, _MANY_READS = 6, 40

_LONGEST_WATCH = 10_000
_NO_PROFILER = SimpleNamespace(_is_profiler_enabled=False)

_numbers = count(1)


class Segment:
    def __init__(self, translation: Translation, settings: Settings, backend: backends.Backend):
        self.recording: Recording = translation.recording
        self.settings = settings
        self.backend = backend
        self.place = translation.place
        self.size = self.recording.graph.size
        self.is_large = self.size >= max(settings.min_graph_size, 1)
        self.serial = next(_numbers)
        self.number = counters.graphs + 1
        """What reports and flags call its graph, if that is large."""
        self.exit = translation.outcome[0]
        self.end = translation.code
        self.runs = 0
        self.replays: bool | None = None
        """Whether its graph was seen to replay. None until the graph has run."""
        self.is_first = False
        """Whether it starts a call, and so may hold the verdict that the call is too small."""
        self.skips: float = 0
        """How many more calls run the original function."""
        self.patience = 1
        self.run: Callable[..., Any] = self._first_run
        self.source: Source | None = None
        self.graph_module: torch.fx.GraphModule | None = None

    def _first_run(self, *state: Any) -> Any:
        verdict = (
            [f"if this.skips: return {TOO_SMALL}"] if self.is_first and not self.is_large else []
        )
        source = generate(self.recording, verdict)
        scope = {**source.constants, "deque": deque, "OrderedDict": OrderedDict, "this": self}
        scope |= {"__builtins__": BUILTINS}
        scope |= {"save_generators": modes.save_generators, "graph_failed": self._graph_failed}
        scope |= {"failed_at": self._failed_at, "Unexpected": _Unexpected}
        scope |= {"version": private_torch.version}

        def first_hit(*inputs: Any) -> Any:
            graph = self._build(source, list(inputs))
            if self.is_large and self.graph_module is not None:
                graph = self._watched(debugging.instrumented(self, graph, list(inputs)), scope)
            scope["graph"] = graph
            return graph(*inputs)

        def labelled(*inputs: Any) -> Any:
            with torch.profiler.record_function(f"dy2st graph {self.number}"):
                return scope["graph"](*inputs)

        scope |= {"profiler": torch.autograd.profiler if self.is_large else _NO_PROFILER}
        scope |= {"labelled": labelled}

        scope["graph"] = first_hit
        self.source, function = source, self._define(source.text, scope)
        runs = count()

        def warming(*state: Any) -> Any:
            is_hot = next(runs) >= _HOT or not SOT_TIERING.get()
            if is_hot and (runtime := native.runtime()) is not None:
                scope["guards"] = runtime.load_guards(table_of(source, self.recording.arity))
                self.run = self._define(source.variant, scope)
            elif native.loader.failed:
                self.run = function
            return function(*state)

        self.run = warming if len(source.reads) >= _MANY_READS else function
        return function(*state)

    def _watched(self, graph: Callable[..., Any], scope: dict[str, Any]) -> Callable[..., Any]:
        """Note for reports whether the graph replays, and then get out of its way."""
        runs = count()

        def watched(*inputs: Any) -> Any:
            before = counters.replays
            outputs = graph(*inputs)
            self.replays = counters.replays > before
            if self.replays or next(runs) > _LONGEST_WATCH:
                scope["graph"] = graph
            return outputs

        return watched

    def _define(self, text: str, scope: dict[str, Any]) -> Any:
        filename = f"<dy2st segment {next(_numbers)}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)
        exec(compile(text, filename, "exec"), scope)
        return scope["segment"]

    def _build(self, source: Source, inputs: list[Any]) -> Callable[..., Any]:
        parts = source.nodes, source.inputs, source.outputs, self.recording.graph.dynamic
        try:
            module = self.graph_module = build_graph(*parts)
        except Exception as error:
            self._fault("building the graph", error)
            return _restart
        if self.is_large:
            counters.compiled += 1
            try:
                if self.recording.graph.is_distributed:
                    from sot.distributed import program  # slow to import

                    return program.build(module, self.settings.ir_mode, self.backend)
                return backends.build(module, inputs, self.settings.ir_mode, self.backend)
            except Exception as error:
                self._fault("the backend", error)
        return backends.build(module, inputs, IrMode.TORCH, backends.resolve("eager"))

    def _fault(self, culprit: str, error: Exception) -> None:
        record = note("fault", "backend", f"{culprit} raised {error!r}", self.place)
        if self.settings.strict:
            raise StrictModeError(str(record)) from error

    def _lasting_failure(self, error: BaseException) -> dict[str, Any] | None:
        """What is known of the node that raised, if the segment cannot start again. Else None."""
        if isinstance(error, CheckFailed | _Unexpected):
            return None
        module = self.graph_module
        node = None if module is None else backends.blame(error, module)
        if node is None and module is not None:
            node = next((n for n in module.graph.nodes if n.meta.get("stack")), None)
        if node is not None and node.meta["stack"] or private_torch.has_saved_tensor_hooks():
            return {"stack": (), "order": 0} if node is None else node.meta
        return None

    def _failed_at(self, error: BaseException, has_written: bool) -> int:
        """The journal entries before this position must run although the graph has failed."""
        if not is_interrupt(error):
            reached = (self._lasting_failure(error) or {"order": 0})["order"]
        elif self.graph_module is not None and (node := backends.blame(error, self.graph_module)):
            reached = node.meta.get("order", 0)
        else:  # Python handles a signal before a replay or after it.
            reached = math.inf if has_written else 0
        return max((pause for pause in self.recording.graph.pauses if pause <= reached), default=0)

    def _graph_failed(self, error: BaseException, generators: Any) -> int:
        """Called while `error` is being handled."""
        for setter, args in reversed(self.recording.graph.modes):
            setter(*args)
        if is_interrupt(error) or isinstance(error, StrictModeError):
            backends.acquit(error)
            raise
        failure = self._lasting_failure(error)
        backends.acquit(error)
        if failure is not None:
            for setter, args in failure.get("modes", ()):
                setter(*args)
            exceptions.trim_traceback(error)
            for stub in failure["stack"]:
                exceptions.add_entry(error, stub)
            raise
        for generator, state in generators:
            generator.set_state(state)
        if isinstance(error, CheckFailed):
            return CHECK_FAILED
        if not isinstance(error, _Unexpected):
            reason = f"the graph raised {type(error).__name__}, so CPython ran the code again"
            note("retrace", "restart", reason, self.place)
        return RESTART

    def why_missed(self, line: int, state: list[Any] | None = None) -> str:
        symbol = None if self.source is None else self.source.lines.get(line)
        if symbol is None:
            return "a size inside the graph differs"
        return explain_miss(symbol, state)


class _Unexpected(Exception):
    """A condition went the other way, or the graph could not be built. CPython runs the code."""


def _restart(*inputs: Any) -> None:
    raise _Unexpected
