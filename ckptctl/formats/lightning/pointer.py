"""What Lightning loads by itself, and how to change that.

`ckpt_path="last"` takes the `last*.ckpt` with the newest file time. On SLURM, a job that is given
no path takes the highest `hpc_ckpt_N.ckpt`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.errors import NoUsableCheckpoint
from ckptctl.formats.lightning import names
from ckptctl.formats.lightning.saves import Ckpt
from ckptctl.model import Checkpoint, Copy, Finding, Repair, Run
from ckptctl.storage import Tree

NO_LAST = 'There is no last.ckpt, so ckpt_path="last" would start from scratch.'
GIVE_PATH = "Pass the path that `ckptctl latest` prints as ckpt_path."


class Last(NamedTuple):
    """One name that `ckpt_path="last"` considers. The greatest is the one that it takes."""

    written: float
    tie: tuple[bool, int]
    name: str
    path: str  # of the save, which a link leads to


class Notes(NamedTuple):
    """`Run.detail`."""

    lasts: tuple[Last, ...]
    taken: frozenset[str]
    uses_last: bool


def lasts(tree: Tree, path: str, saves: Mapping[str, Ckpt]) -> list[Last]:
    """Lightning passes over a link to nothing."""
    listing, real, found = tree.list(path), tree.storage.real(path), []
    for name in filter(names.is_last, (*listing.files, *listing.dirs)):
        save = saves.get(name) or saves.get(listing.links.get(name, "").removeprefix(f"{real}/"))
        if save or name in listing.files:
            written = save.written if save else listing.files[name].mtime
            tie = names.is_copy(name), names.version(name)
            found.append(Last(written, tie, name, save.path if save else f"{path}/{name}"))
    return found


def highest_hpc(paths: Collection[str]) -> str | None:
    numbers = {path: names.hpc_number(text.name(path)) for path in paths}
    return max(((n, p) for p, n in numbers.items() if n is not None), default=(0, None))[1]


def expected_last(run: str, saves: Sequence[Ckpt]) -> str | None:
    """The `last` file that this job's callback says it writes here."""
    for save in reversed(saves):
        for callback in save.callbacks_here(run):
            here = save.relative in (callback.best, callback.last) or save.relative in callback.top
            if here and callback.last and names.is_last(callback.last):
                return callback.last
    return None


def lag(run: str, pick: Ckpt | None, saves: Sequence[Ckpt]) -> Finding | None:
    """A callback rewrites `last` only when it saves, so another callback's saves can be later."""
    whole = [s for s in saves if s.record and not (s.problem or s.weights_only or s.barred)]
    if not (pick in whole and pick.own and pick.place < whole[-1].place and whole[-1].callbacks):
        return None
    top = [save for save in whole if save.place == whole[-1].place]
    for save in top:
        writers = (callback for callback in save.callbacks.values() if callback.last)
        if any(save.relative in (c.best, c.last) or save.relative in c.top for c in writers):
            return None
    pick.keep('ckpt_path="last" may load it')
    return Finding(
        "unsafe-resume",
        "warning",
        f'ckpt_path="last" would go back to {text.steps([pick.step])}, since no ModelCheckpoint '
        f"with save_last wrote {top[-1].name}.",
        "Set save_last on the one that saves most often, or before each launch: "
        f"ckptctl repair {text.quote(run)} --apply",
        steps=(pick.step or 0, top[-1].step or 0),
    )


def repair(run: Run, target: Checkpoint) -> Repair:
    """The job's later saves go aside, and a copy of the target becomes the newest `last` file.

    A link would have the target's time, and would dangle once the callback rotates the target out.
    """
    notes, save = run.detail, target.saves[0]
    if not isinstance(notes, Notes):  # the path names one save
        return Repair()
    at = [c.saves[0].path for c in run.checkpoints].index(save.path)
    later = [c.saves[0] for c in run.checkpoints[at + 1 :] if c.saves[0].job == save.job]
    if at == resume.latest(run):  # no branch is given up, and a whole file is in no one's way
        later = [other for other in later if other.problem]
    moved = {other.path for other in later}
    if (number := names.hpc_number(text.name(save.path))) is not None:
        earlier = (c.saves[0] for c in run.checkpoints if c.saves[0].path not in moved)
        later += [s for s in earlier if (names.hpc_number(text.name(s.path)) or 0) > number]
        moved = {other.path for other in later}
    aside = tuple(other for other in later if other.files or other.directories)
    pick = max((last for last in notes.lasts if last.path not in moved), default=None)
    # Which job goes on is told by the newest file, so with several it must be the target's.
    other_job = save.job is not None and (
        bool(aside) or save.job != run.checkpoints[-1].saves[0].job
    )
    steps = {c.saves[0].path: c.step for c in run.checkpoints if c.saves[0].path not in moved}
    hpc, note = highest_hpc(steps), ""
    if hpc and steps[hpc] != save.step:
        note = f"On SLURM, a job that is given no ckpt_path still loads {text.name(hpc)}."
    if pick and pick.path == save.path and not other_job:
        return Repair(aside=aside, note=note)
    if not (notes.uses_last or other_job or note):
        return Repair(aside=aside, note="" if hpc else f"{NO_LAST} {GIVE_PATH}")
    if save.directories:
        raise NoUsableCheckpoint(
            f'{save.path} is a directory, and ckptctl cannot make ckpt_path="last" load one. '
            "Nothing was changed. Pass that path as ckpt_path."
        )
    name = next(n for k in count() if (n := names.copy_name(save.step, k)) not in notes.taken)
    copy = Copy(save.files[0], f"{run.path}/{name}", pick.written if pick else 0.0)
    return Repair(aside=aside, copies=(copy,), note=note)
