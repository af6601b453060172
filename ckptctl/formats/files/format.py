"""The `files` format. It claims a directory only where names or recorded keys show saves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.formats import registry
from ckptctl.formats.base import Options, Part, RunLocation
from ckptctl.formats.files import backups, checking, jobs, recorded, saved_models
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.logs import FilesLogging
from ckptctl.formats.singles.draft import Draft
from ckptctl.formats.singles.format import FileFormat
from ckptctl.model import Checkpoint, Depth, File, Problem, Repair, Run, Save, Verdict
from ckptctl.storage import Storage, Tree

_NO_CHECKSUMS = (".safetensors", ".h5", ".hdf5", ".h5.bkp")


class Files(FileFormat):
    name = "files"
    logging = FilesLogging()

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        if backups.shows_in(tree, tree.list(path)):
            return RunLocation(path, self.name)
        found = jobs.find(Directory(tree, path, options.step_pattern))
        return RunLocation(path, self.name, found.directories) if found else None

    def gather(self, draft: Draft) -> None:
        if backups.shows_in(draft.tree, draft.listing):
            backups.gather(draft)
        elif found := jobs.find(Directory(draft.tree, draft.path, draft.options.step_pattern)):
            found.gather(draft)

    def with_weights(self, storage: Storage, save: Save, state: Sequence[File]) -> Iterable[File]:
        """Its role comes from its name and one sample of the series, so each file is asked."""
        for file in state:
            found = recorded.read(storage, file)
            if found is None or found.model or found == recorded.Recorded():
                yield file

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return checking.inspect(storage, save)[1]

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        parts, verdict = checking.inspect(storage, save)
        for name, bundle in () if verdict.problem else saved_models.bundles(save):
            own = registry.get(checking.BUNDLES).data_parts(storage, bundle)
            parts += [Part(f"{name}/{p.key}", p.bytes, saved_models.Work(name, p)) for p in own]
        return parts

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        if not isinstance(work := part.spec, saved_models.Work):
            return super().check_part(storage, save, part, progress)
        bundle = dict(saved_models.bundles(save))[work.name]
        fault = registry.get(checking.BUNDLES).check_part(storage, bundle, work.part, progress)
        return fault and saved_models.placed(work.name, fault)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if depth is Depth.files:
            return "A listing cannot show that a file is truncated. Use --check index."
        if depth is Depth.data and any(file.path.endswith(_NO_CHECKSUMS) for file in save.files):
            return "HDF5 and safetensors have no checksums, so a changed weight cannot be seen."
        return None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """Later numbered saves go aside. `last` and the like stay, recorded as abandoned."""
        if not isinstance(run.detail, jobs.Notes):
            return backups.repair(run, target)
        wanted = _repair(run, target, run.detail.special)
        found, path = run.detail.pointer, target.saves[0].path
        astray = run.series[0].pointer not in (None, path) or wanted.aside or wanted.note
        if found and astray and found.names != text.name(path):
            return replace(wanted, edits=(found.moved_to(path),), note="")
        return wanted


def _repair(run: Run, target: Checkpoint, special: Mapping[str, int | None]) -> Repair:
    own = [c for c in run.checkpoints if c.phase == target.phase]
    at = [c.saves[0].path for c in own].index(target.saves[0].path)
    aside = [c for c in own[at + 1 :] if c.saves[0].path not in special]
    left = [c for c in own[at + 1 :] if c.saves[0].path in special]
    if any(c.consistent for c in aside):  # with those gone, these would be the newest
        steps = ((c, special.get(c.saves[0].path, 0)) for c in own[:at])
        left += [c for c, step in steps if step is None or step > (target.step or 0)]
    names = [text.printable(text.name(c.saves[0].path)) for c in left]
    note, path = "", text.quote(target.saves[0].path)
    if (other := run.checkpoints[-1].phase) != target.phase:
        note = f"`ckptctl latest` answers from {other}. To resume here, give your job {path}"
    elif left:
        note = (
            f"A repair does not move {text.some(names, 3)}. If your job loads such a file by its"
            f" name, have it load {path} instead."
        )
    return Repair(
        aside=tuple(c.saves[0] for c in aside),
        cut=tuple(c.saves[0] for c in left if c.consistent and not c.cut),
        note=note,
    )
