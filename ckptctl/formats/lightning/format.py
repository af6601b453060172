"""A directory of Lightning's `.ckpt` saves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.formats.base import Choice, Options, Part, RunLocation
from ckptctl.formats.lightning import jobs, keeps, launches, names, newest, pointer, saves
from ckptctl.formats.lightning.logs import LightningLogging
from ckptctl.formats.lightning.saves import Ckpt
from ckptctl.formats.singles.draft import Draft, FileSave
from ckptctl.formats.singles.format import FileFormat
from ckptctl.model import Checkpoint, Depth, Edit, Repair, Role, Run, Save, Verdict
from ckptctl.storage import Storage, Tree


def _checked(save: Save) -> Save:
    """In a sharded save, the files of `torch.save`. None of them need hold a model."""
    if not save.directories:
        return save
    files = tuple(file for file in save.files if file.path.endswith(".pt"))
    role: Role = "resume"
    return save._replace(files=files, roles=(role,) * len(files))


class Lightning(FileFormat):
    name = "lightning"
    logging = LightningLogging()

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        found, sharded = saves.files(tree, path), saves.directories(tree, path)
        basis = saves.basis(tree, found)
        if not (basis or sharded):
            return None
        slashed = {name.partition("/")[0] for name in found if "/" in name and basis}
        members = tuple(sorted({*sharded, *slashed}))
        return RunLocation(path, self.name, members, basis="files" if sharded else basis or "files")

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        if not path.endswith(names.SUFFIX):
            return None
        parent, _, name = path.rpartition("/")
        run = self.detect(tree, parent, options)
        if is_file:
            is_save = any(saves.from_files(tree, parent, {name: tree.list(parent)}))
        else:
            is_save = run is not None and name in run.members
        return replace(run, path=path, members=(), part_of=parent) if run and is_save else None

    def gather(self, draft: Draft) -> None:
        tree, path = draft.tree, draft.path
        found = saves.files(tree, path)
        quick = draft.options.resume_only and draft.options.depth < Depth.data
        read = (quick and newest.only(tree, path, found)) or [*saves.from_files(tree, path, found)]
        read += saves.from_directories(tree, path, saves.directories(tree, path))
        by_path = {save.path: save for save in read}
        lasts = pointer.lasts(tree, path, {save.relative: save for save in read})
        hpc = pointer.highest_hpc(by_path)
        draft.pointer = max(lasts).path if lasts else hpc
        for save in read:
            save.cut = save.path in draft.cut and save.path != draft.pointer
            keeps.by_name(save)
        for last in lasts:
            if last.path in by_path and names.is_default_last(last.name):
                by_path[last.path].as_last = names.version(last.name)
        if hpc:
            by_path[hpc].keep("a job that SLURM requeues would load it")
        if not read:
            return

        every = jobs.split(read, by_path.get(draft.pointer or ""))
        self._annotate(draft, every)
        draft.saves = [save for job in every for save in job.saves]
        current = every[-1].saves
        draft.findings += keeps.missing_best(path, current, {*found, *(s.relative for s in read)})
        if lasts and (lag := pointer.lag(path, by_path.get(max(lasts).path), current)):
            draft.findings.append(lag)
            draft.pointer = None  # or it would be called a fault too
        expected = pointer.expected_last(path, current)
        if expected and not lasts:
            state = (
                "a link to a save that is gone" if expected in draft.listing.links else "missing"
            )
            draft.pointer_fault = text.printable(
                f'{expected} is {state}, so ckpt_path="last" would start from scratch'
            )
        taken = frozenset((*draft.listing.files, *draft.listing.dirs, *draft.listing.links))
        draft.detail = pointer.Notes(tuple(lasts), taken, bool(lasts or expected))

    def _annotate(self, draft: Draft, every: Sequence[jobs.Job]) -> None:
        # A check of the data may yet reject the newest save, and then the one before it counts.
        fallbacks = int(draft.options.depth is Depth.data)
        named = {save.relative: save for job in every for save in job.saves}
        for number, job in enumerate(every):
            keeps.scores(job.saves)
            keeps.count_once(job.saves)
            keeps.best_models(job.saves, named, fallbacks)
            for save in job.saves if every[1:] else ():
                save.job = number
        for job in every[:-1]:
            keeps.last_of_other_job(job.saves, fallbacks)
            for save in job.saves:
                save.barred = "it is another job's"
        if every[1:]:
            draft.findings.append(jobs.mixed(every))

    def branches(self, draft: Draft) -> list[list[FileSave]]:
        """Not the user's copies, which are made at any time."""
        found: dict[int | None, list[FileSave]] = {}
        for save in draft.saves:
            if isinstance(save, Ckpt) and save.own and save.step is not None and not save.cut:
                found.setdefault(save.job, []).append(save)
        return [*found.values()]

    def newest_launch(self, tree: Tree, sites: Sequence[RunLocation], options: Options) -> Choice:
        return launches.choose(tree, sites, lambda site: self.load(tree, site, options, {}))

    def is_later_launch(self, path: str, other: str) -> bool:
        return launches.is_later(path, other)

    def may_share_model(self, tree: Tree, run: Run, other: Run) -> bool:
        return len({launches.model(tree, run), launches.model(tree, other)} - {None}) < 2

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        verdict = super().check_index(storage, _checked(save))
        return verdict._replace(fingerprint=None) if save.directories else verdict

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        return super().data_parts(storage, _checked(save))

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.unjudged:
            return (
                f"ckptctl cannot tell whether {save.unjudged} is whole."
                " It never deletes such a save, and names one only if the trainer would load it."
            )
        return super().unchecked(save, depth)

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """Only for a first save. A later one has displaced the others, so it was whole once."""
        [*others, save] = (checkpoint.saves[0] for checkpoint in run.checkpoints)
        cut = save.problem and (
            save.problem.unfinished or save.problem.message.endswith("truncated")
        )
        has_last = not isinstance(run.detail, pointer.Notes) or run.detail.uses_last
        later = others or has_last or names.is_past_first_epoch(text.name(save.path))
        return () if cut and not later else None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        return pointer.repair(run, target)
