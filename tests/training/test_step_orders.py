"""The statements of a training step in any order, on weights that have several names."""

import copy
import random
import re
from functools import partial

import pytest
import torch
from fuzzing import seeds
from torch import nn, optim
from training_scenarios import batch, check, grads, mlp, outcome, scenario

import sot
from dy2st import to_static

SEEDS = seeds("REPLAY_FUZZ_PROGRAMS", 20)
STATEMENTS = """\
loss = m(x).square().mean()
loss = loss + m[0](x).tanh().mean()
loss = m[2](m[0](x).detach()).mean()
loss = loss + sum(p.pow(2).sum() for p in m.parameters()) * 0.01
loss = loss + (w * 2).sum()
loss = (w + m[2].weight).sum()
loss = (m(x) * k).mean()
loss = loss / 2
loss /= 2
loss.backward()
loss.backward(retain_graph=True)
(loss * k).backward(retain_graph=True)
loss.backward(inputs=[w], retain_graph=True)
loss.backward(torch.tensor(2.0), retain_graph=True)
m(x).abs().mean().backward()
m(x).sum().backward()
o.zero_grad()
m.zero_grad()
o.zero_grad(set_to_none=False)
o.step()
sch.step()
nn.utils.clip_grad_norm_(m.parameters(), 0.1)
nn.utils.clip_grad_value_(o.param_groups[0]["params"], 0.05)
out.append(w.grad)
out.append(w.grad is None)
out.append(w.grad is m[0].weight.grad)
out.append([p.grad.norm() for p in m.parameters() if p.grad is not None])
out.append(loss.item())
out.append(loss.detach())
out.append(loss.requires_grad)
out.append(w.requires_grad)
out.append(w.detach().clone())
out.append(w.data)
out.append(x.grad)
x.requires_grad_()
x = x.detach().requires_grad_()
x = x * 1
w.grad = None
w.grad = torch.ones_like(w)
m[2].weight.grad = w.grad
if w.grad is not None: w.grad.mul_(0.5)
if w.grad is not None: w.grad = w.grad + 0.1
if w.grad is not None: w.grad /= 2
if w.grad is not None: w.grad.data.zero_()
if w.grad is not None: w.data -= 0.1 * w.grad
if w.grad is not None: w.data.add_(w.grad, alpha=-0.1)
w.data = w.data * 0.9
w.data.clamp_(-0.4, 0.4)
with torch.no_grad(): w.mul_(0.9)
with torch.no_grad(): w -= 0.01
with torch.no_grad(): out.append(m(x))
with torch.no_grad(): m[2].weight.copy_(w)
out.append(torch.autograd.grad(loss, w, retain_graph=True, allow_unused=True))
loss = torch.autograd.grad(m(x).sum(), m[2].weight, create_graph=True)[0].square().sum()
m[0].requires_grad_(False)
m[0].requires_grad_(True)
w.requires_grad = k > 1.2
m.eval()
m.train()
o.param_groups[0]["lr"] *= 0.99
sot.psdb.breakgraph()
if x.sum() > 0: out.append(1)
st["loss"] = loss
st["g"] = w.grad
out.append(st.get("g"))
st["sum"] = st.get("sum", 0) + loss.detach()
loss = st.get("loss", loss)
w.tag = k
out.append(getattr(m[0].weight, "tag", None))
h = m[0](x); h.retain_grad(); h.tanh().sum().backward(); out.append(h.grad)
h = m[0](x); h.register_hook(lambda g: g * 2); loss = h.sum()
h = m[0](x); h[:, 0] = 0; loss = h.exp().sum()
h = m[0](x).exp(); h += 1; loss = h.sum()
m.load_state_dict(saved)
st["sd"] = {n: v.clone() for n, v in m.state_dict().items()}
m[2].weight = m[0].weight
""".splitlines()
STATEMENTS += 4 * ["loss.backward()", "o.zero_grad()", "o.step()"]
OPTIMIZERS = [
    partial(optim.SGD, lr=0.05),
    partial(optim.SGD, lr=0.05, momentum=0.9, foreach=True),
    partial(optim.Adam, lr=0.01, eps=0.01),
]


