"""Random nests of branches, loops and jumps. The same text works on ints and on 0-d tensors."""

import linecache
import random


class Writer:
    def __init__(self, seed, with_exceptions):
        self.random = random.Random(seed)
        self.with_exceptions = with_exceptions
        self.loops = 0

    def value(self):
        first, second = self.random.sample("abc", 2)
        number = self.random.randint(1, 5)
        return self.random.choice(
            [
                f"({first} + {second} + {number}) % 7",
                f"({first} * {number} + 1) % 7",
                f"{first} if {self.test(0)} else {second}",
                f"{first} % 2 and {second} or {first} + 1",
            ]
        )

    def test(self, depth=1):
        first, second = self.random.sample("abc", 2)
        simple = [f"{first} > {second}", f"{first} % 2", f"1 < {first} <= {second} + 2", "n > 1"]
        if depth and self.random.random() < 0.4:
            left, right = self.test(depth - 1), self.test(depth - 1)
            return self.random.choice([f"{left} and {right}", f"{left} or {right}", f"not {left}"])
        return self.random.choice(simple)

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3 if depth else 2)):
            lines += self.statement(depth, in_loop)
        if depth < 3 and self.random.random() < 0.35:
            jumps = ["return a, b + c", *["break", "continue"] * (2 * in_loop)]
            lines.append(self.random.choice(jumps + ["raise KeyError"] * self.with_exceptions))
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        kinds = ["assign", "log", *["if", "if", "for", "while", "with", "try"] * bool(depth)]
        kind, inner = self.random.choice(kinds), depth - 1

        def otherwise():
            return ["else:", *self.block(inner, in_loop)] if self.random.random() < 0.4 else []

        if kind == "assign":
            return [f"{self.random.choice('abc')} = {self.value()}"]
        if kind == "log":
            return [f"log.append({self.value()})"]
        if kind == "if":
            return [f"if {self.test()}:", *self.block(inner, in_loop), *otherwise()]
        self.loops += 1
        turn = f"turn{self.loops}"
        if kind == "for":
            count = self.random.choice(["2", "a % 3", "n"])
            head = [f"for {turn} in range({count}):", f"    c = (c + {turn}) % 7"]
            return [*head, *self.block(inner, True), *otherwise()]
        if kind == "while":
            head = [f"{turn} = 0", f"while {turn} < 3 and ({self.test()}):", f"    {turn} += 1"]
            return [*head, *self.block(inner, True), *otherwise()]
        if kind == "with":
            manner = self.random.randrange(3) if self.with_exceptions else 0
            return [f"with Manager(log, c, {manner}):", *self.block(inner, in_loop)]
        lines = ["try:", *self.block(inner, in_loop)]
        if self.with_exceptions and self.random.random() < 0.6:
            return [*lines, "except KeyError:", *self.block(inner, in_loop), *otherwise()]
        fails = ["    if b % 2: raise KeyError"] * (
            self.with_exceptions and self.random.random() < 0.5
        )
        return [*lines, "finally:", "    log.append(b)", *fails]


class Manager:
    """By `manner`, its exit does nothing more, swallows an exception, or raises one."""

    def __init__(self, log, value, manner):
        self.log, self.value, self.manner = log, value, manner

    def __enter__(self):
        self.log.append(self.value)

    def __exit__(self, *error):
        self.log.append(self.value + 1)
        if self.manner == 2:
            raise KeyError
        return self.manner == 1


def random_function(seed, with_exceptions):
    """A function `program(a, b, c, n, log)`, and its text."""
    writer = Writer(seed, with_exceptions)
    last = [] if with_exceptions and seed % 2 else ["    return b, a + c"]
    text = "\n".join(["def program(a, b, c, n, log):", *writer.block(3, False), *last, ""])
    name = f"<program {seed} {with_exceptions}>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    scope = {"Manager": Manager, "__name__": "programs"}
    exec(compile(text, name, "exec"), scope)
    return scope["program"], text
