"""What the saves' recorded histories say: which job wrote each, its metrics, and the best.

A save's history begins with the whole history of every earlier save of its job, even across a
resume. So two saves whose histories disagree are of different jobs, whatever their files' times.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ckptctl import text
from ckptctl.errors import in_memory
from ckptctl.formats.huggingface import names, records
from ckptctl.formats.stepdirs.draft import Draft
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import ARCHIVED, Depth, Finding
from ckptctl.storage import Archived

History = dict[int, dict[str, float]]

# Each state repeats the history before it, so only a prune reads them all unprompted.
_SAMPLE, _SAMPLE_FOR_RESUME, _SAMPLE_BYTES = 100, 4, 32 << 20
_TIMINGS = ("_runtime", "_per_second", "_time")


@dataclass
class _Job:
    history: History  # of its last save
    state: records.State  # of its last save, less the history
    folders: list[Folder] = field(default_factory=list)  # newest first


def annotate(draft: Draft, is_whole: Callable[[Folder], bool]) -> None:
    """Set holds, metrics and findings. `is_whole` reads a save's headers."""
    finished = [f for f in reversed(draft.folders) if f.finished and not f.cut]
    jobs = _jobs(draft, sample := _sample(draft, finished))
    if jobs[1:] and sample != finished:
        jobs = _jobs(draft, finished)
    if jobs[1:]:
        draft.findings.append(_mixed(jobs))
        for number, job in enumerate(jobs):
            for folder in job.folders:
                folder.job = number
    if draft.options.resume_only:
        return
    draft.findings += _missing_best(draft, jobs[0].state) if jobs else ()
    by_name = {text.name(folder.path): folder for folder in draft.folders}
    owners = {folder: job for job in jobs for folder in job.folders}
    for folder in draft.folders if jobs else ():
        own = folder.cut and folder.finished and _state(draft, folder)
        history = own.metrics() if own else owners.get(folder, jobs[0]).history
        folder.metrics = history.get(folder.step or 0, {})
    for job in jobs[1:]:
        for folder in job.folders:
            folder.keep("it is the last save of another job in this directory")
            if folder.usable and is_whole(folder):
                break
    for name in {*(job.state.best for job in jobs), *_bests(draft, by_name, is_whole)}:
        if best := by_name.get(name or ""):
            best.keep("it is the Trainer's best_model_checkpoint")
            if best is draft.folders[0] and draft.folders[1:]:
                draft.folders[1].irregular = True  # `save_total_limit` spares only the best


def _state(draft: Draft, folder: Folder) -> records.State | None:
    try:
        return records.read_state(draft.tree.storage, folder.file(names.STATE))
    except Archived:
        folder.leave_unjudged(ARCHIVED)
        return None


def _sample(draft: Draft, finished: list[Folder]) -> list[Folder]:
    """The newest, the oldest, and others evenly between."""
    if draft.options.for_prune or not finished[2:]:
        return finished
    most = _SAMPLE_FOR_RESUME if draft.options.resume_only else _SAMPLE
    affordable = _SAMPLE_BYTES // (finished[0].file(names.STATE).size or 1)
    count = max(2, min(most, affordable, len(finished)))
    return [finished[n * (len(finished) - 1) // (count - 1)] for n in range(count)]


def _jobs(draft: Draft, folders: Sequence[Folder]) -> list[_Job]:
    jobs: list[_Job] = []
    for folder in folders:
        if not (state := _state(draft, folder)):
            continue
        with in_memory(f"{folder.path}/{names.STATE}"):
            history = state.metrics()
        folder.ended = state.ended
        agreeing = [job for job in jobs if not _disagree(history, job.history)]
        if not agreeing:
            jobs.append(_Job(history, state._replace(history=None)))
        elif state.ended and not any(history.keys() & job.history.keys() for job in agreeing):
            folder.keep("a job ended with it, and no history ties it to later saves", guess=True)
        (agreeing[0] if agreeing else jobs[-1]).folders.append(folder)
    return jobs


def _disagree(earlier: History, later: History) -> bool:
    """Some jobs drop old rows, so what lies before `later` begins proves nothing."""
    start, last = min(later, default=math.inf), max(earlier, default=0)
    for step, row in earlier.items():
        if step < start:
            continue
        if step not in later:
            return True
        # A step can be evaluated again after its save, with the same scores and other timings.
        keys = [key for key in row if step < last or not key.endswith(_TIMINGS)]
        if any(later[step].get(key, row[key]) != row[key] for key in keys):
            return True
    return False


def _mixed(jobs: Sequence[_Job]) -> Finding:
    steps = [sorted(folder.step or 0 for folder in job.folders) for job in jobs]
    return Finding(
        "mixed-jobs",
        "warning",
        f"Saves of {len(jobs)} jobs share this directory, by their recorded histories: "
        f"{text.some([f'one wrote {text.steps(own)}' for own in steps], 3)}. "
        f"The Trainer resumes from step {steps[0][-1]}, whichever job it is running.",
        "Prune keeps each job's last save. Give each job a directory of its own.",
        steps=tuple(sorted(own[-1] for own in steps)),
    )


def _bests(
    draft: Draft, by_name: dict[str, Folder], is_whole: Callable[[Folder], bool]
) -> Iterator[str | None]:
    """A resume takes its best from the save that it loads, which `data` may yet reject."""
    wanted = 2 if draft.options.depth == Depth.data else 1
    for folder in reversed(draft.folders):
        asked = folder.finished and (wanted or folder.branched)
        if asked and (state := _state(draft, folder)):
            yield state.best
            usable = wanted and folder.usable and not folder.barred
            if usable and (state.best not in by_name or is_whole(folder)):
                wanted -= 1
        elif asked and folder.unjudged == ARCHIVED:
            for other in draft.folders:
                other.keep(f"{folder.name} is archived, and may name it as the best", guess=True)


def _missing_best(draft: Draft, state: records.State) -> Iterator[Finding]:
    if not state.best or not state.best_directory:
        return
    if any(text.name(f.path) == state.best and f.has_model for f in draft.folders):
        return
    # A job that resumed from another directory still names its best there.
    beside = f"{draft.path.rpartition('/')[0]}/{state.best_directory}"
    if beside != draft.path and draft.tree.storage.kind(f"{beside}/{state.best}"):
        return
    yield Finding(
        "missing-best",
        "warning",
        f"The Trainer's best checkpoint, {text.printable(state.best)}, is gone.",
        "Restore it if you need it: load_best_model_at_end will leave the last weights instead.",
    )
