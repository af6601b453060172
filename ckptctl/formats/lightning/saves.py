"""Which entries of a directory are Lightning's saves, and what each one is by itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.formats import known
from ckptctl.formats.lightning import names, records
from ckptctl.formats.lightning.records import Callback, Reading, Record
from ckptctl.formats.singles.draft import FileSave
from ckptctl.model import Checkpoint, File, Problem
from ckptctl.storage import Listing, Missing, Tree, is_denied

SHARDED = "a sharded Lightning save"
_SHARDED_NOTES = "meta.pt"  # all but the shards, as the FSDP strategy saves it
_DEEPSPEED_TAG = "checkpoint"
_SAMPLE = 8  # files that are read to tell whether a directory is Lightning's
_MOST_SLASHES = 4


@dataclass(eq=False)
class Ckpt(FileSave):
    relative: str = ""  # to the run, as a callback names it
    record: Record | None = None
    written: float = 0.0  # the time by which Lightning picks among `last` files
    own: bool = False  # the trainer gave it this name, and not the user
    as_last: int | None = None  # K, if it is `last-vK.ckpt` or that link's target. `last.ckpt`: 0
    earlier_time: float | None = None  # of the file before it, if that has the same step

    @property
    def time(self) -> float | None:
        """When the job saved it, and not when a repair copied it."""
        return self.earlier_time if names.is_copy(self.relative) else super().time

    def checkpoint(self, damage: bool = True) -> Checkpoint:
        log_step = self.record.log_step if self.record else None
        made = replace(super().checkpoint(damage), log_step=log_step)
        if names.is_copy(self.relative):
            return replace(made, saves=(made.saves[0]._replace(by_repair=True),))
        return made

    @property
    def callbacks(self) -> Mapping[str, Callback]:
        return self.record.callbacks if self.record else {}

    @property
    def place(self) -> tuple[int, int]:
        """The step stands still in a job with no optimizer."""
        return self.step or 0, (not self.step and self.record and self.record.epoch) or 0

    def callbacks_here(self, run: str) -> list[Callback]:
        """Those whose `dirpath` was this directory, which may have moved. In doubt, none."""

        def likeness(dirpath: str) -> int:
            pairs = zip(dirpath.split("/")[::-1], run.split("/")[::-1], strict=False)
            return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

        ranked = sorted({c.dirpath for c in self.callbacks.values()}, key=likeness, reverse=True)
        if not self.own or (ranked[1:] and likeness(ranked[0]) == likeness(ranked[1])):
            return []
        return [callback for callback in self.callbacks.values() if callback.dirpath == ranked[0]]


def files(tree: Tree, path: str) -> dict[str, Listing]:
    """Each name that may be a save, relative to the run, with the listing that holds it."""
    top = tree.list(path)
    found = {name: top for name in top.files if _is_candidate(name)}
    below = [f"{path}/{n}" for n in top.dirs if names.ends_at_slash(n) and n not in top.links]
    for _ in range(_MOST_SLASHES):
        listings, below = tree.storage.each(tree.list_if_open, below), []
        for listing in listings:
            own = (n for n in listing.files if _is_candidate(n) and names.follows_slash(n))
            found |= {f"{listing.path}/{name}"[len(path) + 1 :]: listing for name in own}
            deeper = (n for n in listing.dirs if names.follows_slash(n) and n not in listing.links)
            below += [f"{listing.path}/{n}" for n in deeper if not n.endswith(names.SUFFIX)]
    return found


def _is_candidate(name: str) -> bool:
    return name.endswith(names.SUFFIX) and not name.startswith(".")


def directories(tree: Tree, path: str) -> list[str]:
    """The saves of the FSDP and DeepSpeed strategies. Others name directories `.ckpt` too."""

    def is_save(name: str) -> bool:
        inside = tree.list_if_open(f"{path}/{name}")
        pointed = any(n in inside.files for n in known.named("deepspeed").pointers)
        tagged = _DEEPSPEED_TAG in inside.dirs
        if _SHARDED_NOTES in inside.files or (tagged and pointed):
            return True
        empty = tree.has(inside.path) and not (inside.files or inside.dirs)
        return names.is_typical(name) and (tagged or empty or known.named("dcp").shows_in(inside))

    found = sorted(filter(_is_candidate, tree.list(path).dirs))
    return [n for n, yes in zip(found, tree.storage.each(is_save, found), strict=True) if yes]


def file_of(name: str, listing: Listing) -> File:
    return listing.files[text.name(name)]


def basis(tree: Tree, found: Mapping[str, Listing]) -> Literal["files", "names"] | None:
    """What shows that these files are Lightning's, if anything does."""
    ranked = sorted(found, key=lambda name: (names.is_typical(name), name), reverse=True)
    begun = False
    for name in ranked[:_SAMPLE]:
        try:
            file = file_of(name, found[name])
            reading = records.glance(tree.storage, file)
            if reading.begins_well and not reading.marked:
                reading = records.read(tree, file, name)
        except StorageError as error:
            if not (is_denied(error) or isinstance(error, Missing)):
                raise
            continue
        if reading.marked:
            return "files"
        torn = reading.damage or reading.unjudged or not file.size
        begun |= bool(torn) and names.is_default(name)
    return "names" if begun else None


