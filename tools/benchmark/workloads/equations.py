"""Differential equations, solved and learned."""

import math

import torch
from torch import nn

from .parts import POOL, mlp


class VectorField(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.net = mlp([size + 1, 64, size])
        self.evaluations = 0

    def forward(self, t, y):
        self.evaluations += 1
        drift = self.net(torch.cat([y, torch.full_like(y[:, :1], t)], dim=-1))
        return 4 * drift - 0.1 * y**3


class BogackiShampine:
    """An embedded Runge-Kutta 3(2) solver with step-size control."""

    NODES = (1 / 2, 3 / 4, 1.0)
    WEIGHTS = ((1 / 2,), (0.0, 3 / 4), (2 / 9, 1 / 3, 4 / 9))
    ERROR_WEIGHTS = (-5 / 72, 1 / 12, 1 / 9, -1 / 8)

    def __init__(self, field, rtol=1e-3, atol=1e-3, max_steps=200):
        self.field, self.rtol, self.atol = field, rtol, atol
        self.max_steps = max_steps

    def attempt(self, t, y, slope, dt):
        slopes = [slope]
        for node, weights in zip(self.NODES, self.WEIGHTS, strict=True):
            y_next = y + dt * sum(w * k for w, k in zip(weights, slopes, strict=True) if w)
            slopes.append(self.field(t + node * dt, y_next))
        error = dt * sum(w * k for w, k in zip(self.ERROR_WEIGHTS, slopes, strict=True))
        scale = self.atol + self.rtol * torch.maximum(y.abs(), y_next.abs())
        return y_next, slopes[-1], (error / scale).square().mean().sqrt().item()

    def solve(self, y, t_end):
        t, dt = 0.0, 0.1
        slope = self.field(t, y)
        stats = {"accepted": 0, "rejected": 0}
        while t < t_end - 1e-9:
            if sum(stats.values()) >= self.max_steps:
                raise RuntimeError(f"no convergence at t={t:.3f}")
            dt = min(dt, t_end - t)
            y_next, next_slope, error = self.attempt(t, y, slope, dt)
            if error <= 1.0:
                t, y, slope = t + dt, y_next, next_slope
                stats["accepted"] += 1
            else:
                stats["rejected"] += 1
            dt *= min(5.0, max(0.2, 0.9 * max(error, 1e-10) ** (-1 / 3)))
        return y, stats


def load_ode_adaptive(wrap, device):
    """A neural ODE is integrated with as many steps as its error estimate demands."""
    field = VectorField(8).to(device).eval()
    solve = wrap(BogackiShampine(field).solve)
    pool = [((0.5 + i) * torch.randn(4, 8)).to(device) for i in range(POOL)]

    @torch.no_grad()
    def step(i):
        field.evaluations = 0
        y, stats = solve(pool[i % POOL], t_end=2.0)
        return y, stats["accepted"], stats["rejected"], field.evaluations

    return step


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def load_pinn_train(wrap, device):
    """A physics-informed network takes one Adam step on Burgers' equation."""
    net = mlp([2, 32, 32, 32, 1]).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    viscosity = 0.01 / math.pi
    weights = {"residual": 1.0, "initial": 10.0, "boundary": 5.0}

    def solution(x, t):
        return net(torch.cat([x, t], dim=-1))

    @wrap
    def loss_fn(points):
        x, t = (column.clone().requires_grad_() for column in points.split(1, dim=-1))
        u = solution(x, t)
        u_x = derivative(u, x)
        errors = {
            "residual": derivative(u, t) + u * u_x - viscosity * derivative(u_x, x),
            "initial": solution(x, torch.zeros_like(t)) + torch.sin(math.pi * x),
            "boundary": solution(x.detach().sign(), t),
        }
        terms = {name: error.square().mean() for name, error in errors.items()}
        return sum(weights[name] * term for name, term in terms.items()), terms

    low, high = torch.tensor([-1.0, 0.0]), torch.tensor([1.0, 1.0])
    pool = [torch.lerp(low, high, torch.rand(128, 2)).to(device) for _ in range(POOL)]

    def step(i):
        loss, terms = loss_fn(pool[i % POOL])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach(), [term.detach() for term in terms.values()]

    return step
