"""The order of automatically named saves, whose numbers start again at 0 in every launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, pairwise

from ckptctl import text
from ckptctl.containers import torch_files
from ckptctl.containers.reading import Damage
from ckptctl.formats.accelerate import names
from ckptctl.formats.stepdirs.draft import Draft
from ckptctl.formats.stepdirs.engine.names import Tag
from ckptctl.formats.stepdirs.engine.state import below
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.times import LONG
from ckptctl.model import Finding
from ckptctl.storage import Archived, Storage

# The surest first: a job can begin a new scheduler and go on. A custom state is often a scheduler
# that was not prepared, but its step may be one within the epoch.
_SCHEDULES = (names.SCHEDULER, "custom_checkpoint_0.pkl")
_SOURCES = (names.OPTIMIZER, names.TAG, *_SCHEDULES)
_SMALL = (names.SCHEDULER,)
_COUNTS = ("last_epoch", "global_step", "global_steps", "step")
_PARAMETERS = 3  # of an optimizer's, this many are asked for their step
_FEW = 20  # saves: `latest` reads the counts of this many, and else starts with the two ends


class Progress:
    """How far each save had trained. The files count in different units, so like meets like."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._counts: dict[tuple[Folder, str], float | None] = {}

    def _count(self, folder: Folder, name: str) -> float | None:
        if (folder, name) not in self._counts:
            count, file = None, name
            if name == names.TAG:
                file = f"{name}/{Tag(below(f'{name}/', folder.own)).marker}"
            with suppress(Damage, Archived):  # the checks report those
                if file in folder.names:
                    count = _recorded(torch_files.read(self._storage, folder.file(file)))
            self._counts[folder, name] = count
        return self._counts[folder, name]

    def is_known(self, folder: Folder) -> bool:
        return any(self._count(folder, name) for name in (*_SMALL, *_SOURCES))

    def compare(self, one: Folder, other: Folder, sources: Sequence[str] = _SOURCES) -> int | None:
        """Positive if `one` had trained for longer, and None if nothing tells."""
        answer = None
        for name in sources:
            if (a := self._count(one, name)) is None or (b := self._count(other, name)) is None:
                continue
            if a != b:
                return 1 if a > b else -1
            answer = 0
        return answer

    def rises(self, lowest: Folder, highest: Folder) -> bool:
        """Then the numbers give the order: after a resume the lowest has trained for longer."""
        return self.compare(lowest, highest) == -1


def _recorded(file: torch_files.TorchFile) -> float | None:
    if not isinstance(value := file.value, dict):
        return None
    places = [value]
    if isinstance(state := value.get("state"), dict):
        groups = value.get("param_groups")  # fused optimizers count there
        places = [
            *islice(state.values(), _PARAMETERS),
            *(groups[:1] if type(groups) is list else ()),
        ]
    found = (file.scalar(p.get(key)) for p in places if isinstance(p, dict) for key in _COUNTS)
    return max((n for n in found if n is not None and math.isfinite(n)), default=None)


def arrange(draft: Draft) -> None:
    """Put the draft's folders, which are in the order of their numbers, in the order of saving."""
    folders, storage = draft.folders, draft.tree.storage
    if len(folders) < 2:
        return
    # Rotation can leave numbers that look like steps, so file times or counts must bear them out.
    are_steps = names.are_steps([folder.step or 0 for folder in folders])
    if are_steps and _long_before(folders[0], folders[-1]):
        return
    progress = Progress(storage)
    many = draft.options.resume_only and len(folders) > _FEW
    if many and progress.rises(folders[0], folders[-1]):
        return
    known = storage.each(progress.is_known, folders)
    counted = [folder for folder, yes in zip(folders, known, strict=True) if yes]
    launches = [counted[:1]]
    ends_rise = bool(counted) and progress.rises(counted[0], counted[-1])
    for before, folder in pairwise(counted):
        # With the ends in order, the small file is proof enough.
        quick = ends_rise and progress.compare(before, folder, _SMALL) == -1
        accepted = (before.path, int(before.time or 0)) in draft.options.in_order
        if not (quick or accepted) and progress.compare(before, folder) == 1:
            launches.append([])
        launches[-1].append(folder)
    if all(not are_steps and _went_on(progress, *pair) for pair in pairwise(launches)):
        if launches[1:]:
            draft.folders = _reversed(folders, launches)
            draft.findings.append(_renumbered(draft, launches))
    else:
        draft.findings.append(_overlapping(launches))
    _keep_newest_files(draft, {*folders} - {*counted})
    # After a long wait in a queue, no file is recent enough to show that the job is live.
    for folder in folders:
        if not folder.names and folder.step in (0, (draft.folders[-1].step or 0) + 1):
            folder.keep("it is empty, and a resumed job may be about to fill it", guess=True)


