"""`nn.Module`: its containers, state and hooks, and what may be changed between calls."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import sot
from dy2st import to_static
from dy2st.testing import ToStaticMode, set_to_static_mode, test_sot_only

from .course import Lesson, vectors


def batches(*shape):
    draws = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=draws) for _ in range(3)]


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.5), nn.Linear(4, 2))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": mlp()})

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x)
        x = self.layers[-1](x) / len(self.layers)
        return {name: head(x) for name, head in self.heads.items()}, self.heads["b"][:2](x)


class Walking(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.tied = self.body[0]

    def forward(self, x):
        decay = sum(p.square().sum() for p in self.parameters())
        names = [name for name, _ in self.named_modules()]
        return self.body(x.to(next(self.parameters()).dtype)) + decay, names


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.mean = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.zeros(4))
        self.steps, self.last = 0, None

    def forward(self, x):
        self.steps += 1
        self.total += x
        self.mean = self.total / self.steps
        earlier, self.last = self.last, x * 2
        return self.mean + (0 if earlier is None else earlier)


class Growing(nn.Module):
    def forward(self, x):
        if not hasattr(self, "head"):
            self.head = nn.Linear(len(x), 2)
            self.register_buffer("shift", torch.ones(2))
        return self.head(x) + self.shift


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * 7  # Wrong on purpose, to show that it ran.


class TestLayers(Lesson):
    def test_containers(self):
        self.assert_whole(Containers(), traces=1)

    def test_walking_the_tree(self):
        self.assert_whole(Walking(), traces=1)

    def test_state(self):
        self.assert_whole(Stateful(), vectors(6), traces=3)

    def test_convolution_and_batch_norm(self):
        model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2))
        self.assert_whole(model, batches(2, 1, 6, 6), traces=1)
        self.assert_whole(model.eval(), batches(2, 1, 6, 6), traces=2)

    def test_transformer_layer(self):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.assert_whole(layer, batches(2, 3, 4))
        with torch.no_grad():
            self.assert_whole(layer.eval(), batches(2, 3, 4))

    def test_recurrent_layers(self):
        for kind in (nn.LSTM, nn.GRU, nn.LSTMCell):
            self.assert_whole(kind(4, 3), batches(2, 4))

    def test_embedding_that_renormalises(self):
        inputs = [torch.tensor([n, n + 1]) for n in range(3)]
        self.assert_whole(nn.Embedding(4, 3, max_norm=0.5), inputs)

    def test_parametrization(self):
        self.assert_whole(parametrizations.weight_norm(nn.Linear(4, 2)))

    @test_sot_only
    def test_layer_made_in_the_first_call(self):
        self.assert_agrees(Growing(), vectors(4))

    @test_sot_only
    def test_own_autograd_function(self):
        self.assert_agrees(
            lambda x: Square.apply(x + 1) * 2, [x.requires_grad_() for x in vectors()]
        )

    @test_sot_only
    def test_checkpoint(self):
        def program(x, model):
            return checkpoint(model, x + 1, use_reentrant=False) * 2

        model = mlp()
        self.assert_agrees(program, [(x, model) for x in vectors()])


class TestChanges(Lesson):
    """The model is in a closure, so that both sides see each change."""

    def assert_follows(self, model, *changes):
        for change in (lambda: None, *changes):
            change()
            self.assert_whole(lambda x: model(x))

    def test_training_flag_and_attributes(self):
        model = mlp()
        self.assert_follows(model, model.eval, model[2].train, lambda: setattr(model[2], "p", 0.1))

    def test_parameters(self):
        model = mlp()
        self.assert_follows(
            model,
            lambda: model.load_state_dict(mlp().state_dict()),
            lambda: model.load_state_dict(mlp().state_dict(), assign=True),
            lambda: setattr(model[0], "bias", None),
            lambda: setattr(model[3], "weight", nn.Parameter(torch.ones(2, 4))),
            lambda: model.requires_grad_(False),
            lambda: parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
        )

    def test_children(self):
        model = mlp()
        self.assert_follows(
            model,
            lambda: model.__setitem__(1, nn.Tanh()),
            lambda: model.append(nn.Softmax(0)),
            lambda: model.__delitem__(0),
            lambda: setattr(model[0], "forward", torch.sin),
        )

    def test_hooks(self):
        model, handles = mlp(), []
        self.addCleanup(lambda: [handle.remove() for handle in handles])
        everywhere = nn.modules.module.register_module_forward_hook
        self.assert_follows(
            model,
            lambda: handles.append(model[0].register_forward_hook(lambda m, args, y: y * 2)),
            lambda: handles.append(model[3].register_forward_pre_hook(lambda m, args: args[0] + 1)),
            lambda: handles.append(everywhere(lambda m, args, y: y - 1)),
            lambda: handles[0].remove(),
        )

    def test_hook_collects_features_on_every_call(self):
        model, features = to_static(mlp()), []
        model[0].register_forward_hook(lambda module, args, y: features.append(y))
        for x in vectors():
            model(x)
        torch.testing.assert_close(features, [model[0].forward(x) for x in vectors()])

    @set_to_static_mode(ToStaticMode.AST | ToStaticMode.SOT)
    def test_equal_models_share_a_trace(self):
        for _ in range(3):
            self.assert_whole(mlp(), traces=1)

    def test_training_steps(self):
        eager = mlp()
        static = to_static(copy.deepcopy(eager))
        for model in (eager, static):
            torch.manual_seed(0)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            for x in vectors(5):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                optimizer.step()
        torch.testing.assert_close(static.state_dict(), eager.state_dict())
        assert sot.stats().translations == 1