def plain(value):
    """A copy that `assert_close` can compare, with tensors' flags."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone(), value.requires_grad
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def observe(lines, wrap, seed, turns, nudge=1.0):
    """`w` is the first layer's weight for some calls, and another tensor for the others."""
    torch.manual_seed(seed)
    m = nn.Sequential(
        nn.Linear(4, 4), nn.BatchNorm1d(4) if seed % 2 else nn.Tanh(), nn.Linear(4, 4)
    )
    o, other = OPTIMIZERS[seed % 3](m.parameters()), torch.randn(4, 4, requires_grad=True)
    scope = {"torch": torch, "nn": nn, "sot": sot, "m": m, "o": o, "st": {}}
    scope |= {"sch": optim.lr_scheduler.StepLR(o, 3, 0.9), "saved": copy.deepcopy(m.state_dict())}
    body = ["out, loss = [], m(x).mean()", *lines, "return out, loss"]
    exec("def step(x, w, k):" + "".join(f"\n    {line}" for line in body), scope)
    step, seen = wrap(scope["step"]), []
    for turn in range(turns):
        x, w = torch.randn(3, 4) * nudge, m[0].weight if (turn < 6) == bool(seed % 5) else other
        try:
            result = step(x, w, 1 + turn / 10)
        except RuntimeError as error:
            result = None
            if re.search("modified by an inplace|second time", str(error)):
                # Which leaves a pass has reached when it fails is not defined.
                for leaf in (x, other, *m.parameters()):
                    leaf.grad = None
        tensors = [x, other, *m.parameters(), *m.buffers()]
        seen.append(plain([result, tensors, [t.grad for t in tensors], scope["st"], len(o.state)]))
    return seen


def assert_agrees(lines, seed, turns=9):
    got, want = (
        observe(lines, to_static, seed, turns),
        observe(lines, lambda step: step, seed, turns),
    )
    assert_close = partial(torch.testing.assert_close, rtol=2e-3, atol=2e-4, equal_nan=True)
    try:
        assert_close(got, want)
    except AssertionError:
        # Only a step that blows up the last bit of its input in eager may blow up fused rounding.
        with pytest.raises(AssertionError, match="not close"):
            for nudge in 1 + 2**-22, 1 - 2**-22, 1 + 2**-23:  # One may round alike by chance.
                nudged = observe(lines, lambda step: step, seed, turns, nudge)
                assert_close(nudged, want, rtol=2e-4, atol=2e-5)
        with sot.fusion_guard(False):
            sot.OpcodeExecutorCache().clear()
            assert_close(observe(lines, to_static, seed, turns), want)
    assert not [record for record in sot.stats().records if record.kind == "fault"]
    if all(result is None for result, *_ in want):
        return  # A trace is not kept if its pass raises around a hook, so nothing need hit.
    if not sot.stats().hits and turns < 27:  # its state may take longer to settle
        assert_agrees(lines, seed, 27)
    assert sot.stats().hits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_step(fused, seed):
    assert_agrees(random.Random(seed).choices(STATEMENTS, k=7), seed)


@pytest.mark.parametrize(
    "lines",
    [
        ["w.requires_grad = k > 1.25"],
        ["loss.backward(create_graph=k > 1.45)", "out.append(m[2].weight.grad.requires_grad)"],
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_flag_that_is_computed_from_a_changing_number(lines):
    assert_agrees(["m.zero_grad()", *lines], seed=6)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_gradients_are_cleared_between_forward_and_backward(host, make):
    @scenario(listed=False, replays=3)
    def program(wrap):
        model = mlp()
        optimizer = make(model.parameters())

        @wrap
        def step(x):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [(step(batch()), grads(model), plain([*model.parameters()])) for _ in range(10)]

    check(program, host)


def test_a_tensors_names_stay_joined_when_the_first_is_dropped():
    def through_three_names(first, second, third):
        kinds = first.dtype, second.dtype
        del first
        second.grad = torch.ones(2)
        third.grad = third.grad + 1
        return kinds, second.grad

    wrapped = to_static(through_three_names)
    for _ in range(3):
        x = torch.zeros(2, requires_grad=True)
        assert wrapped(x, x, x)[1].tolist() == x.grad.tolist() == [2, 2]
    assert sot.stats().hits


def test_a_replayed_foreach_write_spoils_a_saved_tensor(host):
    @scenario(listed=False, replays=3)
    def program(wrap):
        weight, seen = torch.ones(2, requires_grad=True), []
        shrink = wrap(torch.no_grad()(lambda: torch._foreach_mul_([weight], 0.5)))
        for _ in range(6):
            loss = weight.square().sum()
            shrink()
            seen.append(outcome(loss.backward))
        assert seen == 6 * [["inplace"]]

    check(program, host)
