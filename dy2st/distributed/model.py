"""`DistModel`: a model, its loss and its optimizer as one static step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from dy2st import api
from dy2st.distributed import checkpoints
from dy2st.distributed.programs import DistProgram, get_program
from dy2st.distributed.state import State
from dy2st.wrappers import Backend

Loss = Callable[..., torch.Tensor]

_NEEDS = {"train": ("loss", "optimizer"), "eval": ("loss",), "predict": ()}


def to_static(
    model: nn.Module,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    *,
    backend: Backend | None = None,
) -> "DistModel":
    """Return a `DistModel` in the first of train, eval and predict mode that the arguments allow.

    Args:
        model: Its parameters may be DTensors, plain tensors, or both.
        loss: Called as `loss(model(*inputs), labels)`.
        backend: What runs the local parts, as for `dy2st.to_static`.
    """
    return DistModel(model, loss, optimizer, backend=backend)


class DistModel:
    """Calling it does one step. It shares its tensors with the model and the optimizer."""

    def __init__(
        self,
        model: nn.Module,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        *,
        backend: Backend | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
        if loss is not None and not callable(loss):
            raise TypeError(f"The loss must be callable, not a {type(loss).__name__}.")
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"The optimizer must be torch's, not a {type(optimizer).__name__}.")
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self._state = State(model, optimizer)
        steps = _Steps(model, loss, optimizer)
        self._steps = {mode: api.to_static(steps.own(mode), backend=backend) for mode in _NEEDS}
        self._switch(next(mode for mode in _NEEDS if not self._lacking(mode)))

    @property
    def mode(self) -> str:
        return self._mode

    def train(self) -> Self:
        """A call takes inputs and then labels, updates the parameters and returns the loss."""
        return self._switch("train")

    def eval(self) -> Self:
        """A call takes inputs and then labels, and returns the loss."""
        return self._switch("eval")

    def predict(self) -> Self:
        """A call takes inputs, and returns the model's outputs."""
        return self._switch("predict")

    def _lacking(self, mode: str) -> list[str]:
        return [name for name in _NEEDS[mode] if getattr(self, name) is None]

    def _switch(self, mode: str) -> Self:
        if lacking := self._lacking(mode):
            raise RuntimeError(f"{mode}() needs the {' and '.join(lacking)} argument of to_static.")
        self.model.train(mode == "train")
        self._mode = mode
        return self

    def __call__(self, *args: Any) -> Any:
        if self._mode != "predict" and len(args) < 2:
            raise TypeError(f"In {self._mode} mode, a call takes the inputs and then the labels.")
        return self._steps[self._mode](*args)

    def program(self, mode: str | None = None) -> DistProgram:
        """What the steps of a mode, by default the present one, have been lowered to."""
        if mode not in (None, *_NEEDS):
            raise ValueError(f"mode must be 'train', 'eval' or 'predict', not {mode!r}.")
        tensors = {k: v for k, v in self.state_dict().items() if isinstance(v, torch.Tensor)}
        return replace(get_program(self._steps[mode or self._mode]), tensors=tensors)

    def state_dict(self, mode: str = "all") -> dict[str, Any]:
        """The model's tensors ("param"), the optimizer's ("opt"), or both. They are not copies."""
        return self._state.tensors(mode)

    def set_state_dict(self, state: Mapping[str, Any], mode: str = "all") -> None:
        """Copy values in, from any mesh or from whole tensors. An error changes nothing."""
        self._state.assign(state, mode)

    def save(self, directory: checkpoints.Location, extra: Mapping[str, Any] | None = None) -> Path:
        """Write a checkpoint, which replaces the directory's previous one once it is whole."""
        return checkpoints.save(self._state, directory, extra)

    def load(
        self, directory: checkpoints.Location, mode: str = "all", *, strict: bool = True
    ) -> dict[str, Any]:
        """Load the newest finished checkpoint, and return the `extra` that it was saved with.

        Entries of the mode that no rank has a place for are an error, unless `strict` is false.
        """
        return checkpoints.load(self._state, directory, mode, strict)


class _Steps:
    """The code that is traced."""

    def __init__(self, model: nn.Module, loss: Any, optimizer: Any) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer

    def own(self, mode: str) -> MethodType:
        """Segments are cached by code object, so a copy keeps each model's program apart."""
        function = getattr(_Steps, mode)
        return MethodType(FunctionType(function.__code__.replace(), function.__globals__), self)

    def train(self, *args: Any) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(self.model(*args[:-1]), args[-1])
        loss.backward()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                # Otherwise each of the optimizer's operations would reduce the gradient anew.
                gradient = parameter.grad
                if type(gradient) is DTensor and gradient.placements != parameter.placements:
                    parameter.grad = gradient.redistribute(placements=parameter.placements)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return _whole(loss.detach())

    def eval(self, *args: Any) -> torch.Tensor:
        with torch.no_grad():
            return _whole(self.loss(self.model(*args[:-1]), args[-1]))

    def predict(self, *args: Any) -> Any:
        with torch.no_grad():
            return self.model(*args)


def _whole(loss: torch.Tensor) -> torch.Tensor:
    return loss.full_tensor() if type(loss) is DTensor else loss
