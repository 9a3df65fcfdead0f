"""A Hypothesis strategy for the source of random programs.

Every name has one type, so most statements succeed; those that raise must raise as in eager.
"""

from hypothesis import strategies as st

# A hole `<kind>` is filled from the table of that name. The first entry of each has no hole.
EXPRESSIONS = {
    "int": [
        *(
            "a",
            "b",
            "0",
            "1",
            "2",
            "-1",
            "3",
            "G",
            "o.n",
            "p.n",
            "o.double",
            "Box.shared",
            "len(l)",
        ),
        *("len(d)", "x.size(0)", "y.numel()", "free", "(<int> + <int>)", "(<int> - <int>)"),
        *("(<int> * <int> % 7)", "(<int> // <int>)", "<list>[<int>]", "d.get(<key>, <int>)"),
        *("<dict>[<key>]", "sum(<iter>)", "min(<int>, <int>)", "max(<iter>, default=0)", "bump()"),
        *("(<int> if <bool> else <int>)", "<box>.step(<int>)", "opaque(<int>)", "int(<bool>)"),
        *("next(it, <int>)", "next(it)", "int(<tensor>.argmax())", "<list>.pop()", "len(<text>)"),
        *("(lambda v=<int>: v + a)()", "getattr(<box>, 'extra', <int>)", "(b := <int>)"),
        *("len(<tensor>[<tensor> > 0])", "d.pop(<key>, 0)", "d.setdefault(<key>, <int>)"),
        *("<list>.index(<int>)", "next(o.it, 0)", "<tensor>.shape[0]", "inner(<int>)"),
    ],
    "float": [
        *("f", "0.5", "-0.0", "<tensor>.sum().item()", "(<float> + <float>)", "(<int> / 2)"),
        *("(<float> * <int>)", "max(<float>, 1.0)", "float(<tensor>.max())"),
    ],
    "bool": [
        *(
            "flag",
            "(<int> < <int>)",
            "(<int> == <int>)",
            "(<tensor>.sum() > <int>)",
            "(not <bool>)",
        ),
        *("(<bool> and <bool>)", "(<bool> or <bool>)", "(<int> in <list>)", "(<key> in <dict>)"),
        *("(l is m)", "(o is p)", "(x is y)", "any(v > 1 for v in <iter>)", "(not <list>)"),
        *("(<float> > 1)", "hasattr(<box>, 'extra')", "(<list> == <list>)", "(<int> in s)"),
        *("torch.is_grad_enabled()", "all(<iter>)", "isinstance(o, Sub)"),
    ],
    "key": ["'k'", "'j'", "<int>", "(1, <int>)", "str(<int>)"],
    "text": ["'t'", "f'{<int>}:{<bool>!r}'", "'-'.join(map(str, <iter>))", "repr(<list>)"],
    "list": [
        *("l", "m", "o.items", "p.items", "[<int>, <int>]", "list(<iter>)", "<list>[<int>:]"),
        *("[v + <int> for v in <iter>]", "(<list> + <list>)[:6]", "sorted(<iter>)"),
        *("[*<iter>, <int>]", "sorted(<iter>, key=lambda v: -v)", "[v for v in <iter> if <bool>]"),
    ],
    "dict": ["d", "e", "{<key>: <int>}", "{**<dict>, 'k': <int>}", "dict(<dict>)", "vars(q)"],
    "box": ["o", "p", "q", "Box(<int>)", "Sub(<int>)"],
    "iter": [
        *(
            "l[:]",
            "<list>[:5]",
            "range(<int> % 4)",
            "list(<dict>.values())",
            "reversed(<list>[:4])",
        ),
        *(
            "counted(<int> % 4)",
            "it",
            "(v * 2 for v in <iter>)",
            "map(opaque, <iter>)",
            "sorted(s)",
        ),
        *("filter(None, <iter>)", "itertools.chain(<iter>, <iter>)", "delegating(<int> % 3)"),
        *("(i + v for i, v in enumerate(<iter>))", "(u - v for u, v in zip(<iter>, <iter>))"),
        *("itertools.islice(<list>, 5)", "itertools.islice(<dict>.values(), 4)"),
    ],
    "tensor": [
        *(
            "x",
            "y",
            "o.t",
            "p.t",
            "W",
            "(<tensor> + <tensor>)",
            "(<tensor> * <int>)",
            "<tensor>[:]",
        ),
        *("(<tensor> - <float>)", "<tensor>.clone()", "<tensor>.flip(0)", "<tensor>.relu()"),
        *("torch.rand_like(<tensor>).round()", "<tensor>.contiguous()", "<tensor>.view(-1)"),
        *("torch.where(<tensor> > 0, <tensor>, 1.0)", "(<tensor> + <tensor>[<int>])"),
        *("(<tensor> + <tensor>[index].sum())", "torch.cat([<tensor>, <tensor>])[: len(x)]"),
        *("torch.arange(len(x)).float()", "torch.stack([<tensor>, <tensor>]).sum(0)"),
        *("<tensor>.clamp(-9, 9)", "(<tensor> + <tensor>[x > 0].sum())"),
    ],
    "error": ["ValueError", "KeyError(<int>)", "Oops(<int>)", "StopIteration", "IndexError('i')"],
    "caught": ["Exception", "ValueError", "LookupError", "(Oops, RuntimeError)", "StopIteration"],
}
SIMPLE = [
    *("a = <int>", "b += <int>", "G = <int>", "f = <float>", "x = <tensor>", "y = <tensor>"),
    *("l = <list>", "m = l", "d = <dict>", "p = <box>", "it = iter(<iter>)", "o.it = iter(<iter>)"),
    *(
        "<box>.n = <int>",
        "<box>.t = <tensor>",
        "<box>.extra = <int>",
        "del <box>.extra",
        "free += 1",
    ),
    *("Box.shared = <int>", "<list>.append(<int>)", "<list>[<int>] = <int>", "<list>.reverse()"),
    *("<list>.extend(<list>[:2])", "del <list>[<int>]", "<list>.insert(<int>, <int>)", "m.clear()"),
    *("<dict>[<key>] = <int>", "del <dict>[<key>]", "d.update(<dict>)", "s.add(<int>)", "m.sort()"),
    *("s.discard(<int>)", "x += <tensor>", "<tensor>.mul_(-1)", "<tensor>[<int>] = <float>"),
    *("<tensor>.index_add_(0, index, torch.ones(2))", "a, b = <list>[:2]", "a, *l = <iter>"),
    *("log.append(<int>)", "log.append(<text>)", "log.append(<tensor>)", "log.append(<float>)"),
    *("log.append(<list>)", "print(<int>)", "print(sys.exception())", "assert <bool>, 'no'"),
    *("if <bool>: raise <error>", "if <bool>: return <int>, <tensor>", "flag = bool(<bool>)"),
    *("if <bool>: raise <error> from <error>", "if <bool>: del a", "<box>.double = <int>"),
    *("o.items = <list>", "log.append(lambda: b)", "it = counted(3); next(it); it.close()"),
]
IN_LOOP = ["if <bool>: break", "if <bool>: continue"]
# A `...` is a block, and a `***` the body of a loop.
COMPOUND = [
    ("if <bool>:", "..."),
    ("if <bool>:", "...", "else:", "..."),
    ("for a in <iter>:", "***"),
    ("for b in <iter>:", "***", "else:", "..."),
    ("for _ in range(3):", "***"),
    ("for k, b in <dict>.items():", "***"),
    ("while fuel() and <bool>:", "***"),
    ("try:", "...", "except <caught> as error:", "    log.append(describe(error))", "..."),
    ("try:", "...", "except <caught>:", "...", "    if <bool>: raise", "else:", "..."),
    ("try:", "...", "finally:", "    log.append(<int>)"),
    ("with scope(<int>) as b:", "..."),
    ("with Suppress(<bool>):", "..."),
    ("with torch.no_grad():", "..."),
    ("match <list>:", "    case [a, b]: pass", "    case [b, *_] if <bool>: pass"),
]

