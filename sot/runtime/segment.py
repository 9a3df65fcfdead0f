"""A cached segment. Its source is made when it is first looked up, its graph when first hit."""

import linecache
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import count
from typing import Any, Final

import torch

from sot import backends
from sot.executor import Translation, exceptions, modes
from sot.flags import IrMode, Settings
from sot.ir import lowering
from sot.ir.checks import CheckFailed
from sot.report import StrictModeError, counters, note
from sot.runtime.isolation import BUILTINS
from sot.trace.codegen import Recording, Source, describe, generate
from sot.trace.graph import build_graph

# A segment that does not finish returns an int: the line of the guard that failed, or one of these.
CHECK_FAILED: Final = 0
RESTART: Final = -1  # an operation raised; nothing has happened yet, so CPython can run the code
TOO_SMALL: Final = -2  # the guards hold, and the call should run the original function

_numbers = count(1)


class Segment:
    def __init__(self, translation: Translation, settings: Settings, backend: backends.Backend):
        self.recording: Recording = translation.recording
        self.settings = settings
        self.backend = backend
        self.place = translation.place
        self.size = self.recording.graph.size
        self.is_large = self.size >= max(settings.min_graph_size, 1)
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
        filename = f"<dy2st segment {next(_numbers)}>"
        linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)
        scope = {**source.constants, "deque": deque, "OrderedDict": OrderedDict, "this": self}
        scope |= {"__builtins__": BUILTINS}
        scope |= {"save_generators": modes.save_generators, "graph_failed": self._graph_failed}

        def first_hit(*inputs: Any) -> Any:
            graph = scope["graph"] = self._build(source, list(inputs))
            return graph(*inputs)

        scope["graph"] = first_hit
        exec(compile(source.text, filename, "exec"), scope)
        self.source, self.run = source, scope["segment"]
        return self.run(*state)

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
                return lowering.build(module, inputs, self.settings.ir_mode, self.backend)
            except Exception as error:
                self._fault("the backend", error)
        return lowering.build(module, inputs, IrMode.TORCH, backends.resolve("eager"))

    def _fault(self, culprit: str, error: Exception) -> None:
        record = note("fault", "backend", f"{culprit} raised {error!r}", self.place)
        if self.settings.strict:
            raise StrictModeError(str(record)) from error

    def _graph_failed(self, error: BaseException, generators: Any) -> int:
        """Called while `error` is being handled. The journal has not run."""
        graph, module = self.recording.graph, self.graph_module
        for setter, args in reversed(graph.modes):
            setter(*args)
        if not isinstance(error, Exception) or isinstance(error, StrictModeError):
            raise
        if not isinstance(error, CheckFailed | _NoGraph):
            node = None if module is None else backends.blame(error, module)
            stubs = () if node is None else node.meta["stack"]
            if graph.wrote_outer and (node is None or stubs) or modes.has_saved_tensor_hooks():
                exceptions.trim_traceback(error)
                for stub in stubs:
                    exceptions.add_entry(error, stub)
                raise
        for generator, state in generators:
            generator.set_state(state)
        return CHECK_FAILED if isinstance(error, CheckFailed) else RESTART

    def why_missed(self, line: int) -> str:
        symbol = None if self.source is None else self.source.lines.get(line)
        if symbol is None:
            return "a size inside the graph differs"
        return f"this no longer holds: {describe(symbol)[:300]}"


class _NoGraph(Exception):
    """Stands for a graph that could not be built."""


def _restart(*inputs: Any) -> None:
    raise _NoGraph
