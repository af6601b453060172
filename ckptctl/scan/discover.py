"""Find the runs at or under a path."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl import records, text
from ckptctl.containers import signatures
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint, StorageError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import File
from ckptctl.records import DIRECTORY, journal
from ckptctl.scan import archived, choice, suspects, unread
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.lookahead import Lookahead
from ckptctl.scan.suspects import Owner
from ckptctl.scan.unread import PassedOver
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
    tree: Tree | None = None  # one that has its listing already
    parent: Tree | None = None  # one that may have it, if it was listed ahead


class Finder:
    def __init__(
        self,
        storage: Storage,
        path: str,
        options: Options,
        exclude: Sequence[str] = (),
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.storage, self.path, self._warn = storage, path, warn
        self.exclusion = Exclusion(exclude, path)
        self._unwanted: set[str] = set()  # formats met, and left out by --formats
        self._tree, self._kind = Tree(storage), storage.kind(path)
        # A job waits, and packages are slow to find: `one` asks for them if they could matter.
        quick = options.resume_only and not options.formats
        self._start(replace(options, packages=False) if quick else options)

    def _start(self, options: Options) -> None:
        self.options = options
        self.links: dict[str, str] = {}  # every symbolic link met
        self.with_records: list[str] = []  # the directories met that have any, run or not
        self._search = unread.Search(self.storage, self.path, self.exclusion, in_run=False)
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
        """Parents first, in name order. Few listings are held at a time."""
        if self._named is not None:
            yield from (Found(site, self._tree) for site in self._named)
            return
        top = self.storage.real(self.path)
        seen: set[str] = set()
        # Links wait until last, so that a run with two names goes by its real one.
        pending, linked = [_Place(self.path, tree=self._tree)], list[_Place]()
        ahead = Lookahead(self.storage, self.options.resume_only)
        if not self.at_top:
            ahead.expect(self._tree, self.path)
        while pending or linked:
            place = pending.pop() if pending else linked.pop(0)
            path, real = place.path, self.storage.real(place.path)
            if real in seen or (real != top and f"{top}/".startswith(f"{real.rstrip('/')}/")):
                continue
            seen.add(real)
            following = (p.path for p in reversed(pending) if not p.parent)
            tree = place.tree or ahead.tree(path, place.parent, following)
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
            for name in members:
                plain = name not in listing.links and "/" not in name
                seen.add(f"{real}/{name}" if plain else self.storage.real(f"{path}/{name}"))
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
                path := f"{listing.path.rstrip('/')}/{name}",
                "save" if self._is_described(name) else suspects.owner_below(at.owner, name),
                at.in_run,
                at.scratch or registry.is_scratch(tree, listing, name),
                tree if self.options.resume_only and tree.has(path) else None,
                None if tree.age is None else tree,
            )
            for name in self._search.below(listing)
            if name not in members
        )
        return [place for place in places if not (place.scratch and place.in_run)]

    def _is_described(self, name: str) -> bool:
        """A mistake in the description of its files is no proof that nothing was saved."""
        return any(layout.step(name) is not None for layout in registry.layouts(self.options))

    def _look(self, tree: Tree, listing: Listing, owner: Owner) -> None:
        self._search.files(listing, listing.files, owner)
        pointers = (layout.pointer for layout in registry.layouts(self.options))
        self._search.files(listing, (p for p in pointers if p and p in listing.files), "save")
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

    @property
    def passed_over(self) -> PassedOver:
        """What the walk met outside any run, with the exported models."""
        return self._search.result()

    def one(self, for_all: str = "") -> Found:
        """The run that the path is, or the only one that it holds.

        `for_all` is the option by which the command takes several.
        """
        at_top, inside = self._candidates()
        sure = any(choice.was_read(s) and s.basis == "files" for s in (*at_top, *inside))
        if not (sure or self.options.packages) and registry.has_packages():
            self._start(replace(self.options, packages=True))
            at_top, inside = self._candidates()
        if not (at_top or inside):
            if self._unwanted:
                formats = ", ".join(sorted(self._unwanted))
                raise InputError(f"{self.path} holds only runs of {formats}. Correct --formats.")
            raise self.nothing()
        site, note = choice.one(self._tree, self.path, at_top, [*inside], self.options, for_all)
        require_whole(site)
        if note and self._warn:
            self._warn(note)
        return Found(site, inside.get(site, self._tree))

    def _candidates(self) -> tuple[list[RunLocation], dict[RunLocation, Tree]]:
        """The runs at the top, and those inside unless the top settles the choice."""
        at_top, options = [*filter(self._is_wanted, self.at_top)], self.options
        inside: dict[RunLocation, Tree] = {}
        if any(options.formats or choice.is_sure(site, options) for site in at_top):
            return at_top, inside
        for item in self.walk():
            if isinstance(item, Unreadable):
                if not at_top:  # otherwise that run reports it
                    raise item.error
            elif self._is_wanted(item.site) and item.site not in self.at_top:
                inside[item.site] = self._tree if inside else item.tree
        return at_top, inside

    def _is_wanted(self, site: RunLocation) -> bool:
        formats = self.options.formats
        if formats and formats.isdisjoint((site.format, known.ALL)):
            self._unwanted.add(site.format)
        return site.format not in self._unwanted

    def had_checkpoints(self, path: str) -> bool:
        return records.read(self.storage, path).show_checkpoints()

    def nothing(self) -> NothingSaved | NoUsableCheckpoint:
        return nothing_in([self])


def nothing_in(finders: Sequence[Finder]) -> NothingSaved | NoUsableCheckpoint:
    """The error for walks that found no run. Only proof allows a fresh start."""
    lines, foreign = [], False
    for finder in finders:
        trashed = [file for file in finder.unread if f"/{DIRECTORY}/{journal.TRASH}/" in file.path]
        rest = finder.passed_over
        if rest.models and not rest.unknown:
            foreign, names = True, text.some([model.path for model in rest.models], 3)
            lines.append(
                f"{finder.path} holds no run that ckptctl reads, only "
                f"{text.count(len(rest.models), 'exported model')}, which a job may have started "
                f"from or ended with: {names}. See: ckptctl lineage show {text.quote(finder.path)}."
            )
        elif others := sorted({*finder.unread}.difference(trashed)):
            foreign = True
            lines.append(
                f"{finder.path} holds no run that ckptctl reads, but there is data in another "
                f"format: {unread.describe(others, finder.path)}."
            )
            if layouts := [layout.name for layout in finder.options.layouts]:
                lines.append(f"No save there has the marker or the model of {text.some(layouts)}.")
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
