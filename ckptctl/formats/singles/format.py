"""The Format of every trainer whose saves are files.

A subclass says which directories are its runs, and which files make up each save:

    class Snapshots(FileFormat):
        name = "snapshots"

        def detect(self, tree, path, options):
            found = any(name.endswith(".snap") for name in tree.list(path).files)
            return RunLocation(path, self.name) if found else None

        def gather(self, draft):
            for step, name in sorted(numbered(draft.listing)):
                save = FileSave(f"{draft.path}/{name}", step)
                save.add(draft.listing, name)
                draft.saves.append(save)
            draft.pointer = ...  # only if the trainer picks a save by itself

The rest has defaults: links and their targets stay, file times that suggest a rollback keep both
branches, files are checked by their bytes, and a repair moves the later saves aside.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

from ckptctl.formats.base import Format, Options, Part, RunLocation
from ckptctl.formats.singles import contents
from ckptctl.formats.singles.draft import Draft, FileSave
from ckptctl.formats.stepdirs import times
from ckptctl.model import (
    Checkpoint,
    Cut,
    Depth,
    Moment,
    Problem,
    Repair,
    Run,
    Save,
    Series,
    Verdict,
)
from ckptctl.storage import Storage, Tree


class FileFormat(Format):
    resumes_highest = True

    @abstractmethod
    def gather(self, draft: Draft) -> None:
        """Fill in the draft's saves, oldest first. Files in none of them are reported as unread."""

    def branches(self, draft: Draft) -> list[list[FileSave]]:
        """The saves that should have been written in the order in which they stand."""
        found: dict[str, list[FileSave]] = {}
        for save in draft.saves:
            if save.step is not None and not save.cut:
                found.setdefault(save.phase, []).append(save)
        return [*found.values()]

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        """One save, named by any of its files."""
        draft = Draft(tree, path.rpartition("/")[0], options)
        if is_file and self.detect(tree, draft.path, options):
            self.gather(draft)
        for save in draft.saves:
            if any(file.path == path for file in save.files) and save.path != draft.path:
                return RunLocation(save.path, self.name, part_of=draft.path)
        return None

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        draft = Draft(tree, site.top, options, cut, past)
        self.gather(draft)
        if site.part_of:
            named = [s for s in draft.saves if s.path == site.path]
            draft = Draft(tree, site.path, options, saves=named, over_limit=draft.over_limit)
            for save in named:
                save.barred = None
                save.keep("the path names this save, not its run")
        for save in draft.saves:
            save.cut = save.path in draft.cut and save.path != draft.pointer
        for saves in self.branches(draft):
            draft.findings += times.suspect_rollback(saves, options.in_order)
        return Run(
            draft.path,
            self.name,
            (Series(draft.path, None, draft.pointer, draft.pointer_fault),),
            tuple(save.checkpoint(options.depth > Depth.state) for save in draft.saves),
            leftovers=tuple(draft.leftovers),
            findings=tuple(draft.findings),
            needs_repair=draft.needs_repair,
            over_limit=draft.over_limit,
            detail=draft.detail,
            side_by_side=draft.side_by_side,
        )

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return contents.inspect(storage, save)[1]

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        return contents.inspect(storage, save)[0]

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        return contents.check_part(storage, save, part, progress)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """For jobs that take the highest step: the later saves of the target's series go aside."""
        paths = [checkpoint.saves[0].path for checkpoint in run.checkpoints]
        later = run.checkpoints[paths.index(target.saves[0].path) + 1 :]
        own = (c.saves[0] for c in later if c.phase == target.phase and c.step is not None)
        return Repair(aside=tuple(save for save in own if save.files))
