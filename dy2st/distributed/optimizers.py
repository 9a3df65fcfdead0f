"""What an optimizer holds: the slots that its first step will make, and all that is no slot."""

import contextlib
import copy
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from dy2st.distributed import data
from sot.private_torch.checkpoint import leaves

Named = dict[str, torch.Tensor]

# These choose members or an implementation, and so belong to the program that resumes.
_NOT_RESTORED = frozenset(
    "params param_names foreach fused capturable differentiable decoupled_weight_decay".split()
)


@dataclass
class Notes:
    """What a checkpoint holds beside the entries of torch's format."""

    values: dict[str, Any] = field(default_factory=dict)
    """The state's entries that are no tensors. torch's format would turn their keys into text."""
    family: str | None = None
    groups: list[tuple[list[str], dict[str, Any]]] = field(default_factory=list)
    """The names and the settings of each group of parameters."""
    unstepped: list[str] = field(default_factory=list)
    shared: dict[Any, Any] = field(default_factory=dict)
    """What `optimizer.state` has under other keys than parameters."""
    added: dict[str, Any] = field(default_factory=dict)
    """What a subclass adds to `optimizer.state_dict()`."""


def is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim") and kind is not Optimizer


def family(optimizer: Optimizer) -> str:
    """Optimizers of one family understand each other's slots and settings."""
    return next(filter(is_torchs, type(optimizer).__mro__), type(optimizer)).__name__


def notes(optimizer: Optimizer, parameters: Named) -> Notes:
    names = {parameter: name for name, parameter in parameters.items()}
    groups = [
        (
            [names[p] for p in group["params"]],
            data.storable({k: v for k, v in group.items() if k not in _NOT_RESTORED}),
        )
        for group in optimizer.param_groups
    ]
    return Notes(
        family=family(optimizer),
        groups=groups,
        unstepped=[name for name, p in parameters.items() if not optimizer.state.get(p)],
        shared=data.storable(_shared(optimizer)),
        added=_added(optimizer),
    )


def _shared(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}


def _added(optimizer: Optimizer) -> dict[str, Any]:
    given = dict(optimizer.state_dict())
    given.pop("param_groups", None)
    if len(given.get("state", ())) <= len(optimizer.state):  # Otherwise it wraps another optimizer.
        given.pop("state", None)
    kept = data.storable(given)
    for key in given.keys() - kept.keys():
        if any(map(torch.is_tensor, leaves(given[key]))):
            raise TypeError(
                f"the optimizer's {key!r} has sharded tensors or objects outside its slots"
            )
    return kept


def settings(optimizer: Optimizer, parameters: Named, saved: Notes) -> list[dict[str, Any]]:
    """For each group, the different settings that its parameters had, each under one's name."""
    names = {parameter: name for name, parameter in parameters.items()}
    had = {name: options for members, options in saved.groups for name in members}
    found = []
    for group in optimizer.param_groups:
        own = {id(had[names[p]]): names[p] for p in group["params"] if names[p] in had}
        distinct = {repr(had[name]): name for name in own.values()}
        found.append({name: had[name] for name in distinct.values()})
    return found


def restore(optimizer: Optimizer, parameters: Named, saved: Notes) -> None:
    """All but the slots. It comes before them, since `load_state_dict` would cast them."""
    if saved.added:
        optimizer.load_state_dict(optimizer.state_dict() | saved.added)
    if saved.family is not None:
        for key in data.storable(_shared(optimizer)):
            del optimizer.state[key]
        optimizer.state.update(saved.shared)
    choices = settings(optimizer, parameters, saved)
    for group, choice in zip(optimizer.param_groups, choices, strict=True):
        if len(choice) == 1:
            for key, value in next(iter(choice.values())).items():
                if isinstance(group.get(key), torch.Tensor):  # Others may hold on to it.
                    group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
                else:
                    group[key] = copy.deepcopy(value)


def blank_slots(optimizer: Optimizer) -> dict[torch.Tensor, dict[str, Any]]:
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
    """If a subclass cannot step so, its base class may. If neither can, no slots are known."""
    kinds = [type(optimizer), *filter(is_torchs, type(optimizer).__mro__[1:])]
    for kind in kinds:
        probe = torch.ones((2,) * ndim, dtype=dtype, device=device, requires_grad=True)
        probe.grad = torch.ones_like(probe)
        devices = [] if device.type == "cpu" else [device]
        with (
            contextlib.suppress(Exception),
            torch.random.fork_rng(devices, device_type=device.type),
        ):
            twin = _twin(optimizer, kind, {**group, "params": [probe]})
            twin.step()
            return twin.state[probe]
    return {}


def _twin(optimizer: Optimizer, kind: type, group: dict[str, Any]) -> Any:
    """It has no hooks and no scheduler's wrapper around `step`, and shares nothing that it sets."""
    twin: Any = object.__new__(kind)
    Optimizer.__init__(twin, group["params"], dict(optimizer.defaults))
    twin.state, twin.param_groups = defaultdict(dict), [group]
    if not is_torchs(kind):
        memo = {id(p): group["params"][0] for g in optimizer.param_groups for p in g["params"]}
        memo |= {id(optimizer): twin, id(optimizer.state): twin.state}
        memo[id(optimizer.param_groups)] = twin.param_groups
        for name in vars(optimizer).keys() - vars(twin).keys() - {"step"}:
            with contextlib.suppress(Exception):  # The step may do without a lock or a file.
                vars(twin)[name] = copy.deepcopy(vars(optimizer)[name], memo)
    return twin


def _zeros(slot: str, example: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(example, torch.Tensor):
        return type(example)()
    if example.shape == (2,) * parameter.ndim and slot != "step":
        return torch.zeros_like(parameter, dtype=example.dtype)
    shape = [
        size if kept == 2 else 1 for kept, size in zip(example.shape, parameter.shape, strict=False)
    ]
    return example.new_zeros(shape)
