"""Branches and loops on tensors, with containers and closures. Gradients are compared too.

PYTEST_DONT_REWRITE, because one of the programs has an `assert` of its own.
"""

import torch

from .suite import Conversion, draw, signed


def growing():
    """Inputs that need different numbers of turns to pass a limit, zero among them."""
    return [torch.full((3,), start, requires_grad=True) for start in (0.5, 0.4, 0.1, 9.0, 2.0)]


class TestBranches(Conversion):
    def test_if_else(self):
        def program(x):
            y = x.sin() * 2
            if x.sum() > 0:
                y, z = y * x, x.exp()
            else:
                z = y.cos() - 1
            return y + z

        self.assert_converts(program, signed(3, grad=True))

    def test_nested_with_early_returns(self):
        def program(x):
            if x.sum() > 0:
                if x.max() > 1.5:
                    return x.log()
                x = x * x
            elif x.min() < -1.5:
                return x.tanh()
            return x + 1

        self.assert_converts(program, signed(3, grad=True))

    def test_logic_and_conditional_expression(self):
        def program(x, flag):
            return x.sigmoid() if flag and x[0] > 0 or not x.abs().max() > 1.5 else x * 3

        inputs = [(x, flag) for flag in (True, False) for x in signed(3, grad=True)]
        self.assert_converts(program, inputs)

    def test_and_or_give_an_operand(self):
        def program(x):
            gate, other = x[0].relu(), x[1].exp()
            return gate and other, gate or other, -1 < x[2] < 1

        self.assert_converts(program, signed(3, grad=True))

    def test_branch_that_is_not_taken_gives_no_nan(self):
        self.assert_converts(lambda x: x.sqrt() if x.min() > 0 else x * 2, signed(3, grad=True))

    def test_raise_and_assert(self):
        def program(x):
            if x.sum() < -1:
                raise ValueError("the sum is far too small")
            assert x.sum() > 0, "the sum must be positive"
            return x.log()

        inputs = [torch.full((2,), value) for value in (1.0, 2.0, -0.1, -3.0, 4.0)]
        self.assert_converts(program, inputs, raises=(ValueError, AssertionError))


class TestLoops(Conversion):
    def test_python_loop(self):
        def program(x):
            for step, row in enumerate(x):
                x = (x * row).tanh() + step
            return x

        self.assert_converts(program, draw(3, 3, grad=True))

    def test_while(self):
        def program(x):
            turns = 0
            while x.sum() < 10:
                x, turns = x * 2 + x.sin(), turns + 1
            return x * turns

        self.assert_converts(program, growing())

    def test_range_of_a_tensor(self):
        def program(x, count):
            for step in range(count):
                x = x.tanh() + step
            return x

        counts = map(torch.tensor, (2, 2, 0, 4, 1))
        self.assert_converts(program, zip(growing(), counts, strict=True))

    def test_break_and_continue(self):
        def program(x):
            for _ in range(3):
                x = x * 2
                if x.sum() < 2:
                    continue
                if x.sum() > 9:
                    break
                x = x + x.cos()
            return x

        self.assert_converts(program, growing())


class TestContainers(Conversion):
    def test_built_and_unpacked(self):
        def program(x):
            parts = {f"power {n}": x**n for n in (1, 2, 3)}
            first, *rest = parts.values()
            rest.append(parts.pop("power 2").sin())
            return {"sum": sum(rest, first), "parts": (parts, torch.stack(rest[::-1]))}

        self.assert_converts(program, draw(3, grad=True))

    def test_changed_in_a_branch(self):
        def program(x):
            table, pair = {"y": x * 2}, [x, x.exp()]
            if x.sum() > 0:
                table["y"] = table["y"].sin()
            else:
                pair[0] = -pair[1]
            return table, pair[0] * pair[1]

        self.assert_converts(program, signed(3, grad=True))

    def test_list_that_grows_in_a_loop(self):
        def program(x):
            states = [x]
            while x.sum() < 10:
                x = x * 3
                states.append(x)
            return torch.stack(states)

        self.assert_converts(program, growing())


class TestClosures(Conversion):
    def test_branch_in_a_closure(self):
        def program(x):
            scale = x.exp()

            def activate(y):
                return y * scale if y.sum() > 0 else y - scale

            return activate(x) + activate(-x)

        self.assert_converts(program, signed(3, grad=True))

    def test_nonlocal_is_written_in_a_loop(self):
        def program(x):
            total = x * 0

            def add(y):
                nonlocal total
                total = total + y

            while total.sum() < 4:
                add(x + total)
            return total

        self.assert_converts(program, growing())
