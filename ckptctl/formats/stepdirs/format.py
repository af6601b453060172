"""Finding runs and saves, for every trainer that saves a directory per step.

Every command imports this and asks `detect` of every directory. All else is in each format's
Layout, which is imported only once a name fits.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptctl.formats.base import Format, Options, Part, RunLocation
from ckptctl.model import Checkpoint, Cut, Depth, Moment, Problem, Repair, Run, Save, Verdict
from ckptctl.storage import Listing, Storage, Tree

if TYPE_CHECKING:
    from ckptctl.formats.stepdirs.layout import Layout


class Notes(NamedTuple):
    """A Run's `detail`."""

    strays: tuple[Save, ...]  # no saves, but the trainer would pick them once they were highest
    pointer_file: bytes | None


class StepFormat(Format):
    @abstractmethod
    def steps(self, listing: Listing, options: Options) -> list[tuple[int, str]]:
        """The subdirectories that are named like saves, each after its step, lowest first."""

    @abstractmethod
    def might_be_save(self, listing: Listing) -> bool:
        """A quick test for a save under any name. The Layout has the last word."""

    @abstractmethod
    def layout(self) -> Layout: ...

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        steps = self.steps(tree.list(path), options)
        members = self.layout().members(tree, path, steps, options) if steps else None
        return None if members is None else RunLocation(path, self.name, members)

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        if is_file:
            return None
        listing = tree.list(path)
        if self.steps(listing, options):
            return None
        parent, _, name = path.rpartition("/")
        inside = tuple(sorted(listing.dirs))
        if parent and not parent.endswith("/") and self.steps(Listing("", {}, [name]), options):
            run = self.detect(tree, parent, options)
            if run and name in run.members:
                return RunLocation(path, self.name, inside, part_of=parent)
        if self.might_be_save(listing) and self.layout().is_lone_save(tree, path):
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
        from ckptctl.formats.stepdirs import runs

        layout, top = self.layout(), site.part_of or site.path
        if not options.resume_only:
            tree.preload(site.path)
        steps = self.steps(tree.list(top), options)
        if site.part_of:
            return runs.load_one_of(layout, tree, top, steps, options, cut, site.path)
        if not steps and self.might_be_save(tree.list(top)):
            return runs.load_lone(layout, tree, top, options)
        return runs.load(layout, tree, top, steps, options, cut)

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        from ckptctl.formats.stepdirs import runs

        steps = [] if site.part_of else self.steps(tree.list(site.path), options)
        return runs.peek(self.layout(), tree, site.path, steps, options) if steps else None

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return self.layout().verdict(storage, save)

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        return self.layout().parts(storage, save)

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        from ckptctl.formats.stepdirs import checks

        if isinstance(part.spec, Problem):
            return part.spec
        return checks.check_part(storage, save, part.spec, progress)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        return self.layout().unchecked(save, depth) if depth > Depth.state else None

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


def numbered(listing: Listing, prefix: str) -> list[tuple[int, str]]:
    """The subdirectories named `prefix` and a number, which a 64-bit column can hold."""
    return sorted(
        (int(digits), name)
        for name in listing.dirs
        if name.startswith(prefix)
        and (digits := name[len(prefix) :]).isdecimal()
        and len(digits) < 19
    )
