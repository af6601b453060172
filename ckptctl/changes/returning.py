"""What the repairs made since a `prune --trash` mean for the saves that an undo brings back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from heapq import merge, nlargest
from posixpath import dirname

from ckptctl.changes.trashed import Trash
from ckptctl.model import File, Save
from ckptctl.records import cuts
from ckptctl.records.journal import Change, Entry
from ckptctl.scan.load import Scan
from ckptctl.storage import Storage

_SAMPLED = 3  # files of each save


def later_repairs(scan: Scan, change: Change) -> list[Change]:
    return [c for c in scan.changes[scan.changes.index(change) + 1 :] if c.kind.sets_resume_point]


def _order(entry: Entry) -> float:
    return entry.mtime or 0


def _cut(repair: Change, entry: Entry, present: dict[str, Save]) -> Entry | None:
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
    elif repair.lifts:  # it went back to an older branch, and gave up what was saved meanwhile
        later = later or (entry.mtime or 0) > (targets[target] or 0)
    cut = entry._replace(marker=None, target=target, target_mtime=targets[target])
    return cut if later else None


def amended(
    storage: Storage, scan: Scan, trash: Trash, entries: Iterable[Entry], present: dict[str, Save]
) -> Iterator[Change]:
    """The later repairs, with these saves cut off and lifted as the rest of their branch was."""
    entries = [entry for entry in entries if f"{trash.root}/{entry.path}" not in scan.cuts]
    witness = cuts.witness(storage, trash.root)
    largest: dict[Entry | None, list[File]] = defaultdict(list)
    for path, file in trash.files.items():
        if file:
            owner = trash.owner(path)
            largest[owner] = nlargest(_SAMPLED, [*largest[owner], file], key=lambda f: f.size)
    branch: dict[Entry, set[str]] = {}  # a save that is cut off, and those that descend from it
    for repair in later_repairs(scan, trash.change):
        lifted = [entry for entry, after in branch.items() if after.intersection(repair.lifts)]
        new, samples = [], dict(repair.samples)
        for entry in entries:
            if entry not in branch and (cut := _cut(repair, entry, present)):
                branch[entry] = {e.path for e in repair.saves if (e.step or 0) > (cut.step or 0)}
                if entry.path not in samples:
                    new.append(cut)
                    digests = cuts.of_files(storage, f"{trash.path}/{entry.path}", largest[entry])
                    samples[entry.path] = cuts.Sample(digests, False, witness)
        for entry in lifted:
            del branch[entry]
        if new or lifted:
            saves = merge(sorted(new, key=_order), repair.saves, key=_order)
            lifts = sorted({*repair.lifts, *(entry.path for entry in lifted)})
            yield replace(repair, saves=tuple(saves), samples=samples, lifts=tuple(lifts))
