"""The shape of a stack of frames: all that stays the same each time a segment starts there.

The values that may differ are the segment's state, a flat list. A shape describes each value by a
spec: None for NULL, an index into the state, or a tuple that describes something carried.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sot.executor import virtuals
from sot.executor.escape import Group, children, is_plain_instance
from sot.executor.frames import Adapter, Cursor, Frame, Generator, Mode, Walk
from sot.executor.python import mappings, polyfills
from sot.executor.python.fields import bind, instance_dict
from sot.executor.python.sequences import make_tuple
from sot.instructions import Program, decode, live_slots
from sot.report import Place
from sot.trace.symbols import Parameter
from sot.trace.trace import Trace
from sot.trace.values import NULL, Var, literal

Spec = Any


class Same:
    """Holds an object, and is equal to any other holder of that very object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class FrameShape(NamedTuple):
    program: Program
    scope: Same
    pc: int
    slots: tuple[Spec, ...]
    stack: tuple[Spec, ...] = ()
    handled: Spec = None
    generator: Spec = None
    mode: Mode = Mode.CALL
    rolled: frozenset[int] = frozenset()


class StackShape(NamedTuple):
    frames: tuple[FrameShape, ...]
    instances: tuple[tuple[tuple[str, Spec], ...], ...] = ()
    """The attributes of each carried instance. They come last, because they may form cycles."""
    names: tuple[str, ...] = ()
    """What to call the arguments of the outermost call in messages."""
    place: Place | None = None
    """Where the outermost function is defined."""


def root_shape(
    positional: int, keywords: tuple[str, ...], names: tuple[str, ...], place: Place | None
) -> StackShape:
    """The start of a call. Its state is the callable and then the arguments."""
    args = ("tuple", *range(1, positional + 1))
    kwargs = ("keywords", keywords, *range(positional + 1, positional + 1 + len(keywords)))
    program = decode(polyfills.enter.__code__)
    frame = FrameShape(program, Same(vars(polyfills)), 0, (0, args, kwargs))
    return StackShape((frame,), (), names, place)


class Packer:
    def __init__(self, trace: Trace, carried: Group) -> None:
        self.trace = trace
        self.carried = carried
        self.state: list[Var] = []
        self.counters: list[int] = []
        """Where in the state the positions of iterators are."""
        self.has_generator = False
        self._numbers: dict[int, int] = {}
        self._instances: list[Var] = []

    def shape(self, frames: list[Frame]) -> StackShape:
        shapes = tuple([self._frame(frame) for frame in frames])
        instances = []
        for instance in self._instances:  # grows meanwhile
            pairs = mappings.pairs_of(self.trace, children(instance)[0])
            instances.append(tuple([(key.value, self._pack(value)) for key, value in pairs]))
        return StackShape(shapes, tuple(instances))

    def _frame(self, frame: Frame) -> FrameShape:
        live = live_slots(frame.program, frame.pc)
        # Whether a dead local is bound is left out of the shape, so that a loop's turns share one.
        slots = [
            self._pass(var) if var is NULL and slot not in live else self._pack(var)
            for slot, var in enumerate(frame.slots)
        ]
        stack = [self._pack(var) for var in frame.stack]
        others = self._pack(frame.handled or NULL), self._pack(frame.generator or NULL)
        place = frame.program, Same(frame.globals.value), frame.pc
        return FrameShape(*place, tuple(slots), tuple(stack), *others, frame.mode, frame.rolled)

    def _pass(self, var: Var) -> int:
        self.state.append(var)
        return len(self.state) - 1

    def _counter(self, var: Var) -> int:
        self.counters.append(len(self.state))
        return self._pass(var)

    def _pack(self, var: Var) -> Spec:
        if var is NULL:
            return None
        if id(var) not in self.carried:
            return self._pass(var)
        if id(var) in self._numbers:
            return "again", self._numbers[id(var)]
        spec = self._describe(var)
        self._numbers[id(var)] = len(self._numbers)
        return spec

    def _describe(self, var: Var) -> Spec:
        state, pack = var.contents, self._pack
        if type(state) is Cursor:
            index = self._counter(state.index)
            return "cursor", state.make, state.backwards, index, pack(state.sequence)
        if type(state) is Walk:
            parts = map(pack, (state.container, state.keys, state.real))
            return "walk", state.part, self._counter(state.index), *parts
        if type(state) is Adapter:
            return "adapter", state.kind, pack(state.state)
        if type(state) is Generator:
            self.has_generator = True
            frame = None if state.frame is None else self._frame(state.frame)
            return "generator", state.state, frame, *map(pack, state.names)
        if is_plain_instance(var):
            self._instances.append(var)
            return "instance", self._pass(self.trace.type_of(var))
        return "tuple" if type(var.value) is tuple else "method", *map(pack, children(var))