def from_files(
    tree: Tree, path: str, found: Mapping[str, Listing], given: Mapping[str, Reading] = {}
) -> Iterator[Ckpt]:
    """A link to another of them is only a second name, and no save. What is `given` is not read."""
    real = tree.storage.real(path)

    def is_second(name: str) -> bool:
        if target := found[name].links.get(text.name(name)):
            return target != f"{real}/{name}" and target.removeprefix(f"{real}/") in found
        return name.endswith(names.EMA) and name[: -len(names.EMA)] + names.SUFFIX in found

    def read(name: str) -> Reading:
        return given.get(name) or records.read(tree, file_of(name, found[name]), name)

    wanted = sorted(name for name in found if not is_second(name))
    readings = dict(zip(wanted, tree.storage.each(read, wanted), strict=True))
    shapes = {names.shape(name) for name, reading in readings.items() if reading.marked}
    recorded = _recorded([r.record for r in readings.values() if r.record])
    for name, reading in readings.items():
        likely = names.is_typical(name) or name in recorded or names.shape(name) in shapes
        if reading.marked or (likely and (reading.damage or reading.unjudged)):
            save = _file_save(name, found[name], reading)
            save.own = name in recorded or names.is_default(name) or names.is_copy(name)
            yield save


def _recorded(found: Iterable[Record]) -> set[str | None]:
    named: set[str | None] = set()
    for callback in (callback for record in found for callback in record.callbacks.values()):
        named.update(callback.top, (callback.best, callback.last))
    return named


def _file_save(name: str, listing: Listing, reading: Reading) -> Ckpt:
    base, file, record = text.name(name), file_of(name, listing), reading.record
    step = names.step(name) if reading.step is None else reading.step
    save = Ckpt(file.path, step, relative=name, record=record, written=file.mtime)
    save.unjudged = reading.unjudged
    save.weights_only = save.no_optimizer = bool(record and not record.resumable)
    save.add(listing, base, "weights" if save.weights_only else "mixed")
    if (ema := base.removesuffix(names.SUFFIX) + names.EMA) in listing.files:
        save.add(listing, ema)
    if base.endswith(names.EMA):
        save.barred = "it is the EMA copy of a save that is gone"
    _mind_marker(save, listing, base)
    if reading.damage:
        save.problem = save.problem or Problem(text.printable(f"{name} {reading.damage}"))
        save.weights_harmed = True
        if file.size and not reading.begins_well:  # a Git LFS pointer, say
            save.keep("it does not begin as a save does, so it may be something else", guess=True)
    return save


def _mind_marker(save: Ckpt, listing: Listing, name: str) -> None:
    if (marker := names.unfinished_marker(name)) in listing.files:
        save.files[listing.files[marker]] = "side"  # the last to go
        save.fail(text.printable(f"{marker} marks {name} as unfinished"), unfinished=True)


def from_directories(tree: Tree, path: str, found: Sequence[str]) -> Sequence[Ckpt]:
    top, real = tree.list(path), tree.storage.real(path)

    def read(name: str) -> Ckpt:
        listings = [*tree.walk(f"{path}/{name}", pass_closed=True)]
        inside = [listing.files[n] for listing in listings for n in sorted(listing.files)]
        notes = listings[0].files.get(_SHARDED_NOTES)
        recorded = records.read(tree, notes, name).step if notes else None
        step = names.step(name) if recorded is None else recorded
        save = Ckpt(f"{path}/{name}", step, relative=name, unjudged=SHARDED)
        save.own = True
        save.written = max((file.mtime for file in inside), default=0.0)
        save.files = dict.fromkeys(inside, "mixed")
        save.directories = tuple(listing.path for listing in reversed(listings))
        if not inside:
            save.fail(f"{save.name} is empty", unfinished=True)
        if names.unfinished_marker(name) in top.files:
            save.fail(f"{save.name} is marked as unfinished", unfinished=True)
        return save

    seconds = {n for n, target in top.links.items() if target.removeprefix(f"{real}/") in found}
    return tree.storage.each(read, [name for name in found if name not in seconds])
