"""A progress bar on stderr. Where that is no terminal, it prints a line for each tenth."""

import sys
import time

_WIDTH = 30


class Progress:
    def __init__(self, total: int, done: int = 0, is_shown: bool = True) -> None:
        self.total, self.done, self.is_shown = total, done, is_shown
        self._first, self._began = done, time.monotonic()

    def advance(self, note: str = "") -> None:
        self.done += 1
        is_live = sys.stderr.isatty()
        is_tenth = self.done * 10 // self.total > (self.done - 1) * 10 // self.total
        if self.is_shown and (is_live or is_tenth):
            bar = ("#" * (self.done * _WIDTH // self.total)).ljust(_WIDTH, ".")
            rate = (self.done - self._first) / max(time.monotonic() - self._began, 1e-9)
            line = f"[{bar}] {self.done}/{self.total}  {rate:.1f}/s  {note}"
            end = "  \r" if is_live and self.done < self.total else "\n"
            print(line, end=end, file=sys.stderr, flush=True)
