"""A model's and its optimizer's tensors under one set of names, and putting them back."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from dy2st.distributed import data, optimizers
from dy2st.distributed.optimizers import Notes

MODES = ("all", "param", "opt")
_SHOWN = 5


class State:
    """A parameter has its name in the model, and its optimizer tensors are `state.NAME.SLOT`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._model, self._optimizer = model, optimizer
        self._optimized()

    def tensors(self, mode: str) -> dict[str, Any]:
        if mode not in MODES:
            raise ValueError(f"mode must be 'all', 'param' or 'opt', not {mode!r}.")
        found = {} if mode == "opt" else dict(self._model.state_dict())
        if mode != "param":
            for name, slots in self._slots().items():
                found |= {f"state.{name}.{slot}": value for slot, value in slots.items()}
        return found

    def notes(self, tensors: dict[str, Any]) -> Notes:
        values = data.storable({k: v for k, v in tensors.items() if not torch.is_tensor(v)})
        if self._optimizer is None:
            return Notes(values)
        return replace(optimizers.notes(self._optimizer, self._optimized()), values=values)

    def merged(self, records: list[Notes]) -> Notes:
        """What applies here of all ranks' notes. Those with most of our parameters prevail."""
        merged, own = Notes(), self._optimized().keys()
        for each in sorted(records, key=lambda r: sum(len(own & names) for names, _ in r.groups)):
            merged.values |= each.values
            if self._optimizer is not None and each.family == optimizers.family(self._optimizer):
                merged.family, merged.shared, merged.added = each.family, each.shared, each.added
                merged.groups += each.groups
                merged.unstepped += each.unstepped
        return merged

    def regrouped(self, notes: Notes) -> list[str]:
        """Parameters that had different settings, and are now in one group."""
        if self._optimizer is None:
            return []
        choices = optimizers.settings(self._optimizer, self._optimized(), notes)
        return [name for choice in choices if len(choice) > 1 for name in choice]

    def covered(self, saved: Collection[str], mode: str) -> list[str]:
        """Those of a checkpoint's names that the mode is meant to load."""
        roots = {name.partition(".")[0] for name in self._model.state_dict()}

        def is_the_optimizers(name: str) -> bool:
            root, *path = name.split(".")
            owners = (".".join(path[:end]) for end in range(1, len(path)))
            is_plain = root not in roots or any(owner in saved for owner in owners)
            return root in ("state", "param_groups") and is_plain

        takes = {False: mode != "opt", True: mode != "param" and self._optimizer is not None}
        return [name for name in saved if takes[is_the_optimizers(name)]]

    def fitted(
        self, own: dict[str, Any], mode: str, offered: Mapping[str, Any], notes: Notes
    ) -> dict[str, Any]:
        """Where the offered values go. Slots can come and go, so the offer may decide on those."""
        is_known = notes.family is None and optimizers.is_torchs(type(self._optimizer))
        if mode == "param" or self._optimizer is None or is_known:
            return own
        noted = {name for names, _ in notes.groups for name in names}
        offered, parameters = {**offered, **notes.values}, self._optimized()
        targets = dict(own)
        slots = self._as_slots(offered)
        held = {(name, slot.partition(".")[0]) for name, slot in slots.values()}
        for key, (name, slot) in self._as_slots(own).items():
            is_alike = torch.is_tensor(own[key]) == torch.is_tensor(offered.get(key))
            if name in noted and not (is_alike and (name, slot.partition(".")[0]) in held):
                del targets[key]
        for key, (name, slot) in slots.items():
            if key not in targets and "." not in slot:
                targets[key] = _new_slot(slot, offered[key], parameters[name])
        return targets

    def assign(self, given: Mapping[str, Any], mode: str) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"The state must be a mapping, not a {type(given).__name__}.")
        targets = self.fitted(self.tensors(mode), mode, given, Notes())
        if missing := [name for name in targets if name not in given]:
            raise ValueError(f"The state has no {listed(missing)}, which mode {mode!r} needs.")
        known = (
            targets if mode == "all" else self.fitted(self.tensors("all"), "all", given, Notes())
        )
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"The state has {listed(unknown)}, which this model does not.")
        self.restore(given, targets, mode, Notes())

    @torch.no_grad()
    def restore(
        self, given: Mapping[str, Any], targets: dict[str, Any], mode: str, notes: Notes
    ) -> None:
        """Nothing is written until every value has been checked and resharded."""
        for name, target in targets.items():
            _check(name, given[name], target)
        values = {name: _placed_like(given[name], target) for name, target in targets.items()}
        if mode != "opt":
            state = self._model.state_dict()  # It knows each module's version.
            state.update({name: values[name] for name in state})
            self._model.load_state_dict(state)
        if mode != "param" and self._optimizer is not None:
            self._restore_optimizer(self._optimizer, values, notes)

    def _restore_optimizer(
        self, optimizer: Optimizer, values: dict[str, Any], notes: Notes
    ) -> None:
        parameters = self._optimized()
        slots: dict[str, dict[str, Any]] = {name: {} for name in parameters}
        for key, (name, slot) in self._as_slots(values).items():
            slots[name][slot] = values[key]
        unstepped = set(notes.unstepped if notes.family else _unstepped(optimizer, slots))
        optimizers.restore(optimizer, parameters, notes)
        for name, parameter in parameters.items():
            if name in unstepped:  # Not every optimizer starts from zeros.
                optimizer.state.pop(parameter, None)
            elif slots[name]:
                optimizer.state[parameter] = slots[name]

    def _as_slots(self, keys: Iterable[str]) -> dict[str, tuple[str, str]]:
        """The parameter and the slot of each key that names one."""
        parameters, found = self._optimized(), {}
        for key in keys:
            root, *path = str(key).split(".")
            for end in range(1, len(path)):
                if root == "state" and (name := ".".join(path[:end])) in parameters:
                    found[key] = name, ".".join(path[end:])
        return found

    def _optimized(self) -> dict[str, torch.Tensor]:
        groups = [] if self._optimizer is None else self._optimizer.param_groups
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        parameters = [parameter for group in groups for parameter in group["params"]]
        if not all(id(parameter) in names for parameter in parameters):
            raise ValueError(
                "The optimizer has a parameter that is not the model's. "
                "Make the optimizer after the model has been sharded."
            )
        return {names[id(parameter)]: parameter for parameter in parameters}

    def _slots(self) -> dict[str, dict[str, Any]]:
        """A parameter that has had no step yet gets zeros, so that a checkpoint can fill them."""
        if self._optimizer is None:
            return {}
        state, parameters = self._optimizer.state, self._optimized()
        blank = optimizers.blank_slots(self._optimizer)
        return {name: state.get(p) or blank.get(p, {}) for name, p in parameters.items()}


