"""Count every file under some paths once, for one run or directory and as one kind."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ckptctl import text
from ckptctl.analysis.usage import AGES, KINDS, RunUsage, Saving, Share, Space, summed
from ckptctl.errors import StorageError
from ckptctl.formats import known
from ckptctl.formats.base import RunLocation
from ckptctl.model import STRIPPED
from ckptctl.records import DIRECTORY, journal
from ckptctl.scan import footprint
from ckptctl.scan.discover import Finder
from ckptctl.scan.load import Scan
from ckptctl.scan.unread import PassedOver
from ckptctl.session import Failure, Session
from ckptctl.storage import Storage
from ckptctl.storage.sizes import Entry, Inode, Sizes, owner, user_name

_LIMITS = [*AGES.values()]
_TRASH = f"/{DIRECTORY}/{journal.TRASH}/"
_POINTERS = {trainer.name: trainer.pointers for trainer in known.TRAINERS}


@dataclass(eq=False)
class Holder:
    """A run, or a directory that is in none."""

    path: str
    storage: Storage
    site: RunLocation | None = None
    counted: bool = True  # false: --where leaves it out
    scan: Scan | None = None  # only while its files are counted
    cells: Counter[tuple[str, int | None, int]] = field(default_factory=Counter)  # kind, uid, age
    written: float | None = None
    partial: bool = False  # something under it could not be listed
    shared: int = 0
    role_of: Callable[[str], str | None] | None = None  # by a file's name, in place of a scan
    checkpoints: int | None = None
    duplicate_of: str | None = None
    frees: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def kinds(self) -> Counter[str]:
        kinds = Counter[str]()
        for (kind, _, _), size in self.cells.items():
            kinds[kind] += size
        return kinds


@dataclass
class _Linked:
    holder: Holder
    cell: tuple[str, int | None, int]
    size: int
    names: int = 1


@dataclass
class _Place:
    path: str
    holder: Holder | None  # of the files that no run claims
    around: tuple[Holder, ...]  # the runs that it is in


def _of_rest(rest: PassedOver) -> Iterator[tuple[str, str]]:
    for model in rest.models:
        yield from ((file.path, "weights") for file in model.weights)
        yield from ((file.path, "side") for file in model.side)
    yield from ((file.path, "unread") for file in rest.unknown)


def _kinds(scan: Scan) -> Iterator[tuple[str, str]]:
    """Each file that a run accounts for, with its kind. The last word stands."""
    run, rest = scan.run, scan.passed_over
    yield from _of_rest(rest)
    yield from ((file.path, "weights") for file in rest.final_model)
    yield from ((path, "side") for path in run.state_files)
    yield from ((file.path, "leftover") for item in run.leftovers for file in item.files)
    for save in (save for c in run.checkpoints for save in c.saves if not save.outside):
        for file in save.also_checked:
            yield file.path, "mixed"
        kind = "leftover" if save.presence == "pruned" else "" if save.roles else "mixed"
        for n, file in enumerate(save.files):
            yield file.path, kind or save.roles[n]


def _shares(parts: Mapping[str | None, Counter[str]]) -> tuple[Share, ...]:
    shares = (Share(name, summed([kinds])) for name, kinds in parts.items())
    return tuple(sorted((s for s in shares if s.bytes), key=lambda s: (-s.bytes, s.name or "")))


class Tally:
    """Only the files of the runs around the directory at hand are in memory."""

    def __init__(self, session: Session, read: Callable[[Holder], Scan | None]) -> None:
        self._session, self._read, self._now = session, read, session.now()
        self.runs: list[Holder] = []  # those that count
        self.outside: list[Holder] = []
        self.files = 0
        self.linked_outside = 0
        self._claims: dict[str, tuple[str, Holder | None]] = {}
        self._linked: dict[Inode, _Linked] = {}
        self._models: dict[str, str] = {}  # outside runs, each with its kind
        self._all = True

    def count(self, finder: Finder, runs: Sequence[Holder], outside: bool) -> Iterator[Holder]:
        """Yields each run, with its scan, once everything under it has been seen."""
        top, self._all = finder.path, outside
        self.runs += [run for run in runs if run.counted]
        rest = finder.passed_over
        self._claims = {path: (kind, None) for path, kind in _of_rest(rest)}
        self._models |= {model.path: model.kind for model in rest.models if not model.may_be_save}
        at: dict[str, list[Holder]] = {}
        for run in runs:  # a state file or a rank can be named, whose run starts further up
            at.setdefault(run.path if run.path.startswith(top) else top, []).append(run)
        parents = (path.rpartition("/")[0] for path in self._models)
        above = {path for start in (*at, *parents) for path in text.ancestry(start)}
        try:
            sizes = Sizes(finder.storage, top)
        except StorageError as error:
            self._session.failures.append(Failure.of(top, error))
            return
        pending: list[_Place | Holder] = [_Place(top, None, ())]
        while pending:
            place = pending.pop()
            if isinstance(place, Holder):
                yield place
                place.scan = None
                continue
            path, here = place.path, at.get(place.path, [])
            around = (*place.around, *here)
            pending += here
            for run in here:
                run.scan = self._read(run)
                if run.scan:
                    self._claims.update((file, (kind, run)) for file, kind in _kinds(run.scan))
            holder = here[0] if here else place.holder or self._directory(finder.storage, path)
            base = path.rpartition("/")[0] if sizes.is_file else path.rstrip("/")
            try:
                files, inner = ([*sizes.file()], []) if sizes.is_file else sizes.directory(path)
            except StorageError as error:
                self._session.failures.append(Failure.of(path, error))
                for run in around:
                    run.partial = True
                continue
            if finder.exclusion:
                files = [f for f in files if not finder.exclusion.matches(f"{base}/{f[0]}")]
                inner = [name for name in inner if not finder.exclusion.matches(f"{base}/{name}")]
            self._add(base, files, holder, around)
            # Outside the runs, each of the highest directories that hold none gets its own row.
            below = holder if around or (path != top and path not in above) else None
            pending += [_Place(f"{base}/{name}", below, around) for name in reversed(inner)]

    def _directory(self, storage: Storage, path: str) -> Holder:
        self.outside.append(Holder(path, storage, counted=self._all))
        return self.outside[-1]

    def _add(self, base: str, files: list[Entry], holder: Holder, around: Iterable[Holder]) -> None:
        times = [entry[2] for entry in files if entry[1] or not entry[0].startswith(STRIPPED)]
        if times and not footprint.is_ours(base):
            newest = max(times)
            for run in around:
                run.written = newest if run.written is None else max(run.written, newest)
        trash, claims, now = _TRASH in f"{base}/", self._claims, self._now
        pointers = _POINTERS.get(holder.site.format, ()) if holder.site else ()
        role_of = None if footprint.is_ours(base) else holder.role_of
        for name, size, time, uid, inode in files:
            if role_of:
                kind, claimant = role_of(name) or "other", None
            else:
                kind, claimant = claims.pop(f"{base}/{name}", ("other", None))
            whose = claimant or holder
            if not whose.counted:
                continue
            if trash:
                kind = "trash"
            elif kind == "other" and any(fnmatchcase(name, pattern) for pattern in pointers):
                kind = "side"
            cell = kind, uid, bisect_right(_LIMITS, now - time)
            if inode is None:
                whose.cells[cell] += size
                self.files += 1
            else:
                self._link(inode, _Linked(whose, cell, size))

    def _link(self, inode: Inode, new: _Linked) -> None:
        """A file with several names is a save's before it is trash or clutter; else the first's."""
        old = self._linked.setdefault(inode._replace(links=0), new)
        if old is new:
            self.files += 1
            new.holder.cells[new.cell] += new.size
            self.linked_outside += new.size
            return
        old.names += 1
        if old.names == inode.links:
            self.linked_outside -= old.size
        loser = new.holder
        if KINDS.index(new.cell[0]) < KINDS.index("trash") <= KINDS.index(old.cell[0]):
            old.holder.cells[old.cell] -= old.size
            new.holder.cells[new.cell] += old.size
            loser, old.holder, old.cell = old.holder, new.holder, new.cell
        if loser is not old.holder:
            loser.shared += old.size

    def idle(self, run: Holder) -> float | None:
        return None if run.partial else footprint.idle(run.storage, run.written, self._now)

    def space(self, finders: Sequence[Finder], savings: Sequence[Saving], by_rules: bool) -> Space:
        runs = [
            RunUsage(
                path=run.path,
                format=run.site.format,
                owner=owner(run.storage, run.path),
                kinds=summed([run.kinds]),
                idle_seconds=self.idle(run),
                checkpoints=run.checkpoints,
                shared_bytes=run.shared,
                duplicate_of=run.duplicate_of,
                frees=run.frees,
            )
            for run in self.runs
            if run.site
        ]
        owners: dict[str | None, Counter[str]] = {}
        ages = [Counter[str]() for _ in AGES]
        for holder in (*self.runs, *self.outside):
            for (kind, uid, age), size in holder.cells.items():
                owners.setdefault(user_name(uid), Counter())[kind] += size
                ages[age][kind] += size
        only = finders[0] if len(finders) == 1 else None
        return Space(
            paths=tuple(finder.path for finder in finders),
            files=self.files,
            runs=tuple(sorted(runs, key=lambda run: (-run.bytes, run.path))),
            outside=_shares({holder.path: holder.kinds for holder in self.outside}),
            models=self._models,
            owners=_shares(owners),
            ages=tuple(Share(name, summed([own])) for name, own in zip(AGES, ages, strict=True)),
            savings=tuple(savings),
            by_rules=by_rules,
            linked_outside_bytes=self.linked_outside,
            free_bytes=only.storage.free_bytes(only.path) if only else None,
        )
