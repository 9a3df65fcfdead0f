"""In-place operations and assignment to slices. The harness also compares their gradients."""

import torch

from .suite import Conversion, draw


def with_value(*shape):
    return zip(draw(3, 4, grad=True), draw(*shape, grad=True, seed=1), strict=True)


class TestInPlace(Conversion):
    def test_chain(self):
        def program(x, value):
            y = x * 2
            y += value
            y *= value
            y.sub_(x, alpha=0.5).div_(3).relu_()
            z = y.clone().tanh_()
            z = z.clone().addcmul_(x, y).clamp_(max=1)
            return y, z

        self.assert_converts(program, with_value(4))

    def test_through_views(self):
        def program(x, value):
            y = x.exp().clone()
            row, flat = y[1], y.view(-1)
            before = row.sum()
            row.mul_(3)
            y.T[2:].add_(value[:2, None])
            flat[::5].zero_()
            return y, row, before

        self.assert_converts(program, with_value(4))

    def test_argument(self):
        def program(x, total):
            total.mul_(0.9).add_(x.detach().sum(0))
            total[0] = -total[1]
            return x * total.clone()

        total = torch.zeros(4)
        self.assert_converts(program, [(x, total) for x in draw(3, 4, count=4, grad=True)])

    def test_argument_joins_the_autograd_graph(self):
        def program(x, out):
            out[1:] += x[:2].sin()
            return out

        self.assert_converts(program, zip(draw(3, 4, grad=True), draw(3, 4), strict=True))

    def test_parameter_under_no_grad(self):
        def program(weight, x):
            with torch.no_grad():
                weight -= 0.1 * x
                weight[0].clamp_(min=0)
            return weight * x

        [weight] = draw(3, 4, count=1, grad=True)
        self.assert_converts(program, [(weight, x) for x in draw(3, 4, seed=1)])


class TestSlices(Conversion):
    def test_numbers(self):
        def program(x):
            y = x.sin().clone()
            y[0] = 1
            y[:, -1] = 2.5
            y[1:, ::2] *= 3
            y[2, 1] = True
            y[5:] = 9
            return y

        self.assert_converts(program, draw(3, 4, grad=True))

    def test_tensors_that_broadcast(self):
        def program(x, value):
            y = x * x
            y[0] = value
            y[1:, :2] = value[2:]
            y[..., None, 3] = value.sum()
            y[2, 1:] += x[0, :-1].double()
            return y

        self.assert_converts(program, with_value(4))

    def test_indices_and_masks(self):
        def program(x, value):
            y, rows = x.clone(), torch.tensor([2, 0])
            y[rows] = value
            y[rows, [1, 3]] += value[:2]
            y[x > 0.5] = 0
            y.index_put_((rows * 0,), value, accumulate=True)
            return y.masked_fill_(x < -1, -1)

        self.assert_converts(program, with_value(4))

    def test_filling_a_new_tensor_in_a_loop(self):
        def program(x):
            states = x.new_zeros(4, 4)
            for step in range(3):
                states[step + 1] = (states[step] + x[step]).tanh()
            return states

        self.assert_converts(program, draw(3, 4, grad=True))

    def test_changing_bounds(self):
        def program(x, stop):
            y = x * 2
            y[:, :stop] = x[:, -stop:]
            return y

        self.assert_converts(
            program, zip(draw(3, 4, count=4, grad=True), (1, 2, 3, 4), strict=True)
        )