class Unpacker:
    def __init__(self, trace: Trace, state: Sequence[Any], abandoned: list[Frame]) -> None:
        self.trace = trace
        self.state = state
        self.abandoned = abandoned
        self.generators: list[Var] = []
        self._names: tuple[str, ...] = ()
        self._made: list[Var] = []
        self._instances: list[Var] = []

    def frames(self, shape: StackShape) -> list[Frame]:
        self._names = shape.names
        frames = [self._frame(frame) for frame in shape.frames]
        for instance, attributes in zip(self._instances, shape.instances):  # noqa: B905 (it grows)
            own = instance_dict(self.trace, instance)
            assert own is not None
            for name, spec in attributes:
                mappings.store(self.trace, own, literal(name), self._unpack(spec, name))
        return frames

    def parameter(self, index: int, name: str) -> Var:
        name = self._names[index] if index < len(self._names) else name
        return Var(self.state[index], Parameter(index, name), False)

    def _frame(self, shape: FrameShape) -> Frame:
        slots = list(map(self._unpack, shape.slots, shape.program.slot_names))
        frame = Frame(shape.program, self.trace.constant(shape.scope.value), slots)
        frame.stack = [self._unpack(spec, "<operand>") for spec in shape.stack]
        frame.pc, frame.mode, frame.rolled = shape.pc, shape.mode, shape.rolled
        if shape.handled is not None:
            frame.handled = self._unpack(shape.handled, "<exception>")
        if shape.generator is not None:
            frame.generator = self._unpack(shape.generator, "<generator>")
        return frame

    def _unpack(self, spec: Spec, name: str) -> Var:
        if spec is None:
            return NULL
        if type(spec) is int:
            return self.parameter(spec, name)
        if spec[0] == "again":
            return self._made[spec[1]]
        var = self._build(spec, name)
        self._made.append(var)
        return var

    def _build(self, spec: Spec, name: str) -> Var:
        trace = self.trace

        def rest(start: int) -> list[Var]:
            return [self._unpack(part, name) for part in spec[start:]]

        match spec[0]:
            case "tuple":
                return make_tuple(rest(1))
            case "keywords":
                return mappings.make_keywords(trace, dict(zip(spec[1], rest(2), strict=True)))
            case "cursor":
                index, sequence = rest(3)
                return virtuals.make_cursor(Cursor(spec[1], sequence, index, spec[2]))
            case "walk":
                index, container, keys, real = rest(2)
                trace.use(real)
                return virtuals.make_walk(
                    Walk(spec[1], container, keys, index, real, Walk.UNCHECKED)
                )
            case "adapter":
                return virtuals.make_adapter(spec[1], *rest(2))
            case "generator":
                frame = None if spec[2] is None else self._frame(spec[2])
                state = Generator(frame, self.abandoned, rest(3))
                state.state = spec[1]
                self.generators.append(virtuals.make_generator(state))
                return self.generators[-1]
            case "instance":
                [cls] = rest(1)
                trace.use(cls)
                instance = trace.create(object.__new__, cls)
                instance.cls = None if cls.known else cls
                self._instances.append(instance)
                return instance
        function, owner = rest(1)
        trace.use(function)
        return bind(function, owner)
