"""Attributes, descriptors, inheritance and special methods."""

import functools
import operator

import torch

from .course import Lesson, agrees, attempt, each, sharing, whole


class Plain:
    shared = 2

    def __init__(self, value=1):
        self.value = value

    def scale(self, x):
        return x * self.value

    @classmethod
    def of(cls, value):
        return cls(value * cls.shared)

    @staticmethod
    def shift(x):
        return x + 1


class Slotted:
    __slots__ = ("__hidden", "value")

    def hide(self, x):
        self.__hidden = x + 1
        return self.__hidden


class Celsius:
    degrees = 0

    @property
    def kelvin(self):
        return self.degrees + 273

    @kelvin.setter
    def kelvin(self, value):
        self.degrees = value - 273

    @kelvin.deleter
    def kelvin(self):
        del self.degrees

    @property
    def fixed(self):
        return 1

    @functools.cached_property
    def cached(self):
        return self.degrees * 2


class Logged:
    """A data descriptor."""

    def __set_name__(self, owner, name):
        self.name = name

    def __get__(self, instance, owner=None):
        return self.name if instance is None else vars(instance)[self.name] + 1

    def __set__(self, instance, value):
        vars(instance)[self.name] = value * 2
        return self


class Soft:
    """A descriptor that the instance can shadow."""

    def __get__(self, instance, owner=None):
        return 5


class Described:
    hard, soft = Logged(), Soft()


class Forgiving:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(f"no {name}")
        return len(name)

    @property
    def broken(self):
        return self._absent


class Watched:
    def __init__(self, log):
        object.__setattr__(self, "log", log)

    def __getattribute__(self, name):
        object.__getattribute__(self, "log").append(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name, value):
        super().__setattr__(name, value + 1)

    def __delattr__(self, name):
        self.log.append("deleted")
        super().__delattr__(name)


class TestAttributes(Lesson):
    @whole
    def test_methods_of_each_kind(x):
        made = Plain.of(3)
        return made.scale(x), Plain.scale(made, x), made.of(1), made.shift(x), made.scale

    @whole
    def test_instance_shadows_class(x):
        made = Plain()
        made.shared, made.scale = 5, torch.neg
        first = made.scale(x) * made.shared
        del made.shared, made.scale
        return first, made.scale(x) * made.shared

    @whole(sharing(Plain()))
    def test_attribute_and_dict_are_one_place(x, box):
        box.a = x + 1
        box.__dict__["b"] = vars(box)["a"] * 2
        return box.b, box.__dict__.pop("a"), hasattr(box, "a")

    @whole(each(Plain(2), Slotted()))
    def test_reflection(x, box):
        setattr(box, "val" + "ue", getattr(box, "value", 3) * 1)
        result = x * box.value, hasattr(box, "other"), attempt(getattr, box, "other")
        delattr(box, "value")
        return result

    @whole(sharing(Slotted()))
    def test_slots(x, box):
        return box.hide(x), Slotted().hide(x), getattr(Slotted(), "value", None)

    @whole(sharing(Celsius()))
    def test_property(x, weather):
        weather.kelvin = x
        degrees = weather.degrees
        del weather.kelvin
        return degrees, weather.kelvin

    @agrees(sharing(Celsius(), Slotted()))
    def test_refused_writes(x, weather, box):
        writes = (weather, "fixed", 1), (box, "other", 1), (1, "real", 1), (int, "a", 1)
        return x + 1, [attempt(setattr, *write) for write in writes], attempt(delattr, box, "value")

    @agrees(sharing(Celsius()))
    def test_cached_property(x, weather):
        weather.degrees = x + 1
        return weather.cached + Celsius().cached

    @whole(sharing(Described()))
    def test_descriptors(x, box):
        box.hard = x
        before = Described().soft
        box.soft = 7
        return box.hard * box.soft, before, Described.hard

    @whole(sharing(Described()))
    def test_result_of_a_setter_is_dropped(x, box):
        return setattr(box, "hard", x + 1)

    @whole(sharing(Forgiving()))
    def test_getattr_hook(x, box):
        return x * box.four, box.broken, getattr(box, "_no", 0), attempt(getattr, box, "_no")

    @whole(sharing([]))
    def test_every_access_is_seen_once(x, log):
        box = Watched(log)
        box.value = x
        result = box.value * 2, isinstance(box, int), hasattr(box, "absent")
        del box.value
        return result

    @agrees(sharing(Plain(3)))
    def test_replacing_the_dict_and_the_class(x, box):
        before = box.scale(x)
        box.__dict__ = {"value": box.value + 1}
        box.__class__ = Celsius
        kelvin = box.kelvin
        box.__class__ = Plain
        return before, box.scale(x) + kelvin

    @agrees
    def test_attribute_of_a_tensor(x):
        y = x + 1
        x.label, y.label = "old", "new"
        return y * 2, y.label, y.contiguous().label, x.label, hasattr(y + 1, "label")


class Base:
    def __init__(self, x):
        self.order, self.x = ["base"], x

    def run(self):
        return self.x + 1

    @classmethod
    def name(cls):
        return cls.__name__

    @property
    def size(self):
        return len(self.x)


class Left(Base):
    def __init__(self, x):
        super().__init__(x * 2)
        self.order.append("left")

    def run(self):
        return super().run() * 2


class Right(Base):
    def run(self):
        return super(Right, self).run() - 3  # noqa: UP008


class Diamond(Left, Right):
    def run(self):
        later = lambda: self.size  # noqa: E731  (This makes `self` a cell.)
        return super().run() + later()

    @classmethod
    def name(cls):
        return super().name() + "!"

    @property
    def size(self):
        return super().size + 1


