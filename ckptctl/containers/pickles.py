"""The shape of a pickle, as plain values. Nothing in it is imported, built or called.

A value may hold itself, or the same part many times over: never compare or print one whole.
"""

from __future__ import annotations

import pickletools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ckptctl.containers import opcodes
from ckptctl.containers.opcodes import BROKEN
from ckptctl.containers.reading import Damage, TooLarge

OPCODE_LIMIT = 5_000_000  # about 200,000 tensors
OBJECT_LIMIT = 1_000_000
# A long string is written once, and would cost its length each time that it is used.
_LONGEST_NAME, _LONGEST_KEY = 100, 4096

_CONSTANTS = {**opcodes.CONSTANTS, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and opcode.stack_after != [pickletools.anyobject]
} - {"PROTO", "FRAME", "PUT", "BINPUT", "LONG_BINPUT"}
_IN_PLACE = ("APPEND", "SETITEM", "BUILD", "DUP", "READONLY_BUFFER")  # their first operand stays
_OPERANDS = {  # None: back to the last mark
    opcode.name: None
    if pickletools.markobject in opcode.stack_before
    else len(opcode.stack_before) - (opcode.name in _IN_PLACE)
    for opcode in pickletools.opcodes
}
_WIDE = 1 << 63
_SIMPLE = (str, int, float, bytes, type(None))
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict")
_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}


