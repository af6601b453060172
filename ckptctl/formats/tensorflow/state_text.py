"""State files in any other form: protobuf's own parser, and the cause when it refuses one."""

from __future__ import annotations

import re
import warnings

from ckptctl.formats.tensorflow import lfs
from ckptctl.text import decode, printable

# What protobuf's text parser, which is pure Python, can be given.
LIMIT = 4 << 20
_LINE = 1 << 20  # its patterns take 150 bytes of memory for each character of a token
_BACKSLASHES = 64  # it takes quadratic time over a run of them
_SKIPPED_LINE = 8192  # and over the unknown fields on one line

Values = tuple[str, tuple[str, ...], tuple[float, ...], float]

_IGNORED = "so TensorFlow sees no checkpoint there"
_FAILS = "so TensorFlow fails on it"
_BINARY = "is a binary file, not a state file"
_NUL = f"has NUL bytes, as a crash during a write leaves, {_IGNORED}"
RENAME = "If it is not a TensorFlow state file, rename it."
_FIELDS = (
    "model_checkpoint_path",
    "all_model_checkpoint_paths",
    "all_model_checkpoint_timestamps",
    "last_preserved_timestamp",
)
_MERGE_MARKER = re.compile(r"^(?:<{7}|>{7})(?: |\r?$)", re.MULTILINE)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_LINK = re.compile(r'[^\n":]*(?:/[^\n":]*|checkpoint)')
_UNKNOWN_FIELD = re.compile(r'Message type "[\w.]+" has no field named "(.*)"\.\Z')


class Unreadable(Exception):
    def __init__(self, fault: str, hint: str = "") -> None:
        super().__init__(fault)
        self.fault, self.hint = fault, hint


