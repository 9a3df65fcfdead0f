"""Undoing the writes of a whole graph that has failed, so that the call can run eagerly."""

import torch

from sot import private_torch


class Backup:
    """An outer tensor that the graph writes. A segment rewinds it as it does a generator."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._base = tensor, private_torch.base_of(tensor)
        self._history = self._base.grad_fn

    def get_state(self) -> torch.Tensor:
        if self._history is None:
            return self._tensor.detach().clone()
        with torch.enable_grad():
            return self._base.clone()

    def set_state(self, state: torch.Tensor) -> None:
        base, target = self._base, self._tensor if self._history is None else self._base
        # Through `data`, the version stays: the graph may have failed before it wrote.
        target.data.copy_(state.detach())
        if base.grad_fn is not self._history:
            base.detach_()
            if self._history is not None:
                with torch.enable_grad():
                    base.copy_(state)
