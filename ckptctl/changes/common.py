"""What every change needs: its record, and honest exit codes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ckptctl.analysis import divergence, timeline
from ckptctl.changes import obstacles
from ckptctl.changes.trashed import Trash
from ckptctl.containers.reading import CHUNK
from ckptctl.errors import StorageError, Unfinished
from ckptctl.model import Edit, File, Save
from ckptctl.records import events, journal
from ckptctl.records.author import Author
from ckptctl.records.journal import Change, Entry
from ckptctl.records.lock import Lock
from ckptctl.scan.load import Scan
from ckptctl.storage import Storage, Tree
from ckptctl.storage.base import archived, parts_below


@dataclass(frozen=True)
class LockedRun:
    storage: Storage
    scan: Scan
    lock: Lock
    author: Author
    progress: Callable[[int], None]
    freed: Mapping[str, int] = field(default_factory=dict)  # by each save and leftover that goes

    @property
    def root(self) -> str:
        return self.scan.run.path

    def relative(self, path: str) -> str:
        return path.removeprefix(f"{self.root}/")

    def entry(self, save: Save, moved: bool = False, target: Save | None = None) -> Entry:
        marker = self.relative(save.files[0].path) if moved and save.files else None
        pointed = (self.relative(target.path), target.mtime) if target else (None, None)
        path = self.relative(save.path)
        return Entry(path, save.step, save.timestamp, save.mtime, marker, *pointed)

    def open_change(self, kind: journal.Kind) -> Change:
        """The record of the same change if a kill left it open, so that one undo covers both."""
        for last in self.scan.changes[-1:]:
            if (last.kind, last.stage) == (kind, "started") and self._can_go_on(last):
                return last
        name = events.new_name(self.storage, self.root, kind.name)
        return Change(name, kind, "started", self.author.time, self.scan.run.format)

    def _can_go_on(self, change: Change) -> bool:
        """Not if the trainer has saved since, or a name in its trash is needed a second time."""
        if change.kind.sets_resume_point and obstacles.saved_since(self.scan, change):
            return False
        return not any(Trash(self.storage, self.root, change).clashes())

    def signed(self, change: Change, sizes: Mapping[str, int]) -> Change:
        """Add who is at work on it, and the bytes of each thing that is to go."""
        merged = dict(change.sizes or {})
        for path, size in sizes.items():  # after a kill, only its remains are there to measure
            merged[self.relative(path)] = max(size, merged.get(self.relative(path), 0))
        # A cron job that fails every hour must not make the record grow for ever.
        earlier = [one for one in change.authors[1:] if one[1:] != self.author[1:]]
        return replace(change, authors=(*change.authors[:1], *earlier, self.author), sizes=merged)

    def record(self, change: Change) -> None:
        self.lock.confirm()
        journal.write(self.storage, self.root, change)

    def with_edits(self, change: Change, edits: Iterable[Edit]) -> Change:
        """Each file keeps the content that it had before the change first began."""
        merged = {edit.path: edit for edit in change.edits}
        for edit in edits:
            path = self.relative(edit.path)
            earlier = merged.get(path)
            untouched = earlier is None or edit.before != earlier.after
            before = edit.before if earlier is None or untouched else earlier.before
            merged[path] = Edit(path, before, edit.after)
        return replace(change, edits=tuple(merged.values()))

    def with_saves(self, change: Change, entries: Iterable[Entry]) -> Change:
        """Add saves, and when their checkpoints were made, which `drift` will need later."""
        merged = {entry.path: entry for entry in change.saves}
        for entry in entries:
            old = merged.get(entry.path)
            # The first sight of a save is the fullest: later only its remains may be there.
            if old is None or (entry.mtime or 0) > (old.mtime or 0):
                merged[entry.path] = entry
        run = self.scan.run
        moments = [
            moment
            for position, moment in timeline.moments(run).items()
            if any(self.relative(save.path) in merged for save in run.checkpoints[position].saves)
        ]
        moments = list(dict.fromkeys([*change.moments, *moments]))
        change = replace(change, saves=tuple(merged.values()), moments=tuple(moments))
        # The NaN saves may be among them, and what stays because of those must go on staying.
        diverged = tuple(dict.fromkeys([*change.diverged, *divergence.unresolved(run)]))
        return self._with_places(replace(change, diverged=diverged), merged)

    def _with_places(self, change: Change, entries: Mapping[str, Entry]) -> Change:
        """What the names in the trash will not show: whose a file is, a save's series and kind."""
        run, owners, phases = self.scan.run, dict(change.owners), dict(change.phases)
        opt_in = {*change.opt_in}
        for checkpoint in run.checkpoints if change.kind.can_be_undone else ():
            for save in checkpoint.saves:
                if (path := self.relative(save.path)) not in entries:
                    continue
                opt_in.update(filter(None, [save.opt_in]))
                names = (self.relative(file.path) for file in save.files)
                owners |= {name: path for name in names if not name.startswith(path)}
                phases |= {path: checkpoint.phase} if run.side_by_side else {}
        return replace(change, owners=owners, phases=phases, opt_in=tuple(sorted(opt_in)))


@contextmanager
def begun(what: str, root: str, otherwise: str = "") -> Iterator[None]:
    """From here on, a failure leaves the change unfinished rather than undone."""
    try:
        yield
    except StorageError as error:
        message = f"The {what} of {root} did not finish: run it again. {error} {otherwise}"
        raise Unfinished(message.strip()) from error
    except MemoryError:
        raise Unfinished(f"The {what} of {root} ran out of memory: run it again.") from None
    except KeyboardInterrupt:
        raise Unfinished(f"The {what} of {root} was interrupted: run it again.") from None


def content(storage: Storage, root: str, name: str) -> bytes | None:
    """Of a state file that a record names."""
    parts_below(root, path := f"{root}/{name}")
    return storage.read(path) if storage.stat(path) else None


def contents(storage: Storage, path: str) -> tuple[list[File], list[str], list[str]]:
    """The files, symbolic links and directories (deepest first) at and under `path`."""
    tree = Tree(storage)
    tree.preload(path)
    files, links, directories = list[File](), list[str](), list[str]()
    for listing in tree.walk(path, pass_closed=True):
        files += [listing.files[name] for name in listing.files if name not in listing.links]
        links += [f"{listing.path}/{name}" for name in listing.links]
        directories.append(listing.path)
    return files, links, directories[::-1]


def is_copy_of(storage: Storage, copy: File, original: File) -> bool:
    """By every byte, since the original may have rotted."""
    spans = ((at, at + CHUNK) for at in range(0, copy.size, CHUNK))
    return copy.size == original.size and all(
        storage.read(copy.path, *span) == storage.read(original.path, *span) for span in spans
    )


def require_movable(storage: Storage, paths: Sequence[str]) -> None:
    """Refuse before a change begins: it could never finish."""
    for path, cold in zip(paths, storage.each(storage.is_archived, paths), strict=True):
        if cold:
            raise StorageError(f"{archived(path)} Nothing was changed.")


def remove_directories(job: LockedRun, directories: Sequence[str]) -> None:
    for directory in directories:
        # Another user's directory stays, with whatever is in it.
        if all(map(job.storage.may_change, (directory.rpartition("/")[0], directory))):
            job.storage.remove_directory(job.root, directory)
