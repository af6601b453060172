"""Bytes as text, and numbers, ranges and untrusted names as words for messages."""

from __future__ import annotations

import json
import re
import shlex
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

# Control characters, line separators, bidirectional overrides, undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes) -> tuple[str, str]:
    """The text of a file that a person may have saved, and its encoding: UTF-8, -16 or -32."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "replace"), encoding


def uncoloured(content: str) -> str:
    """Text that was copied from a terminal."""
    return re.sub(r"\x1b\[[0-9;]*m", "", content)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda m: m[0].encode("unicode_escape").decode(), text)


def quote(text: str) -> str:
    """One shell word that is safe to print and to paste."""
    if not _UNPRINTABLE.search(text):
        return shlex.quote(text)
    raw = text.encode("utf-8", "surrogateescape")
    body = "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in raw)
    return f"$'{body}'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 or noun.endswith('series') else 's'}"


def some(items: Sequence[object], limit: int = 5) -> str:
    """`1, 2, 3 and 40 more`"""
    if len(items) <= limit + 1:
        return ", ".join(map(str, items))
    return f"{', '.join(map(str, items[:limit]))} and {len(items) - limit:,} more"


def _groups(numbers: Iterable[int], joins: Callable[[int, int], bool]) -> list[list[int]]:
    groups: list[list[int]] = []
    for number in sorted(set(numbers)):
        if groups and joins(groups[-1][-1], number):
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


def ranges(numbers: Iterable[int]) -> str:
    """`0, 3-7`"""
    groups = _groups(numbers, lambda a, b: b == a + 1)
    return some([f"{own[0]}-{own[-1]}" if own[1:] else own[0] for own in groups], 6)


def _listed(groups: Sequence[Sequence[int]], limit: int | None) -> str:
    """What is past the limit is counted in steps, and the highest are still named."""
    parts = [part for own in groups for part in ([own] if own[2:] else [[n] for n in own])]
    words = [f"{own[0]}-{own[-1]}" if own[1:] else str(own[0]) for own in parts]
    if limit is not None and len(parts) > limit + 1:
        words[limit - 1 : -1] = [f"{sum(map(len, parts[limit - 1 : -1])):,} others"]
    return ", ".join(words)


def spans(chosen: Iterable[int], others: Iterable[int | None], limit: int | None = 8) -> str:
    """`500-2000, 4000-5500`: a range of chosen steps never covers one of the others."""
    holes = sorted({step for step in others if step is not None})
    return _listed(
        _groups(chosen, lambda a, b: bisect_left(holes, a) == bisect_left(holes, b + 1)), limit
    )


def writers(ranks: Iterable[int | None]) -> str:
    """`the shared series and ranks 3-7`"""
    given = set(ranks)
    numbers = [rank for rank in given if rank is not None]
    parts = ["the shared series"] if None in given else []
    if numbers:
        parts.append(f"rank{'s' if len(numbers) > 1 else ''} {ranges(numbers)}")
    return " and ".join(parts)


def steps(values: Iterable[int | None]) -> str:
    """`step 500`, `steps 500, 1000` or `8 steps (500-2000, 4000-5500, every 500)`"""
    known = list(dict.fromkeys(step for step in values if step is not None))
    if not known:
        return "a save with no step"
    if len(known) <= 4:
        return f"step{'s' if len(known) > 1 else ''} {some(known)}"
    rise = Counter(b - a for a, b in pairwise(sorted(known))).most_common(1)[0][0]
    groups = _groups(known, lambda a, b: b - a == rise)
    listed = _listed(groups, 5)
    every = f", every {rise}" if rise > 1 and "-" in listed else ""
    return f"{len(known):,} steps ({listed}{every})"


def size(number: float) -> str:
    """Decimal units, as `--keep-size` reads them."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if number < 999.95:
            return f"{number:.0f} B" if unit == "B" else f"{number:.1f} {unit}"
        number /= 1000
    return f"{number:,.1f} PB"


def duration(seconds: float) -> str:
    """One unit, so that durations compare at a glance."""
    seconds = abs(seconds)
    if seconds < 300:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 100 * 3600 else f"{seconds / 86400:,.0f} days"


def name(path: str) -> str:
    return path.rpartition("/")[2]


def natural(name: str) -> str:
    """A sort key under which 9 comes before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


def ancestry(path: str) -> Iterator[str]:
    """The path and each directory above it: to look up in a set, and not scan it."""
    while path:
        yield path
        path = path.rpartition("/")[0]
