"""What the repairs made since a `prune --trash` mean for the saves that an undo brings back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from heapq import merge, nlargest
from posixpath import dirname

from ckptctl.changes.trashed import Trash
from ckptctl.model import File, Save
from ckptctl.records import cuts
from ckptctl.records.journal import Change, Entry
from ckptctl.scan.cuts import Recorded
from ckptctl.scan.load import Scan
from ckptctl.storage import Storage

_SAMPLED = 3  # files of each save

Present = Callable[[], dict[str, Save]]  # the run's saves by relative path, read only if needed


def later_repairs(scan: Scan, change: Change) -> list[Change]:
    return [c for c in scan.changes[scan.changes.index(change) + 1 :] if c.kind.sets_resume_point]


def may_concern(repair: Change, change: Change, entry: Entry) -> bool:
    """Not if the change took this save from another of a run's series side by side."""
    phase = change.phases.get(entry.path)
    return phase is None or not repair.phases or phase in repair.phases.values()


def _order(entry: Entry) -> float:
    return entry.mtime or 0


def _fork(scan: Scan, repair: Change) -> int:
    """The last step that the branch which it returned to shares with the one that it left."""
    lifts = set(repair.lifts)
    before = scan.changes[: scan.changes.index(repair)] if lifts else []
    cutters = (c for c in before if any(e.target and e.path in lifts for e in c.saves))
    return min((c.resume_step or 0 for c in cutters), default=0)


def _cut(repair: Change, fork: int, entry: Entry, present: dict[str, Save]) -> Entry | None:
    """The entry that the repair would have made for this save, had it been in the run."""
    targets = {p: s.mtime for p, s in present.items() if s.step == repair.resume_step}
    targets |= {e.target: e.target_mtime for e in repair.saves if e.target}
    if not targets:
        return None
    target = max(targets, key=lambda path: dirname(path) == dirname(entry.path))
    save = present.get(target)
    step = save.step if save else repair.resume_step  # the first release did not record it
    later = (entry.step or 0) > (step or 0)
    if save and save.timestamp and entry.timestamp:  # steps begin again with each phase
        later = entry.timestamp > save.timestamp
    elif repair.lifts and (entry.step or 0) > fork:
        # It went back to an older branch, and gave up what was saved meanwhile.
        later = later or (entry.mtime or 0) > (targets[target] or 0)
    cut = entry._replace(marker=None, target=target, target_mtime=targets[target])
    return cut if later else None


def _is_copy(storage: Storage, trash: Trash, entry: Entry, cut: Recorded) -> bool:
    """Whether the trashed save is the one that was cut off, though its file time is another."""
    if entry.timestamp is not None and cut.entry.timestamp is not None:
        return entry.timestamp == cut.entry.timestamp
    if cut.sample is None:
        return True
    if cuts.witness(storage, cut.home) == cut.sample.witness:
        return False
    sampled = (trash.files.get(f"{entry.path}{name}") for name, _ in cut.sample.digests)
    digests = cuts.of_files(storage, f"{trash.path}/{entry.path}", filter(None, sampled))
    return set(digests) <= set(cut.sample.digests)


def amended(
    storage: Storage, scan: Scan, trash: Trash, entries: Iterable[Entry], present: dict[str, Save]
) -> Iterator[Change]:
    """The later repairs, with these saves cut off and lifted as the rest of their branch was."""
    since = {repair.name for repair in later_repairs(scan, trash.change)}

    def is_cut(entry: Entry) -> bool:
        """A repair may have cut off another save of its name, an older or a newer one."""
        cut = scan.cuts.get(f"{trash.root}/{entry.path}")
        while cut and cut.entry.mtime != entry.mtime:
            if cut.change not in since and _is_copy(storage, trash, entry, cut):
                break
            cut = cut.earlier
        return cut is not None

    entries = [entry for entry in entries if not is_cut(entry)]
    witness = cuts.witness(storage, trash.root)
    largest: dict[Entry | None, list[File]] = defaultdict(list)
    for path, file in trash.files.items():
        if file:
            owner = trash.owner(path)
            largest[owner] = nlargest(_SAMPLED, [*largest[owner], file], key=lambda f: f.size)
    branch: dict[Entry, set[str]] = {}  # a save that is cut off, and those that descend from it
    for repair in later_repairs(scan, trash.change):
        lifted = [entry for entry, after in branch.items() if after.intersection(repair.lifts)]
        new, samples, fork = [], dict(repair.samples), _fork(scan, repair)
        known = {(entry.path, entry.mtime) for entry in repair.saves}
        for entry in (e for e in entries if may_concern(repair, trash.change, e)):
            if entry not in branch and (cut := _cut(repair, fork, entry, present)):
                branch[entry] = {e.path for e in repair.saves if (e.step or 0) > (cut.step or 0)}
                if entry.path not in samples:
                    new.append(cut)
                    digests = cuts.of_files(storage, f"{trash.path}/{entry.path}", largest[entry])
                    samples[entry.path] = cuts.Sample(digests, False, witness)
                elif entry.path not in present and (entry.path, entry.mtime) not in known:
                    new.append(cut)  # the sample is of a namesake, which may come back too
        for entry in lifted:
            del branch[entry]
        if new or lifted:
            saves = merge(sorted(new, key=_order), repair.saves, key=_order)
            lifts = sorted({*repair.lifts, *(entry.path for entry in lifted)})
            yield replace(repair, saves=tuple(saves), samples=samples, lifts=tuple(lifts))


def not_saved_again(
    storage: Storage, repairs: Sequence[Change], back: Iterable[Entry], present: Present
) -> list[Entry]:
    """After an undo was killed, the trainer may have saved over what it had brought back."""

    def is_back(entry: Entry) -> bool:
        samples = [c.samples[entry.path] for c in repairs if entry.path in c.samples]
        if not samples:
            return True  # in doubt it stays cut off
        save = present().get(entry.path)
        if save is None or not save.whole:
            return False
        return any(not cuts.differs(storage, save, sample) for sample in samples)

    return [*filter(is_back, back)]


def redated(repairs: Iterable[Change], back: Iterable[Entry], present: Present) -> Iterator[Change]:
    """The repairs with the times that these saves have now, or they would pass for new ones.

    A store dates a file by its last move, and a copy of the run may have dated the trash.
    """
    returned = {(entry.path, entry.mtime) for entry in back}

    def now(entry: Entry) -> Entry:
        if entry.target and (entry.path, entry.mtime) in returned and entry.path in present():
            return entry._replace(mtime=present()[entry.path].mtime)
        return entry

    for repair in repairs:
        if (saves := tuple(map(now, repair.saves))) != repair.saves:
            yield replace(repair, saves=saves)
