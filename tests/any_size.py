"""Check general plans at other sizes, against fresh recordings and against eager.

`python tests/any_size.py [--grad] [--fused] [WORD...]` does that for torch's own OpInfo samples,
and reports the share of them that get a general plan.
"""

import argparse
import contextlib
import copy
import itertools
import random
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import sot
from dy2st import to_static
from sot import flags
from sot.backends.regions import Region
from sot.ir.plan import Slot, exact
from sot.ops.kernels import UNINITIALISED
from sot.record.general.follower import matches
from sot.record.recorder import Recorder


@contextlib.contextmanager
def audited(role):
    """A call that a general plan would serve is recorded instead, and the two are compared."""
    call, faults = Region.call, []

    def audit(region, *inputs):
        if region._backend.role != role or region.is_split or region._cache.solve is None:
            return call(region, *inputs)
        key = region._key(inputs)
        for general in region._cache.family(key).plans:
            if (sizes := region._cache.solve(general.domain, key[1])) is not None:
                break
        else:
            return region._eager(inputs)
        marked = zip(region._subgraph.inputs, inputs, region._pinned, strict=True)
        varying = {node for node, value, pin in marked if type(value) in (int, float) and not pin}
        recorder = Recorder(region._subgraph, inputs, varying, general.driver, {})
        outputs = recorder.run()
        faults.extend(differences(exact(general.plan, sizes), recorder.plan))
        return outputs

    # A region's `call` is bound when it is made, so the code is swapped and not the attribute.
    with mock.patch.object(Region, "_audit", audit, create=True):
        code, call = Region.call.__code__, copy_of(Region.call)
        Region.call.__code__ = (lambda self, *inputs: self._audit(*inputs)).__code__
        try:
            yield
        finally:
            Region.call.__code__ = code
    assert not faults, faults[0]


def copy_of(function):
    return type(function)(function.__code__, function.__globals__, closure=function.__closure__)


def differences(instance, fresh):
    if [k.op for k in instance.kernels] != [k.op for k in fresh.kernels]:
        yield f"other kernels: {[[str(k.op) for k in p.kernels] for p in (instance, fresh)]}"
        return
    for ours, theirs in zip(instance.kernels, fresh.kernels, strict=True):
        given = {k: x for k, x in ours.arguments.items() if not isinstance(x, Slot | torch.Tensor)}
        wanted = {name: theirs.arguments.get(name) for name in given}
        if not matches([given, ours.results], [wanted, theirs.results]):
            yield f"{ours} should be {theirs}"
    for ours, theirs in zip(instance.outputs, fresh.outputs, strict=False):
        if not matches(ours.view, theirs.view) or ours.input != theirs.input:
            yield f"{ours} should be {theirs}"


def outcome(function, make, order):
    """Results, arguments and `order` gradients, or the type of the error."""
    torch.manual_seed(0)
    arguments = make()
    tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    try:
        found = ends = pytree.tree_leaves(function(*arguments))
        for turn in range(order):
            ends = [y for y in ends if isinstance(y, torch.Tensor) and y.requires_grad]
            leaves = [x for x in tensors if x.requires_grad]
            if ends:
                seeds = [torch.rand(y.shape, dtype=y.dtype, device=y.device) for y in ends]
                more = turn + 1 < order
                ends = torch.autograd.grad(
                    ends, leaves, seeds, create_graph=more, allow_unused=True
                )
                found = [*found, *ends]
    except Exception as error:
        return type(error)
    return [*found, *tensors, torch.rand(1)]


def assert_alike(got, wanted, **tolerance):
    if isinstance(got, type) or isinstance(wanted, type):
        assert got is wanted, f"{got} should be {wanted}"
        return
    for one, other in zip(got, wanted, strict=True):
        if not isinstance(other, torch.Tensor):
            assert repr(one) == repr(other)
            continue
        torch.testing.assert_close(one, other, equal_nan=True, **tolerance)
        if other.layout is torch.strided and other.numel():
            steps = zip(other.shape, one.stride(), other.stride(), strict=True)
            assert all(n == 1 or a == b for n, a, b in steps), (one.stride(), other.stride())


def check(function, makers, order=0, fused=False, backend="hostgraph", **tolerance):
    """Each maker gives the arguments for one size. Returns the counters."""
    sot.OpcodeExecutorCache().clear()
    wrapped = to_static(function, backend=backend)
    tolerance = tolerance or (
        {"rtol": 2e-3, "atol": 2e-3} if fused else {"rtol": 1e-5, "atol": 1e-5}
    )
    with (
        sot.min_graph_size_guard(0),
        sot.tiering_guard(False),
        flags.fusion_guard(fused),
        warnings.catch_warnings(action="ignore"),
    ):
        for make in makers:
            wanted = outcome(function, make, order)
            for role in ("forward", "backward")[: 1 + bool(order)]:
                if sot.stats().general:
                    with audited(role):
                        assert_alike(
                            outcome(wrapped, make, min(order, 1)),
                            outcome(function, make, min(order, 1)),
                            **tolerance,
                        )
            assert_alike(outcome(wrapped, make, order), wanted, **tolerance)
    stats = sot.stats()
    assert [record for record in stats.records if record.kind == "fault"] == []
    return stats


