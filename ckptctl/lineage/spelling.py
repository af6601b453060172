"""What the text that an adapter records as its base can be, before any storage is asked."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_SNAPSHOT = re.compile(r"(?:^|/)models--([\w.-]+)/snapshots/[\w.-]+(?:/|$)")
_HUB = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_SAVE = re.compile(r"(?i)(?:checkpoint|ckpt|(?:global_)?step|iter|epoch)[-_=]?([0-9]{1,18})")
# Names that any job may give to a directory, so that two alike prove nothing.
_COMMON = re.compile(
    r"(?i)((final|best|last|latest|merged|base|saved|trained|hf|huggingface|actor|model|export"
    r"|checkpoint|ckpt|out|output|result|run|exp|experiment|weight|trainer|tmp|dir)s?[-_.]?)*\d*"
)


class Spelling(NamedTuple):
    names: tuple[str, ...]  # less any `..` or `~` in front
    exact: str | None  # the path, if it is a full one
    hub: str | None  # the model, if it can be a hub's
    plain: bool  # relative, with no `..` or `~`


def parse(given: str) -> Spelling:
    path = given.replace("\\", "/").removeprefix("file://")
    scheme = url[0] if (url := _URL.match(path)) else ""
    rest = posixpath.normpath(path[len(scheme) :])
    exact = scheme + rest if scheme else f"/{rest.lstrip('/')}" if path[:1] == "/" else None
    names = tuple(name for name in rest.split("/") if name not in ("", ".", "..", "~"))
    if cached := _SNAPSHOT.search(path):
        return Spelling((), None, cached[1].replace("--", "/"), False)
    if scheme == "hf://":
        return Spelling((), None, "/".join(names[:2]), False)
    local = any(map(is_common, names))
    hub = path if _HUB.fullmatch(path) and not local else None
    return Spelling(names, exact, hub, not exact and rest == "/".join(names))


def step(name: str) -> int | None:
    """That of a directory which is named like a save."""
    return int(match[1]) if (match := _SAVE.fullmatch(name)) else None


def is_common(name: str) -> bool:
    return step(name) is not None or bool(_COMMON.fullmatch(name))


def tail(path: str, names: Sequence[str]) -> int:
    """With how many of these names the path ends."""
    return shared_start(path.split("/")[::-1], names[::-1])


def nearness(a: str, b: str) -> int:
    return shared_start(a.split("/"), b.split("/"))


def shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    """How many names or letters agree. Of two paths, how near they lie on the disk."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((n for n, (x, y) in pairs if x != y), min(len(a), len(b)))


def without(path: str, count: int) -> str:
    """The path less its last names."""
    return path.rsplit("/", count)[0]