def _unstepped(optimizer: Optimizer, slots: dict[str, dict[str, Any]]) -> list[str]:
    """The parameters whose slots are the zeros that stand in before the first step."""
    if isinstance(optimizer, torch.optim.Adagrad):  # Its constructor fills them.
        return []
    if any("step" in own for own in slots.values()):
        return [name for name, own in slots.items() if float(own.get("step", 1)) == 0]
    values = [value for own in slots.values() for value in own.values()]
    # Each rank must take part in every reduction, so none may stop early.
    return [] if any([_has_content(value) for value in values]) else list(slots)


def _has_content(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return bool(value)
    count = (value != 0).sum()
    return bool(count.full_tensor() if isinstance(count, DTensor) else count)


def _new_slot(slot: str, offered: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(offered, torch.Tensor):
        return offered
    if offered.shape == parameter.shape and slot != "step":
        return torch.empty_like(parameter, dtype=offered.dtype)
    device = parameter.device if offered.ndim else "cpu"
    return torch.empty(offered.shape, dtype=offered.dtype, device=device)


def _check(name: str, value: Any, target: Any) -> None:
    if not isinstance(target, torch.Tensor):
        return
    if not isinstance(value, torch.Tensor) or value.is_meta:
        raise TypeError(f"{name} must be a tensor that has values, not {value!r:.60}.")
    if value.shape != target.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but needs {tuple(target.shape)}.")


def _placed_like(value: Any, target: Any) -> Any:
    """A copy of the value, with the target's mesh, placements, dtype and strides."""
    if not isinstance(target, torch.Tensor):
        return value
    mesh = target.device_mesh if isinstance(target, DTensor) else None
    if isinstance(value, DTensor) and value.device_mesh != mesh:
        value = value.full_tensor()
    if isinstance(target, DTensor) and isinstance(value, DTensor):
        value = value.redistribute(mesh, target.placements)
    elif isinstance(target, DTensor):
        value = distribute_tensor(value.detach(), mesh, target.placements, src_data_rank=None)
    return torch.empty_like(target).copy_(value)


def listed(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:_SHOWN]))
    return shown if len(names) <= _SHOWN else f"{shown} and {len(names) - _SHOWN} more"
