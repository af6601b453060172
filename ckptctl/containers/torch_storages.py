"""The runs of values in a torch zip, from its directory alone."""

from __future__ import annotations

import re

from ckptctl.containers import arrays, zips
from ckptctl.containers.arrays import Array
from ckptctl.containers.reading import Opened, Reader

_FIRST_BYTES = 2 << 10  # a member's header and its first values take one read
_SHORT_PICKLE = 10 << 10  # about 70 tensors, which take 5 ms to walk
FLOAT_STORAGE = re.compile(rb"(?:Float|Half|BFloat16|Double)Storage")
# A key that names an adapter, and the next string of digits, which is its storage's name.
_ADAPTER = re.compile(rb"(?:lora|adapter).{1,160}?X.\0\0\0([0-9]+)", re.DOTALL)


class Content:
    """A member's bytes. Only its own header says where they begin."""

    def __init__(self, opened: Opened, member: zips.Member) -> None:
        self._opened, self._member = opened, member
        self._first: tuple[int, bytes] | None = None

    def _locate(self) -> tuple[int, bytes]:
        file, member = self._opened.file, self._member
        end = min(member.start + _FIRST_BYTES, file.size)
        reader = Reader(self._opened, file.path, file.size, ahead=_FIRST_BYTES)
        start = zips.data_start(reader, member)
        return start, reader.read(min(start, end), end)

    def fetch(self, start: int, end: int) -> bytes:
        base, first = self._first = self._first or self._locate()
        if end <= len(first):
            return first[start:end]
        return self._opened.fetch(base + start, base + end)


def roughly(opened: Opened) -> list[Array]:
    """The storages of a zip whose pickle would take long to walk. Else none."""
    file = opened.file
    head = opened.fetch(0, min(file.size, opened.held))
    # The pickle comes first, so a second header means that it has ended.
    if not head.startswith(zips.LOCAL) or head.find(zips.LOCAL, 4, _SHORT_PICKLE) > 0:
        return []
    if file.size <= _SHORT_PICKLE or not FLOAT_STORAGE.search(head):
        return []
    members = zips.outer_members(Reader(opened, file.path, file.size), 0, file.size)
    if any(m.name.endswith(b"/byteorder") and m.size == len("big") for m in members):
        return []
    # Beside a frozen base they are all that turns NaN, and their size may not stand out.
    names = dict.fromkeys(_ADAPTER.findall(head), "adapter")
    return [
        arrays.rough(names.get(m.name.rpartition(b"/")[2], ""), m.size, Content(opened, m).fetch)
        for m in arrays.few(members)
        if m.method == zips.STORED and m.size >= 64 and b"/data/" in m.name
    ]
