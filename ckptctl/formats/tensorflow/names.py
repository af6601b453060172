"""What TensorFlow's file names, and its users' rank names, say."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from ckptctl.model import Role

STATE = "checkpoint"

_SHARD = re.compile(r"data-(\d{5})-of-(\d{5})", re.ASCII)
_RANK = re.compile(r"(?:rank|(?<![a-z])(?:worker|task))[-_]?(\d{1,5})\Z", re.IGNORECASE | re.ASCII)
_TEMPORARY = re.compile(
    r"(?:\.tmp[0-9a-f]{32}|\.tempstate\d+|\.part-\d{5}-of-\d{5}\.(?:index|data-\d{5}-of-\d{5}))\Z"
)
_STAGING = re.compile(r"_temp(?:_[0-9a-f]{32})?\Z")
_STAGED = re.compile(r"part-\d{5}(?:-of-\d{5})?\.(?:index|data-\d{5}-of-\d{5})(?:\.tempstate\d+)?")
_THROWAWAY = re.compile(r"workertemp_\d+")
V1_SHARDED = re.compile(r"(.*)-\?{5}-of-(\d{5})", re.DOTALL | re.ASCII)


@lru_cache(maxsize=4096)
def shard(suffix: str) -> tuple[int, int] | None:
    """(2, 3) for `data-00002-of-00003`."""
    match = _SHARD.fullmatch(suffix)
    return (int(match[1]), int(match[2])) if match else None


def is_temporary(name: str) -> bool:
    return (".t" in name or ".part-" in name) and bool(_TEMPORARY.search(name))


def is_staging(name: str, contents: Collection[str]) -> bool:
    """Whether a directory is one that a save was being written in, and not a user's."""
    if not may_be_staging(name):
        return False
    return all(map(_STAGED.fullmatch, contents)) if contents else bool(re.search(r"\d_temp", name))


def may_be_staging(name: str) -> bool:
    return bool(_STAGING.search(name))


def is_throwaway(name: str) -> bool:
    return bool(_THROWAWAY.fullmatch(name))


def bundles(names: Iterable[str]) -> dict[str, list[str]]:
    """Each prefix with the suffixes that it has on disk."""
    found: dict[str, list[str]] = {}
    for name in names:
        prefix, dot, suffix = name.rpartition(".")
        if dot and (suffix == "index" or suffix == "meta" or shard(suffix)):
            if ".part-" in prefix and is_temporary(name):
                continue
            found.setdefault(prefix, []).append(suffix)
    return found


def not_own(names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if not name.endswith((".index", ".meta", "-of-00001"))
        and not (name == STATE or shard(name.rpartition(".")[2]))
    ]


def role(name: str) -> Role | None:
    if name.endswith((".index", ".meta", "-of-00001")) or shard(name.rpartition(".")[2]):
        return "mixed"
    return "side" if name == STATE else None


def is_numbered(prefix: str) -> bool:
    return prefix[-1:].isdigit() and prefix.rstrip("0123456789")[-1:] == "-"


def rank_of(name: str, pattern: re.Pattern[str] | None) -> tuple[str, int] | None:
    """The name less its rank number, and that number."""
    match = (pattern or _RANK).search(name)
    if not match:
        return None
    group = "rank" if "rank" in match.re.groupindex else min(1, match.re.groups)
    digits = match[group] or ""
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 5):
        return None
    return (name[: match.start(group)] + name[match.end(group) :]).lower(), int(digits)


def look_like_ranks(numbers: Collection[int]) -> bool:
    """Rank 0, or consecutive numbers; a few holes are lost ranks, many are a sweep."""
    distinct = set(numbers)
    span = max(distinct) - min(distinct) + 1
    return 0 in distinct or (len(distinct) > 1 and len(distinct) >= 0.8 * span)
