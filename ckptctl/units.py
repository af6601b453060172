"""Durations and sizes as users type them. Zero is never what they meant."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, timedelta

from ckptctl.errors import InputError

_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
# No months or years, whose length varies; few digits, since pendulum wraps large ones to zero.
_ISO = re.compile(r"P(\d{1,6}W)?(\d{1,6}D)?(T(\d{1,6}H)?(\d{1,6}M)?(\d{1,8}S)?)?", re.ASCII)


def seconds(value: str | timedelta, what: str) -> float:
    """`90m`, `1d12h`, `7 days` or `PT6H`."""
    total = value.total_seconds() if isinstance(value, timedelta) else _seconds(str(value).strip())
    if total <= 0:
        raise InputError(
            f"{what}: cannot read {value!r} as a duration above zero. "
            "Give a number and a unit (s, m, h, d, w), such as 90m, 6h or 7d."
        )
    return total


def _seconds(given: str) -> float:
    if _ISO.fullmatch(given):
        import pendulum

        try:
            parsed = pendulum.parse(given)
        except ValueError:
            return 0
        return parsed.total_seconds() if isinstance(parsed, timedelta) else 0
    term = rf"({_NUMBER}) ?([a-zA-Z]+) ?"
    if not re.fullmatch(f"(?:{term})+", given, re.ASCII):
        return 0
    # A capital M is months to some people and minutes to others.
    terms = [(n, unit if unit == "M" else unit.lower()) for n, unit in re.findall(term, given)]
    if any(unit not in _SECONDS for _, unit in terms):
        return 0
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def moment(value: str | timedelta | date, now: float, what: str) -> float:
    """A duration before now, or an ISO date or time, which is in UTC unless it names a zone."""
    if isinstance(value, timedelta):
        return now - seconds(value, what)
    given = str(value).strip()
    if ago := _seconds(given.removesuffix(" ago")):
        return now - ago
    try:
        then = datetime.fromisoformat(given.removesuffix(" UTC"))  # as `log` prints it
    except ValueError:
        raise InputError(
            f"{what}: cannot read {value!r} as a duration or a date. "
            "Give one such as 12h, 7d, 2025-03-01 or 2025-03-01T08:00+01:00."
        ) from None
    return then.replace(tzinfo=then.tzinfo or UTC).timestamp()


def size(value: str | int, what: str) -> int:
    """`500GB` is decimal and `2TiB` binary. A bare letter is binary, as in `du`."""
    match = re.fullmatch(rf"({_NUMBER}) ?(?:([kmgtp])(ib|i|b|)|b)?", str(value).strip().lower())
    total = 0
    if match:
        base = 1000 if match[3] == "b" else 1024
        total = int(float(match[1]) * base ** ("kmgtp".index(match[2]) + 1 if match[2] else 0))
    if total <= 0:
        raise InputError(f"{what}: cannot read {value!r} as a size above zero, such as 500GB.")
    return total
