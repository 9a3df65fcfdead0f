"""Results, random numbers, addresses, layouts and modes."""

from typing import Any

import torch
from torch import nn

from .rig import Rig, Wrap, check, gradients, snapshot


@check(1, "Inference of an MLP, a convolution and a transformer layer")
def inference(rig: Rig) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.mha.set_fastpath_enabled(False)
    models = {
        (8, 32): rig.mlp,
        (4, 3, 16, 16): lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        (6, 2, 32): lambda: nn.TransformerEncoderLayer(32, 4, 64),
    }
    for size, make in models.items():

        @torch.no_grad()
        def program(wrap: Wrap, size: Any = size, make: Any = make) -> Any:
            model = wrap(make().to(rig.device).eval())
            return [model(rig.randn(*size)) for _ in range(20)]

        rig.same(program)


@check(3, "Reseeding, eager draws in between, a custom generator and LSTM dropout")
def random_numbers(rig: Rig) -> None:
    def noisy(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        own = torch.rand(x.shape, generator=generator, device=x.device)
        return nn.functional.dropout(x.sin(), 0.5) + torch.randn_like(x) * own

    def program(wrap: Wrap) -> Any:
        run, generator, seen = wrap(noisy), torch.Generator(rig.device).manual_seed(1), []
        for turn in range(12):
            if turn % 4 == 3:
                torch.manual_seed(turn)
                generator.manual_seed(turn)
            seen += [run(rig.randn(1000), generator), rig.randn(7)]
        return seen, generator.get_state()

    @torch.no_grad()
    def recurrent(wrap: Wrap) -> Any:
        lstm = wrap(nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(rig.device))
        return [lstm(rig.randn(5, 2, 8)) for _ in range(6)]

    rig.same(program)
    rig.same(recurrent, replays=False)


@check(7, "Weights that are replaced, assigned or moved")
def moving_weights(rig: Rig) -> None:
    def replace_data(model: nn.Module) -> None:
        for parameter in model.parameters():
            parameter.data = torch.randn_like(parameter)

    @torch.no_grad()
    def program(wrap: Wrap) -> Any:
        model = rig.mlp()
        run, seen = wrap(model), []
        for change in (
            lambda: None,
            lambda: replace_data(model),
            lambda: model.load_state_dict(rig.mlp().state_dict(), assign=True),
            lambda: model.cpu().to(rig.device),
        ):
            change()
            rig.release()
            seen += [run(rig.randn(4, 32)) for _ in range(5)]
        return seen

    rig.same(program)


@check(8, "Written, aliased, transposed, expanded, misaligned and empty inputs; views as outputs")
def layouts(rig: Rig) -> None:
    def writes(a: torch.Tensor, b: torch.Tensor) -> Any:
        y = a.mul_(2).sin() + b.cos()
        return y, y.t()[1:], a[:, 1], b

    def views(a: torch.Tensor, b: torch.Tensor) -> Any:
        return a.t(), b[None]

    def pairs() -> list[tuple[torch.Tensor, torch.Tensor]]:
        shared, odd = rig.randn(4, 4), rig.randn(17)[1:].view(4, 4)
        others = [rig.randn(4, 4).t(), rig.randn(4).expand(4, 4), odd]
        plain = [(rig.randn(4, 4), other) for other in others]
        return [*plain, (shared, shared), (odd.clone().t(), odd), (rig.randn(0, 4), rig.randn(4))]

    for function in (writes, views):

        def program(wrap: Wrap, function: Any = function) -> Any:
            run = wrap(function)
            return [(run(*pair), pair) for _ in range(8) for pair in pairs()]

        rig.same(program, replays=function is writes)


@check(9, "Inference mode, no_grad and training in turn, with TF32 switched midway")
def modes(rig: Rig) -> None:
    order = [torch.inference_mode, torch.no_grad, torch.enable_grad]
    for first in range(3):

        def program(wrap: Wrap, first: int = first) -> Any:
            model = rig.mlp(256)
            run, seen = wrap(model), []
            for turn in range(30):
                if rig.device == "cuda":
                    torch.set_float32_matmul_precision("highest" if turn < 15 else "high")
                with order[(first + turn) % 3]():
                    y = run(rig.randn(64, 256))
                    if y.requires_grad:
                        y.sum().backward()
                seen.append(snapshot(y))
            return seen, gradients(model)

        rig.same(program)
