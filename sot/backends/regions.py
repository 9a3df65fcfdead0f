"""The replay layer: decide, call by call, whether to replay, to record or to run eagerly."""

import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from sot import flags, native
from sot.backends import advice, partition
from sot.backends.harness import harness
from sot.drivers import budget
from sot.drivers.budget import Entry, Table, clock
from sot.drivers.driver import Driver, Improvable
from sot.ir import modes
from sot.ir.layers import operations_in
from sot.ir.plan import Plan
from sot.ir.subgraph import Subgraph, to_function
from sot.private_torch import Operator
from sot.record import keys, rules
from sot.record.history import edges_of
from sot.record.pairs import Pair
from sot.record.recorder import Recorder
from sot.record.template import Template
from sot.refusals import Refusal, Refused, Unreplayable, refusal_for, report
from sot.report import counters
from sot.trees import tensors_in

_MOST_SIGHTINGS = 2048
_NEVER = -(1 << 62)
_FEWEST_NODES = 3
"""Below this, looking up a key costs what a replay saves."""
_FEW_KEYS, _PATIENCE_WITH_MANY = 4, 4
"""Recording costs ten or twenty eager calls, and among many keys some come twice by chance."""
_FEWEST_KERNELS_FOR_A_PAIR = 16
"""Below this, a pair's own autograd nodes cost what it saves."""


