"""Orbax's CheckpointManager, and the numbered saves of a plain Checkpointer or of Flax."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ckptctl import text
from ckptctl.containers.arrays import Array, CannotSample
from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.formats.base import Options, Part, RunLocation
from ckptctl.formats.orbax import checks, discovery, leftovers, names, notes, policy
from ckptctl.formats.orbax.contents import ITEMS, LISTED, Contents, is_gcs
from ckptctl.formats.orbax.names import COMMIT, MARKER, METRICS
from ckptctl.formats.stepdirs import neighbours
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.formats.stepdirs.draft import Draft, Notes, Steps
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.model import (
    Checkpoint,
    Cut,
    Depth,
    Edit,
    Finding,
    Moment,
    Problem,
    Repair,
    Role,
    Run,
    Save,
)
from ckptctl.storage import Archived, Storage, Tree

_MUCH_SMALLER = 0.75
_METRICS_LIMIT = 1_000_000


class Orbax(StepFormat):
    name = "orbax"
    check_can_keep = True
    few_saves = 10  # one can be thousands of directories, and a manager never saves a lower step

    def saves(self, tree: Tree, path: str, options: Options) -> Steps:
        return discovery.find(tree, path, options).steps

    def recognises(self, tree: Tree, path: str) -> bool:
        listing = tree.list(path)
        if MARKER in listing.files or names.is_tree(listing):
            return True
        return "default" in listing.dirs and names.is_tree(tree.list_if_open(f"{path}/default"))

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        found = discovery.find(tree, path, options)
        if not (found.steps or found.temporary):
            return None
        members = [name for _, name in found.steps]
        if not options.resume_only:
            tree.preload(path)
            members = [
                name
                for name in members
                if self.recognises(tree, f"{path}/{name}")
                or not self.folder(tree, f"{path}/{name}", None, options).foreign
            ]
        rotated = tuple(discovery.rotated(tree, path, found, options))
        members += [*found.temporary, *rotated]
        return RunLocation(path, self.name, tuple(members), reported=rotated)

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        if is_file or names.TEMPORARY.search(path) or not self.recognises(tree, path):
            return None
        parent, _, name = path.rpartition("/")
        inside = tuple(sorted(tree.list(path).dirs))
        steps = self.saves(tree, parent, options) if parent and not parent.endswith("/") else ()
        within = any(own == name for _, own in steps)
        return RunLocation(path, self.name, inside, part_of=parent if within else None)

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        """Where the manager removed saves itself, the steps that are left show no gap."""
        run = super().load(tree, site, options, cut, past)
        saved = run.checkpoints
        ranked = any(checkpoint.metrics for checkpoint in saved)
        last = len(saved) if ranked else policy.thinned([c.step or 0 for c in saved])
        marked = (replace(c, irregular=0 < at <= last) for at, c in enumerate(saved))
        return replace(run, checkpoints=tuple(marked))

    def role(self, name: str) -> Role | None:
        return None  # it depends on the save: see `folder`

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        raise NotImplementedError

    def folder(
        self, tree: Tree, path: str, step: int | None, options: Options, skim: bool = False
    ) -> Folder:
        """Never skimmed: its description looks at its files."""
        return Contents(tree, path).folder(tree, path, step, options)

    def point(self, draft: Draft, steps: Steps) -> None:
        for _, name in reversed(steps):
            path = f"{draft.path}/{name}"
            if not is_gcs(path) or COMMIT in draft.tree.list(path).files:
                draft.pointer = path
                return

    def stands_alone(self, draft: Draft, folder: Folder) -> bool:
        return MARKER in folder.names and folder.optimizer is not False

    def judge(self, draft: Draft) -> None:
        witness = None
        for folder in draft.folders:  # no job goes back to an Orbax that wrote no such file
            if MARKER in folder.names:
                witness = folder
            elif witness and folder.finished and not folder.problem:
                folder.fail(MARKER, "is missing")
                witness.keep(f"it shows that {folder.name} has lost a file", guess=True)

        _doubt_lone_items(draft.folders)

        def meant(folder: Folder, piece: Piece) -> bool | None:
            """An item that a save lists is missed already, so this one was not listed."""
            chosen = piece.scope == ITEMS and not piece.optimizer
            return False if chosen and LISTED in folder.scopes else None

        whole = [folder for folder in draft.folders if not folder.problem]
        draft.findings += neighbours.compare(draft.folders, meant)
        if whole and whole[-1].problem and LISTED not in whole[-1].scopes:
            for folder in whole[-3:-1]:
                folder.keep(f"it shows what {whole[-1].name} lacks", guess=True)

    def annotate(self, draft: Draft) -> None:
        found = discovery.find(draft.tree, draft.path, draft.options)
        draft.leftovers += [leftovers.of(draft.tree, f"{draft.path}/{n}") for n in found.temporary]
        if draft.options.depth > Depth.state:
            _read_metrics(draft)
        if draft.options.resume_only:
            return
        self._report_rotated(draft, found)
        for folder in draft.folders if found.guessed else ():
            folder.keep("nothing shows that its number is a step, and not a seed", guess=True)
        partners = discovery.ends_of_others(draft.tree, draft.path, found, draft.options)
        for folder in draft.folders:
            if folder.step in partners:
                partner = text.printable(partners[folder.step])
                folder.keep(f"it may go with {partner}, the newest of that name", guess=True)
        policy.keep_best(draft.folders)
        # One tree can hold everything. Then only its size shows that the optimizer is gone.
        largest_later = None
        for folder in reversed([f for f in draft.folders if f.finished and f.usable]):
            size = sum(folder.file(name).size for name in folder.own)
            if largest_later is not None and largest_later < size * _MUCH_SMALLER:
                folder.keep("later saves are much smaller, and may hold only the weights", True)
            largest_later = max(size, largest_later or 0)

    def _report_rotated(self, draft: Draft, found: discovery.Found) -> None:
        tree = draft.tree
        for name, moved in discovery.rotated(tree, draft.path, found, draft.options).items():
            listings = tree.walk(f"{draft.path}/{name}", pass_closed=True)
            size = sum(file.size for listing in listings for file in listing.files.values())
            message = (
                f"{text.printable(name)}/ holds {text.steps(moved)} ({text.size(size)}),"
                " moved out of the run as Orbax's todelete_subdir does."
            )
            hint = "They are never resumed from or deleted. Remove them yourself."
            draft.findings.append(Finding("moved-out", "info", message, hint))

    def inspect(self, inspection: Inspection) -> None:
        checks.Reading(inspection).run()

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        reading = checks.Reading(Inspection(storage, save, self.holds_model))
        with suppress(Broken):  # the shared parts report it
            reading.run()
        return [*reading.parts(), *super().data_parts(storage, save)]

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        if isinstance(part.spec, checks.Work):
            return checks.check_part(storage, save, part.spec, progress)
        return super().check_part(storage, save, part, progress)

    def find_arrays(
        self, storage: Storage, save: Save, most_files: int | None = None, quick: bool = False
    ) -> Sequence[Array]:
        raise CannotSample("Orbax keeps its arrays in compressed chunks")

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.unjudged or depth == Depth.state:
            return super().unchecked(save, depth)
        if depth == Depth.files:
            return "Only Orbax's indexes name its data files: --check index finds a missing one."
        if depth == Depth.data:
            return "Orbax stores no checksums for arrays, so most changed weights cannot be seen."
        arrays = {f.path.rpartition("/")[0] for f in save.files if f.path.endswith("/.zarray")}
        size = sum(f.size for f in save.files if f.path.rpartition("/")[0] in arrays)
        if size > (limit := checks.walk_limit(save)):
            return (
                "Zarr 2 records no lengths, so past the smallest"
                f" {text.size(limit)} of a save only --check data finds a truncated chunk."
            )
        return super().unchecked(save, depth)

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        assert isinstance(run.detail, Notes)
        problems = [checkpoint.saves[0].problem for checkpoint in run.checkpoints]
        begun = all(problem and problem.unfinished for problem in problems)
        return () if begun and not run.detail.strays else None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        assert isinstance(run.detail, Notes)
        repair = super().repair(run, target)
        moved = tuple(f"{save.path}/" for save in repair.aside)
        edits = tuple(edit for edit in run.detail.edits if not edit.path.startswith(moved))
        return replace(repair, edits=edits)


def _doubt_lone_items(folders: Sequence[Folder]) -> None:
    """Where saves list no items, one that a single save has may be the user's own addition."""
    count = Counter(piece for folder in folders for piece in folder.pieces)
    for folder in folders if folders[1:] else ():
        for piece in sorted(folder.pieces) if LISTED not in folder.scopes else ():
            usual = piece.optimizer or names.is_model(piece.label) or piece.label == "default"
            if piece.scope == ITEMS and count[piece] == 1 and not usual:
                folder.pieces.remove(piece)
                folder.keep(f"no other save has {piece.label}, which may be yours", guess=True)