@dataclass(frozen=True, slots=True)
class Name:
    """A class or a function, by its module and name."""

    path: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that loading would build. Its attributes are usually the dict in `state`."""

    name: str
    args: tuple[object, ...]
    state: object = None
    items: dict[object, object] = field(default_factory=dict)  # if it is a kind of dict
    elements: list[object] = field(default_factory=list)  # if it is a kind of list


@dataclass(frozen=True, slots=True)
class Stored:
    """A run of numbers that `torch.save` keeps outside the pickle."""

    dtype: str  # as PyTorch names it: "float32". Empty if unknown
    key: str
    count: int


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    key: str  # of its `Stored`, which it may share with others
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: object = field(default=None, compare=False, repr=False)  # as the file has them


def walk(raw: bytes) -> object:
    return Walk(raw).value


def first_items(raw: bytes) -> dict[str, object]:
    """The items with which a pickled dict begins, up to the first that is no string or number."""
    found = []
    with suppress(Damage):
        for value in opcodes.values(raw):
            if value is not opcodes.OTHER:
                found.append(value)
            elif found:
                break
    return {k: v for k, v in zip(found[::2], found[1::2], strict=False) if isinstance(k, str)}


class Walk:
    """Reads the pickle that begins at `start`."""

    def __init__(self, raw: bytes, start: int = 0) -> None:
        self.stored: dict[str, Stored] = {}
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._objects = 0
        try:
            self.value, self.end = self._run(raw, start)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Damage(BROKEN) from None

    def _run(self, raw: bytes, start: int) -> tuple[object, int]:
        stack = self._stack
        memo: list[object] = []  # a pickler numbers its entries as it makes them
        sparse: dict[int, object] = {}  # unless it is Python 2's, or the pickle was optimized
        for name, argument in islice(opcodes.decode(raw, start), OPCODE_LIMIT):
            if name in _LITERALS:
                stack.append(argument)
            elif name in opcodes.PUTS:
                if not sparse and argument in (None, len(memo)):
                    memo.append(stack[-1])
                elif (
                    0 <= (key := len(memo) + len(sparse) if argument is None else argument) < _WIDE
                ):
                    sparse[key] = stack[-1]
                    self._count()
            elif name in opcodes.GETS:
                if argument < 0:
                    raise Damage(BROKEN)
                stack.append(sparse[argument] if argument in sparse else memo[argument])
            elif name == "MARK":
                self._marks.append(len(stack))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in _EMPTY:
                stack.append(_EMPTY[name]())
                self._count()
            elif name == "TUPLE":
                at = self._marks.pop()
                stack[at:] = [tuple(stack[at:])]
            elif name == "STOP":
                return stack.pop(), argument
            elif name not in ("PROTO", "FRAME"):
                self._apply(name, argument)
        raise TooLarge(f"has a pickle of over {OPCODE_LIMIT:,} opcodes, past the limit")

    def _count(self) -> None:
        """One byte can ask for an object of 200, so these have a limit of their own."""
        self._objects += 1
        if self._objects > OBJECT_LIMIT:
            raise TooLarge(f"has a pickle of over {OBJECT_LIMIT:,} objects, past the limit")

    def _apply(self, name: str, argument: Any) -> None:
        stack, operands = self._stack, _OPERANDS[name]
        if name == "POP" and self._marks[-1:] == [len(stack)]:
            operands = None  # protocol 0 drops a mark so, in a tuple that holds itself
        at = self._marks.pop() if operands is None else len(stack) - operands
        if not 0 <= at <= len(stack):
            raise Damage(BROKEN)
        taken = stack[at:]
        del stack[at:]
        if name.startswith("TUPLE"):
            stack.append(tuple(taken))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(_call(taken[0], taken[1]))
            self._count()
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            if name == "DICT":
                stack.append({})
            items = stack[-1].items if isinstance(stack[-1], Call) else stack[-1]
            keys = [key if _is_cheap_key(key) else self._opaque(key) for key in taken[::2]]
            items.update(zip(keys, taken[1::2], strict=True))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            (stack[-1].elements if isinstance(stack[-1], Call) else stack[-1]).extend(taken)
        elif name == "BINPERSID":
            stack.append(self._outside(taken[0]))
        elif name == "BUILD":
            if isinstance(stack[-1], Call):
                stack[-1].state = taken[0]
        elif name == "GLOBAL":
            stack.append(_name(*argument.split(" ", 1)))
            self._count()
        elif name == "STACK_GLOBAL":
            stack.append(_name(*taken))
            self._count()
        elif name in ("LIST", "FROZENSET"):
            stack.append(taken)
        elif name == "DUP":
            stack.append(stack[-1])
        elif name not in ("POP", "POP_MARK", "READONLY_BUFFER"):
            stack.append(self._opaque(*taken))

    def _opaque(self, *parts: object) -> Call:
        self._count()
        return Call("", parts)

    def _outside(self, reference: object) -> object:
        match reference:
            case ("storage", Name(path), str(key), _, int(count), *_) if (
                0 <= count < _WIDE and len(key) <= _LONGEST_KEY
            ):
                kind = path.rpartition(".")[2].removesuffix("Storage")
                return self.stored.setdefault(key, Stored(_DTYPES.get(kind, ""), key, count))
            case ("module", Name() as kind, *_):  # the old format adds a class's source
                return kind
        return self._opaque(reference)


def _name(module: str, name: str) -> Name:
    return Name(".".join((module[:_LONGEST_NAME], name[:_LONGEST_NAME])))


def _is_cheap_key(value: object, nested: bool = False) -> bool:
    """A tuple of tuples can take for ever to hash, and large numbers can be made to collide."""
    if isinstance(value, str | bytes):
        return len(value) <= _LONGEST_KEY
    if isinstance(value, int):
        return -_WIDE <= value < _WIDE
    if isinstance(value, tuple):
        return not nested and len(value) < 9 and all(_is_cheap_key(v, True) for v in value)
    return value is None or isinstance(value, float | Name | Call)


def _call(callee: object, args: object) -> object:
    if not isinstance(args, tuple):
        raise Damage(BROKEN)
    name = callee.path if isinstance(callee, Name) else ""
    state = None
    if name.startswith("torch._tensor._rebuild_from_type"):
        match args:
            case (Name(inner), _, tuple(own), *rest):
                name, args, state = inner, own, next(iter(rest), None)
    if name.startswith("torch._utils._rebuild_parameter"):
        return args[0]
    if name.startswith("torch._utils._rebuild_tensor") and len(args) < 16:
        match args:
            case (Stored(dtype, key), int(offset), tuple(shape), *rest) if len(shape) < 65:
                if name.endswith("_v3") and isinstance(rest[3], Name):
                    dtype = rest[3].path.rpartition(".")[2]
                if all(isinstance(size, int) and 0 <= size < _WIDE for size in (offset, *shape)):
                    return Tensor(dtype, key, offset, shape, next(iter(rest), None))
    if name in _MAPPINGS and not (args and isinstance(args[0], list)):
        return {}
    return Call(name, args, state)


def tensors(node: object) -> Iterator[Tensor]:
    """Each tensor at or below a node, once."""
    pending, seen = [node], set()
    while pending:
        node = pending.pop()
        if id(node) in seen or isinstance(node, _SIMPLE):
            continue
        seen.add(id(node))
        if isinstance(node, Tensor):
            yield node
        elif isinstance(node, Call):
            pending += (node.elements, node.items, node.state, node.args)
        elif isinstance(node, dict | list | tuple):
            pending += reversed(node.values() if isinstance(node, dict) else node)
