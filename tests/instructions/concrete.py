"""A concrete interpreter of the instruction set. It can hand its frame to CPython at any step."""

import ctypes
import inspect
import sys
from types import CellType, FunctionType

from sot.instructions import (
    GLOBALS,
    NULL,
    Literal,
    Op,
    decode,
    live_slots,
    resume,
    resume_generator,
    semantics,
)

NEVER = float("inf")
READS_FRAME = (locals, vars, eval, exec, sys._getframe)
YIELDED = object()


def call_while_handling(handled, function, args, kwargs):
    if handled is None:
        return function(*args, **kwargs)
    try:
        raise LookupError
    except LookupError:
        # Leaving this block puts back whatever was handled before it.
        ctypes.pythonapi.PyErr_SetHandledException(ctypes.py_object(handled))
        return function(*args, **kwargs)


def unbound(frame, slot):
    name = frame.program.slot_names[slot]
    if slot >= len(frame.slots) - len(frame.program.code.co_freevars):
        return NameError(
            f"cannot access free variable {name!r} where it is not associated with a value"
            " in enclosing scope"
        )
    return UnboundLocalError(
        f"cannot access local variable {name!r} where it is not associated with a value"
    )


class HandOver(Exception):
    pass


class Frame:
    """Runs `budget` resumable steps itself. Functions of `semantics` are interpreted too."""

    def __init__(self, function, args, budget=NEVER, inline=False):
        self.function, self.budget, self.inline = function, budget, inline
        self.program = decode(function.__code__)
        self.globals = function.__globals__
        count = function.__code__.co_argcount
        self.slots = list(args[:count])
        if function.__code__.co_flags & inspect.CO_VARARGS:
            self.slots.append(tuple(args[count:]))
        self.slots += [NULL] * (len(self.program.slot_names) - len(self.slots))
        self.stack, self.handled, self.index = [], None, 0
        self.handed_over = False

    def call(self):
        try:
            return self.run()
        except HandOver:
            pass
        return resume(*self.state())

    def state(self):
        self.handed_over = True
        live = live_slots(self.program, self.index)
        slots = [value if slot in live else NULL for slot, value in enumerate(self.slots)]
        return self.program, self.index, self.globals, slots, self.stack, self.handled

    def run(self):
        """Run to a return, or to a suspension, which gives YIELDED."""
        while True:
            step = self.program.instructions[self.index]
            if step.resumable:
                if self.budget <= 0 or self.needs_real_frame(step):
                    raise HandOver
                self.budget -= 1
            self.index += 1
            if step.op is Op.RETURN_VALUE:
                return self.stack.pop()
            if step.op in (Op.YIELD_VALUE, Op.RETURN_GENERATOR):
                return YIELDED
            if step.op is Op.RERAISE:
                error = self.stack.pop()
            else:
                try:
                    call_while_handling(self.handled, self.execute, (step.op, step.arg), {})
                    continue
                except BaseException as raised:
                    error = raised
            self.unwind(step, error)

    def needs_real_frame(self, step):
        if step.op is Op.CALL:
            count = step.arg[0]
            callees = self.stack[-count - 2 :][:2]
            inspecting = READS_FRAME if count else (*READS_FRAME, super)
            return any(callee is other for callee in callees for other in inspecting)
        return step.op is Op.UNSUPPORTED

    def unwind(self, step, error):
        if step.handler is None:
            context = error.__context__
            try:
                raise error
            finally:
                object.__setattr__(error, "__context__", context)
        self.index, depth, push_offset = step.handler
        self.stack[depth:] = [step.origin, error] if push_offset else [error]

    def pop(self, count):
        values = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return values

    def invoke(self, first, second, args, kwargs):
        function, *bound = (value for value in (first, second) if value is not NULL)
        if self.inline and getattr(function, "__globals__", None) is vars(semantics):
            if not function.__code__.co_flags & inspect.CO_GENERATOR:
                return Frame(function, [*bound, *args], inline=True).call()
        return function(*bound, *args, **kwargs) if kwargs else function(*bound, *args)

    def operand(self, operand):
        if operand is GLOBALS:
            return self.globals
        return operand.value if isinstance(operand, Literal) else self.stack[-operand]

    def contents(self, slot):
        try:
            return self.slots[slot].cell_contents
        except ValueError:
            pass
        raise unbound(self, slot)

    def execute(self, op, arg):
        stack, slots = self.stack, self.slots
        match op:
            case Op.POP_TOP:
                stack.pop()
            case Op.COPY:
                stack.append(stack[-arg])
            case Op.SWAP:
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case Op.PUSH_NULL:
                stack.insert(len(stack) - arg, NULL)
            case Op.LOAD_CONST:
                stack.append(arg)
            case Op.LOAD_FAST | Op.DELETE_FAST if slots[arg] is NULL:
                raise unbound(self, arg)
            case Op.LOAD_FAST | Op.LOAD_SLOT:
                stack.append(slots[arg])
            case Op.STORE_FAST:
                slots[arg] = stack.pop()
            case Op.DELETE_FAST:
                slots[arg] = NULL
            case Op.MAKE_CELL:
                slots[arg] = CellType() if slots[arg] is NULL else CellType(slots[arg])
            case Op.COPY_FREE_VARS:
                slots[-arg:] = self.function.__closure__
            case Op.LOAD_DEREF:
                stack.append(self.contents(arg))
            case Op.STORE_DEREF:
                slots[arg].cell_contents = stack.pop()
            case Op.DELETE_DEREF:
                self.contents(arg)
                del slots[arg].cell_contents
            case Op.LOAD_GLOBAL:
                scope = self.globals if arg in self.globals else self.function.__builtins__
                if arg not in scope:
                    raise NameError(f"name {arg!r} is not defined")
                stack.append(scope[arg])
            case Op.STORE_GLOBAL:
                self.globals[arg] = stack.pop()
            case Op.DELETE_GLOBAL:
                del self.globals[arg]
            case Op.LOAD_ATTR:
                stack.append(getattr(stack.pop(), arg))
            case Op.APPLY:
                operands = [self.operand(operand) for operand in arg.operands]
                self.pop(arg.pops)
                stack.append(self.invoke(arg.function, NULL, operands, {}))
            case Op.CALL:
                count, names = arg
                keywords = dict(zip(names, self.pop(len(names)), strict=True))
                args = self.pop(count - len(names))
                stack.append(self.invoke(*self.pop(2), args, keywords))
            case Op.CALL_EX:
                first, second, args, keywords = self.pop(4)
                stack.append(self.invoke(first, second, args, {} if keywords is NULL else keywords))
            case Op.BUILD_TUPLE:
                stack.append(tuple(self.pop(arg)))
            case Op.BUILD_LIST:
                stack.append(self.pop(arg))
            case Op.SPREAD:
                items = stack.pop()
                assert type(items) is tuple and len(items) == arg
                stack.extend(reversed(items))
            case Op.MAKE_FUNCTION:
                code = stack.pop()
                stack.append(
                    self.make_function(code, dict(zip(arg, self.pop(len(arg)), strict=True)))
                )
            case Op.IS:
                stack.append((stack.pop() is stack.pop()) != arg)
            case Op.NOT | Op.JUMP_IF_TRUE | Op.JUMP_IF_FALSE if type(stack[-1]) is not bool:
                raise SystemError(f"{op.name} needs an exact bool")
            case Op.NOT:
                stack.append(not stack.pop())
            case Op.JUMP:
                self.index = arg
            case Op.JUMP_IF_TRUE | Op.JUMP_IF_FALSE:
                if stack.pop() is (op is Op.JUMP_IF_TRUE):
                    self.index = arg
            case Op.JUMP_IF_NONE | Op.JUMP_IF_NOT_NONE:
                if (stack.pop() is None) is (op is Op.JUMP_IF_NONE):
                    self.index = arg
            case Op.JUMP_IF_DONE:
                if stack[-1] is semantics.DONE:
                    self.pop(2)
                    self.index = arg
            case Op.RAISE:
                raise stack.pop()
            case Op.RAISE_HANDLED:
                raise
            case Op.PUSH_EXC_INFO:
                stack.insert(-1, self.handled)
                self.handled = stack[-1]
            case Op.POP_EXCEPT:
                self.handled = stack.pop()
            case _:
                raise SystemError(f"{op.name} at a step that is not resumable")

    def make_function(self, code, attributes):
        function = FunctionType(code, self.globals, closure=attributes.pop("__closure__", None))
        if flat := attributes.pop("__annotations__", None):
            function.__annotations__ = dict(zip(flat[::2], flat[1::2], strict=True))
        for name, value in attributes.items():
            setattr(function, name, value)
        return function


class Generator:
    """Interprets a generator until its frame's budget or `turns` runs out, then makes it real."""

    def __init__(self, frame, turns=NEVER):
        self.frame, self.turns, self.real = frame, turns, None
        frame.run()
        self.state = "created"

    def make_real(self, state):
        self.real = resume_generator(*self.frame.state(), state, "name", "qualified.name")
        return self.real

    def handed_over(self):
        return self.real or self.make_real(self.state)

    def send(self, value):
        self.turns -= 1
        if self.state == "finished":
            raise StopIteration
        if self.real or self.turns < 0 or (self.state == "created" and value is not None):
            return self.handed_over().send(value)
        self.frame.stack.append(value)
        self.state = "finished"
        try:
            result = self.frame.run()
        except HandOver:
            self.state = "real"
        except StopIteration as stop:
            raise RuntimeError("generator raised StopIteration") from stop
        if self.state == "real":
            return next(self.make_real("running"))
        if result is not YIELDED:
            raise StopIteration(*([] if result is None else [result]))
        self.state = "suspended"
        return self.frame.stack.pop()

    def throw(self, error):
        if self.state == "finished":
            raise error
        return self.handed_over().throw(error)

    def close(self):
        return None if self.state == "finished" else self.handed_over().close()
