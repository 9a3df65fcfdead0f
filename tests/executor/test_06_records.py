"""Dataclasses, named tuples, enums, namespaces and abstract classes."""

import abc
import copy
import dataclasses
import enum
import types
import typing
from collections import abc as kinds
from collections import namedtuple

import torch

from dy2st import to_static
from dy2st.testing import test_sot_only

from .course import Lesson, agrees, attempt, each, sharing, whole


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    steps: int = 0
    notes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.notes.append("made")


@dataclasses.dataclass(frozen=True, order=True, slots=True)
class Config:
    depth: int
    scale: float = 1.0


class TestDataclasses(Lesson):
    @whole
    def test_making_and_changing(x):
        state = State(x + 1)
        state.steps += 1
        return state, State(hidden=x, notes=state.notes)

    @whole(each(Config(1), Config(2, 0.5)))
    def test_frozen_and_ordered(x, config):
        refused = attempt(setattr, config, "depth", 3)
        return x * config.scale, config == Config(1), config < Config(2), refused

    @whole(each(Config(1), Config(2, 0.5)))
    def test_replace_and_fields(x, config):
        names = [field.name for field in dataclasses.fields(config)]
        return x + 1, dataclasses.replace(config, depth=5), names, dataclasses.is_dataclass(config)

    @agrees(each(Config(1), Config(2, 0.5)))
    def test_conversions(x, config):
        return x + 1, dataclasses.asdict(config), repr(config), {config: 1}[config]

    @whole(sharing(State(torch.zeros(4))))
    def test_copy(x, state):
        twin = copy.copy(state)
        twin.hidden = twin.hidden + x
        return twin


Pair = namedtuple("Pair", "left right", defaults=[0])


class Output(typing.NamedTuple):
    logits: torch.Tensor
    extra: object = None

    def best(self):
        return self.logits.argmax()


class TestNamedTuples(Lesson):
    @whole
    def test_making(x):
        return Pair(x + 1), Pair(right=x, left=1), Pair._make(x.chunk(2)), Output(x * 2).best()

    @whole(each(Pair(1, 2), Pair(2.5, 3)))
    def test_using(x, pair):
        left, right = pair
        changed = pair._replace(left=x * left)
        return changed, pair._asdict(), pair[::-1], pair == (1, 2), pair.right + right, pair._fields

    @whole
    def test_as_an_operand(x):
        return torch.stack(Pair(x, x + 1)), x.view(Pair(2, 2)), type(Output(x))(*Output(x, 1))

    @whole(sharing(types.SimpleNamespace(total=0)))
    def test_namespace(x, space):
        space.total += 1
        return types.SimpleNamespace(y=x * space.total, **vars(space))


class Kind(enum.Enum):
    SUM, MEAN = "sum", "mean"

    def reduce(self, x):
        return getattr(x, self.value)()


class Axis(enum.IntEnum):
    ROWS, COLUMNS = 0, 1


class Access(enum.Flag):
    READ, WRITE = 1, 2


class Activation(enum.StrEnum):
    RELU, TANH = enum.auto(), enum.auto()


class TestEnums(Lesson):
    @whole(each(*Kind))
    def test_members(x, kind):
        table = {Kind.SUM: 1, Kind.MEAN: 2}
        return kind.reduce(x) * table[kind], kind.name, kind is Kind.SUM, kind in (Kind.MEAN,)

    @whole(each("sum", "mean"))
    def test_lookup(x, name):
        return Kind(name).reduce(x), Kind[name.upper()], list(Kind), f"{Kind(name)}"

    @whole(each(*Activation))
    def test_str_enum_compares_with_text(x, name):
        return x.relu() if name == "relu" else x.tanh(), name == Activation.TANH, name in ["tanh"]

    @whole(each(*Axis))
    def test_int_enum_is_a_number(x, axis):
        return x.view(2, 2).sum(axis), axis + 1, axis == 1, axis > Axis.ROWS, "ab"[axis]

    @agrees(each(Access.READ, Access.READ | Access.WRITE))
    def test_flags(x, access):
        return x * (access & Access.WRITE).value, Access.READ in access, bool(access & ~access)

    @agrees(each("sum", "other"), raises=ValueError)
    def test_unknown_value(x, name):
        return Kind(name).reduce(x)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self, x): ...


class Square(Shape):
    def area(self, x):
        return x * x


@typing.runtime_checkable
class HasArea(typing.Protocol):
    def area(self, x): ...


T = typing.TypeVar("T")


class Holder(typing.Generic[T]):
    def __init__(self, value):
        self.value = value


class Table(kinds.Mapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        yield from self.entries

    def __len__(self):
        return len(self.entries)


class TestAbstractClasses(Lesson):
    @whole(each([1], {}, "a", 1, Square(), Table()))
    def test_isinstance(x, value):
        tests = kinds.Sequence, kinds.Mapping, kinds.Iterable, Shape
        return Square().area(x), [isinstance(value, kind) for kind in tests]

    @whole
    def test_mixin_methods(x):
        table = Table(a=x + 1, b=2)
        return {**table}, dict(table), list(table.values()), table.get("c"), "a" in table

    @agrees(each(Square(), 1))
    def test_protocol_and_generic(x, value):
        return Holder[int](x + 1).value, isinstance(value, HasArea), attempt(Shape)

    @test_sot_only
    def test_protocol_with_data_members(self):
        @typing.runtime_checkable
        class HasScale(typing.Protocol):
            scale: int

        # Eager must not go first, since `abc` would then have cached the answer.
        program = to_static(lambda x, value: x + isinstance(value, HasScale))
        values = [Square()] * 3 + [types.SimpleNamespace(scale=2)] * 3
        assert [int(program(torch.tensor(0), value)) for value in values] == [0, 0, 0, 1, 1, 1]

    def test_registration_after_tracing(self):
        class Virtual(abc.ABC):  # noqa: B024
            pass

        def program(x, value):
            return x + 1 if isinstance(value, Virtual) else x - 1

        self.assert_whole(program, each(Square()))
        Virtual.register(Square)
        self.assert_whole(program, each(Square()))
