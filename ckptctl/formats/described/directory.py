"""One directory of saves, read as a description says."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from typing import Literal

from ckptctl import text
from ckptctl.formats import known
from ckptctl.formats.base import Options
from ckptctl.formats.described.description import RANK, STEP, Description, Files
from ckptctl.formats.stepdirs import pointer
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.model import Role
from ckptctl.storage import Listing, Tree


class Highest(StepFormat):
    """The trainer resumes from the highest step."""

    def __init__(self, layout: Description) -> None:
        self.layout, self.name = layout, layout.name
        self.trainer = known.Trainer(layout.name, pointers=(*filter(None, [layout.pointer]),))
        # Without the other resume state, such as the RNG's, a save is damaged and not stripped.
        resume = [one for one in layout.files if one.role == "resume"]
        self._optimizer = [one for one in resume if "optim" in one.pattern.lower()] or resume

    def role(self, name: str) -> Role | None:
        files = self.layout.files_of(name)
        return files.role if files else "side" if name == self.layout.marker else None

    def is_own_directory(self, name: str) -> bool:
        depth = name.count("/") + 1
        patterns = [self.layout.marker, *(one.pattern for one in self.layout.files)]
        above = ("/".join(p.split("/")[:depth]) for p in patterns if p.count("/") >= depth)
        return any(fnmatch.fnmatchcase(name, p.replace(RANK, "[0-9]*")) for p in above)

    def steps(self, listing: Listing, options: Options) -> Steps:
        return sorted((s, n) for n in listing.dirs if (s := self.layout.step(n)) is not None)

    def recognises(self, tree: Tree, path: str) -> bool:
        names = Folder(tree, path, None, self).names
        return self.layout.marker in names or any(map(self.holds_model, names))

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        found = any(self.recognises(tree, f"{path}/{name}") for name in reversed(saves))
        return "files" if found else None

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        found: dict[Files, dict[str, int | None]] = {one: {} for one in self.layout.files}
        for name in folder.names:
            if (files := self.layout.files_of(name)) and (match := files.match(name)):
                found[files][name] = int(match["rank"]) if RANK in files.pattern else None
        seen = [r for one in found if one.needed for r in found[one].values() if r is not None]
        folder.ranks = tuple(range(max(seen, default=-1) + 1))
        folder.claim(filter(self.role, folder.names), self.layout.marker)
        folder.need_marker(self.layout.marker)
        folder.scopes |= {"", "ranks"}
        folder.pieces = {Piece("ranks", f"files of rank {r}", weights=True) for r in folder.ranks}
        for files, names in found.items():
            if files.needed or (names and files.role != "side"):
                self._need(folder, files, names)
            if names and not files.needed and files.role != "side":
                optimizer = files in self._optimizer
                folder.pieces.add(Piece("", files.pattern, optimizer, files.hold_model))
        if self._optimizer:
            folder.optimizer = any(found[files] for files in self._optimizer)
        if folder.ranks and options.world_size not in (None, len(folder.ranks)):
            ranks = text.count(len(folder.ranks), "rank")
            folder.barred = f"has the files of {ranks}, and --world-size is {options.world_size}"

    def _need(self, folder: Folder, files: Files, names: dict[str, int | None]) -> None:
        folder.need(sorted(names))
        have = {*names.values()}
        ranks = [r for r in folder.ranks if r not in have] if RANK in files.pattern else []
        if ranks:
            folder.need([files.pattern.replace(RANK, str(rank)) for rank in ranks], ranks)
        elif files.pattern in folder.directories:
            folder.fail(files.pattern, f'is a directory: describe it as "{files.pattern}/*"')
        elif not names:
            folder.need([files.pattern.replace(RANK, "0")])
        if "*" in files.pattern and RANK not in files.pattern and files.needed:
            # Only the saves beside it show how many there should be.
            labels = (f"file {n} of {files.pattern}" for n in range(2, len(names) + 1))
            folder.pieces |= {Piece("", label, weights=files.hold_model) for label in labels}

    def picks_by_name(self, name: str) -> bool:
        return not self.layout.skips_unfinished

    def point(self, draft: Draft, steps: Steps) -> None:
        for path in (f"{draft.path}/{name}" for _, name in reversed(steps)):
            if not self.layout.skips_unfinished or draft.tree.stat(f"{path}/{self.layout.marker}"):
                draft.pointer = path
                return


class Pointed(pointer.PointerFormat, Highest):
    """The trainer resumes from the save that a file names."""

    if_no_pointer = "the trainer may start from scratch"

    def __init__(self, layout: Description) -> None:
        super().__init__(layout)
        self.pointer_name = layout.pointer or ""
        self.pointer_holds = "a step" if layout.pointer_holds_step else self.pointer_holds

    def point(self, draft: Draft, steps: Steps) -> None:
        listing, name = draft.tree.list(draft.path), self.pointer_name
        if name in listing.links and name not in listing.files:
            above, _, held = listing.links[name].rpartition("/")
            if above != draft.tree.storage.real(draft.path):
                draft.over_limit = f"{draft.path}/{name} leads out of the run. Link it to a save."
            draft.pointer_file = held.encode(errors="replace")
            super().point_at(draft, held, name)
            return
        super().point(draft, steps)
        if not (draft.pointer_fault and draft.pointer_file):
            return
        # A repair would write the pointer as described, and the trainer could not read that.
        held = draft.pointer_file.decode(errors="replace").strip()
        is_step, is_name = pointer.number(held) is not None, self.layout.step(held) is not None
        if "/" in held and self.layout.step(text.name(held.rstrip("/"))) is not None:
            fault = "a path, which a layout cannot describe. Take pointer out of it"
        elif is_step != is_name and is_step != self.layout.pointer_holds_step:
            kind = "step" if is_step else "name"
            fault = f'a {kind}. In the layout, set pointer-holds = "{kind}"'
        else:
            return
        draft.over_limit = f"{draft.path}/{name} holds {fault}."

    def pointed_name(self, content: str) -> str | None:
        if not self.layout.pointer_holds_step:
            return super().pointed_name(content)
        step = pointer.number(content)
        return None if step is None else self.layout.save.replace(STEP, str(step))

    def point_at(self, draft: Draft, name: str, source: str) -> None:
        if self.layout.pointer_holds_step:  # the name may be padded with zeros
            steps = self.steps(draft.tree.list(draft.path), draft.options)
            name = next((there for step, there in steps if step == self.layout.step(name)), name)
        super().point_at(draft, name, source)

    def pointer_content(self, name: str, step: int) -> str:
        return str(step) if self.layout.pointer_holds_step else name


def reader(layout: Description) -> Highest:
    return Pointed(layout) if layout.pointer else Highest(layout)