def _went_on(progress: Progress, low: Sequence[Folder], high: Sequence[Folder]) -> bool:
    """Whether the low numbers are a later launch, which resumed from the high ones."""
    # Once rotation has taken the early saves, a job that went back to one has the same counts.
    unbroken = low[0].step and (low[-1].step or 0) + 1 == high[0].step
    if unbroken and _long_before(low[-1], high[0]):
        return False
    if progress.compare(low[-1], high[0], _SCHEDULES) == -1:  # it or the optimizer began again
        return False
    return progress.compare(low[0], high[-1]) in (0, 1)


def _long_before(one: Folder, other: Folder) -> bool:
    return one.time is not None and (other.time or 0) - one.time > LONG


def _reversed(folders: Sequence[Folder], launches: Sequence[Sequence[Folder]]) -> list[Folder]:
    """The lowest numbers last. A save with no count stays with those that it was written after."""
    launch_of = {folder: at for at, launch in enumerate(launches) for folder in launch}
    groups: list[list[Folder]] = [[] for _ in launches]
    at = 0
    for folder in folders:
        if folder in launch_of:
            at = launch_of[folder]
        elif at + 1 < len(launches) and groups[at][-1:] and launches[at][-1] in groups[at]:
            before = groups[at][-1]
            follows = folder.step == (before.step or 0) + 1
            at += not (follows and (folder.time or 0) >= (before.time or 0))
        groups[at].append(folder)
    return [folder for group in reversed(groups) for folder in group]


def _renumbered(draft: Draft, launches: Sequence[Sequence[Folder]]) -> Finding:
    newest, in_the_way = launches[0][-1], launches[1][0]
    highest = max(draft.folders, key=lambda folder: folder.step or 0)
    return Finding(
        "renumbered",
        "warning",
        f"The numbers started again after a resume: {newest.name} has trained for longer than"
        f" {highest.name}, which load_state() would take. Saving will fail at {in_the_way.name},"
        " which exists.",
        "Stop the job, and run `ckptctl repair` with `--to` and the number to go on from. After"
        " each resume, set project_configuration.iteration above the highest number.",
        steps=tuple(sorted({newest.step or 0, highest.step or 0})),
    )


def _overlapping(launches: Sequence[Sequence[Folder]]) -> Finding:
    for folder in (folder for launch in launches for folder in launch):
        folder.keep("the step counts do not show which launch came last", guess=True)
    ends = [launch[-1] for launch in launches]
    return Finding(
        "rollback",
        "warning",
        f"The recorded step count falls after {text.some([end.name for end in ends[:-1]])}:"
        " a resume from an older save, a second job, or a new optimizer.",
        "Prune keeps every save until you name the number to go on from:"
        " run `ckptctl repair` with `--to NUMBER`.",
        steps=tuple(end.step or 0 for end in ends),
    )


def _keep_newest_files(draft: Draft, uncounted: set[Folder]) -> None:
    """With no count, only the files' times can show that a low number is the newest work."""
    newest = max(reversed(draft.folders), key=lambda folder: folder.time or 0)
    last = draft.folders[-1]
    accepted = (newest.path, int(newest.time or 0)) in draft.options.in_order
    if newest is last or accepted or not newest.has_model or uncounted.isdisjoint((newest, last)):
        return
    newest.keep("its files are the newest, and no step count shows its place", guess=True)
    # A longer lead has the warning that every format gives.
    if newest.usable and last.usable and (newest.time or 0) - (last.time or 0) <= LONG:
        message = (
            f"By file times, {newest.name} came after {last.name}, and no step count tells:"
            " the numbers started again after a resume, or a copy did not keep times."
        )
        hint = "Name the number to go on from: run `ckptctl repair` with `--to NUMBER`."
        draft.findings.append(Finding("rollback", "warning", message, hint))