PRELUDE = """
import contextlib, itertools, sys, torch
G, W, log, tank = 1, torch.ones(3), [], []

class Oops(Exception): pass

class Box:
    shared = 2
    def __init__(self, n):
        self.n, self.items, self.t, self.it = n, [n], W + n, iter([4, 5])
    def step(self, by):
        self.n += by
        return self.n
    @property
    def double(self): return 2 * self.n
    @double.setter
    def double(self, value): self.n = value // 2

class Sub(Box):
    def step(self, by): return super().step(-by) + 1

class Plain: pass

class Suppress:
    def __init__(self, quiet): self.quiet = quiet
    def __enter__(self): log.append("enter")
    def __exit__(self, kind, error, traceback):
        log.append(kind and kind.__name__)
        return self.quiet

@contextlib.contextmanager
def scope(value):
    log.append("open")
    try:
        yield value
    except KeyError:
        log.append("swallowed")
    finally:
        log.append("close")

def counted(count):
    try:
        for value in range(count):
            log.append(value)
            yield opaque(value) if value == 1 else value
    finally:
        log.append("end")

def delegating(count):
    yield from counted(count)
    yield G

def opaque(value):
    print(value)
    return value + 1

def fuel():
    tank.append(0)
    return len(tank) % 4 and len(tank) < 200

def describe(error):
    linked = [describe(e) for e in (error.__cause__, error.__context__) if e is not None]
    return type(error).__name__, str(error), linked
"""
OPENING = """
def program(x, y, a, b, f, flag, l, m, d, e, s, o, p, index):
    global G
    free, it, q = 0, iter([1, 2, 3]), Plain()
    q.n, q.t, q.step = 1, x, abs
    del q.t, q.step
    def bump():
        nonlocal free
        free += 1
        return free
    def inner(value):
        if x.sum() > value:
            return value
        raise Oops(value)
"""
CLOSING = "    return x, y, a, b, f, flag, l, m, d, p, free, list(it)\n"


