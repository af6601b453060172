"""Tags are free-form: which directories are saves, of which step, and which form a series."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from ckptctl.containers.reading import Damage
from ckptctl.errors import StorageError
from ckptctl.formats.stepdirs.draft import Steps
from ckptctl.formats.stepdirs.engine import names, record
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.storage import Archived, Listing, Tree, is_denied

UNKNOWN = -1  # in place of a step that cannot be read
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_CHOSEN = re.compile(r"best|last|final", re.IGNORECASE)
_NO_SERIES = re.compile(r"(?<![a-z])(fold|seed|rank|shard|trial|run|layer)s?[-_=]?[0-9]", re.I)
# Other numbered tags may each be a result: `stage2`, `task3`, `v4`.
_COUNTER = r"(step|iter|iteration|epoch|ckpt|checkpoint|(?<![a-z])(ep?|it))s?"
_PROGRESS = re.compile(rf"{_COUNTER}[-_=.]?0|0[-_]?(step|iter|epoch)|^0$", re.I)
# Each has a series of its own, whose last save is its result.
_STAGE = re.compile(r"(?<![a-z])(?:stage|phase|task|version|v)[-_=]?([0-9]+)", re.I)


def default(listing: Listing) -> list[tuple[int, str]]:
    found = (names.DEFAULT_TAG.fullmatch(name) for name in listing.dirs)
    return sorted((int(match[1]), match[0]) for match in found if match)


def holds_state(tree: Tree, path: str) -> bool:
    return any(map(names.role, tree.list(path).files))


def free_form(tree: Tree, path: str) -> list[str]:
    """In the order of their numbers. A link to a save beside it is only another name for that."""
    listing = tree.list(path)
    if not (
        default(listing) or any(name in listing.files for name in (names.POINTER, *names.SCRIPTS))
    ):
        return []

    def is_tag(name: str) -> bool:
        if names.DEFAULT_TAG.fullmatch(name) or name.startswith(".") or alias(tree, path, name):
            return False
        try:
            return holds_state(tree, f"{path}/{name}")
        except StorageError as error:
            if is_denied(error):  # the search around the run reports it
                return False
            raise

    dirs = sorted(listing.dirs, key=_natural)
    return [name for name, tag in zip(dirs, tree.storage.each(is_tag, dirs), strict=True) if tag]


def alias(tree: Tree, path: str, name: str) -> str | None:
    """The directory beside it that this link leads to."""
    listing = tree.list(path)
    parent, _, target = listing.links.get(name, "").rpartition("/")
    return target if target in listing.dirs and parent == tree.storage.real(path) else None


def steps(tree: Tree, path: str) -> Steps:
    """Oldest first. One with no step follows the tag before it in its family, or else all."""
    placed = [((step, 0), step, name) for step, name in default(tree.list(path))]
    families: dict[str, list[str]] = {}
    for name in free_form(tree, path):
        families.setdefault(family(name), []).append(name)
    for members in families.values():
        found = _steps_of(tree, path, members)
        before = -1 if any(step is not None for step in found) else 1 << 63
        for name, step in zip(members, found, strict=True):
            before = before if step is None else step
            placed.append(((before, step is None), UNKNOWN if step is None else step, name))
    return [(step, name) for _, step, name in sorted(placed, key=lambda item: item[0])]


def family(name: str) -> str:
    return _NUMBER.sub("0", name)


def _natural(name: str) -> tuple[str, list[float], str]:
    return family(name), [float(number) for number in _NUMBER.findall(name)], name


def recorded(tree: Tree, path: str) -> int | None:
    files = tree.list(path).files
    for _, name in sorted(names.Tag(files).models.items())[:2]:
        with suppress(Damage, Archived):
            return record.read(tree.storage, files[name]).step
    return None


def _steps_of(tree: Tree, path: str, members: Sequence[str]) -> list[int | None]:
    """Where the oldest and the newest that can be read are named by their step, so are all."""
    read: dict[str, int | None] = {}

    def end(order: Sequence[str]) -> Iterator[tuple[str, int]]:
        for name in order:
            if name not in read:
                read[name] = recorded(tree, f"{path}/{name}")
            if (step := read[name]) is not None:
                yield name, step
                return

    ends = [*end(members), *end(members[::-1])]
    numbers = {name: _NUMBER.findall(name) for name in members}
    for at in range(len(numbers[members[0]]) if ends else 0):
        named = {n: int(d) for n in members if (d := numbers[n][at]).isdecimal() and len(d) < 19}
        if len(named) == len(members) and all(named[name] == step for name, step in ends):
            return [named[name] for name in members]
    rest = [name for name in members if name not in read]
    found = tree.storage.each(lambda name: recorded(tree, f"{path}/{name}"), rest)
    read.update(zip(rest, found, strict=True))
    return [read[name] for name in members]


def keep_those_of_no_series(folders: Sequence[Folder], pointer: str | None) -> None:
    """A job's regular saves are named alike. Any other name was chosen for a reason."""
    families: dict[tuple[str, ...], list[Folder]] = {}
    for folder in sorted(folders, key=lambda folder: _natural(folder.name)):
        if not names.DEFAULT_TAG.fullmatch(folder.name):
            key = family(folder.name), *_STAGE.findall(folder.name)
            families.setdefault(key, []).append(folder)
    for (stem, *_), members in families.items():
        order = [folder.step for folder in members if folder.step is not None]
        rising = all(a < b for a, b in pairwise(order))
        regular = rising and any(folder.path == pointer for folder in members)
        counts = _PROGRESS.search(stem) or all(map(_named_by_step, members))
        for folder in members:
            if _CHOSEN.search(stem) or "0" not in stem or _NO_SERIES.search(stem):
                folder.keep("its tag is not that of a regular save")
            elif folder.step is None:
                folder.keep("its step cannot be read", guess=True)
            elif not regular and folder.path != pointer:
                folder.keep("its tag is not one of the job's current series", guess=True)
            elif not counts and folder.path != pointer:
                folder.keep("its tag does not count steps or epochs", guess=True)


def _named_by_step(folder: Folder) -> bool:
    return folder.step is None or str(folder.step) in (
        number.lstrip("0") or "0" for number in _NUMBER.findall(folder.name)
    )
