from collections import namedtuple

import torch

from sot.ir.plan import Buffer, Kernel, Plan, View
from sot.trees import leaves, map_leaves


def test_a_views_end():
    assert View(0, (2, 3), (10, 2), 5).end == 20
    assert View(0, (), (), 5).end == 6
    assert View(0, (2, 0), (1, 1), 5).end == 5


def test_temporaries_die_at_their_last_use_and_writes_are_found():
    views = [View(index, (4,), (1,), 0) for index in range(4)]
    given, temporary, unused, returned = views
    plan = Plan([Buffer(torch.float32, torch.device("cpu"), 4, view) for view in views])
    plan.buffers[0].input, plan.bases = 0, {3: returned}
    plan.kernels = [
        Kernel(None, {"self": given}, [temporary, unused], [], None),
        Kernel(None, {"tensors": [temporary, given]}, [returned], [], None),
        Kernel(None, {"self": given, "other": returned}, [None], [given], None),
    ]
    assert plan.deaths() == [[2], [1], []]
    assert plan.written() == {0}


def test_walking_nested_values():
    pair = namedtuple("pair", "a b")
    assert leaves([1, (2, [slice(3, 4)])]) == [1, 2, 3, 4, None]
    mapped = map_leaves(str, [pair(1, (2,)), torch.Size([3])])
    assert mapped == [("1", ("2",)), "torch.Size([3])"] and type(mapped[0]) is pair
