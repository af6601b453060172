"""What may be a save and is not read: files of other formats, and paths that lead nowhere."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import signatures
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Depth, File, Run
from ckptctl.records import DIRECTORY
from ckptctl.scan import suspects
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.suspects import Owner
from ckptctl.storage import Listing, Missing, Storage, Tree, is_denied

NOT_SEARCHED = {DIRECTORY, ".git", ".snapshot", ".snapshots", ".zfs", "lost+found"}
UNREAD_HINT = "Such files are never resumed from or deleted. If they are not saves, pass --exclude."
UNREACHABLE_HINT = "Check the mount and the permissions. If it holds no save, pass --exclude."
_SAMPLE = 4  # of small files whose names differ only in digits, this many from each end are opened
_QUICK_DIRECTORIES = 100


class Unread(NamedTuple):
    """A file that may be a save, in no format that is read."""

    path: str
    bytes: int


class Unreachable(NamedTuple):
    """A dangling link, or a path closed to this user, that could hold saves."""

    path: str
    cause: str
    named_like_saves: bool

    @property
    def error(self) -> StorageError:
        return StorageError(f"{self.message} {UNREACHABLE_HINT}")

    @property
    def message(self) -> str:
        return f"{self.path} could hold saves, and {self.cause}."


class PassedOver(NamedTuple):
    unread: tuple[File, ...] = ()
    unreachable: tuple[Unreachable, ...] = ()
    lost: tuple[tuple[str, str], ...] = ()  # links such as `best`, each with its absent target


def sizes(files: Iterable[File]) -> tuple[Unread, ...]:
    return tuple(sorted({Unread(file.path, file.size) for file in files}))


def describe(files: Collection[File], top: str = "") -> str:
    """`3 files (1.2 GB) that may be saves, such as last.ckpt`: the newest is named."""
    newest = max(files, key=lambda file: (file.mtime, file.size, file.path))
    name = newest.path.removeprefix(f"{top}/") if top else newest.path
    size = text.size(sum(file.size for file in files))
    if len(files) == 1:
        return f"{name} ({size}), which may be a save"
    return f"{len(files):,} files ({size}) that may be saves, such as {name}"


class Search:
    """Collects from the directories at or under `top`."""

    def __init__(self, storage: Storage, top: str, exclusion: Exclusion, in_run: bool) -> None:
        self.storage, self.exclusion, self.in_run = storage, exclusion, in_run
        self.real_top = storage.real(top).rstrip("/")
        self.unread: dict[str, File] = {}
        self.unreachable: dict[str, Unreachable] = {}
        self.lost: dict[str, str] = {}

    def is_met(self, target: str) -> bool:
        """Whether a link leads to something that the search meets under its own name."""
        below = target.removeprefix(self.real_top)
        return below != target and below[:1] in ("", "/") and "/." not in below

    def files(self, listing: Listing, names: Iterable[str], owner: Owner) -> None:
        base = listing.path.rstrip("/")
        unsure: dict[str, list[File]] = {}
        for name in names:
            by_name, path = suspects.is_save(name, owner), f"{base}/{name}"
            if by_name is False or self.exclusion.matches(path):
                continue
            if name in listing.links and self.is_met(listing.links[name]):
                continue
            try:
                file = listing.files[name]
            except Missing:
                continue
            except StorageError as error:
                self.closed(path, owner, error)
                continue
            if by_name or file.size >= suspects.LARGE:
                self.unread[path] = file
            elif file.size:
                unsure.setdefault(re.sub(r"\d+", "0", name), []).append(file)
        groups = [sorted(group) for group in unsure.values()]
        for group, found in zip(groups, self.storage.each(self._any_save, groups), strict=True):
            if found:
                self.unread.update((file.path, file) for file in group)

    def _any_save(self, files: list[File]) -> bool:
        for file in dict.fromkeys(files[:_SAMPLE] + files[-_SAMPLE:]):
            try:
                head = self.storage.read(file.path, 0, signatures.HEAD_BYTES)
            except Missing:
                continue
            except StorageError:
                return True  # not knowing is no proof
            if signatures.may_hold_tensors(head):
                return True
        return False

    def dangling(self, listing: Listing, owner: Owner) -> None:
        for name in listing.dangling:
            path, target = f"{listing.path.rstrip('/')}/{name}", listing.links[name]
            holds = suspects.holds_saves(name, owner)
            if holds is None and suspects.holds_saves(text.name(target)) is False:
                holds = False
            if holds is False or self.exclusion.matches(path) or self.storage.kind(path):
                continue
            # A link such as `best` outlives its save, or a move of the run. No mount is missing.
            alias, beside = suspects.is_alias(name), text.name(target) in listing.dirs
            is_loop = target == f"{self.storage.real(listing.path)}/{name}"
            if alias and beside:
                continue
            if self.is_met(target) and (alias or is_loop):
                if self.in_run and not is_loop:
                    self.lost[path] = target
                if not self.in_run and (holds or suspects.is_save(text.name(target))):
                    self.unread[path] = File(path, 0, 0.0, "")
            else:
                cause = f"is a link to {target}, which is not there"
                self.unreachable[path] = Unreachable(path, cause, bool(holds) and not alias)

    def closed(self, path: str, owner: Owner, error: StorageError) -> None:
        if not is_denied(error):
            raise error
        holds = suspects.holds_saves(text.name(path), owner)
        if holds is not False:
            self.unreachable[path] = Unreachable(path, "you may not read it", bool(holds))

    def below(self, listing: Listing) -> Iterator[str]:
        for name in sorted(listing.dirs):
            path = f"{listing.path.rstrip('/')}/{name}"
            if name not in NOT_SEARCHED and not self.exclusion.matches(path):
                yield name

    def result(self) -> PassedOver:
        return PassedOver(
            tuple(sorted(self.unread.values())),
            tuple(sorted(self.unreachable.values())),
            tuple(sorted(self.lost.items())),
        )


class _Place(NamedTuple):
    path: str
    owner: Owner
    may_be_run: bool  # the search for runs goes here, so a run found here is reported by itself


def in_run(
    tree: Tree,
    site: RunLocation,
    run: Run,
    options: Options,
    exclusion: Exclusion,
    quick: bool = False,
    partial: bool = False,
) -> PassedOver:
    """What lies in a run's directory and belongs to none of its saves.

    A `quick` search, for a job that waits to start, is bounded. It takes runs inside for unread.
    With `partial`, the run shows only its newest saves, and the others are not listed.
    """
    storage = tree.storage
    taken = {save.path for checkpoint in run.checkpoints for save in checkpoint.saves}
    taken |= {leftover.path for leftover in run.leftovers}
    if site.path in taken:  # one save was named
        return PassedOver()
    others = [o for o in registry.detect(tree, site.path, options) if o.format != site.format]
    taken |= {f"{site.path}/{name}" for other in others for name in other.members}
    formats = [registry.get(own.format) for own in (site, *others)]
    members = {f"{site.path}/{name}" for name in site.members}
    if partial:
        known = [at for at, name in enumerate(site.members) if f"{site.path}/{name}" in taken]
        skipped = site.members[: known[0]] if known else site.members
        taken |= {f"{site.path}/{name}" for name in skipped}
    search, seen = Search(storage, site.path, exclusion, in_run=True), set[str]()

    places, room = deque([_Place(site.path, "user", True)]), _QUICK_DIRECTORIES
    while places:
        path, owner, may_be_run = places.popleft()
        own = path == site.path or path in members
        if quick and not own and (room := room - 1) < 0:
            continue
        try:
            listing = tree.list(path)
            owner = suspects.owner_within(owner, listing.files)
            if may_be_run and not own and registry.detect(tree, path, options):
                continue
            names: Iterable[str] = listing.files
            for fmt in formats if own else ():
                names = fmt.not_own(names)
            search.files(listing, (n for n in names if f"{path}/{n}" not in taken), owner)
            if options.depth > Depth.state:
                search.dangling(listing, owner)
        except StorageError as error:
            search.closed(path, owner, error)
            continue
        for name in search.below(listing):
            inner, target = f"{path}/{name}", listing.links.get(name)
            if inner in taken or (quick and suspects.is_dataset(name)):
                continue
            if target and inner not in members:
                above = f"{search.real_top}/".startswith(f"{target.rstrip('/')}/")
                if above or target in seen or search.is_met(target):
                    continue
                seen.add(target)
            nested = may_be_run and not quick and inner not in members
            nested = nested and not registry.is_scratch(tree, listing, name)
            places.append(_Place(inner, suspects.owner_below(owner, name), nested))

    if search.unread:  # a save that is no bundle may have files under any name
        for file in (f for c in run.checkpoints for save in c.saves for f in save.files):
            search.unread.pop(file.path, None)
    return search.result()
