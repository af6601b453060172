"""Record the old state, then point the trainer at one checkpoint. No save is deleted."""

from __future__ import annotations

from dataclasses import replace

from ckptctl.changes.common import LockedRun, begun, contents, remove_directories
from ckptctl.errors import StorageError
from ckptctl.model import Checkpoint, Repair
from ckptctl.records import journal


def carry_out(job: LockedRun, repair: Repair, target: Checkpoint) -> None:
    storage, root = job.storage, job.root
    change = job.open_change(journal.REPAIR)
    if not (repair.edits or repair.aside or change in job.scan.changes):
        return
    for path in [*(edit.path for edit in repair.edits), *(save.path for save in repair.aside)]:
        for link in job.scan.links:
            if f"{path}/".startswith(f"{link}/") and link.startswith(f"{root}/"):
                raise StorageError(
                    f"{link} is a symbolic link, and ckptctl changes nothing through one. "
                    "Put the real file or directory in its place, then repair again."
                )

    aside = {save: contents(storage, save.path) for save in repair.aside}
    pointed = {save.series: save for save in target.saves}
    entries = [job.entry(save, target=pointed[save.series]) for save in repair.cut]
    entries += [job.entry(save, moved=True) for save in aside]
    directories = [job.relative(d) for _, _, found in aside.values() for d in found]
    change = replace(
        job.with_edits(job.with_saves(change, entries), repair.edits),
        user_files=tuple(
            {*change.user_files, *(job.relative(f.path) for s in aside for f in s.user_files)}
        ),
        directories=tuple(dict.fromkeys([*change.directories, *directories])),
    )
    job.record(change)
    with begun("repair", root):
        for edit in repair.edits:
            job.lock.confirm()
            storage.replace(root, edit.path, edit.before, edit.after)
        # Oldest first: until the last has gone, the trainer's own pick stays what it was.
        for save, (files, links, directories) in aside.items():
            # The marker first and the trainer's other files last, so what a kill leaves is a save.
            own = [file.path for file in save.files]
            others = sorted({*(file.path for file in files), *links}.difference(own))
            for path in (*own[:1], *others, *own[1:]):
                job.lock.confirm()
                storage.move(root, path, f"{change.trash(root)}/{job.relative(path)}")
            remove_directories(job, directories)
        job.record(replace(change, stage="finished"))
