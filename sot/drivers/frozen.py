"""What a program derives from frozen weights: made once, shared, and made again when they change.

The program takes these tensors as further inputs, so one program serves any number of models.
"""

import hashlib
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sot import private_torch
from sot.codegen.loops import Memory
from sot.codegen.work import Work, touched
from sot.drivers import budget, fused_steps
from sot.drivers.pools import Pool
from sot.ir.plan import Kernel, Plan, View
from sot.refusals import Refusal
from sot.trees import leaves, map_leaves, tensors_in

_FEWEST_CALLS, _MOST_HASTY = 8, 3
"""Deriving takes that many calls to repay. Weights that so often in a row change sooner thaw."""


class Thawed(Exception):
    """These input tensors are better read as they are."""

    def __init__(self, positions: Iterable[int], refusal: Refusal) -> None:
        self.positions, self.refusal = set(positions), refusal


class _Result(Pool):
    """One derived buffer. It lives as long as a program that takes it, and its weights do."""

    memory: torch.Tensor
    age: tuple[int, ...] = ()
    """It grows with every change of its weights."""


_results: weakref.WeakValueDictionary[Hashable, _Result] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class _Model:
    """One set of weights."""

    watched: list[Any]
    results: list[_Result]
    versions: list[int]
    era: int
    calls: int = 0
    """Since they changed."""
    hasty: int = 0


