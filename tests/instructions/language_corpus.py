"""Functions that between them use the whole language. Each reports what it sees to `log`."""

import collections
import contextlib
import dataclasses
import sys
import types

FUNCTIONS = []
GENERATORS = []


def case(function):
    is_generator = function.__code__.co_flags & 0x20
    (GENERATORS if is_generator else FUNCTIONS).append(function)
    return function


def from_source(body, since=(3, 11)):
    if sys.version_info >= since:
        scope = {}
        source = "def snippet(log):\n" + "".join(f"    {line}\n" for line in body.splitlines())
        exec(compile(source, "<corpus>", "exec"), globals(), scope)
        scope["snippet"].__name__ = body[:60]
        case(scope["snippet"])


def echo(*args, **kwargs):
    return args, kwargs


def handling():
    return repr(sys.exception())


class Manager:
    def __init__(self, log, swallow=False, fail=False):
        self.log, self.swallow, self.fail = log, swallow, fail

    def __enter__(self):
        self.log("enter")
        return 5

    def __exit__(self, kind, error, traceback):
        self.log((kind, repr(error), traceback is None, handling()))
        if self.fail:
            raise OSError("exit")
        return [1] if self.swallow else []


class Noisy:
    """Logs each truth test, so that one too many or too few shows."""

    def __init__(self, log, truth):
        self.log, self.truth = log, truth

    def __bool__(self):
        self.log(self.truth)
        return self.truth

    def __lt__(self, other):
        return other

    def __matmul__(self, other):
        return "matmul"

    def __repr__(self):
        return f"Noisy({self.truth})"


class Keyed:
    def __init__(self, keys):
        self.keys = lambda: keys

    def __getitem__(self, key):
        return {"a": 1, "b": 2}[key]


class Masked(dict):
    def __getitem__(self, key):
        return "masked"


class Reordered(Masked):
    def __iter__(self):
        return iter(())


class OnlyEnter:
    def __enter__(self): ...


class OnlyExit:
    def __exit__(self, *error): ...


class Asynchronous:
    async def __aenter__(self): ...
    async def __aexit__(self, *error): ...


class NotIterable:
    __iter__ = None


class Impostor(Exception):
    def __new__(cls):
        return 3


class ClaimsAll(type):
    def __subclasscheck__(cls, other):
        return True


class Greedy(Exception, metaclass=ClaimsAll): ...


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@dataclasses.dataclass
class Point:
    x: int
    y: int


class ListedArgs(int):
    __match_args__ = ["real"]


class NumberedArgs(int):
    __match_args__ = (1,)


class Base:
    label = "base"

    def __call__(self, value):
        return value + 1


class Child(Base):
    def __call__(self, log):
        log(super().label)
        log(super(Child, self).__call__(1))  # noqa: UP008
        return super().__call__(2)

    def captured(self, log):
        log((lambda: type(self))())
        return super().__call__(3)


@case
def operators(log):
    a, b = 7, 2
    log((a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> b, a & b, a | b, a ^ b))
    log((-a, +a, ~a, not a, a < b, a <= b, a == b, a != b, a > b, a >= b, Noisy(log, True) @ a))
    log((a is b, a is not b, a in [7], a not in [b], not (a in [b] or b)))
    a += 9
    a -= b
    a *= b
    a //= b
    a **= b
    a %= 100
    a <<= b
    a >>= 1
    a |= 5
    a &= 253
    a ^= 6
    a /= b
    return a


@case
def truth_tests(log):
    yes, no = Noisy(log, True), Noisy(log, False)
    log((yes and no, no and yes, yes or no, no or yes, not no, yes < no < yes, no < yes < no))
    for value in (yes, no, None):
        if value if value is not None else yes is no:
            log("conditional")
        log(not (value if value is not None else yes is no))
        log(not (value or yes is no))
        if value is None or yes < value:
            log("compared")


@case
def containers(log):
    x, *middle, y = data = [1, 2, 3, 4]
    (a, b), [c] = "ab", {5}
    data[1:3], data[0] = [7], 0
    data[-1] += 1
    log((data[::2], data[x:], data[:], middle, a, b, c))
    del data[0], data[x:]
    log(({x, y}, {1, 2, 3}, {*data, 9}, [*data, *"ab"], (*data, x), {}, {x: y}, {"p": x, "q": y}))
    log({**{1: 2}, **Keyed(["a"]), **Masked(m=1), **Reordered(r=1), **collections.OrderedDict(z=1)})
    space = types.SimpleNamespace()
    space.a = space.b = 1
    space.a += 2
    del space.b
    return space, f"{x}{a!r} {b!s:>3}{'é'!a}{y:0{y}d}{x=}"


@case
def calls(log):
    def decorate(function):
        return lambda *args: function(*args) + 1

    @decorate
    def add(a: int, b: int = 2, *, c=3) -> int:
        return a + b + c + len(rest)

    def annotated(a: int = 1, *, b: str = "") -> None: ...

    rest = [1]
    log((add(1), annotated.__annotations__, annotated.__defaults__, annotated.__kwdefaults__))
    log((echo(1, k=2), echo(*rest), echo(0, *rest, k=1, **Keyed("b")), "a b".split(sep=" ")))
    return echo(**Masked(m=1)), echo(**Reordered(r=1)), echo(rest.pop() if rest else 0, k=echo())


@case
def loops(log):
    for i in range(4):
        if i == 1:
            continue
        while i > 1:
            i -= 1
        else:
            log(i)
        for j in "ab":
            if j == "b":
                break
    else:
        log("done")
    for i in (1, 2):
        for j in (3, 4):
            return i, j


