"""Which directories are the steps of an Orbax run. Numbered ones are as often seeds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

from ckptctl import text
from ckptctl.containers.reading import Damage
from ckptctl.errors import StorageError
from ckptctl.formats.base import Options
from ckptctl.formats.orbax import names, notes
from ckptctl.formats.orbax.contents import unlisted_items
from ckptctl.formats.orbax.names import COMMIT, MARKER, TEMPORARY
from ckptctl.formats.stepdirs.draft import Steps
from ckptctl.storage import Archived, Listing, Tree

_NUMBERED = re.compile(r"(|.*[^0-9])([0-9]{1,18})", re.DOTALL)
_STEP_WORD = re.compile(
    r"(.*[^a-z])?(steps?|checkpoint|ckpt|chkpt|epoch|iter|iteration|update|episode)[-_=]?"
)
_NO_SERIES = re.compile(
    r"(.*[^a-z])?(seed|fold|split|rank|shard|part|layer|block|stage|expert|member|agent|task|trial"
    r"|run|exp|experiment|job|worker|process|host|replica|version|v)[-_=]?"
)
_DELETED = re.compile(r".*(delete|trash|removed|ttl=).*", re.IGNORECASE)
_DATASET = re.compile(r"(.*[._-])?(data|datasets?)[._-]?[0-9]*")  # too large to list
_DATE = re.compile(r"[0-9]{2}[-_.]?[0-9]{2}[-_.T ]$")
_PADDED = 6  # digits, with a leading zero: nobody spells a seed so
_PROBES = 3  # directories looked into at each end of a series
_MOST_SPELLINGS = 4
_MOST_SUBDIRECTORIES = 20


class Found(NamedTuple):
    prefix: str = ""
    steps: Steps = ()
    temporary: Sequence[str] = ()  # directories of steps that were never renamed into place
    guessed: bool = False  # they may as well be seeds


def _spellings(listing: Listing, options: Options) -> dict[str, list[tuple[int, str]]]:
    """The numbered subdirectories, by what comes before the number."""
    found = defaultdict(list)
    for name in listing.dirs:
        if TEMPORARY.search(name):
            continue
        if options.step_pattern:
            pattern = options.step_pattern
            group = "step" if "step" in pattern.groupindex else min(pattern.groups, 1)
            digits = (match[group] or "") if (match := pattern.search(name)) else ""
            if digits.isdecimal() and len(digits) < 19:
                found[""].append((int(digits), name))
        elif match := _NUMBERED.fullmatch(name):
            found[match[1]].append((int(match[2]), name))
    return {prefix: sorted(steps) for prefix, steps in found.items()}


def _temporaries(listing: Listing) -> Iterator[tuple[str, str]]:
    """Each directory of a step that was being saved, after the prefix of that step."""
    for name in sorted(listing.dirs):
        suffix = None if name in listing.links else TEMPORARY.search(name)
        if suffix and (match := _NUMBERED.fullmatch(name[: suffix.start()])):
            yield match[1], name


def find(tree: Tree, path: str, options: Options) -> Found:
    """The run in this directory. Numbers after different words do not compare, so it has one."""
    listing = tree.list(path)
    if MARKER in listing.files or names.is_tree(listing):  # a save, whose items may be numbered
        return Found()
    found, begun = _spellings(listing, options), defaultdict(list)
    for prefix, name in _temporaries(listing):
        begun["" if options.step_pattern else prefix].append(name)

    def rank(prefix: str) -> tuple[bool, bool, bool, str]:
        return "best" in prefix.lower(), bool(prefix), not _says_step(prefix), prefix

    likely = [prefix for prefix in found if not _NO_SERIES.fullmatch(prefix.lower())]
    for prefix in sorted(likely, key=rank)[:_MOST_SPELLINGS]:
        saves = [name for _, name in found[prefix]]
        # Past these there may be any number of empty directories, or of the user's notes.
        sure = prefix in begun or any(name in listing.dirs for name in (".ckptctl", "metadata"))
        probed = saves[::-1] if sure else [*saves[: -_PROBES - 1 : -1], *saves[:_PROBES]]
        told = bool(options.step_pattern) or _says_step(prefix) or any(map(_is_padded, saves))
        if prefix and not (told or prefix.endswith("_")):  # a manager puts `_` after its prefix
            continue
        kinds = set()
        for name in dict.fromkeys(probed):
            kinds.add(kind := _kind(tree, f"{path}/{name}"))
            if kind == "managed" or (kind and told):
                return Found(prefix, found[prefix], begun.get(prefix, ()))
            if kind == "listed":
                managed = _are_regular(found[prefix]) or _has_root_metadata(tree, listing)
                return Found(prefix, found[prefix], begun.get(prefix, ()), not managed)
        if any(kinds):
            managed = "items" in kinds and (prefix in begun or _has_root_metadata(tree, listing))
            if managed or (saves[1:] and not any(step % 10 for step, _ in found[prefix])):
                return Found(prefix, found[prefix], begun.get(prefix, ()), not managed)
    # A first save that was killed. Beside steps that are not read, it proves nothing.
    for prefix in sorted(begun.keys() - found.keys(), key=rank):
        if not _NO_SERIES.fullmatch(prefix.lower()):
            return Found(prefix, (), begun[prefix])
    return Found()


def _says_step(prefix: str) -> bool:
    return bool(_STEP_WORD.fullmatch(prefix.lower()))


def _is_padded(name: str) -> bool:
    """Not a time of day, which follows a date."""
    prefix = name.rstrip("0123456789")
    digits = name[len(prefix) :]
    return len(digits) >= _PADDED and digits.startswith("0") and not _DATE.search(prefix)


def _are_regular(steps: Steps) -> bool:
    """Round, or evenly far apart. Most are: a job also saves when it is stopped, and at its end."""
    numbers = [step for step, _ in steps if step]
    if 2 * sum(step % 10 == 0 for step in numbers) > len(numbers):
        return True
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(steps)]
    [(usual, times)] = Counter(gaps or [0]).most_common(1)
    if usual < 10 or {*str(usual)} == {"1"} or usual.bit_count() == 1:
        return False  # seeds or sizes: 1, 2, 3 or 111, 222, 333 or 16, 32, 48
    # Steps are counted from 0 or 1, unlike the seeds 123, 456, 789.
    on_beat = sum((step + 1) % usual < 3 for step, _ in steps)
    return min(times, on_beat - 1) > max(len(gaps) // 2, 1)


def _kind(tree: Tree, path: str) -> Literal["managed", "listed", "items", "single"] | None:
    """What wrote a save: a manager, anything that saves items, or a plain Checkpointer.

    Items are `listed` in the save, or in older ones are not. Only a manager chooses the number.
    """
    listing = tree.list_if_open(path)
    if names.is_tree(listing):
        return "single"
    if MARKER in listing.files:
        if not _lists_items(tree, listing):
            return "single"
        return "managed" if "default" in listing.dirs or _is_scored(tree, listing) else "listed"
    if len(listing.dirs) > _MOST_SUBDIRECTORIES:
        return None
    inner = {item: tree.list(f"{path}/{item}") for item in unlisted_items(tree, path)}
    # A numbered one is a step of a run further down.
    trees = {n: at for n, at in inner.items() if names.is_tree(at) and not n[-1:].isdigit()}
    if not trees:
        return None
    if any(MARKER in item.files for item in trees.values()):
        return "single"
    if "default" in trees or _is_scored(tree, listing):
        return "managed"
    return "listed" if COMMIT in listing.files else "items"


def _is_scored(tree: Tree, save: Listing) -> bool:
    there = "metrics" in save.dirs
    return there and "metrics" in tree.list_if_open(f"{save.path}/metrics").files


def _has_root_metadata(tree: Tree, listing: Listing) -> bool:
    if "metadata" not in listing.dirs:
        return False
    files = tree.list_if_open(f"{listing.path}/metadata").files
    return "_ROOT_METADATA" in files or "metadata" in files


def _lists_items(tree: Tree, listing: Listing) -> bool:
    with suppress(Damage, Archived):
        marker = notes.marker(notes.read(tree.storage, listing.files[MARKER]))
        return "" not in (marker.handlers or ())
    return True


def ends_of_others(tree: Tree, path: str, run: Found, options: Options) -> dict[int, str]:
    """The newest save under each other prefix: a job may save an actor and a critic apart."""
    spellings = _spellings(tree.list(path), options)
    ends = (steps[-1] for prefix, steps in spellings.items() if prefix != run.prefix)
    own = {step for step, _ in run.steps}
    return {step: name for step, name in ends if step in own and _kind(tree, f"{path}/{name}")}


def rotated(tree: Tree, path: str, run: Found, options: Options) -> dict[str, list[int]]:
    """The subdirectories into which saves of this run were moved, as `todelete_subdir` does.

    Any other with saves in it is a run of its own, such as that of a second manager.
    """
    listing, found, prefix, steps = tree.list(path), {}, run.prefix, run.steps
    others = {*listing.dirs} - {name for _, name in steps} - {".ckptctl", "metadata"}
    others = {
        n for n in others - {*listing.links} if not (TEMPORARY.search(n) or _DATASET.fullmatch(n))
    }
    origin = None
    for name in sorted(others, key=lambda n: (not _DELETED.match(n), n))[:_MOST_SUBDIRECTORIES]:
        inner = _spellings(tree.list_if_open(f"{path}/{name}"), options).get(prefix, [])
        save = f"{path}/{name}/{inner[-1][1]}" if inner else None
        if save is None or not _kind(tree, save):
            continue
        if not _DELETED.match(name):
            origin = origin or _origin(tree, [f"{path}/{own}" for _, own in steps[-_PROBES:]])
            if origin is None or origin != _origin(tree, [save]):
                continue
        found[name] = [step for step, _ in inner]
    return found


def _origin(tree: Tree, saves: Sequence[str]) -> bytes | None:
    """The directory that the commit file says a save was written to."""
    for save in saves:
        if COMMIT in tree.list_if_open(save).files:
            with suppress(StorageError):
                said = tree.storage.read(f"{save}/{COMMIT}", 0, 4096).strip()
                directory, _, name = said.rpartition(b"/")
                if name == text.name(save).encode(errors="replace"):
                    return directory
    return None
