"""Gradients, optimizers, autocast, and the order of forward and backward passes."""

import random
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .rig import Rig, Wrap, check, gradients, snapshot

_REGROUPED = 1e-5
"""A tensor that is used both inside and outside a graph has its gradient summed in other groups."""


@check(2, "Fifty training steps with dropout, batch norm and AdamW")
def training(rig: Rig) -> None:
    warnings.filterwarnings("error", ".*stream.*")

    def program(wrap: Wrap) -> Any:
        model = rig.mlp(32, nn.BatchNorm1d(32), nn.Dropout(0.2))
        run, optimizer, losses = wrap(model), torch.optim.AdamW(model.parameters()), []
        for _ in range(50):
            optimizer.zero_grad()
            (loss := run(rig.randn(16, 32)).square().mean()).backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses, dict(model.state_dict())

    rig.same(program)


@check(4, "Autocast to half and bfloat16, a gradient scaler, and a weight used twice")
def autocast(rig: Rig) -> None:
    for dtype in (torch.float16, torch.bfloat16):

        def program(wrap: Wrap, dtype: torch.dtype = dtype) -> Any:
            model, losses = rig.mlp(), []
            twice, scaler = wrap(lambda x: model(model(x))), torch.amp.GradScaler(rig.device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(10):
                optimizer.zero_grad()
                with torch.autocast(rig.device, dtype):
                    loss = twice(rig.randn(8, 32)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.detach())
            return losses, dict(model.state_dict()), scaler.get_scale()

        rig.same(program)


@check(5, "Gradient accumulation, hooks, and an unused output")
def accumulation(rig: Rig) -> None:
    for set_to_none in (True, False):

        def program(wrap: Wrap, set_to_none: bool = set_to_none) -> Any:
            used, unused, fired, seen = rig.mlp(), rig.mlp(), [], []
            next(used.parameters()).register_hook(lambda gradient: fired.append(snapshot(gradient)))
            run = wrap(lambda x: (used(x), unused(x)))
            for turn in range(12):
                run(rig.randn(4, 32))[0].sum().backward()
                seen.append(gradients(used) + gradients(unused))
                if turn % 3 == 2:
                    used.zero_grad(set_to_none)
            return seen, fired

        rig.same(program)


@check(6, "Two forwards, a dropped forward, retain_graph, a gradient penalty and checkpointing")
def orders(rig: Rig) -> None:
    def program(wrap: Wrap) -> Any:
        model, seen = rig.mlp(32, nn.GELU(), nn.LayerNorm(32)), []
        run = wrap(model)
        for _ in range(6):
            x = rig.randn(4, 32).requires_grad_()
            first, second = run(x), run(x * 2)
            run(x)
            (first * second).sum().backward(retain_graph=True)
            first.sum().backward()
            (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
            checkpoint(run, x, use_reentrant=False).sum().backward()
            seen.append([x.grad, *gradients(model)])
            model.zero_grad()
        return seen

    rig.same(program, tolerance=_REGROUPED)


@check(12, "Inference graphs and training pairs in random order, amid eager allocations")
def any_order(rig: Rig) -> None:
    def program(wrap: Wrap) -> Any:
        models = {width: rig.mlp(width, nn.GELU(), nn.LayerNorm(width)) for width in (16, 64, 256)}
        runs, rng = {width: wrap(model) for width, model in models.items()}, random.Random(0)
        waiting: list[torch.Tensor] = []
        seen = []
        for _ in range(150):
            width, trains = rng.choice(list(runs)), rng.random() < 0.5
            with torch.set_grad_enabled(trains):
                y = runs[width](rig.randn(8, width))
            seen.append(y.detach())
            waiting += [y] if trains else []
            torch.full((rng.randrange(1, 1 << 18),), torch.nan, device=rig.device)
            if len(waiting) > 3:
                waiting.pop(rng.randrange(len(waiting))).square().sum().backward()
        return seen, [gradients(model) for model in models.values()]

    rig.same(program)