class Derivation:
    def __init__(self, plan: Plan, memory: Memory, work: Sequence[Work]) -> None:
        """Makes inputs of the derived buffers that the work takes, or the plan's own kernels."""
        fused_steps.watch()
        self._makers = {v.buffer: k for k in memory.derived for v in k.results if v}
        self._buffers = memory.buffers
        used = [buffer for item in (*work, *plan.kernels) for buffer in touched(item)]
        self._taken = [buffer for buffer in dict.fromkeys(used) if buffer in self._makers]
        self._sources: dict[int, list[int]] = {}
        for buffer, kernel in self._makers.items():
            found = [at for view in kernel.operands() for at in self._sources_of(view.buffer)]
            self._sources[buffer] = sorted(set(found))
        self._positions = sorted({at for b in self._taken for at in self._sources[b]})
        self._models: dict[Hashable, _Model] = {}
        self._gone: _Model | None = None
        """The latest to be freed. Its weights may only have been given new memory."""
        roots = [self._buffers[buffer].root for buffer in self._taken]
        self.plan = replace(plan, inputs=[*plan.inputs, *roots], buffers=self._buffers)
        for position, buffer in enumerate(self._taken, len(plan.inputs)):
            self._buffers[buffer] = replace(self._buffers[buffer], input=position)

    @property
    def pools(self) -> set[Pool]:
        return {result for model in self._models.copy().values() for result in model.results}

    def extended(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """The program's inputs for this call."""
        tensors = tensors_in(inputs)
        weights = [tensors[at] for at in self._positions]
        place = *map(id, weights), *map(torch.Tensor.data_ptr, weights)
        versions, model = list(map(private_torch.version, weights)), self._models.get(place)
        if model is None or model.versions != versions or model.era != fused_steps.present.era:
            model = self._renew(place, tensors, versions)
        model.calls += 1
        return tensors + [result.memory for result in model.results]

    def _renew(self, place: Hashable, tensors: list[torch.Tensor], versions: list[int]) -> _Model:
        era, models = fused_steps.era(), self._models
        earlier, self._gone = models.get(place) or self._gone, None
        hasty = earlier.hasty + 1 if earlier and earlier.calls < _FEWEST_CALLS else 0
        if earlier and hasty >= _MOST_HASTY:
            pairs = zip(self._positions, versions, earlier.versions, strict=True)
            changed = [at for at, new, old in pairs if new != old]
            refusal = Refusal("thawed", "frozen weights keep changing, so they are read in place")
            raise Thawed(changed or self._positions, refusal)
        try:
            with private_torch.kernels_only():
                results = self._derive(tensors, era)
        except Exception as error:  # the plan's own kernel then raises it, in its place
            raise Thawed(self._positions, Refusal("thawed", f"packing raised {error!r}")) from None
        this = weakref.ref(self)

        def freed(_: object) -> None:
            if (derivation := this()) and (gone := derivation._models.pop(place, None)):
                derivation._gone = replace(gone, watched=[], results=[])

        storages = {tensors[at].untyped_storage() for at in self._positions}
        watched = [weakref.ref(storage, freed) for storage in storages]
        model = models[place] = _Model(watched, results, versions, era, hasty=hasty)
        if results and not budget.free(0, idle_since=-1):
            models.pop(place, None)
            reason = "packed weights would need more memory than SOT_REPLAY_MEMORY"
            raise Thawed(self._positions, Refusal("budget", reason))
        return model

    def _sources_of(self, buffer: int) -> list[int]:
        position = self._buffers[buffer].input
        return self._sources[buffer] if position is None or buffer in self._makers else [position]

    def _derive(self, tensors: list[torch.Tensor], era: int) -> list[_Result]:
        names: dict[int, bytes] = {}
        made: dict[int, torch.Tensor] = {}
        found = []
        for buffer in self._taken:
            weights = [tensors[at] for at in self._sources[buffer]]
            # A name holds addresses, which mean these storages only while they live.
            storages = frozenset(weakref.ref(weight.untyped_storage()) for weight in weights)
            result = _results.setdefault((self._name(buffer, tensors, names), storages), _Result())
            seen, age = result.age, (era, sum(map(private_torch.version, weights)))
            if seen != age:
                memory = self._compute(buffer, tensors, made.copy())
                # Meanwhile another thread may have derived it from later weights.
                if result.age is seen or result.age < age:
                    result.memory, result.age = memory, age
                    result.nbytes = memory.untyped_storage().nbytes()
            made[buffer] = result.memory
            found.append(result)
        return found

    def _weight(self, buffer: int, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
        """The tensor on an input buffer, and where in its storage the buffer starts."""
        weight = tensors[self._sources_of(buffer)[0]]
        return weight, int(weight.storage_offset()) - self._buffers[buffer].root.offset

    def _name(self, buffer: int, tensors: list[torch.Tensor], names: dict[int, bytes]) -> bytes:
        """The same in every plan that derives the same from the same weights."""
        if buffer in names:
            return names[buffer]

        def spell(leaf: Any) -> object:
            if isinstance(leaf, View):
                return self._name(leaf.buffer, tensors, names), *leaf.layout
            return leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf

        own = self._buffers[buffer]
        if (kernel := self._makers.get(buffer)) is None:
            weight, start = self._weight(buffer, tensors)
            parts: list[object] = [id(weight), id(weight.untyped_storage()), start]
        else:
            parts = [kernel.op, _place_among_results(kernel, buffer)]
            parts += [own.root.layout, *map_leaves(spell, [*kernel.arguments.items()])]
        names[buffer] = hashlib.sha256(repr([own.dtype, *parts]).encode()).digest()
        return names[buffer]

    def _compute(
        self, buffer: int, tensors: list[torch.Tensor], made: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        if buffer in made:
            return made[buffer]
        kernel: Kernel = self._makers[buffer]

        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            if leaf.buffer in self._makers:
                return self._compute(leaf.buffer, tensors, made).as_strided(*leaf.layout)
            weight, start = self._weight(leaf.buffer, tensors)
            size, stride, offset = leaf.layout
            return weight.as_strided(size, stride, start + offset)

        arguments = {name: map_leaves(operand, value) for name, value in kernel.arguments.items()}
        results = leaves(private_torch.entry_point(kernel.op)(**arguments))
        tensor = results[_place_among_results(kernel, buffer)]
        size, stride, _ = self._buffers[buffer].root.layout
        if (tensor.stride(), tensor.storage_offset()) != (stride, 0):
            tensor = tensor.new_empty_strided(size, stride).copy_(tensor)
        made[buffer] = tensor
        return tensor


def _place_among_results(kernel: Kernel, buffer: int) -> int:
    return [view and view.buffer for view in kernel.results].index(buffer)
