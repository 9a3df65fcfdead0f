"""Split a subgraph around the nodes that must run eagerly."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, groupby
from typing import Any

from torch.fx import Node

from sot.ir.subgraph import Run, Stage, Subgraph, to_function


def split(
    subgraph: Subgraph,
    eager: Collection[Node],
    worthwhile: Callable[[Sequence[Node]], bool],
    make_region: Callable[[Subgraph], Callable[..., Any]],
    cuts: Collection[Node] = (),
    aside: Callable[[Subgraph], Run | None] = lambda _: None,
) -> Callable[..., tuple[Any, ...]]:
    """Return the subgraph as a function in which regions stand in for the runs between `eager`.

    A run also ends before each of `cuts`. `aside` may give a function for the other nodes.
    Order never changes, so writes, random draws and errors stay where they were.
    """
    steps: list[Stage] = []
    counts = accumulate(int(node in cuts) for node in subgraph.nodes)
    for (is_eager, _), group in groupby(subgraph.nodes, lambda n: (n in eager, next(counts))):
        part = subgraph.part(list(group))
        run = aside(part) if is_eager or not worthwhile(part.nodes) else make_region(part)
        steps += part.nodes if run is None else [(part, run)]
    return to_function(subgraph, steps)
