"""Record a function's kernels, fuse them, and compare the result with eager."""

import torch

from sot import native
from sot.codegen import library
from sot.codegen.work import Launch, Product
from sot.drivers import upgrade
from sot.drivers.host import HostDriver
from sot.ir.plan import Output
from sot.record.tape import Tape
from sot.trees import leaves


def record(function, inputs):
    """The plan of any function of tensors, backward kernels included."""
    tape = Tape(HostDriver(), inputs, {})
    with tape:
        outputs = leaves(function(*inputs))
    assert tape.refusal is None, tape.refusal
    plan = tape.plan
    for view in map(tape.view, outputs):
        buffer = plan.buffers[view.buffer]
        plan.outputs.append(Output(view, True, buffer.input))
        if buffer.input is None:
            plan.bases[view.buffer] = buffer.root
    return plan


class Fused:
    """Loops are compiled on the first check, together with those of every other instance."""

    def __init__(self, function, make_inputs, seed=0):
        self.function, self._make_inputs, self._seed = function, make_inputs, seed
        self.plan = record(function, self.inputs(0))
        self._upgrade = upgrade.Upgrade(self.plan)
        self.work = self._upgrade.prepare(()).work

    def inputs(self, turn):
        torch.manual_seed(self._seed * 100 + turn)
        return leaves(self._make_inputs())

    @property
    def loops(self):
        return [item for item in self.work if isinstance(item, Launch)]

    @property
    def products(self):
        return [item for item in self.work if isinstance(item, Product)]

    @property
    def kernels(self):
        return [item.op.__name__.partition(".")[0] for item in self.work if hasattr(item, "op")]

    def load(self):
        library.shared.settle()
        program = native.runtime().load(self._upgrade.poll(())[0])
        return lambda *inputs: list(native.runtime().run(program, inputs, (), ()))

    def check(self, zeros=True, **tolerance):
        """Outputs, inputs and the next random number must be eager's."""
        run = self.load()
        for turn in (1, 2):
            inputs = self.inputs(turn)
            want = [*leaves(self.function(*inputs)), *inputs, torch.rand(())]
            inputs = self.inputs(turn)
            got = [*run(*inputs), *inputs, torch.rand(())]
            torch.testing.assert_close(got, want, equal_nan=True, check_stride=True, **tolerance)
            for mine, theirs in zip(got, want, strict=True):
                if zeros and theirs.is_floating_point():
                    both = (mine == 0) & (theirs == 0)
                    assert torch.equal(mine.signbit() & both, theirs.signbit() & both)
        return self
