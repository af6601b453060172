"""Bring the index's samples of a run, or of exported models, up to date."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptctl.containers.arrays import CannotSample
from ckptctl.database.connection import Index
from ckptctl.errors import StorageError
from ckptctl.formats import registry, weight_files
from ckptctl.lineage import evidence
from ckptctl.lineage.weights import overlap, reading, space, stored
from ckptctl.lineage.weights.samples import Sample
from ckptctl.lineage.weights.stored import Entry, Stored
from ckptctl.model import Checkpoint, Run, Save
from ckptctl.scan import load
from ckptctl.scan.load import Scan
from ckptctl.scan.models import Model
from ckptctl.session import Session
from ckptctl.storage import Storage

_BATCH = 256  # samples to a transaction, so that an interrupted scan keeps most of its work


class Skipped(NamedTuple):
    path: str
    reason: str  # follows "cannot be sampled: "


@dataclass
class Sampled:
    read: int = 0
    known: int = 0  # their files have not changed since they were sampled
    skipped: list[Skipped] = field(default_factory=list)
    seen: set[tuple[str, str]] = field(default_factory=set)  # real paths, with their formats


class Source(NamedTuple):
    entry: Entry
    format: str
    saves: Sequence[Save]
    whole: bool = True


def take(storage: Storage, format: str, saves: Sequence[Save]) -> Sample:
    """Of one checkpoint, whose ranks may each hold a part. Raises CannotSample.

    With no format, it is an exported model, or a file of weights.
    """
    if not format and not saves[0].directories:
        return reading.take(storage, weight_files.arrays(storage, saves[0].files))
    if not format:
        return reading.take(storage, weight_files.of_model(storage, storage.list(saves[0].path)))
    reader = registry.get(format)
    first = reader.find_arrays(storage, saves[0])
    if all(array.extent == array.shape for array in first):
        return reading.take(storage, first)
    rest = (array for save in saves[1:] for array in reader.arrays(storage, save) or ())
    return reading.take(storage, [*first, *rest])


def with_weights(checkpoint: Checkpoint) -> list[Save]:
    """Ranks beside a shared series hold only their iterators."""
    saves = [save for save in checkpoint.saves if save.files and not save.outside]
    return [save for save in saves if save.rank is None] or saves


def signature(format: str, saves: Sequence[Save]) -> str:
    """Of the files with the model alone, so that a strip makes nothing be read again."""
    if not format:
        return load.signature(saves[0])
    files = tuple(file for save in saves for file in registry.get(format).model_files(save))
    return load.signature(saves[0]._replace(files=files, also_checked=()))


def of_run(run: Run, root: str) -> Iterator[Source]:
    for checkpoint in run.checkpoints:
        if saves := with_weights(checkpoint):
            first = saves[0]
            series = checkpoint.phase + (f" job {first.job}" if first.job else "")
            name, files = (
                f"{first.path}/".removeprefix(f"{run.path}/")[:-1],
                signature(run.format, saves),
            )
            entry = Entry(None, root, run.format, name, series, first.step, files, "present")
            yield Source(entry, run.format, saves, all(save.weights_whole for save in saves))


def _of_model(model: Model, root: str, format: str = "") -> Source:
    saves = [model.as_save()]
    entry = Entry(None, root, format, "", "", None, signature("", saves), "present")
    return Source(entry, "", saves)


def sample_of(storage: Storage, source: Source) -> Stored | Skipped:
    try:
        sample = take(storage, source.format, source.saves)
    except (CannotSample, StorageError) as error:
        return Skipped(source.saves[0].path, str(error).rstrip("."))
    return Stored(source.entry._replace(digest=stored.digest(sample)), sample)


def _superseded(index: Index, old: Sequence[Entry], new: Sequence[Stored]) -> list[Entry]:
    """Those of the old that the new do not follow on from: the job went back, or is another."""
    names = {entry.path for entry, _ in new}
    found = {entry.id: entry for entry in old if entry.path in names}
    for series in {entry.series for entry, _ in new if entry.step is not None}:
        own = (one for one in new if one.entry.series == series and one.entry.step is not None)
        first = min(own, key=lambda one: one.entry.step or 0)
        earlier = [entry for entry in old if entry.series == series and entry.step is not None]
        gone = [entry for entry in earlier if entry.status == "gone"]
        # With none of its saves left, a step that comes again or strange weights show a new job.
        behind = [entry for entry in gone if (entry.step or 0) >= (first.entry.step or 0)]
        if gone and len(gone) == len(earlier):
            last = stored.samples(index, [max(gone, key=lambda entry: entry.step or 0).id])
            if behind or not all(space.related(first.sample, one.sample) for one in last):
                behind = gone
        found |= {entry.id: entry for entry in behind}
    generation = max((entry.id or 0 for entry in found.values()), default=0)
    return [entry._replace(status="replaced", generation=generation) for entry in found.values()]


def _moved_here(index: Index, storage: Storage, new: Sequence[Stored]) -> bool:
    """A run that was moved takes its samples along, those of its pruned saves too."""
    for entry, _ in (*new[:1], *new[-1:]):
        for other in stored.namesakes(index, entry):
            if evidence.is_missing(storage, entry.run, other):
                stored.move(index, other, entry.run, entry.format)
                return True
    return False


def same_weights(index: Index, old: Entry, new: Stored) -> bool:
    """A save that was cast in place is still what its children came from."""
    if new.entry.digest == old.digest:
        return True
    shared = (overlap.between(new.sample, one.sample) for one in stored.samples(index, [old.id]))
    return any(one.same and one.cast for one in shared)


def _store(
    index: Index,
    storage: Storage,
    sources: Sequence[Source],
    new: Sequence[Stored],
    owner: tuple[str, str],
) -> None:
    before = stored.entries(index, *owner)
    if not before and _moved_here(index, storage, new):
        before = stored.entries(index, *owner)
    there = {source.entry.path: source.entry for source in sources}
    fresh = {one.entry.path: one for one in new}
    now, touched = {}, []
    for entry in before:
        current, status = there.get(entry.path), "gone"
        if entry.path in fresh and same_weights(index, entry, fresh[entry.path]):
            touched.append(fresh.pop(entry.path).entry._replace(id=entry.id))
            status = "present"
        elif current and current.signature == entry.signature:
            status = "present"
        now[entry.id] = entry._replace(status=status)
        if current and status == "present":
            now[entry.id] = now[entry.id]._replace(series=current.series, step=current.step)
    now |= {entry.id: entry for entry in _superseded(index, [*now.values()], [*fresh.values()])}
    changed = [now[entry.id] for entry in before if now[entry.id] != entry]
    if changed or fresh or touched:
        stored.write(index, changed, fresh.values(), touched)


def _update(
    index: Index,
    storage: Storage,
    owner: tuple[str, str],
    sources: Sequence[Source],
    result: Sampled,
) -> None:
    known = {(entry.path, entry.signature) for entry in stored.entries(index, *owner)}
    unknown = [s for s in sources if (s.entry.path, s.entry.signature) not in known]
    result.seen.add(owner)
    result.known += len(sources) - len(unknown)
    blanks, wanted = stored.blanks(index, owner[0]) if unknown else set(), []
    for source in unknown:
        if not source.whole:
            result.skipped.append(Skipped(source.saves[0].path, "its weights are not whole"))
        elif (source.entry.path, source.entry.signature) in blanks:
            result.skipped.append(Skipped(source.saves[0].path, reading.NOTHING_TRAINED))
        else:
            wanted.append(source)
    # Files that were only touched look replaced until they are read, so those go in one batch.
    size = max(len(wanted), 1) if known else _BATCH
    for start in range(0, max(len(wanted), 1), size):
        batch = wanted[start : start + size]
        outcomes = storage.each(lambda source: sample_of(storage, source), batch)
        new = [one for one in outcomes if isinstance(one, Stored)]
        failed = [
            (s, one) for s, one in zip(batch, outcomes, strict=True) if isinstance(one, Skipped)
        ]
        result.skipped += [one for _, one in failed]
        result.read += len(new)
        _store(index, storage, sources, new, owner)
        if blank := [s.entry for s, one in failed if one.reason == reading.NOTHING_TRAINED]:
            stored.add_blanks(index, blank)


def update(
    session: Session,
    storage: Storage,
    scan: Scan | None,
    models: Iterable[Model],
    result: Sampled | None = None,
) -> Sampled:
    """Sample a run's checkpoints and these models, and add to `result`. A repeat reads nothing."""
    result = result or Sampled()
    owners: dict[tuple[str, str], list[Source]] = {}
    own = (storage.real(scan.run.path), scan.run.format) if scan else ("", "")
    if scan and not scan.site.part_of:
        owners[own] = [*of_run(scan.run, own[0])]
    for model in models:
        root = storage.real(model.path)
        owner = own if root == own[0] else (root, "")
        sources = owners.setdefault(owner, [])
        if all(source.entry.path for source in sources):  # else the run is this one save
            sources.append(_of_model(model, *owner))
    for owner, sources in owners.items():
        session.try_index(_update, storage, owner, sources, result)
    return result


def note_the_gone(
    index: Index, storage: Storage, top: str, seen: Collection[tuple[str, str]]
) -> None:
    """Of the runs and models under a directory that has been searched. Their samples stay."""
    top = f"{storage.real(top).rstrip('/')}/"
    for run, format in stored.present(index):
        if (
            f"{run}/".startswith(top)
            and (run, format) not in seen
            and evidence.is_missing(storage, top, run)
        ):
            gone = [entry._replace(status="gone") for entry in stored.entries(index, run, format)]
            stored.write(index, gone, ())
