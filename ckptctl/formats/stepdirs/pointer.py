"""The Format of trainers that name their newest save in a text file, written last of all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.containers.reading import too_large
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.stepdirs import neighbours
from ckptctl.formats.stepdirs.draft import Draft, Notes, Steps
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.model import Checkpoint, Depth, Edit, Finding, Problem, Repair, Run
from ckptctl.storage import Listing, Tree

LIMIT = 1_000_000


def number(content: str) -> int | None:
    """As lenient as the `int` that trainers call, and no more."""
    try:
        step = int(content)
    except ValueError:
        return None
    return step if 0 <= step < 10**18 else None


class PointerFormat(StepFormat):
    """The defaults fit a pointer that holds the name of a directory beside it."""

    resumes_highest = False
    pointer_name: str
    pointer_holds = "the name of a save"
    # What follows from each fault, worded to follow "so".
    if_no_pointer = "the trainer would start from scratch"
    if_bad_pointer = "the trainer cannot resume"
    if_no_target = "the trainer cannot resume"

    def pointed_name(self, content: str) -> str | None:
        """The directory that a pointer with this content names, or None if it is invalid."""
        name = content.strip()
        plain = name.isprintable() and "/" not in name and len(name) < 256
        return name if plain and name not in ("", ".", "..", ".ckptctl") else None

    def pointer_content(self, name: str, step: int) -> str:
        """The reverse of `pointed_name`."""
        return name

    def pointed_step(self, draft: Draft) -> int | None:
        """None if there is no pointer to follow. A name with no step is below every save."""
        if draft.pointer is None:
            return None
        for folder in draft.folders:
            if folder.path == draft.pointer:
                return folder.step or 0
        return self._step_in(text.name(draft.pointer), draft.options) or 0

    def compare(self, folders: list[Folder]) -> list[Finding]:
        """Judge saves against one another: those up to the pointer, then those beyond it."""
        return neighbours.compare(folders, lambda *_: None)

    def _step_in(self, name: str, options: Options) -> int | None:
        return next((step for step, _ in self.steps(Listing("", {}, [name]), options)), None)

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        site = super().detect(tree, path, options)
        if site is None and self.pointer_name in tree.list(path).files:  # its saves were lost
            return RunLocation(path, self.name, basis="pointer")
        return site

    def picks_by_name(self, name: str) -> bool:
        return False

    def point(self, draft: Draft, steps: Steps) -> None:
        file = draft.tree.list(draft.path).files.get(self.pointer_name)
        if file is None:
            draft.pointer_fault = f"{self.pointer_name} is missing, so {self.if_no_pointer}"
            return
        if file.size > LIMIT:
            draft.over_limit = draft.pointer_fault = f"{file.path} {too_large(file.size, LIMIT)}"
            return
        raw = draft.tree.storage.read(file.path, 0, LIMIT) if file.size else b""
        draft.pointer_file = raw
        try:
            name = self.pointed_name(raw.decode())
        except UnicodeDecodeError:
            name = None
        if name is None:
            what = f"does not hold {self.pointer_holds}" if raw.strip() else "is empty"
            draft.pointer_fault = f"{self.pointer_name} {what}, so {self.if_bad_pointer}"
        else:
            self.point_at(draft, name, self.pointer_name)

    def point_at(self, draft: Draft, name: str, source: str) -> None:
        draft.pointer, draft.pointer_fault = f"{draft.path}/{name}", None
        if name not in draft.tree.list(draft.path).dirs:
            draft.pointer_fault = (
                f"{source} names {text.printable(name)}, which is not there, so {self.if_no_target}"
            )

    def judge(self, draft: Draft) -> None:
        self._add_target(draft)
        pointed = self.pointed_step(draft)
        if pointed is None:
            self._report_pointer(draft)
        current = [f for f in draft.folders if pointed is None or (f.step or 0) <= pointed]
        beyond = draft.folders[len(current) :]
        draft.findings += self.compare_current([folder for folder in current if not folder.cut])
        self.compare(beyond)  # they may be another job's, with other settings
        for folder in beyond:
            folder.barred = "is newer than the trainer's pointer"
        # The pointer is written last of all, so it is what says that a save has finished.
        for at, folder in enumerate(draft.folders if pointed is not None else ()):
            if folder.problem:
                folder.problem = replace(folder.problem, unfinished=at >= len(current))

    def compare_current(self, folders: list[Folder]) -> list[Finding]:
        """`compare` for the saves up to the pointer, where a format tells the two apart."""
        return self.compare(folders)

    def _add_target(self, draft: Draft) -> None:
        """The pointer's save counts even if it is gone, or is not named like the others."""
        path = draft.pointer
        if path is None or draft.named or any(folder.path == path for folder in draft.folders):
            return
        name, listing = text.name(path), draft.tree.list(draft.path)
        step = self._step_in(name, draft.options)
        if name in listing.dirs:
            step = self.lone_step(draft.tree, path) if step is None else step
            target = self.folder(draft.tree, path, step, draft.options)
            target.keep_if_linked(name in listing.links)
        elif draft.options.depth > Depth.state and step is not None:
            target = Folder(draft.tree, path, step, self)
            target.problem = Problem(f"{target.name} is missing")
        else:
            if step is None:  # nothing places it among the saves, so it bars none of them
                draft.pointer = None
            return
        draft.folders = sorted([*draft.folders, target], key=lambda folder: folder.step or 0)

    def _report_pointer(self, draft: Draft) -> None:
        absent = draft.pointer_file is None
        if absent and not any(folder.finished for folder in draft.folders):
            return  # it is written after the first save
        draft.needs_repair = draft.pointer_fault
        hint = "Saves are ordered by step meanwhile. Run `ckptctl repair` to write the pointer."
        draft.findings.append(Finding("bad-state", "error", f"{draft.pointer_fault}.", hint))

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """The pointer ends the first save, and only later ones leave anything to rotate."""
        assert isinstance(run.detail, Notes)
        return () if run.detail.pointer_file is None and not run.leftovers else None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        pointer, path = run.series[0].pointer, target.saves[0].path
        if pointer == path:
            return Repair()
        assert isinstance(run.detail, Notes)
        old = next((c.step or 0 for c in run.checkpoints if c.saves[0].path == pointer), None)
        if old is None and pointer:
            old = self._step_in(text.name(pointer), Options())
        edit = Edit(
            f"{run.path}/{self.pointer_name}",
            run.detail.pointer_file,
            self.pointer_content(text.name(path), target.step or 0).encode(),
            f"pointer {'none' if old is None else old} -> {target.step or 0}",
        )
        # Saves that were beyond the old pointer already are not this repair's to abandon.
        cut = tuple(
            checkpoint.saves[0]
            for checkpoint in run.checkpoints
            if (step := checkpoint.step or 0) > (target.step or 0)
            and (old is None or step <= old)
            and checkpoint.saves[0].files
        )
        return Repair((edit,), cut)
