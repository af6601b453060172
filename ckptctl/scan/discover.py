"""Find the runs at or under a path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl import records, text
from ckptctl.containers import signatures
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import File
from ckptctl.records import DIRECTORY, journal
from ckptctl.scan import archived, suspects, unread
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.suspects import Owner
from ckptctl.storage import Listing, Storage, Tree, is_denied

BEFORE_A_FRESH_START = "Look before you start afresh. If these are not saves, pass --exclude."


class Found(NamedTuple):
    site: RunLocation
    tree: Tree  # the listings made on the way, so that none is made twice


class Unreadable(NamedTuple):
    path: str
    error: StorageError


class _Place(NamedTuple):
    path: str
    owner: Owner = "user"
    in_run: bool = False  # what is unread here is reported with that run
    scratch: bool = False  # a trainer's files, and no run


class Finder:
    def __init__(
        self, storage: Storage, path: str, options: Options, exclude: Sequence[str] = ()
    ) -> None:
        self.storage, self.path, self.options = storage, path, options
        self.exclusion = Exclusion(exclude, path)
        self.links: dict[str, str] = {}  # every symbolic link met
        self.with_records: list[str] = []  # the directories met that have any, run or not
        self.not_chosen: list[RunLocation] = []  # the runs to which `one` preferred another
        self.choice_note = ""  # why `one` took the newest of a job's launches
        self._unwanted: set[str] = set()  # formats met, and left out by --formats
        self._search = unread.Search(storage, path, self.exclusion, in_run=False)
        self._tree, self._kind = Tree(storage), storage.kind(path)
        if options.resume_only and not options.formats:
            # A job waits. These formats are preferred anyway, so packages' need not be found.
            self._look_at_top(replace(options, packages=False))
            if any(s.basis == "files" and s.format in known.FIRST_READ for s in self.at_top):
                return
        self._look_at_top(options)

    def _look_at_top(self, options: Options) -> None:
        self.options = options
        self._named = named = self._resolve()
        self.at_top = archived.detect(self._tree, self.path, options) if named is None else named

    def _resolve(self) -> list[RunLocation] | None:
        """The runs that the path names by itself. None for a directory that must be searched."""
        kind = self._kind
        if kind is None:
            raise InputError(
                f"{self.path} does not exist. Check the spelling and the mount; "
                "for a job that has yet to start, create it first."
            )
        if kind == "file":
            file = self.storage.stat(self.path)
            if file is None:
                raise InputError(
                    f"{self.path} is not a regular file. Name a run or its state file."
                )
            head = self.storage.read(self.path, 0, signatures.HEAD_BYTES)
            save = suspects.is_save(text.name(self.path)) or signatures.may_hold_tensors(head)
            if save and not signatures.is_text(head):
                if site := registry.detect_save(self._tree, self.path, self.options):
                    return [site]
                self._search.unread[self.path] = file
                return []
        # A link with another name can still lead into a larger run.
        spellings = [self.path, *([self.storage.real(self.path)] if kind == "dir" else [])]
        for path in dict.fromkeys(spellings):
            site = registry.detect_named(self._tree, path, kind == "file", self.options)
            if site and (path == self.path or site.top != path):
                return [site]
        return None

    def walk(self) -> Iterator[Found | Unreadable]:
        """Parents first, in name order. Only one run's listings are held at a time."""
        if self._named is not None:
            yield from (Found(site, self._tree) for site in self._named)
            return
        top = self.storage.real(self.path)
        seen: set[str] = set()
        # Links wait until last, so that a run with two names goes by its real one.
        pending, linked = [_Place(self.path)], list[_Place]()
        while pending or linked:
            place = pending.pop() if pending else linked.pop(0)
            path, real = place.path, self.storage.real(place.path)
            if real in seen or (real != top and f"{top}/".startswith(f"{real.rstrip('/')}/")):
                continue
            seen.add(real)
            tree = self._tree if path == self.path else Tree(self.storage)
            try:
                listing = tree.list(path)
                sites = self._detect(tree, place)
                members = {name for site in sites for name in site.members}
                place = place._replace(
                    owner=suspects.owner_within(place.owner, listing.files),
                    in_run=place.in_run or bool(sites),
                )
                below = self._below(tree, listing, place, members)
                if not place.in_run:
                    self._look(tree, listing, place.owner)
            except StorageError as error:
                if not (is_denied(error) and self._may_stay_closed(tree, place)):
                    yield Unreadable(path, error)
                continue
            if DIRECTORY in listing.dirs:
                self.with_records.append(path)
            for site in sites:
                yield Found(site, tree)
            seen.update(self.storage.real(f"{path}/{name}") for name in members)
            self.links.update(tree.links())
            pending += [p for p in reversed(below) if text.name(p.path) not in listing.links]
            linked += [p for p in below if text.name(p.path) in listing.links]
        for item in self._search.result().unreachable:
            yield Unreadable(item.path, item.error)

    def _may_stay_closed(self, tree: Tree, place: _Place) -> bool:
        if self._search.was_pruned(place.path):
            return True
        harmless = suspects.holds_saves(text.name(place.path), place.owner) is False
        return harmless and place.path != self.path and not tree.has(place.path)

    def _detect(self, tree: Tree, place: _Place) -> list[RunLocation]:
        if place.path == self.path:
            return self.at_top
        return [] if place.scratch else archived.detect(tree, place.path, self.options)

    def _below(self, tree: Tree, listing: Listing, at: _Place, members: set[str]) -> list[_Place]:
        places = (
            _Place(
                f"{listing.path.rstrip('/')}/{name}",
                suspects.owner_below(at.owner, name),
                at.in_run,
                at.scratch or registry.is_scratch(tree, listing, name),
            )
            for name in self._search.below(listing)
            if name not in members
        )
        return [place for place in places if not (place.scratch and place.in_run)]

    def _look(self, tree: Tree, listing: Listing, owner: Owner) -> None:
        self._search.files(listing, listing.files, owner)
        self._search.dangling(listing, listing.dangling, owner)
        for name in unread.SNAPSHOTS:  # a file system keeps only directories there; a job, files
            if name in listing.dirs and not self.exclusion.matches(f"{listing.path}/{name}"):
                try:
                    inner = tree.list(f"{listing.path}/{name}")
                except StorageError as error:
                    if not is_denied(error):
                        raise
                else:
                    self._search.files(inner, inner.files, owner)
        if DIRECTORY in listing.dirs:  # the trash can outlive a run's last save
            trash = f"{listing.path}/{DIRECTORY}/{journal.TRASH}"
            for inner in tree.walk(trash, pass_closed=True):
                change = inner.path.removeprefix(f"{trash}/").partition("/")[0]
                unfinished = change.partition("-")[2] == journal.FRESH_START.name
                if not unfinished and not self.exclusion.covers(inner.path):
                    self._search.files(inner, inner.files, owner)

    @property
    def unread(self) -> tuple[File, ...]:
        """The files that the walk met outside any run, and that may be saves."""
        return self._search.result().unread

    def one(self, for_all: str = "") -> Found:
        """The run that the path is, or the only one that it holds.

        `for_all` is the option by which the command takes several.
        """
        found = [Found(site, self._tree) for site in self.at_top if self._is_wanted(site)]
        loose = not self.options.formats and all(_may_be_folder(item.site) for item in found)
        if not found or (loose and self._named is None):
            inside: list[Found] = []
            for item in self.walk():
                if isinstance(item, Unreadable):
                    if not found:
                        raise item.error
                elif self._is_wanted(item.site) and item.site not in self.at_top:
                    inside.append(item if not inside else item._replace(tree=self._tree))
            found += [i for i in inside if not found or i.site.format in known.FIRST_READ]
        if not found and self._unwanted:
            formats = ", ".join(sorted(self._unwanted))
            raise InputError(f"{self.path} holds only runs of {formats}. Correct --formats.")
        if not found:
            raise self.nothing()
        # What the first release answered stays the answer, whatever is read beside it now.
        first_read = [item for item in found if item.site.format in known.FIRST_READ]
        first_read = [item for item in first_read if not item.site.newly_found]
        if len(first_read) == 1 and not self.options.formats:
            self.not_chosen = [item.site for item in found if item is not first_read[0]]
            found = first_read
        if found[1:] and self.options.resume_only and len({i.site.format for i in found}) == 1:
            format, sites = registry.get(found[0].site.format), [item.site for item in found]
            launch, self.choice_note = format.newest_launch(self._tree, sites, self.options)
            found = [Found(launch, self._tree)] if launch else found
        if len(found) > 1:
            names = text.some([f"{item.site.path} ({item.site.format})" for item in found], 10)
            other = f" For all of them, add {for_all}." if for_all else ""
            other += f" {self.choice_note}".rstrip()
            if len({item.site.path for item in found}) < len(found):
                other += " Of the runs in one directory, --formats chooses one."
            raise InputError(
                f"{self.path} holds {len(found)} runs; name one of them: {names}.{other}"
            )
        require_whole(found[0].site)
        return found[0]

    def _is_wanted(self, site: RunLocation) -> bool:
        formats = self.options.formats
        if formats and formats.isdisjoint((site.format, known.ALL)):
            self._unwanted.add(site.format)
        return site.format not in self._unwanted

    def had_checkpoints(self, path: str) -> bool:
        return records.read(self.storage, path).show_checkpoints()

    def nothing(self) -> NothingSaved | NoUsableCheckpoint:
        return nothing_in([self])