class Counting(type):
    def __call__(cls, x):
        return super().__call__(x + 1), "made"

    def __getitem__(cls, key):
        return key * 2

    def __instancecheck__(cls, instance):
        return instance == 7

    @property
    def tag(cls):
        return cls.__name__


class Counted(Base, metaclass=Counting):
    pass


class Other:
    def __new__(cls, x, other):
        return x + 1 if other else super().__new__(cls)

    def __init__(self, x, other):
        self.x = x * 2


class TestClasses(Lesson):
    @whole
    def test_super_follows_the_order_of_bases(x):
        made = Diamond(x)
        return made.run(), made, made.name(), Left(x).run()

    @whole(each(7, 8))
    def test_metaclass(x, n):
        return Counted(x), Counted[x], isinstance(n, Counted), Counted.tag

    @whole(each(True, False))
    def test_new(x, other):
        return Other(x, other)

    @whole(each(1, True, 1.5, "a", None, Plain(), torch.ones(1), Plain))
    def test_isinstance(x, value):
        kinds = int, (str, float), int | None, Plain, torch.Tensor, torch.nn.Parameter, type
        return x + 1, [isinstance(value, kind) for kind in kinds], callable(value), type(value)

    @agrees
    def test_class_body(x):
        offset = 2

        class Local(Base):
            shift = x + offset
            doubled = [n * offset for n in range(2)]

            def run(self):
                return super().run() * self.shift

        return Local(x).run(), Local.doubled, type("Made", (Local,), {})(x).run()

    @agrees
    def test_bad_construction(x):
        class Returns:
            def __init__(self):
                return 1

        return x + 1, attempt(Returns), attempt(Slotted, 1), attempt(Base)


class Money:
    def __init__(self, amount):
        self.amount = amount

    def __add__(self, other):
        return Money(self.amount + other.amount) if isinstance(other, Money) else NotImplemented

    def __radd__(self, other):
        return Money(other - self.amount)

    def __rmatmul__(self, other):
        return other * self.amount

    def __isub__(self, other):
        self.amount = self.amount - other
        return self

    def __neg__(self):
        return Money(-self.amount)

    def __lt__(self, other):
        return "less"

    def __eq__(self, other):
        return isinstance(other, Money) or NotImplemented

    def __hash__(self):
        return 1

    def __format__(self, spec):
        return f"${spec}"

    def __repr__(self):
        return "Money"


class Debt(Money):
    def __radd__(self, other):
        return "the subclass goes first"


class Two:
    def __index__(self):
        return 2

    def __float__(self):
        return 2.5

    def __bool__(self):
        return False

    def __call__(self, x, *, by=2):
        return x * by


class Rows:
    """A sequence in the oldest style."""

    def __init__(self, x):
        self.x, self.written = x, []

    def __len__(self):
        return 2

    def __getitem__(self, at):
        return (self.x, self.x + 1)[at]

    def __setitem__(self, at, value):
        self.written.append((at, value))

    def __delitem__(self, at):
        self.written.append(at)


class Liar:
    def __len__(self):
        return -1

    def __bool__(self):
        return 1

    def __iter__(self):
        return 1

    def __str__(self):
        return 1

    __contains__ = __hash__ = None


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        function = torch.cos if function is torch.sin else function
        return super().__torch_function__(function, types, args, kwargs)


ONES = torch.ones(4), torch.ones(4).as_subclass(Scaled)


class Float(float):
    def __mul__(self, other):
        return "overridden"


class TestSpecialMethods(Lesson):
    @whole
    def test_binary_operators(x):
        cash = alias = Money(x)
        cash -= 1
        cash += cash
        return cash, alias, 1 + cash, -cash, cash + Debt(1), sum([cash, cash]), x + cash

    @agrees
    def test_reflected_matmul_of_a_tensor(x):
        return (x + 1) @ Money(2)

    @agrees
    def test_unsupported_operands(x):
        pairs = (operator.add, Money(1), 1), (operator.mul, Two(), 2), (operator.le, Two(), 1)
        return x + 1, [attempt(*pair) for pair in pairs], attempt(operator.iadd, None, Two())

    @whole
    def test_comparisons(x):
        cash = Money(x + 1)
        return cash, cash < 1, 1 > cash, cash == Debt(0), cash != Debt(0), cash != 1, [cash] == [1]

    @agrees
    def test_keys_with_their_own_equality(x):
        table = {Money(1): x + 1}
        table[Debt(2)] = x * 2
        return list(table.values()), Money(3) in table, hash(Money(1))

    @whole
    def test_conversions(x):
        cash, two = Money(1), Two()
        return two(x, by=float(two)), f"{cash:5} {cash!r} {cash!s}", not two, operator.index(two)

    @agrees
    def test_index_in_c_code(x):
        return x[Two()] + 1, [1, 2, 3][Two()], list(range(Two())), "ab" * Two(), int(Two())

    @whole
    def test_sequence_protocol(x):
        rows = Rows(x)
        rows[1:, ...] = rows[0]
        del rows[0]
        return list(rows), list(reversed(rows)), bool(rows), x in rows, rows.written

    @agrees
    def test_wrong_results_are_rejected(x):
        uses = len, bool, iter, str, hash, lambda liar: 1 in liar
        return x + 1, [attempt(use, Liar()) for use in uses]

    @agrees(each(0, 1))
    def test_tensor_subclass(x, which):
        other = ONES[which]
        return torch.sin(other + x.exp()), type(other * 2), other.shape

    @agrees(each(2.0, Float(2.0)))
    def test_number_subclass(x, n):
        return (x + 1) * n, n * 2, 2 * n, n + 1
