"""What a lowered graph is specialised to: the layouts of its inputs, and torch's modes."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from sot import private_torch
from sot.private_torch.switches import kernel_switches
from sot.trees import leaves, tensors_in

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = (
    *(int, float, complex, bool, str, slice, type(None), type(Ellipsis)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Unlowerable(Exception):
    """Something must stay at torch level. The message completes a sentence about a call."""


@dataclass(frozen=True, slots=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        shape = tuple(tensor.shape)
        return cls(shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def contiguous(self) -> "Layout":
        strides = [1]
        for size in reversed(self.shape):
            strides.insert(0, strides[0] * max(size, 1))
        return replace(self, stride=tuple(strides[1:]))

    def needing_gradient(self, requires_grad: bool) -> "Layout":
        return replace(self, requires_grad=requires_grad)


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether a `Layout` says all there is to say about how a tensor holds its values."""
    return tensor.layout is torch.strided and not (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
        or private_torch.is_wrapper(tensor)
    )


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _TENSORS and is_strided(tensor)


class Modes(NamedTuple):
    """The state that decides which operators a torch call expands to."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    default_devices: tuple[torch.device, ...]
    process_wide: Hashable

    @classmethod
    def current(cls) -> "Modes":
        devices = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return cls(
            torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in devices),
            private_torch.default_devices(),
            (torch.get_default_dtype(), kernel_switches()),
        )

    def lowered(self) -> "Modes":
        """The modes for operators that state their own casts and devices."""
        return self._replace(autocast=(), default_devices=())

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Set the modes on a new thread, which must end afterwards."""
        torch.set_grad_enabled(self.grad)
        for name, dtype in self.autocast:
            torch.set_autocast_enabled(name, True)
            torch.set_autocast_dtype(name, dtype)
        torch.set_autocast_cache_enabled(False)
        with ExitStack() as stack:
            for device in self.default_devices:
                stack.enter_context(device)
            yield


def constant_key(value: Any) -> tuple[Any, Any]:
    """Tell `1`, `1.0` and `True` apart, and `0.0` from `-0.0`."""
    return type(value), repr(value) if isinstance(value, float | complex | slice) else value


def describe(inputs: Sequence[Any]) -> Hashable:
    """Return a key under which calls can share a lowered graph. It holds no input.

    Whatever `check_call` looks at is part of it, so only a new key needs checking.
    """
    storages: dict[int, int] = {}

    def one(value: Any) -> Hashable:
        if type(value) in _TENSORS:
            try:
                storage = storages.setdefault(private_torch.storage_identity(value), len(storages))
                kind = (
                    value.dtype,
                    value.device,
                    value.requires_grad,
                    private_torch.tensor_kind(value),
                )
                return value.shape, value.stride(), kind, storage
            except RuntimeError:  # it has no storage or no strides
                return None
        if isinstance(value, list | tuple):
            return type(value), *map(one, value)
        return constant_key(value) if type(value) in _CONSTANTS else id(type(value))

    return one(inputs), private_torch.interposed_mode(), _is_autograd_watched()


def check_call(inputs: Sequence[Any], modes: Modes) -> None:
    """Raise `Unlowerable` if no call with this key can be lowered."""
    if mode := private_torch.interposed_mode():
        raise Unlowerable(f"runs under {mode}")
    for value in leaves(inputs):
        if isinstance(value, torch.Tensor):
            if not is_plain(value):
                raise Unlowerable("has an input that is not a plain, strided tensor")
        elif type(value) not in (*_CONSTANTS, torch.Generator):
            raise Unlowerable(f"has a {type(value).__name__} as an input")
    tensors = tensors_in(inputs)
    if modes.grad and any(tensor.requires_grad for tensor in tensors):
        if _is_autograd_watched():
            raise Unlowerable("runs under saved-tensor hooks or anomaly detection")
        if any(tensor.is_inference() for tensor in tensors):
            raise Unlowerable("mixes inference tensors with gradients")


def _is_autograd_watched() -> bool:
    return private_torch.has_saved_tensor_hooks() or torch.is_anomaly_enabled()
