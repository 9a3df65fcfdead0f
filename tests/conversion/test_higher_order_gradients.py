"""Gradients of gradients, taken inside the converted function and outside it."""

import copy

import torch
from torch import nn
from torch.autograd import grad

from dy2st import to_static

from .suite import Conversion, draw


def derivatives(y, x, order):
    found = []
    for _ in range(order):
        [y] = grad(y.square().sum(), x, create_graph=True)
        found.append(y)
    return found


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.second(hidden @ hidden.T @ hidden).tanh() * x.sigmoid() + x


class TestInside(Conversion):
    def test_linear(self):
        layer = nn.Linear(3, 2)
        self.assert_converts(lambda x: derivatives(layer(x), x, 2), draw(2, 3, grad=True))

    def test_tanh(self):
        self.assert_converts(lambda x: derivatives(x.tanh(), x, 3), draw(4, grad=True))

    def test_matmul(self):
        def program(x, w):
            dx, dw = grad((x @ w @ x).sum(), (x, w), create_graph=True)
            return grad((dx * dw).sum(), (x, w))

        inputs = zip(draw(3, 3, grad=True), draw(3, 3, grad=True, seed=1), strict=True)
        self.assert_converts(program, inputs)

    def test_weights_and_unused_input(self):
        def program(x, unused):
            y = x.tanh() * x
            return grad(y, (x, unused), grad_outputs=x.detach().cos(), allow_unused=True)

        self.assert_converts(program, zip(draw(4, grad=True), draw(1, grad=True), strict=True))

    def test_gradient_penalty_accumulates_through_backward(self):
        def step(model, x):
            y = model(x)
            [slope] = grad(y.sum(), x, create_graph=True)
            loss = y.mean() + (slope.norm(dim=1) - 1).square().mean()
            loss.backward()
            return loss.detach()

        model = Network()
        self.assert_converts(step, [(model, x) for x in draw(2, 3, count=4, grad=True)])

    def test_backward_then_grad_of_the_same_graph(self):
        def program(x):
            y = (x @ x).tanh().sum()
            y.backward(retain_graph=True)
            return derivatives(y, x, 2)[1] + x.grad

        self.assert_converts(program, draw(2, 2, grad=True))


class TestOutside(Conversion):
    def compare(self, differentiate):
        eager = Network()
        static = to_static(copy.deepcopy(eager))
        for x in draw(2, 3, grad=True):
            got, want = (differentiate(model, copy.deepcopy(x)) for model in (static, eager))
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)

    def test_third_order(self):
        self.compare(lambda model, x: derivatives(model(x), x, 3))

    def test_grad_then_backward(self):
        def differentiate(model, x):
            y = model(x)
            (y.sum() + derivatives(y, x, 1)[0].square().sum()).backward()
            return [x.grad, *(parameter.grad for parameter in model.parameters())]

        self.compare(differentiate)

    def test_two_calls_in_one_graph(self):
        self.compare(lambda model, x: derivatives(model(model(x)), model.first.weight, 2))