class _Refused(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line


def read(data: bytes) -> tuple[Values, str | None]:
    """The values, and why TensorFlow would not get them. Raises Unreadable."""
    if lfs.is_pointer(data):
        raise Unreadable(lfs.FAULT, lfs.HINT)
    if len(data) > LIMIT:
        raise _past_limit(data, f"{LIMIT >> 20} MiB")
    text, fault = _decode(data)
    if not text.strip():
        raise Unreadable(f"is empty, {_FAILS}")
    if "\\" * (_BACKSLASHES + 1) in text:
        raise _past_limit(data, f"{_BACKSLASHES} backslashes in a row")
    longest = max(map(len, text.split("\n")))
    if longest > _LINE:
        raise _past_limit(data, f"{_LINE >> 20} MiB for one line")
    try:
        return _merge(text), fault
    except _Refused as error:
        refusal = error
    if unknown := _UNKNOWN_FIELD.search(refusal.reason[-300:]):
        fault = fault or f"has the unknown field {_excerpt(unknown[1])}, {_IGNORED}"
        if longest > _SKIPPED_LINE:
            raise Unreadable(fault)
        try:
            values = _merge(text, lenient=True)
        except _Refused as error:
            refusal = error
        else:
            if values[0] or values[1]:
                return values, fault
            raise Unreadable(fault)
    raise _diagnose(text, refusal)


def _past_limit(data: bytes, limit: str) -> Unreadable:
    if _CONTROL.search(data, 0, 4096):
        return Unreadable(_BINARY, RENAME)
    fault = f"is not in the form that TensorFlow writes, and other forms have a limit of {limit}"
    return Unreadable(fault, RENAME)


def _decode(data: bytes) -> tuple[str, str | None]:
    """The text as its editor showed it. TensorFlow reads only plain UTF-8."""
    text, encoding = decode(data)
    wide, unmarked = not encoding.startswith("utf-8"), encoding.endswith(("le", "be"))
    if unmarked and ("\0" in text[:4] or not text[:4].isascii()):  # NUL bytes, and no text
        if b"_checkpoint_" in data or not data.strip(b"\0"):
            raise Unreadable(_NUL)
        raise Unreadable(_BINARY, RENAME)
    # A repair writes these paths back, so no byte of them may have been replaced.
    if "\ufffd" in text and text.encode(encoding) != data:
        if not wide and _CONTROL.search(data) and b"_checkpoint_" not in data:
            raise Unreadable(_BINARY, RENAME)
        at = text.index("\ufffd")
        if at == len(text) - 1:
            raise Unreadable(f"is truncated inside a character, {_FAILS}")
        if wide:
            raise Unreadable(f"is in {encoding[:6].upper()} and corrupt, {_FAILS}")
        line = text.count("\n", 0, at) + 1
        raise Unreadable(f"has bytes that are not UTF-8 on line {line}, {_FAILS}")
    if wide:
        return text, f"is in {encoding[:6].upper()}, {_IGNORED if unmarked else _FAILS}"
    return text, None if encoding == "utf-8" else f"starts with a byte-order mark, {_IGNORED}"


def _merge(text: str, lenient: bool = False) -> Values:
    # Imported here: the plain form never needs protobuf.
    from google.protobuf import text_format

    from ckptctl.formats.tensorflow.generated.state_pb2 import StateFile

    message = StateFile()
    try:
        # Windows paths with single backslashes are accepted, with a warning from the codec.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            text_format.Merge(text, message, allow_unknown_field=lenient)
    except text_format.ParseError as error:
        raise _Refused(str(error), error.GetLine()) from None
    except (ValueError, RecursionError) as error:
        raise _Refused(str(error)) from None
    return (
        message.model_checkpoint_path,
        tuple(message.all_model_checkpoint_paths),
        tuple(message.all_model_checkpoint_timestamps),
        message.last_preserved_timestamp,
    )


def _diagnose(text: str, refusal: _Refused) -> Unreadable:
    if _MERGE_MARKER.search(text):
        hint = "Resolve the merge conflict, or run `ckptctl repair`."
        return Unreadable(f"has merge conflict markers, {_IGNORED}", hint)
    if "\0" in text and ("_checkpoint_" in text or not text.strip("\0")):
        return Unreadable(_NUL)
    if _CONTROL.search(text.encode()) and "_checkpoint_" not in text:
        return Unreadable(_BINARY, RENAME)
    if len(text) < 1024 and _LINK.fullmatch(text) and not _FIELDS[0].startswith(text):
        hint = "Restore the link, or copy the file that it names over this one."
        return Unreadable(f"is a symbolic link saved as text, to {_excerpt(text)}", hint)
    lines = text.rstrip().split("\n")
    number = min(refusal.line or len(lines), len(lines))
    line = lines[number - 1].strip()
    if number == len(lines) and _is_start_of_line(line, ended=text.endswith("\n")):
        return Unreadable(f"is truncated on line {number}, {_IGNORED}")
    if refusal.line is None:
        return Unreadable(f"is not in protobuf's text format, {_FAILS}")
    return Unreadable(f"has {_mistake(line, refusal.reason)} on line {number}, {_IGNORED}")


def _is_start_of_line(line: str, ended: bool) -> bool:
    field, colon, value = line.partition(":")
    if not colon:
        return any(name.startswith(field) for name in _FIELDS)
    is_open = value.startswith(' "') and _quotes(value) == 1
    return field in _FIELDS and (not value or (is_open and not ended))


def _quotes(line: str) -> int:
    return line.replace("\\\\", "").replace('\\"', "").count('"')


def _mistake(line: str, reason: str) -> str:
    if line.startswith(("//", "/*")) or re.search(r'["\d]\s+//', line[-200:]):
        return "a comment that does not start with #"
    if re.search("[\u201c\u201d\u2018\u2019]", line) and '"' not in line:
        return "typographic quotation marks"
    if _quotes(line) % 2 or line.startswith(('"', "'")):
        return "a stray or missing quotation mark"
    if "Expected string" in reason:
        return "a path without quotation marks"
    if "codec can't" in reason:
        return "a backslash escape that is not valid"
    return f"text that protobuf cannot parse ({_excerpt(line)})"


def _excerpt(text: str) -> str:
    return printable(text if len(text) <= 60 else f"{text[:57]}...")
