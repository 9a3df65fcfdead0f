"""A model's and its optimizer's tensors under one set of names, and putting them back."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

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

    def assign(self, given: Mapping[str, Any], mode: str) -> None:
        """Nothing is written until every value has been checked and resharded."""
        if not isinstance(given, Mapping):
            raise TypeError(f"The state must be a mapping, not a {type(given).__name__}.")
        targets = self.tensors(mode)
        if missing := [name for name in targets if name not in given]:
            raise ValueError(f"The state has no {listed(missing)}, which mode {mode!r} needs.")
        known = targets if mode == "all" else self.tensors("all")
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"The state has {listed(unknown)}, which this model does not.")
        for name, target in targets.items():
            _check(name, given[name], target)
        with torch.no_grad():
            values = {name: _placed_like(given[name], target) for name, target in targets.items()}
            if mode != "opt":
                self._model.load_state_dict({n: values[n] for n in self._model.state_dict()})
            if mode != "param":
                self._assign_slots(values)

    def _assign_slots(self, values: dict[str, Any]) -> None:
        if self._optimizer is None:
            return
        parameters = self._optimized()
        is_lazy = not isinstance(self._optimizer, torch.optim.Adagrad)  # Its constructor fills it.
        for name, slots in self._slots().items():
            new = {slot: values[f"state.{name}.{slot}"] for slot in slots}
            if "step" in new and float(new["step"]) == 0 and is_lazy:
                # Not every optimizer starts from zeros, so it makes this state itself.
                self._optimizer.state.pop(parameters[name], None)
            elif new:
                self._optimizer.state[parameters[name]] = new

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
        blank = _blank_slots(self._optimizer)
        return {name: state.get(p) or blank.get(p, {}) for name, p in parameters.items()}


def _blank_slots(optimizer: Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
    """Learn the slots from a step on plain, tiny stand-ins, which communicates nothing."""
    found = {}
    for group in optimizer.param_groups:
        learned: dict[Any, dict[str, Any]] = {}
        for parameter in group["params"]:
            if parameter.requires_grad and not optimizer.state.get(parameter):
                kind = parameter.ndim, parameter.dtype, parameter.device
                if kind not in learned:
                    learned[kind] = _slots_after_a_step(optimizer, group, *kind)
                slots = learned[kind].items()
                found[parameter] = {k: _zeros(k, value, parameter) for k, value in slots}
    return found


def _slots_after_a_step(
    optimizer: Optimizer, group: dict[str, Any], ndim: int, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    probe = torch.ones((2,) * ndim, dtype=dtype, device=device, requires_grad=True)
    probe.grad = torch.ones_like(probe)
    twin = copy.copy(optimizer)  # It has no hooks, and no scheduler's wrapper around `step`.
    twin.state, twin.param_groups = defaultdict(dict), [{**group, "params": [probe]}]
    twin.step()
    return twin.state[probe]


def _zeros(slot: str, example: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(example, torch.Tensor):
        return type(example)()
    if example.shape == (2,) * parameter.ndim and slot != "step":
        return torch.zeros_like(parameter, dtype=example.dtype)
    shape = [
        size if kept == 2 else 1 for kept, size in zip(example.shape, parameter.shape, strict=False)
    ]
    return example.new_zeros(shape)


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
