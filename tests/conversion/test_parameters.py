"""Each way to reach a parameter leads gradients to it, and to no other."""

import copy

import torch
from torch import nn

from dy2st import to_static

from .suite import Conversion, draw, signed


def weights(count):
    return [nn.Parameter(torch.randn(3, 3)) for _ in range(count)]


class Holder(nn.Module):
    def __init__(self, held, use):
        super().__init__()
        self.held, self.use = held, use

    def forward(self, x):
        return self.use(self.held, x)


def in_turn(held, x):
    for weight in held:
        x = (x @ weight).tanh() + x * 0.5
    return x


def by_name(held, x):
    for name, weight in held.items():
        x = (x @ weight).tanh() * len(name)
    return x + held["a"][0]


class TestContainers(Conversion):
    def test_list(self):
        self.assert_converts(Holder(weights(3), in_turn), draw(2, 3))

    def test_parameter_list_with_a_tied_weight(self):
        first, second = weights(2)
        self.assert_converts(Holder(nn.ParameterList([first, second, first]), in_turn), draw(2, 3))

    def test_dict(self):
        held = dict(zip(("a", "bb", "ccc"), weights(3), strict=True))
        self.assert_converts(Holder(held, by_name), draw(2, 3))

    def test_parameter_dict(self):
        held = nn.ParameterDict(zip(("a", "bb"), weights(2), strict=True))
        self.assert_converts(Holder(held, by_name), draw(2, 3))

    def test_nested_with_frozen_and_unused_ones(self):
        def use(held, x):
            return in_turn([held["layers"][0], *held["layers"][1]], x)

        used, frozen, last, unused = weights(4)
        held = {"layers": [used, (frozen.requires_grad_(False), last)], "unused": unused}
        self.assert_converts(Holder(held, use), draw(2, 3))

    def test_closure(self):
        held = weights(2)
        self.assert_converts(lambda x: in_turn(held, x), draw(2, 3))


class TestControlFlow(Conversion):
    def test_chosen_by_a_python_value(self):
        def program(held, x, index):
            return x @ held[index] if index >= 0 else x.sin() @ held[0].T

        held, indices = nn.ParameterList(weights(3)), (0, 0, 2, 2, -1, -1)
        inputs = zip(draw(2, 3, count=6), indices, strict=True)
        self.assert_converts(program, [(held, x, index) for x, index in inputs])

    def test_chosen_by_a_tensor(self):
        def use(held, x):
            if x.sum() > 0:
                y = x @ held[0]
            else:
                y = (x @ held[1]).tanh()
            return y @ held[2]

        self.assert_converts(Holder(nn.ParameterList(weights(3)), use), signed(2, 3))

    def test_used_in_a_loop_on_a_tensor(self):
        def use(held, x):
            total = x.abs().sum()
            while total < 12:
                x, total = (x @ held[0]).tanh(), total * 2
            return x @ held[1]

        self.assert_converts(Holder(weights(2), use), draw(2, 3, count=4))


class TestUpdates(Conversion):
    def test_optimizer_steps_and_a_replaced_parameter(self):
        eager = Holder(nn.ParameterList(weights(3)), in_turn)
        static = to_static(copy.deepcopy(eager))
        for model in (eager, static):
            for step, x in enumerate(draw(2, 3, count=5)):
                if step == 3:
                    model.held[1] = nn.Parameter(torch.eye(3))
                model.zero_grad()
                model(x).square().mean().backward()
                with torch.no_grad():
                    for weight in model.parameters():
                        weight -= 0.1 * weight.grad
        torch.testing.assert_close(static.state_dict(), eager.state_dict())
