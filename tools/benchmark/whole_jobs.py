"""Time whole jobs, from the first call to the last result. Nothing is warmed up or waited for."""

import contextlib
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .measure import check
from .runner import Failed, Runner, Setting
from .workloads import Workload

CONTESTANTS = ("eager", "auto", "inductor-dynamic")


@dataclass
class JobTimes:
    """In seconds. `again` is a second process, with the disk cache that the first has left."""

    workload: str
    contestant: str
    threads: int
    first: float | None = None
    again: float | None = None
    failure: str | None = None


def measure(workload: Workload, names: Sequence[str], setting: Setting) -> list[JobTimes]:
    """`names` begin with "eager". All run once, and then all run again."""
    times = {name: JobTimes(workload.name, name, setting.threads) for name in names}
    wanted = None
    for folder in setting.caches.glob("*/*") if setting.caches else ():
        _empty(folder)
    for turn in ("first", "again"):
        for one in (one for one in times.values() if not one.failure):
            try:
                with contextlib.closing(Runner(one.contestant, workload, setting)) as runner:
                    runner.ask("set_up")
                    seconds, results = runner.ask("job")
                wanted = results if one.contestant == "eager" else wanted
                check(results, wanted)
                setattr(one, turn, seconds)
            except Failed as failure:
                one.failure = str(failure)
    return list(times.values())


def _empty(cache: Any) -> None:
    """Of all that an earlier job has left. The native runtime stays, being built once a machine."""
    for path in cache.iterdir():
        if path.is_dir():
            shutil.rmtree(path)


def table(times: Sequence[JobTimes]) -> str:
    """Eager's better time, and the others' speed over it."""
    names = list(dict.fromkeys(one.contestant for one in times))[1:]
    heads = [f"{name}, {turn}" for name in names for turn in ("first", "again")]
    lines = [f"| Whole job | Threads | Eager, s | {' | '.join(heads)} |"]
    lines.append("|---|" + "---:|" * (len(heads) + 2))
    columns: list[list[float]] = [[] for _ in heads]
    for at in range(0, len(times), len(names) + 1):
        eager, *others = times[at : at + len(names) + 1]
        best = min(eager.first or 0, eager.again or 0)
        seconds = [None if one.failure else s for one in others for s in (one.first, one.again)]
        cells = [f"{best / each:.2f}" if each else "fails" for each in seconds]
        for column, each in zip(columns, seconds, strict=True):
            column += [best / each] if each else []
        lines.append(f"| {eager.workload} | {eager.threads} | {best:.1f} | {' | '.join(cells)} |")
    means = [f"{statistics.geometric_mean(column):.2f}" if column else "" for column in columns]
    lines.append(f"| Geometric mean | | | {' | '.join(means)} |")
    failures = [f"- {t.workload}, {t.contestant}: {t.failure}" for t in times if t.failure]
    return "\n".join([*lines, "", *failures])