def _may_be_folder(site: RunLocation) -> bool:
    """Loose files, or saves a level further down, do not show that no other run is inside."""
    loose = site.format == known.LOOSE or bool(known.named(site.format).suffixes)
    return loose or any("/" in name for name in site.members[:1])


def nothing_in(finders: Sequence[Finder]) -> NothingSaved | NoUsableCheckpoint:
    """The error for walks that found no run. Only proof allows a fresh start."""
    lines, foreign = [], False
    for finder in finders:
        trashed = [file for file in finder.unread if f"/{DIRECTORY}/{journal.TRASH}/" in file.path]
        if others := {*finder.unread}.difference(trashed):
            foreign = True
            lines.append(
                f"{finder.path} holds no run that ckptctl reads, but there is data in another "
                f"format: {unread.describe(others, finder.path)}."
            )
        if trashed:
            root = text.quote(trashed[0].path.partition(f"/{DIRECTORY}/")[0])
            lines.append(
                f"{finder.path} has no checkpoint, but ckptctl's trash holds "
                f"{unread.describe(trashed, finder.path)}. To bring saves back: ckptctl undo {root}"
            )
        elif where := archived.taken_from(finder.storage, finder.path):
            lines.append(where)
        elif root := next(filter(finder.had_checkpoints, finder.with_records), ""):
            lines.append(all_gone(root))
    if not lines:
        return NothingSaved(f"Nothing has been saved in {text.some([f.path for f in finders])}.")
    files = unread.sizes(file for finder in finders for file in finder.unread)
    return NoUsableCheckpoint(" ".join(lines + [BEFORE_A_FRESH_START] * foreign), unread=files)


def all_gone(root: str) -> str:
    return (
        f"{root} has no checkpoint, but its records show earlier checkpoints (see ckptctl log "
        f"{text.quote(root)}). Put them back, or move the directory away to start afresh."
    )


def require_whole(site: RunLocation) -> None:
    if site.part_of:
        raise InputError(
            f"{site.path} is only a part of the run {site.part_of}. "
            "Name that run: its parts resume and are pruned together."
        )


def again(storage: Storage, site: RunLocation, options: Options) -> Found:
    """The same run as storage has it now: it may have gained a rank or a save."""
    tree = Tree(storage)
    if site.state_file is None and site.part_of is None:
        fresh = archived.detect(tree, site.path, options)
        site = next((other for other in fresh if other.format == site.format), site)
    return Found(site, tree)