@st.composite
def programs(draw):
    def fill(template, depth):
        head, _, rest = template.partition("<")
        kind, _, tail = rest.partition(">")
        if not rest:
            return template
        if kind not in EXPRESSIONS:
            return head + "<" + fill(rest, depth)
        options = [text for text in EXPRESSIONS[kind] if depth or "<" not in text]
        return head + fill(draw(st.sampled_from(options)), max(depth - 1, 0)) + fill(tail, depth)

    def block(depth, in_loop):
        lines = []
        for _ in range(draw(st.integers(1, 2 + depth))):
            if not depth or draw(st.integers(0, 2)):
                lines.append(fill(draw(st.sampled_from(SIMPLE + IN_LOOP * 3 * in_loop)), 2))
                continue
            for part in draw(st.sampled_from(COMPOUND)):
                if part in ("...", "***"):
                    lines += ["    " + line for line in block(depth - 1, in_loop or part == "***")]
                else:
                    lines.append(fill(part, 2))
        return lines

    # Most errors end only their own block, so that the program goes on.
    lines = []
    for _ in range(draw(st.integers(1, 3))):
        body = block(2, False)
        if draw(st.booleans()):
            handler = ["except Exception as error:", "    log.append(describe(error))"]
            body = ["try:", *["    " + line for line in body], *handler]
        lines += body
    return OPENING + "".join(f"    {line}\n" for line in lines) + CLOSING


_small = st.integers(-1, 3)
# What one call gets, and what changes before it.
CALLS = st.lists(
    st.fixed_dictionaries(
        {
            "seed": st.integers(0, 9),
            "size": st.sampled_from([3, 3, 3, 3, 2, 5]),
            "a": _small,
            "flag": st.booleans(),
            "f": st.sampled_from([0.5, 0.5, 2.0, 0.0]),
            "aliases": st.sampled_from(["", "", "", "", "x", "l", "d", "o", "v", "i"]),
            "change": st.sampled_from([*[""] * 6, "G += 1", "Box.shared += 1", "o.extra = 1"]),
            "fresh": st.booleans(),
            "far": st.sampled_from([1, 1, 1, 1, 7]),
        }
    ),
    min_size=4,
    max_size=7,
)
