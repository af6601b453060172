"""The `checkpoint` state file: its values, and the plain form in which TensorFlow writes them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from ckptctl.formats.tensorflow import state_text

LIMIT = 64 << 20

_POINTER = "model_checkpoint_path"
_PATH = "all_model_checkpoint_paths"
_TIME = "all_model_checkpoint_timestamps"
_PRESERVED = "last_preserved_timestamp"

_NUMBERS = re.compile(r"(?:(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+ )*+")
_ESCAPE = re.compile(r"""\\(?:[\\"'nrt]|[0-3][0-7][0-7])""")
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(raw): f"\\{letter}" for raw, letter in zip("\t\n\r\"'\\", "tnr\"'\\", strict=True)
}
_LAST_NUMBER = re.compile(rb"_timestamp(s?): ([0-9]+)(\.[0-9]*)?\Z")


@dataclass(frozen=True)
class State:
    pointer: str = ""
    paths: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()
    last_preserved: float = 0.0


class Parsed(NamedTuple):
    state: State | None  # None when it cannot be read at all
    fault: str | None  # why TensorFlow finds no checkpoint in it; follows the file's name
    hint: str = ""  # the next step, where a repair is not the answer
    cut: bool = False  # TensorFlow accepts it, but it looks cut short


def parse(data: bytes) -> Parsed:
    """TensorFlow's values, or the reason why it has none. Never raises."""
    if len(data) > LIMIT:
        too_large = f"is past the limit of {LIMIT >> 20} MiB for a state file"
        return Parsed(None, too_large, state_text.RENAME)
    state, fault = parse_plain(data), None
    if state is None:
        try:
            values, fault = state_text.read(data)
        except state_text.Unreadable as error:
            return Parsed(None, error.fault, error.hint)
        state = State(*values)
    if fault is None and not state.pointer:
        fault = f"has no {_POINTER}, so TensorFlow fails on it"
    return Parsed(state, fault, cut=_looks_cut(data, state))


def parse_plain(data: bytes) -> State | None:
    """The fast path: one value on each line. None for anything else, valid or not."""
    if not data.startswith(f'{_POINTER}: "'.encode()):
        return None
    try:
        text = (data.replace(b"\r\n", b"\n") if b"\r" in data else data).decode().rstrip("\n")
        return _in_order(text) or _in_order("\n".join(sorted(text.split("\n"), key=_place)))
    except ValueError:
        return None


def _place(line: str) -> int:
    return (_POINTER, _PATH, _TIME, _PRESERVED).index(line.partition(":")[0])


def _in_order(text: str) -> State | None:
    """As TensorFlow writes it. A line of any other form ends up in a value, and spoils that."""
    rest, *preserved = text[len(_POINTER) + 3 :].split(f"\n{_PRESERVED}: ")
    rest, *times = rest.split(f"\n{_TIME}: ")
    strings = rest[:-1].split(f'"\n{_PATH}: "')
    joined, numbers = "".join(strings), " ".join([*times, *preserved, ""])
    if not rest.endswith('"') or "\n" in joined or not _NUMBERS.fullmatch(numbers):
        return None
    if "\\" in joined or '"' in joined:
        strings = [_unescape(string) for string in strings]
    last_preserved = [0.0, *map(float, preserved)][-1]
    return State(strings[0], tuple(strings[1:]), tuple(map(float, times)), last_preserved)


def _unescape(string: str) -> str:
    rest = _ESCAPE.sub("", string)
    if "\\" in rest or '"' in rest:
        raise ValueError("not an escape that TensorFlow writes")
    return string.encode().decode("unicode_escape").encode("latin-1").decode()


def _looks_cut(data: bytes, state: State) -> bool:
    times = state.timestamps
    if 0 < len(times) < len(state.paths):
        return True
    last = _LAST_NUMBER.search(data[-80:])
    if not last:
        return False
    if last[1]:  # a manager never ends the file with these
        return not state.last_preserved
    # A lost newline or a shorter fraction changes nothing, so only lost seconds count.
    return last[3] == b"." or (not last[3] and bool(times) and int(last[2]) * 5 < times[0])


def render(state: State) -> bytes:
    """Byte for byte what TensorFlow writes. Under protobuf 4 it spells non-ASCII in octal."""
    lines = [f"{_POINTER}: {_quote(state.pointer)}\n"] if state.pointer else []
    lines += [f"{_PATH}: {_quote(path)}\n" for path in state.paths]
    lines += [f"{_TIME}: {float(time)!r}\n" for time in state.timestamps]
    if state.last_preserved:
        lines.append(f"{_PRESERVED}: {float(state.last_preserved)!r}\n")
    return "".join(lines).encode("utf-8", "surrogateescape")


def _quote(string: str) -> str:
    return f'"{string.translate(_ESCAPES)}"'
