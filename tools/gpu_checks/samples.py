"""Calls that reach as many ATen kernels as possible, from torch's own test databases."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal import common_methods_invocations as operators
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from sot import private_torch

Call = partial[Any]
ATTENTION = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"
_DTYPES = torch.float32, torch.int64, torch.complex64, torch.float16, torch.bool


def _with_backward(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    results = [y for y in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(y)]
    if tracked := [y for y in results if y.requires_grad]:
        torch.autograd.backward(tracked, [torch.ones_like(y) for y in tracked])


def _in_place(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> None:
    with torch.no_grad():
        function(tree_map_only(torch.Tensor, torch.clone, first), *args, **kwargs)


def _of_operator(info: Any) -> Iterator[Call]:
    """In float32, or else in the first type that it takes. Attention picks its kernel by type."""
    dtypes = [dtype for dtype in _DTYPES if info.supports_dtype(dtype, "cuda")]
    for dtype in dtypes if "attention" in info.name else dtypes[:1]:
        tracks = info.supports_autograd and dtype in info.supported_backward_dtypes("cuda")
        for sample in info.sample_inputs("cuda", dtype, requires_grad=tracks):
            given = sample.input, *sample.args
            yield partial(_with_backward, info.op, *given, **sample.kwargs)
            if info.inplace_variant and not sample.broadcasts_input:
                yield partial(_in_place, info.inplace_variant, *given, **sample.kwargs)


def _of_module(info: Any) -> Iterator[Call]:
    for trains in (True, False):
        options = {"dtype": torch.float32, "requires_grad": trains, "training": trains}
        for sample in info.module_inputs_func(info, device="cuda", **options):
            made, given = sample.constructor_input, sample.forward_input
            if given is not None:
                module = info.module_cls(*made.args, **made.kwargs).cuda().train(trains)
                run = torch.set_grad_enabled(trains)(_with_backward)
                yield partial(run, module, *given.args, **given.kwargs)


def _unexpanded(function: Callable[..., Any], /, *args: Any) -> None:
    with private_torch.composites_whole():
        function(*args)


def _steps(make: Any, **options: Any) -> None:
    model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler()
    optimizer = make(model.parameters(), **options)
    for _ in range(2):
        scaler.scale(model(torch.randn(2, 4, device="cuda")).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()


def _the_rest() -> Iterator[Call]:
    """Kernels that those databases do not reach."""
    optim, randn = torch.optim, partial(torch.randn, device="cuda", requires_grad=True)
    for make in (optim.SGD, optim.Adam, optim.AdamW):
        yield partial(_steps, make, fused=True)
    for make in (optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop):
        yield partial(_steps, make, capturable=True)
    attention = nn.MultiheadAttention(16, 2, batch_first=True).cuda().eval()
    yield partial(torch.no_grad()(attention), *[randn(2, 4, 16)] * 3)
    yield partial(_with_backward, torch._weight_norm, randn(4, 4), randn(4, 1))
    yield partial(_with_backward, F.rms_norm, randn(4, 8), [8], randn(8))
    yield partial(_unexpanded, torch.max_pool1d, randn(2, 2, 8).detach(), 2)
    yield partial(torch._addmm_activation, *[randn(4, 4).detach()] * 3)
    x, aten = randn(4, 4).detach().abs(), torch.ops.aten
    for draw in (torch.rand_like, torch.poisson, torch._standard_gamma, torch._sample_dirichlet):
        yield partial(draw, x)
    yield partial(torch.normal, 0.0, x)
    yield partial(torch.randperm, 8, device="cuda")
    yield partial(x.clone().random_, 8)
    yield partial(aten._unsafe_index, x, [x.argmax(0)])
    yield partial(aten._native_batch_norm_legit_no_training, x, None, None, x[0], x[1], 0.1, 1e-5)
    yield from (partial(test, x > 1) for test in (torch._is_all_true, torch._is_any_true))
    yield partial(torch._assert_async, torch.ones((), device="cuda"))


def attention_step(backend: str, heads: torch.Tensor) -> torch.Tensor:
    """Attention's kernels pass seeds and sizes to each other, so they are captured together."""
    only = nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend))
    with only, torch.enable_grad():
        heads = heads.detach().requires_grad_()
        y = F.scaled_dot_product_attention(heads, heads, heads)
        return torch.autograd.grad(y, heads, heads.detach())[0]


def _attention(backend: str) -> Iterator[Call]:
    heads = torch.randn(2, 2, 16, 32, dtype=torch.float16, device="cuda")
    yield partial(attention_step, backend, heads)


def groups() -> list[tuple[str, Callable[[], Iterator[Call]]]]:
    names = "unary", "binary", "pointwise", "reduce", "other"
    foreach = [info for name in names for info in getattr(operators, f"foreach_{name}_op_db")]
    return [
        ("the rest", _the_rest),
        *[(name, partial(_attention, name)) for name in ATTENTION],
        *[(info.name, partial(_of_operator, info)) for info in (*operators.op_db, *foreach)],
        *[(info.name, partial(_of_module, info)) for info in module_db],
    ]