def _read_metrics(draft: Draft) -> None:
    """A manager reads every save's metrics as it starts, and fails on any that do not parse."""
    storage = draft.tree.storage

    def read(folder: Folder) -> Edit | None:
        file, raw = folder.file(METRICS), b""
        try:
            if file.size > _METRICS_LIMIT:
                raise TooLarge(METRICS)
            raw = notes.read(storage, file) if file.size else b""
            folder.metrics |= notes.numbers(notes.any_json(raw))
        except (Archived, TooLarge):
            folder.keep("its metrics were not read, and it may be the manager's best", guess=True)
        except Damage:
            # Not `{}`, which the manager would hand to its `best_fn`.
            return Edit(file.path, raw, b"null", "unreadable metrics -> none")
        return None

    scored = [f for f in draft.folders if METRICS in f.own]
    bad = [(f, e) for f, e in zip(scored, storage.each(read, scored), strict=True) if e]
    draft.edits += [edit for _, edit in bad]
    if bad:
        message = f"{bad[0][0].name}/{METRICS} does not parse, so Orbax's manager cannot start."
        hint = "Run `ckptctl repair` to clear it."
        steps = tuple(folder.step for folder, _ in bad if folder.step is not None)
        draft.findings.append(Finding("bad-state", "error", message, hint, steps=steps))