@case
def comprehensions(log):
    x = "outer"
    log(([x for x in range(3) if x], {k: v for k, v in ["ab"]}, {y for y in "a"}, x))
    log([f() for f in [lambda: z for z in range(2)]])  # noqa: B023
    log(([[last := a + b for a in "p"] for b in "qr"], last, any(n for n in (0, 1))))
    try:
        [1 / x for x in (1, 0)]
    except ZeroDivisionError:
        return x


@case
def variables(log):
    global CREATED
    CREATED = shared = 1

    def bump():
        nonlocal shared
        shared += CREATED  # noqa: F821

    bump()
    log(shared)
    del CREATED, shared
    bump()


@case
def frame_inspection(log):
    a, b, c = 1, 2, 3
    del c
    log((lambda: b)())
    return sorted(locals()), eval("a + b"), a


@case
def exceptions(log):
    for kind in (KeyError, OSError, ValueError, None):
        try:
            if kind:
                raise kind("first")
        except Greedy:
            log("never")
        except (KeyError, IndexError) as error:
            try:
                raise TypeError from error
            except TypeError as inner:
                log((handling(), repr(inner.__cause__), repr(inner.__context__)))
            log(handling())
        except OSError:
            continue
        except BaseException:
            log(handling())
        else:
            log("else")
        finally:
            log(handling())
    try:
        return 1 / 0
    except ZeroDivisionError as error:
        return repr(error)
    finally:
        log(handling())


@case
def handler_reads_old_value(log):
    value = "old"
    try:
        value = int("x")
    except ValueError:
        log(value)
        raise


@case
def with_statements(log):
    with Manager(log) as a, Manager(log, swallow=True):
        raise KeyError(a)
    with contextlib.suppress(OSError), Manager(log, fail=True):
        raise KeyError(2)
    for _ in range(2):
        with Manager(log):
            break
    with Manager(log), Manager(log):
        raise StopIteration(3)


@case
def exception_groups(log):
    kept = "kept"
    try:
        raise ExceptionGroup("group", [KeyError(1), OSError(2), ValueError(3)])
    except* KeyError as group:
        log((repr(group), handling(), kept))
    except* OSError as group:
        raise TypeError from group


@case
def patterns(log):
    for subject in ([1, 2, 3], "ab", {"k": 1, "z": 2}, {"z": 0}, Point(0, 1), Point(1, 1), 4, None):
        match subject:
            case [first, *_, 3]:
                log(first)
            case {"k": value, **rest}:
                log((value, rest))
            case Point(0, y=y) | int(y) if y:
                log(y)
            case Point(missing=_):
                log("never")
            case None | str():
                log("simple")


@case
def imports_and_classes(log):
    import os.path as path
    from collections import OrderedDict, abc

    size = 2

    class Local(Base, metaclass=ClaimsAll):
        width = size

    return path.__name__, OrderedDict, abc.__name__, Local.width, Local.__qualname__


@case
def simple_generator(log):
    total = 0
    for i in range(3):
        total += echo(i, (yield total))[0][1] or 1
    return total


@case
def generator_with_handlers(log):
    try:
        with Manager(log):
            yield handling()
            raise OSError
    except (OSError, KeyError):
        try:
            yield handling()
        finally:
            log(handling())
    yield handling()


@case
def delegating_generator(log):
    try:
        log((yield from generator_with_handlers(log)))
    except ValueError:
        yield "caught"
    log((yield from simple_generator(log)))
    yield from [1]


@case
def generator_that_leaks_stop(log):
    yield (lambda: log)() is log
    raise StopIteration


for _source in r"""
a, b = 1
a, b = collections.deque([1])
a, b = [1, 2, 3]
a, b = {1: 1, 2: 2, 3: 3}
a, b = iter('abc')
a, b = NotIterable()
a, b, *c = [1]
a, *b, c, d = [1, 2]
*a, b = sys.flags.debug
[*None]
[*NotIterable()]
[*Keyed([])]
{*1}
{[]}
{[]: 1}
{**[(1, 2)]}
{**collections.deque()}
{**Keyed(1)}
{**Keyed('c')}
echo(**1)
len(**[])
echo(a=1, **{'a': 2})
Base()(a=1, **Keyed('a'))
echo(**Keyed('c'), b=1)
1 in log
log[0] = 1
del log.missing
f'{log:3}'
-log
for _ in 1: pass
missing_name
print(late); late = 1
del late; late = 1
assert not log, 'message'
raise
raise 1
raise Impostor
raise KeyError from 1
raise KeyError from OSError
raise Frozen(1) from None
with 1: pass
with OnlyEnter(): pass
with OnlyExit(): pass
with Asynchronous(): pass
with collections.deque(): pass
try: 1 / 0\nexcept (ZeroDivisionError, 1): pass
try: 1 / 0\nexcept ZeroDivisionError: raise StopIteration(1)
try: 1 / 0\nexcept ZeroDivisionError: pass\nraise StopIteration(1)
try: 1 / 0\nfinally: log(handling())
import no_such_module
from . import anything
from os import no_such_name
from sys import no_such_name
match 1:\n case echo(): pass
match 1:\n case int(a, b): pass
match collections.deque():\n case collections.deque(a): pass
match Point(1, 2):\n case Point(a, x=b): pass
match ListedArgs():\n case ListedArgs(a): pass
match NumberedArgs():\n case NumberedArgs(a): pass
match {'base': 1, 2: 2}:\n case {Base.label: a, Child.label: b}: pass
yield from 1
""".strip().splitlines():
    from_source(_source.replace("\\n", "\n"))

# Older versions store the non-exception as the cause, which breaks whatever prints it.
from_source("raise KeyError from Impostor", (3, 13))
from_source("def generic[T: int](x: T): return T\ntype A = int\nreturn generic(1), A", (3, 12))
from_source("x = 1\nreturn t'a{x}b{x!r:>{x}}{x:3}{x!s}', t''", (3, 14))
