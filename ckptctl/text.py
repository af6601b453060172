"""Numbers, ranges and untrusted names as words for messages."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

# Control characters, line separators, bidirectional overrides, undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def ranges(numbers: Iterable[int]) -> str:
    """`0, 3-7`"""
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return some([str(a) if a == b else f"{a}-{b}" for a, b in spans], 6)


def writers(ranks: Iterable[int | None]) -> str:
    """`the shared series and ranks 3-7`"""
    given = set(ranks)
    numbers = [rank for rank in given if rank is not None]
    parts = ["the shared series"] if None in given else []
    if numbers:
        parts.append(f"rank{'s' if len(numbers) > 1 else ''} {ranges(numbers)}")
    return " and ".join(parts)


def steps(values: Iterable[int | None]) -> str:
    """`step 500`, `steps 500, 1000` or `40 steps from 500 to 20000`"""
    known = list(dict.fromkeys(step for step in values if step is not None))
    if not known:
        return "a save with no step"
    if len(known) > 4:
        return f"{len(known):,} steps from {min(known)} to {max(known)}"
    return f"step{'s' if len(known) > 1 else ''} {some(known)}"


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
