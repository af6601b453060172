"""The shape of a pickle, as plain values. Nothing in it is imported, built or called.

A value may hold itself, or the same part many times over: never compare or print one whole.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckptctl.containers import opcodes
from ckptctl.containers.reading import Damage, TooLarge

OPCODE_LIMIT = 5_000_000  # about 200,000 tensors
BROKEN = "is truncated or corrupt: its pickle does not parse"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": list}
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and not opcode.stack_before and opcode.stack_after != [pickletools.anyobject]
} - {"PROTO", "FRAME", "PUT", "BINPUT", "LONG_BINPUT"}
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


def walk(raw: bytes) -> object:
    return Walk(io.BytesIO(raw)).value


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
    """Reads one pickle, and leaves the stream just past it."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.stored: dict[str, Stored] = {}
        self._stack: list[Any] = []
        self._marks: list[int] = []
        try:
            self.value = self._run(stream)
        # A bad escape warns, which -W error turns into an exception.
        except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning):
            raise Damage(BROKEN) from None

    def _run(self, stream: io.BytesIO) -> object:
        stack = self._stack
        memo: dict[object, object] = {}
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name == "MARK":
                self._marks.append(len(stack))
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in _EMPTY:
                stack.append(_EMPTY[name]())
            elif name not in ("PROTO", "FRAME", "STOP"):
                marked = pickletools.markobject in opcode.stack_before
                self._apply(name, argument, marked, len(opcode.stack_before))
            if count > OPCODE_LIMIT:
                raise TooLarge(f"has a pickle of over {OPCODE_LIMIT:,} opcodes, past the limit")
        return stack.pop()

    def _apply(self, name: str, argument: Any, marked: bool, operands: int) -> None:
        stack = self._stack
        in_place = name in ("APPEND", "SETITEM", "BUILD", "DUP", "READONLY_BUFFER")
        at = self._marks.pop() if marked else len(stack) - operands + in_place
        if not 0 <= at <= len(stack):
            raise Damage(BROKEN)
        taken = stack[at:]
        del stack[at:]
        if name.startswith("TUPLE"):
            stack.append(tuple(taken))
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            stack.append(_call(taken[0], taken[1]))
        elif name in ("SETITEM", "SETITEMS", "DICT"):
            if name == "DICT":
                stack.append({})
            items = stack[-1].items if isinstance(stack[-1], Call) else stack[-1]
            items.update(zip(map(_key, taken[::2]), taken[1::2], strict=True))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            (stack[-1].elements if isinstance(stack[-1], Call) else stack[-1]).extend(taken)
        elif name == "BINPERSID":
            stack.append(self._outside(taken[0]))
        elif name == "BUILD":
            if isinstance(stack[-1], Call):
                stack[-1].state = taken[0]
        elif name == "GLOBAL":
            stack.append(Name(argument.replace(" ", ".")))
        elif name == "STACK_GLOBAL":
            stack.append(Name(".".join(taken)))
        elif name in ("LIST", "FROZENSET"):
            stack.append(taken)
        elif name == "DUP":
            stack.append(stack[-1])
        elif name not in ("POP", "POP_MARK", "READONLY_BUFFER"):
            stack.append(Call("", tuple(taken)))

    def _outside(self, reference: object) -> object:
        match reference:
            case ("storage", Name(path), str(key), _, int(count), *_) if count >= 0:
                kind = path.rpartition(".")[2].removesuffix("Storage")
                return self.stored.setdefault(key, Stored(_DTYPES.get(kind, ""), key, count))
            case ("module", Name() as kind, *_):  # the old format adds a class's source
                return kind
        return Call("", (reference,))


def _key(value: object) -> object:
    """Hashing a tuple of tuples can take for ever, or overflow the interpreter's stack."""
    flat = isinstance(value, tuple) and len(value) < 9 and all(type(v) in _SIMPLE for v in value)
    return value if flat or isinstance(value, (*_SIMPLE, Name, Call)) else Call("", (value,))


def _call(callee: object, args: object) -> object:
    if not isinstance(args, tuple):
        raise Damage(BROKEN)
    name = callee.path if isinstance(callee, Name) else ""
    if name.startswith("torch._tensor._rebuild_from_type") and isinstance(args[0], Name):
        name, args = args[0].path, tuple(args[2])
    if name.startswith("torch._utils._rebuild_parameter"):
        return args[0]
    if name.startswith("torch._utils._rebuild_tensor"):
        match args:
            case (Stored(dtype, key), int(offset), tuple(shape), *rest) if len(shape) < 65:
                if name.endswith("_v3") and isinstance(rest[3], Name):
                    dtype = rest[3].path.rpartition(".")[2]
                if all(isinstance(size, int) and 0 <= size < 1 << 63 for size in (offset, *shape)):
                    return Tensor(dtype, key, offset, shape)
    if name in _MAPPINGS and not (args and isinstance(args[0], list)):
        return {}
    return Call(name, args)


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
