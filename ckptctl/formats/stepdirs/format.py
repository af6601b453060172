"""The Format of every trainer that saves a directory per step, built on its Layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal

from ckptctl import text
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.stepdirs import runs
from ckptctl.formats.stepdirs.checked import Checked
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.draft import Notes
from ckptctl.formats.stepdirs.layout import Layout
from ckptctl.model import Checkpoint, Cut, Edit, File, Moment, Repair, Run, Save
from ckptctl.storage import Listing, Storage, Tree

_LITTER = {".DS_Store", ".gitkeep", ".keep"}


class StepFormat(Layout, Checked):
    resumes_highest = True
    check_can_keep = False

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        """What shows that these subdirectories are this trainer's saves, if anything does."""
        if any(self.recognises(tree, f"{path}/{name}") for name in reversed(saves)):
            return "files"
        # A first save that was killed early is still not "nothing saved".
        folders = (self.folder(tree, f"{path}/{name}", None, options, skim=True) for name in saves)
        bare = all(text.name(name) in _LITTER for f in folders for name in f.user_files)
        return "names" if bare else None

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        names = [name for _, name in self.saves(tree, path, options)]
        if not names or not (basis := self.basis(tree, path, names, options)):
            return None
        if not options.resume_only:
            tree.preload(path)
            names = self.less_foreign(tree, path, names, options)
        return RunLocation(path, self.name, tuple(names), basis=basis)

    def less_foreign(
        self, tree: Tree, path: str, names: Sequence[str], options: Options
    ) -> list[str]:
        """Of these subdirectories, those that hold more than the user's own files."""

        def is_ours(name: str) -> bool:
            save = f"{path}/{name}"
            return self.recognises(tree, save) or not self.folder(tree, save, None, options).foreign

        return [*compress(names, tree.storage.each(is_ours, names))]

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

    def inspection(self, storage: Storage, save: Save) -> Inspection:
        return Inspection(storage, save, self.holds_model)

    def model_files(self, save: Save) -> Sequence[File]:
        files, start = super().model_files(save), len(save.path) + 1
        return [file for file in files if self.holds_model(file.path[start:])]

    def stripped_mark(self) -> str | None:
        return self.trainer.stripped_mark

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
