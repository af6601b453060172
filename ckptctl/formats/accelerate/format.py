"""Where Accelerate's runs are, and what makes it load one save.

Automatic naming allows nothing but saves in `PROJECT/checkpoints/`. So the run is the project,
whose directory holds our records, and its one series lies a level below.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.formats import known, registry
from ckptctl.formats.accelerate import entries, names, order
from ckptctl.formats.accelerate.logs import AccelerateLogging
from ckptctl.formats.accelerate.series import Spelling
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.stepdirs.draft import Notes
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Checkpoint, Cut, Edit, Moment, Repair, Run, Save
from ckptctl.storage import Tree, is_denied

_RECORDS = ".ckptctl"


class Accelerate(Spelling):
    """Finds a run, and has the `Spelling` of its saves read it."""

    logging = AccelerateLogging()

    def _saves_in(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        """The saves directly in `path`, of the first spelling that has any."""
        spellings = (Spelling(p) for p in self.trainer.prefixes if p != names.FOLDER)
        sites = (spelling.detect(tree, path, options) for spelling in spellings)
        return next((site for site in sites if site and site.basis == "files"), None)

    def _project(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        """Nothing is changed through a link, so behind one the saves are not this run's."""
        listing = tree.list(path)
        if names.FOLDER not in listing.dirs or names.FOLDER in listing.links or path == "/":
            return None
        try:
            site = Spelling(names.AUTOMATIC).detect(tree, f"{path}/{names.FOLDER}", options)
        except StorageError as error:
            if is_denied(error):  # a search comes to it next, and another run here need not care
                return None
            raise
        if site is None:
            return None
        members = [f"{names.FOLDER}/{name}" for name in site.members]
        inside = tree.list(site.path)
        if not inside.files and len(inside.dirs) == len(members):  # no other run to look for there
            members.append(names.FOLDER)
        return replace(site, path=path, members=tuple(members))

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        if project := self._project(tree, path, options):
            return project
        site = self._saves_in(tree, path, options)
        return None if site and self._series(site)[0].automatic and _above(tree, path) else site

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        if is_file:
            return None
        project = _above(tree, path) or _above(tree, tree.storage.real(path))
        if project and (site := self._project(tree, project, options)):
            others = () if names.FOLDER in site.members else registry.detect(tree, path, options)
            return None if any(other.format in known.FIRST_READ for other in others) else site
        parent, inside = _parent(path), tuple(sorted(tree.list(path).dirs))
        run = self._saves_in(tree, parent, options) if parent else None
        if run and text.name(path) in run.members:
            project = _above(tree, parent) if self._series(run)[0].automatic else None
            return replace(run, path=path, members=inside, part_of=project or parent)
        if self.is_lone_save(tree, path) and not self.detect(tree, path, options):
            return RunLocation(path, self.name, inside)
        return None

    def _series(self, site: RunLocation) -> tuple[Spelling, str]:
        """How the run's saves are spelled, and their directory."""
        save = site.path if site.part_of else f"{site.path}/{''.join(site.members[:1])}"
        directory, _, name = save.rpartition("/")
        prefix = name.rstrip("0123456789")
        return Spelling(prefix if prefix in self.trainer.prefixes else ""), directory

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        spelling, directory = self._series(site)
        if site.part_of:
            return spelling.load(tree, replace(site, part_of=directory), options, cut)
        run = spelling.load(tree, replace(site, path=directory), options, cut)
        return self._as_run(tree, site, run, options)

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        spelling, directory = self._series(site)
        run = spelling.peek(tree, replace(site, path=directory), options)
        if run and spelling.automatic:
            steps = spelling.steps(tree.list(directory), options)
            ends = (Folder(tree, f"{directory}/{n}", k, self) for k, n in (steps[0], steps[-1]))
            if not order.Progress(tree.storage).rises(*ends):
                return None
        return run and self._as_run(tree, site, run, options)

    def _as_run(self, tree: Tree, site: RunLocation, series: Run, options: Options) -> Run:
        # Under any other name the directory is a copy, or the job names its saves itself.
        if self._series(site)[0].automatic and text.name(series.path) == names.FOLDER:
            series = entries.with_strays(tree, series, options)
        return replace(series, path=site.path)

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """Rotation deletes before it saves, so a number above 0 shows that saves were finished."""
        rotated = any(c.step and _is_automatic(c.saves[0]) for c in run.checkpoints)
        return None if rotated else super().start_afresh(run)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """Besides the higher numbers: what was saved later, and what Accelerate would fail on."""
        assert isinstance(run.detail, Notes)
        odd = [stray for stray in run.detail.strays if stray.step is None]
        for stray in odd:
            is_link = not (stray.files or stray.directories)
            if is_link or text.name(stray.path) == _RECORDS:
                raise StorageError(
                    f"Accelerate's load_state() fails on {stray.path}, and ckptctl does not move "
                    f"{'a link' if is_link else 'its own records'}. "
                    f"Move it into {_parent(_parent(stray.path))}, then repair again."
                )
        saves = [checkpoint.saves[0] for checkpoint in run.checkpoints]
        at = saves.index(target.saves[0])
        # The first save after a resume is number 0 again, and fails if a kill left one.
        first = [save for save in saves[:at] if save.step == 0 and _is_automatic(save)]
        killed = [save for save in first if save.problem and save.problem.unfinished]
        higher = [s for s in super().repair(run, target).aside if s.step is not None]
        aside = dict.fromkeys([*odd, *killed, *saves[at + 1 :], *higher])
        # The highest last: until it has gone, Accelerate's own pick stays what it was.
        return Repair(aside=tuple(sorted(aside, key=lambda save: save.step or 0)))


def _is_automatic(save: Save) -> bool:
    return text.name(save.path).startswith(names.AUTOMATIC)


def _parent(path: str) -> str:
    """Empty at the top of a disk or a bucket."""
    parent = path.rpartition("/")[0]
    return "" if parent.endswith("/") else parent


def _above(tree: Tree, path: str) -> str | None:
    """The project, if this directory is its `checkpoints` and no link."""
    parent, real = _parent(path), tree.storage.real
    if (
        parent
        and text.name(path) == names.FOLDER
        and real(path) == f"{real(parent)}/{names.FOLDER}"
    ):
        return parent
    return None
