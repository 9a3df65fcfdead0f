"""Split a subgraph around the nodes that must run eagerly."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, groupby
from typing import Any

from torch.fx import Node

from sot.ir.subgraph import Step, Subgraph, to_function


def split(
    subgraph: Subgraph,
    eager: Collection[Node],
    worthwhile: Callable[[Sequence[Node]], bool],
    make_region: Callable[[Subgraph], Callable[..., Any]],
    cuts: Collection[Node] = (),
) -> Callable[..., tuple[Any, ...]]:
    """Return the subgraph as a function in which regions stand in for the runs between `eager`.

    A run also ends before each of `cuts`.
    Order never changes, so writes, random draws and errors stay where they were.
    """
    steps: list[Step] = []
    counts = accumulate(int(node in cuts) for node in subgraph.nodes)
    for (is_eager, _), group in groupby(subgraph.nodes, lambda n: (n in eager, next(counts))):
        nodes = list(group)
        if is_eager or not worthwhile(nodes):
            steps += nodes
        else:
            part = subgraph.part(nodes)
            steps.append((part, make_region(part)))
    return to_function(subgraph, steps)