@dataclass(frozen=True)
class ReplayBackend:
    """A backend that replays through whichever driver `choose` gives for the input tensors."""

    choose: Callable[[Sequence[torch.Tensor]], Driver | Refusal]
    forced: bool
    """Whether to capture at the first chance, paying or not."""

    @property
    def ignores_cost(self) -> bool:
        return self.forced or not flags.SOT_TIERING.get()

    def __call__(self, graph_module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        subgraph = Subgraph.whole(graph_module)
        switches = [node for node in subgraph.nodes if node.target in modes.MODE_SWITCHES]
        varying = {node for node in switches if node.users or node.all_input_nodes}
        if varying or not self.is_worthwhile(subgraph.nodes):
            return partition.split(subgraph, varying, self.is_worthwhile, self.region)
        return self.region(subgraph)

    def is_worthwhile(self, nodes: Sequence[Node]) -> bool:
        calls = [node for node in nodes if node.target not in modes.MODE_SWITCHES]
        count = sum(operations_in(rules.call_name(node)) for node in calls)
        return count >= (1 if self.ignores_cost else _FEWEST_NODES)

    def region(
        self, subgraph: Subgraph, exposed: Collection[Node] | None = None
    ) -> Callable[..., tuple[Any, ...]]:
        return Region(subgraph, self, exposed).call


class Region:
    """A run of nodes, with a replay for each key that recurs.

    If a recording finds nodes that cannot be replayed, smaller regions around them take over.
    `exposed` has the outputs that the program can get hold of, if that is not all of them.
    """

    def __init__(
        self, subgraph: Subgraph, backend: ReplayBackend, exposed: Collection[Node] | None = None
    ) -> None:
        self._subgraph, self._backend, self._exposed = subgraph, backend, exposed
        self._eager = to_function(subgraph)
        self._parts: Callable[..., tuple[Any, ...]] | None = None
        self._banned: dict[Node | Operator, Refusal] = {}
        """What the next recording refuses, whatever it sees of them."""
        self.refused_in: int | None = None
        """For a backward pass that was split: the autograd node to blame, by sequence number."""
        self._describe: Callable[[Sequence[Any], bytes], Hashable] | None = None
        self._needs_runtime: bool | None = None
        self._pinned = bytes(len(subgraph.inputs))
        """Marks the int inputs that are part of the key."""
        self._table = Table()
        self._early = Table()
        """Replays under keys that Python described, from before the native runtime was loaded."""
        self._sightings: dict[int, list[int]] = {}
        """By the hash of a key without a replay: how often it came, and since when."""
        self._patience = 1 if backend.forced else 2
        self._last_nbytes = 0
        self._watched: list[weakref.ref[Any]] = []
        self._lock = threading.Lock()

    @property
    def is_split(self) -> bool:
        return self._parts is not None

    def call(self, *inputs: Any) -> tuple[Any, ...]:
        if self._parts is not None:
            return self._parts(*inputs)
        describe = self._describe or self._find_describe(inputs)
        if describe is None:
            return self._eager(*inputs)
        key = describe(inputs, self._pinned)
        entry = self._table.get(key)
        if entry is None and (entry := self._take_early(key, inputs)) is None:
            return self._miss(key, inputs)
        entry.used = next(clock)
        try:
            if entry.harness is None:
                outputs = entry.replay.run(inputs, ())
            else:
                outputs = entry.harness(entry.replay, inputs)
        except Refused as refused:
            self._refuse(key, refused.refusal)
            outputs = None
        except Unreplayable as found:
            self._banned |= found.refusals
            self._forget()
            outputs = None
        if outputs is None:
            return self._eager(*inputs)
        counters.replays += 1
        return outputs

    def _find_describe(self, inputs: Sequence[Any]) -> Callable[..., Hashable] | None:
        """Keys are native once the runtime is loaded. None: no replay could pay before then."""
        if runtime := native.runtime():
            self._early, self._table = self._table or self._early, Table()
            self._sightings.clear()
            self._describe = runtime.describe
            return self._describe
        if self._needs_runtime is None:
            on_host = all(tensor.is_cpu for tensor in tensors_in(inputs))
            self._needs_runtime = on_host and not self._backend.forced
        return None if self._needs_runtime else keys.describe

    def _take_early(self, key: Hashable, inputs: Sequence[Any]) -> Entry | None:
        if not self._early:
            return None
        driver = self._backend.choose(tensors_in(inputs))
        if isinstance(driver, Refusal) or not driver.available():
            return None
        entry = self._early.pop(keys.describe(inputs, self._pinned), None)
        if entry is None or entry.plan is None:
            return None
        try:
            entry.replay, entry.plan = driver.load(entry.plan, entry.static), None
        except Refused:
            return None
        self._table[key] = entry
        return entry

    def _miss(self, key: Hashable, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        seen = self._sightings.setdefault(hash(key), [0, next(clock)])
        seen[0] += 1
        due = self._is_due(seen[0])
        if due and self._lock.acquire(blocking=False):
            try:
                if driver := self._admit(key, inputs, seen):
                    return self._record(key, inputs, driver)
            finally:
                self._lock.release()
        elif due:
            seen[0] -= 1
        return self._eager(*inputs)

    def _is_due(self, sightings: int) -> bool:
        """Whether to try recording: at 1, 2, 4 and 8 sightings, then at a steady rate."""
        if sightings < 0 or (sightings % budget.SIGHTINGS_TO_EVICT and sightings.bit_count() > 1):
            return False
        return sightings >= self._patience or not flags.SOT_TIERING.get()

    def _admit(self, key: Hashable, inputs: Sequence[Any], seen: list[int]) -> Driver | None:
        """Return the driver to record this call with, if it should be recorded."""
        driver = keys.obstacle(inputs) or self._backend.choose(tensors_in(inputs))
        if isinstance(driver, Refusal):
            if driver.code == "mode":  # a native key does not show every mode, and modes end
                self._note(driver)
            else:
                self._refuse(key, driver)
            return None
        # Another thread may have changed what a key holds since this one was made.
        stale = key != (self._describe or keys.describe)(inputs, self._pinned)
        if stale or not driver.available():
            seen[0] -= 1
            return None
        idle_since = seen[1] if seen[0] >= budget.SIGHTINGS_TO_EVICT else -1
        seen[1] = next(clock)
        if not budget.make_room(self._table, self._last_nbytes, idle_since):
            self._note(Refusal("budget", "the replay budget is taken by shapes still in use"))
            return None
        return driver

    def _record(self, key: Hashable, inputs: Sequence[Any], driver: Driver) -> tuple[Any, ...]:
        described = zip(self._subgraph.inputs, inputs, self._pinned, strict=True)
        varying = {
            node for node, value, pin in described if type(value) in (int, float) and not pin
        }
        recorder = Recorder(self._subgraph, inputs, varying, driver, self._banned)
        before = modes.ambient()
        counters.recordings += 1
        outputs = recorder.run()
        self._patience = max(self._patience, 2)
        if recorder.refusals or recorder.eager_views:
            self._split(recorder, outputs, {*recorder.refusals, *recorder.eager_views})
        elif recorder.differentiable and modes.ambient() != before:
            self._split(recorder, outputs, set(recorder.switches))  # a dry run would repeat them
        elif recorder.slots.pinned:
            self._pin(recorder.slots.pinned, inputs)
        else:
            try:
                self._keep(key, inputs, outputs, recorder, driver)
            except Exception as error:
                self._refuse(key, refusal_for(error))
        return outputs

    def _exposed_edges(self, outputs: Sequence[Any]) -> set[Any]:
        pairs = zip(self._subgraph.outputs, outputs, strict=True)
        held = [value for node, value in pairs if self._exposed is None or node in self._exposed]
        return edges_of(tensors_in(held))

    def _split(
        self,
        recorder: Recorder,
        outputs: Sequence[Any],
        eager: Collection[Node],
        cuts: Collection[Node] = (),
    ) -> None:
        for node, refusal in recorder.refusals.items():
            report(advice.extend(refusal, node), node.meta.get("place"))

        def is_worthwhile(nodes: Sequence[Node]) -> bool:
            return self._backend.is_worthwhile([node for node in nodes if node in recorder.busy])

        exposed = recorder.history.exposed_nodes(self._exposed_edges(outputs), recorder.refusals)
        exposed.update(self._subgraph.results() if self._exposed is None else self._exposed)
        make = partial(self._backend.region, exposed=exposed)
        self.refused_in = recorder.tape.refused_in
        self._parts = partition.split(self._subgraph, eager, is_worthwhile, make, cuts)
        self._forget()

    def _pin(self, nodes: set[Node], inputs: Sequence[Any]) -> None:
        """Add ints to the key. They may never recur, so this call only counts as a sighting."""
        marks = zip(self._subgraph.inputs, self._pinned, strict=True)
        self._pinned = bytes(pin or node in nodes for node, pin in marks)
        self._forget()
        key = (self._describe or keys.describe)(inputs, self._pinned)
        self._sightings[hash(key)] = [1, next(clock)]

    def _keep(
        self,
        key: Hashable,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        recorder: Recorder,
        driver: Driver,
    ) -> None:
        static = [
            bool(node.meta.get("static"))
            for node, value in zip(self._subgraph.inputs, inputs, strict=True)
            for _ in tensors_in(value)
        ]
        plan, pair, forced = recorder.plan, None, self._backend.ignores_cost
        if not (forced or _pays(plan, static, driver, bool(recorder.differentiable))):
            raise Refused("no-gain", "a replay would save less time than it costs")
        if recorder.differentiable:
            if (pair := self._pair(inputs, outputs, recorder, static)) is None:
                return
            plan = pair.template.plan
        replay = driver.load(plan, static)
        if not flags.SOT_TIERING.get() and isinstance(replay, Improvable):
            replay.improve(recorder.slots.examples)
        if replay.nbytes > budget.limit():
            raise Refused("budget", "the replay would need more memory than SOT_REPLAY_MEMORY")
        run = harness(self._subgraph, recorder, pair, forced)
        self._table[key] = Entry(replay, run, next(clock), None if self._describe else plan, static)
        self._sightings.pop(hash(key), None)
        if len(self._table) >= _FEW_KEYS and not self._backend.forced:
            self._patience = max(self._patience, _PATIENCE_WITH_MANY)
        self._last_nbytes = replay.nbytes
        self._watch([t for t in tensors_in(inputs) if isinstance(t, torch.nn.Parameter)])
        budget.enforce()

    def _pair(
        self, inputs: Sequence[Any], outputs: Sequence[Any], recorder: Recorder, static: list[bool]
    ) -> Pair | None:
        """Return None if the region has been split, because one of its outputs feeds another."""
        template, edges = Template(self._subgraph, inputs, recorder), self._exposed_edges(outputs)
        exposed = [index for index, edge in recorder.differentiable.items() if edge in edges]
        if template.feeders(exposed, template.roots) and not template.is_spent:
            if not (cuts := recorder.history.cuts(edges, set(recorder.differentiable.values()))):
                raise Refused("gradient", "one differentiable output feeds another")
            self._split(recorder, outputs, (), cuts)
            return None
        make = partial(Region, backend=replace(self._backend, forced=True))
        return Pair(template, exposed, inputs, static, make, self._subgraph.place)

    def _watch(self, parameters: list[torch.nn.Parameter]) -> None:
        """Drop the replays when all these parameters are freed, since the graph may outlive them.

        The references are to storages, because `swap_tensors` refuses a weakly referenced tensor.
        """
        storages, this = {p.untyped_storage() for p in parameters}, weakref.ref(self)
        left = len(storages)

        def freed(_: object) -> None:
            nonlocal left
            left -= 1
            if not left and (region := this()) is not None:
                region._forget()
                region._patience *= 2

        self._watched = [weakref.ref(storage, freed) for storage in storages]

    def _forget(self) -> None:
        self._table.clear()
        self._early.clear()
        self._sightings.clear()

    def _refuse(self, key: Hashable, refusal: Refusal) -> None:
        self._table.pop(key, None)
        self._sightings[hash(key)] = [_NEVER, 0]
        self._note(refusal)

    def _note(self, refusal: Refusal) -> None:
        report(refusal, self._subgraph.place)


def _pays(plan: Plan, static: Sequence[bool], driver: Driver, is_pair: bool) -> bool:
    is_long_enough = not is_pair or rules.launches(plan) >= _FEWEST_KERNELS_FOR_A_PAIR
    return is_long_enough and driver.pays(plan, static)
