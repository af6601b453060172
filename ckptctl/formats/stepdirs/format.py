"""The Format of every trainer that saves a directory per step, built on its Layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from ckptctl import text
from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.formats.base import Format, Options, Part, RunLocation
from ckptctl.formats.stepdirs import checks, runs
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.formats.stepdirs.draft import Notes
from ckptctl.formats.stepdirs.layout import ARCHIVES, Layout, inspect_by_suffix
from ckptctl.model import Checkpoint, Cut, Depth, Edit, Moment, Problem, Repair, Run, Save, Verdict
from ckptctl.storage import Listing, Storage, Tree

_READABLE = (*ARCHIVES, ".safetensors", ".distcp")
_LITTER = {".DS_Store", ".gitkeep", ".keep"}


class StepFormat(Layout, Format):
    resumes_highest = True

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        """What shows that these subdirectories are this trainer's saves, if anything does."""
        if any(self.recognises(tree, f"{path}/{name}") for name in reversed(saves)):
            return "files"
        # A first save that was killed early is still not "nothing saved".
        folders = (self.folder(tree, f"{path}/{name}", None, options) for name in saves)
        bare = all(text.name(name) in _LITTER for f in folders for name in f.user_files)
        return "names" if bare else None

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        names = [name for _, name in self.saves(tree, path, options)]
        if not names or not (basis := self.basis(tree, path, names, options)):
            return None
        if not options.resume_only:
            tree.preload(path)
            names = [
                name
                for name in names
                if self.recognises(tree, f"{path}/{name}")
                or not self.folder(tree, f"{path}/{name}", None, options).foreign
            ]
        return RunLocation(path, self.name, tuple(names), basis=basis)

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        parent, _, name = path.rpartition("/")
        if is_file:
            run = self.detect(tree, parent, options) if name in self.trainer.pointers else None
            return run and replace(run, state_file=path)
        listing = tree.list(path)
        if self.steps(listing, options):
            return None
        inside = tuple(sorted(listing.dirs))
        if parent and not parent.endswith("/") and self.steps(Listing("", {}, [name]), options):
            run = self.detect(tree, parent, options)
            if run and name in run.members:
                return replace(run, path=path, members=inside, part_of=parent)
        if self.trainer.shows_in(listing) and self.is_lone_save(tree, path):
            return RunLocation(path, self.name, inside)
        return None

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        if not options.resume_only:
            tree.preload(site.path)
        steps = self.saves(tree, site.top, options)
        if site.part_of:
            return runs.load_one_of(self, tree, site.top, steps, options, cut, site.path)
        if not steps and self.trainer.shows_in(tree.list(site.top)):
            return runs.load_lone(self, tree, site.top, options)
        return runs.load(self, tree, site.top, steps, options, cut)

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        steps = [] if site.part_of else self.saves(tree, site.path, options)
        return runs.peek(self, tree, site.path, steps, options) if steps else None

    def _inspected(self, storage: Storage, save: Save) -> tuple[Inspection, Verdict]:
        inspection = Inspection(storage, save, self.holds_model)
        try:
            self.inspect(inspection)
            # A save that has lost files is still known by the fingerprint that it had.
            as_written = save.whole and (not save.weights_only or "mixed" in save.roles)
            named = inspection.distinct and as_written
            fingerprint = inspection.digest.hexdigest()[:32] if named else None
            if not save.unjudged:  # there the model may be a placeholder
                inspection.need_tensors()
            inspect_by_suffix(inspection, inspection.turn_to_extras(), certain=False)
        except Broken as broken:
            return inspection, Verdict(Depth.index, broken.problem)
        fault = min(inspection.faults, key=lambda fault: fault.message, default=None)
        return inspection, Verdict(Depth.index, fault, None if fault else fingerprint)

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return self._inspected(storage, save)[1]

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        inspection, (_, fault, _) = self._inspected(storage, save)
        if fault and not fault.spares_weights:  # it has changed since `check_index`
            return [Part("index", 0, fault)]
        return [*inspection.parts(), *([Part("index", 0, fault)] if fault else [])]

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        if isinstance(part.spec, Problem):
            return part.spec
        return checks.check_part(storage, save, part.spec, progress)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.unjudged:
            return (
                f"ckptctl cannot tell whether {save.unjudged} is whole."
                " It never deletes such a save, and names one only if the trainer would load it."
            )
        read = {file.path for file in save.also_checked if file.path.endswith(_READABLE)}
        state = {file.path for file in save.user_files if file.path.endswith(SAVE_SUFFIXES)}
        if depth > Depth.state and state - read:
            return (
                "A save holds state of yours that is not checked:"
                " no other save has a file of that name, or ckptctl cannot read its kind."
            )
        if depth == Depth.data and any(file.path.endswith(".safetensors") for file in save.files):
            return "safetensors files have no checksums, so a changed weight cannot be seen."
        return None

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """The marker is written last, so one that is whole ends a save."""
        assert isinstance(run.detail, Notes)
        saves = (checkpoint.saves[0] for checkpoint in run.checkpoints)
        return () if all(map(_lacks_marker, saves)) and not run.detail.strays else None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """For trainers that take the highest step: everything above the target goes aside.

        That includes saves that the trainer passes over. A repair that was killed leaves one,
        and a job's own code may be less careful.
        """
        path, step = target.saves[0].path, target.step or 0
        assert isinstance(run.detail, Notes)
        saves = [*(checkpoint.saves[0] for checkpoint in run.checkpoints), *run.detail.strays]
        above = [save for save in saves if save.path != path and (save.step or 0) >= step]
        return Repair(aside=tuple(sorted(above, key=lambda save: save.step or 0)))


def _lacks_marker(save: Save) -> bool:
    """It is absent, or the kill came while it was written."""
    if save.problem is None or save.problem.unfinished:
        return save.problem is not None
    if not save.files:
        return False
    marker = text.printable(save.files[0].path.removeprefix(save.path.rpartition("/")[0] + "/"))
    return save.problem.message.startswith(f"{marker} ")
