"""One observed call: everything about it that eager and static must agree on."""

import contextlib
import io
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import torch

from dy2st.testing.compare import Comparison

_MOST_YIELDS = 1000


class Arguments:
    """One input that has keywords: `Arguments(x, mask=mask)` calls `target(x, mask=mask)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


@dataclass
class Outcome:
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    target: Any = None
    result: Any = None
    error: Exception | None = None
    printed: str = ""
    next_random: Any = None
    """One more draw from each generator, which shows how far the call advanced it."""

    def difference(self, eager: "Outcome", compare: Comparison) -> str | None:
        if type(self.error) is not type(eager.error) and None in (self.error, eager.error):
            return f"{self._ending()}, but eager {eager._ending()}"
        parts = (
            ("exception", self.error, eager.error),
            ("result", self.result, eager.result),
            ("arguments", self.arguments, eager.arguments),
            ("keywords", self.keywords, eager.keywords),
            ("target", self.target, eager.target),
            ("printed text", self.printed, eager.printed),
            ("next random number", self.next_random, eager.next_random),
        )
        return next(filter(None, (compare.difference(a, b, name) for name, a, b in parts)), None)

    def _ending(self) -> str:
        return "returned" if self.error is None else f"raised {self.error!r}"


def observe(function: Callable[..., Any], given: Arguments, seed: int) -> Outcome:
    """Make one seeded call. A generator that it returns is run, so that its items count."""
    outcome, printed = Outcome(given.args, given.kwargs), io.StringIO()
    with _seeded(seed) as draws, contextlib.redirect_stdout(printed):
        try:
            outcome.result = function(*given.args, **given.kwargs)
            if isinstance(outcome.result, GeneratorType):
                items: list[Any] = []
                generator, outcome.result = outcome.result, {"yields": items}
                items.extend(itertools.islice(generator, _MOST_YIELDS))
        except Exception as error:
            outcome.error = error
        outcome.next_random = {name: draw() for name, draw in draws.items()}
    outcome.printed = printed.getvalue()
    return outcome


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[dict[str, Callable[[], object]]]:
    """Seed the global generators for a while, and yield a way to draw from each."""
    draws: dict[str, Callable[[], object]] = {
        "torch": lambda: int(torch.randint(2**31, (), device="cpu")),
        "random": lambda: random.getrandbits(31),
    }
    with contextlib.ExitStack() as restore:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        restore.enter_context(torch.random.fork_rng(devices=gpus))
        restore.callback(random.setstate, random.getstate())
        # `torch.manual_seed` formats a traceback for each absent device, which takes milliseconds.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)
        random.seed(seed)
        if gpus:
            draws["cuda"] = lambda: int(torch.randint(2**31, (), device="cuda"))
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
            draws["numpy"] = lambda: int(numpy.random.randint(2**31))
        yield draws