# OpInfo

LEFT_OUT = {
    "resize_": "leaves elements uninitialised",
    "resize_as_": "leaves elements uninitialised",
    "nn.functional.pad.circular": "leaves elements uninitialised, if it crops",
    "nn.functional.embedding_bag": "crashes in eager, without offsets",
    "_segment_reduce.lengths": "reads past its data, if told not to check",
    "linalg.lstsq": "varies between eager calls, on the singular matrices that resizing makes",
    "ormqr": "gives its gradient other strides under any dispatch mode",
}


def resized(value, lengths):
    """The same values, repeated or cut, in the same order of dimensions."""
    if not isinstance(value, torch.Tensor):
        return copy.copy(value) if isinstance(value, list) else value
    grown = value.detach()
    for dim, size in enumerate(value.shape):
        if size in lengths:
            grown = grown.index_select(dim, torch.arange(lengths[size]) % size)
    order = sorted(range(value.ndim), key=value.stride, reverse=True)
    made = torch.empty_permuted(grown.shape, order, dtype=value.dtype).copy_(grown)
    return made.requires_grad_(value.requires_grad)


def check_sample(info, sample, order, fused):
    """Returns None if no size of the sample can change, and else the counters."""
    flat, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, x in enumerate(flat) if isinstance(x, torch.Tensor)]
    if any(flat[at].layout is not torch.strided or not flat[at].is_cpu for at in places):
        return None
    op = info.op

    def function(first, args, kwargs):
        return op(first, *args, **kwargs)

    def maker(lengths):
        return lambda: pytree.tree_unflatten([resized(x, lengths) for x in flat], spec)

    def works(lengths):
        return not isinstance(outcome(function, maker(lengths), order), type)

    sizes = sorted({n for at in places for n in flat[at].shape if n > 1})
    free = []
    for size in sizes:
        if all(works({n: n + step for n in [*free, size]}) for step in (1, 2, 3)):
            free.append(size)
    if not free or not works({}):
        return None
    choose = random.Random(0)
    turns = [{n: n + step for n in free} for step in (0, 1, 2, 3, 4)]
    turns += [{n: choose.choice([2, 3, 4, 7, n, n - 1, 2 * n + 1]) for n in free} for _ in range(4)]
    turns += [{n: choose.choice([0, 1, 2, n]) for n in sizes} for _ in range(2)]
    return check(function, map(maker, turns), order, fused)


def samples(words=(), order=0, each=3):
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        is_wanted = not words or any(word in (name, info.name) for word in words)
        if not is_wanted or torch.float32 not in info.supported_dtypes("cpu"):
            continue
        if info.name in UNINITIALISED or name in LEFT_OUT or (order and not info.supports_autograd):
            continue
        torch.manual_seed(0)
        found = list(itertools.islice(info.sample_inputs("cpu", torch.float32, order > 0), 60))
        for at, sample in list(enumerate(found))[:: -max(len(found) // each, 1)][:each]:
            yield f"{name}[{at}]", info, sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="operators' names")
    parser.add_argument("--grad", action="count", default=0, help="twice for second gradients")
    parser.add_argument("--fused", action="store_true")
    parser.add_argument("--each", type=int, default=3, help="samples of each operator")
    args = parser.parse_args()
    replayed = general = failed = 0
    warnings.simplefilter("ignore")
    for name, info, sample in samples(args.words, args.grad, args.each):
        try:
            stats = check_sample(info, sample, args.grad, args.fused)
        except AssertionError as error:
            failed += 1
            print(f"FAIL {name}: {str(error)[:600]}", flush=True)
            continue
        if stats and stats.recordings and stats.compiled:
            reasons = {r.reason: r.code for r in stats.records if r.kind == "refusal"}
            if set(reasons.values()) <= {"fixed-sizes", "gradient"} or stats.general:
                replayed += 1
                general += bool(stats.general) and "fixed-sizes" not in reasons.values()
                if "fixed-sizes" in reasons.values():
                    print(f"exact {name}: {next(iter(reasons))[:150]}", flush=True)
    print(f"{general} of {replayed} samples that replay and can change size get a general plan;")
    print(f"{failed} differ, on torch {torch.__version__}")
    return failed > 0


if __name__ == "__main__":
    raise SystemExit(main())
