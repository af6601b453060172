"""What differs between the trainers that save a directory per step.

A trainer must say what its files are (`role`) and which of them a resume needs (`describe`).
The rest has defaults that fit a trainer which resumes from the highest step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from ckptctl import text
from ckptctl.formats import known
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import distributed, neighbours, stripped
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Role
from ckptctl.storage import Listing, Tree

ARCHIVES = (".pt", ".pth", ".bin", ".ckpt")
_MARKS = ("_METADATA", ".ocdbt", ".index", ".pb")  # of saves whose other files have no suffix


class Layout(ABC):
    name: str
    few_saves: int | None = None  # `latest` lists every save up to this many, if not the usual
    skims = True  # no resume point depends on the times of older saves

    @cached_property
    def trainer(self) -> known.Trainer:
        return known.named(self.name)

    @abstractmethod
    def role(self, name: str) -> Role | None:
        """The role of a file, named from the top of the save. None if it is not the trainer's."""

    @abstractmethod
    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        """Fill in what the folder's own listing shows."""

    def holds_model(self, name: str) -> bool:
        """Whether a fault in this file harms the weights."""
        return self.role(name) in ("weights", "mixed")

    def is_own_directory(self, name: str) -> bool:
        return False

    def resume_reads(self, folder: Folder, link: str) -> bool:
        """Whether the target of a dangling link is needed. A second copy of the weights is not."""
        return not (
            self.role(link) == "weights" and self.holds_model(link) and folder.weights_whole
        )

    def steps(self, listing: Listing, options: Options) -> Steps:
        """The subdirectories that are named like saves."""
        return numbered(listing, self.trainer.prefixes[0])

    def saves(self, tree: Tree, path: str, options: Options) -> Steps:
        """`steps`, and any saves whose names do not give their step."""
        return self.steps(tree.list(path), options)

    def recognises(self, tree: Tree, path: str) -> bool:
        """Whether the directory holds a file that only this trainer writes."""
        return self.trainer.shows_in(tree.list(path))

    def is_lone_save(self, tree: Tree, path: str) -> bool:
        return self.recognises(tree, path)

    def lone_step(self, tree: Tree, path: str) -> int | None:
        """The step of a save whose name does not give it."""
        return None

    def picks_by_name(self, name: str) -> bool:
        """Whether the trainer would take this directory, if highest, whatever it holds."""
        return True

    def point(self, draft: Draft, steps: Steps) -> None:
        """Set the draft's pointer, listing as little as possible."""
        draft.pointer = f"{draft.path}/{steps[-1][1]}" if steps else None

    def judge(self, draft: Draft) -> None:
        """Whatever takes more than one folder to see."""
        draft.findings += neighbours.compare(draft.folders, lambda *_: None)

    def annotate(self, draft: Draft) -> None:  # noqa: B027
        """Add holds, metrics and warnings, which no resume point depends on."""

    def stands_alone(self, draft: Draft, folder: Folder) -> bool:
        """Whether older saves can say nothing against one that agrees with its predecessor."""
        return bool(folder.optimizer)

    def inspect(self, inspection: Inspection) -> None:
        """Read the indexes and headers of those of the trainer's files that are there."""
        inspect_by_suffix(inspection, inspection.files)

    def others_mark(self, names: Iterable[str]) -> str | None:
        """A file which shows that another trainer wrote these, though they have our names."""
        return next((name for name in names if name in self._others_marks), None)

    @cached_property
    def _others_marks(self) -> set[str]:
        others = map(known.named, self.trainer.yields_to)
        # One that is read and has a pointer takes the whole run by that.
        return {s for other in others if not (other.reader and other.pointers) for s in other.signs}

    def folder(
        self, tree: Tree, path: str, step: int | None, options: Options, skim: bool = False
    ) -> Folder:
        folder = Folder(tree, path, step, self, skim)
        marked = folder.names.pop(self.trainer.stripped_mark, None)
        folder.stripped = marked is not None  # until `describe` has shown what is left
        self.describe(folder, tree, options)
        if marked:
            stripped.adopt(folder, self.trainer.stripped_mark, marked)
        for name in folder.dangling:
            if self.resume_reads(folder, name):
                folder.fail_for_link(name)
        common = not folder.finished and all(self.role(name) == "side" for name in folder.own)
        if folder.own and common and not self.recognises(tree, path):
            folder.keep("nothing shows that the trainer wrote its files", guess=True)
        if not folder.user_files:
            return folder
        if mark := self.others_mark(folder.user_files):
            if not folder.finished:
                folder.own = []
            folder.leave_unjudged(f"another trainer's {mark}")
        elif folder.foreign and (
            folder.other_state or any(n.endswith(_MARKS) for n in folder.names)
        ):
            folder.leave_unjudged("files in another layout")
        distributed.need_nested(folder)
        if folder.unjudged:
            folder.check_too(n for n in folder.other_state if not n.endswith(".pkl"))
        elif folder.finished and not folder.has_model and folder.other_state:
            other = text.printable(folder.other_state[0])
            folder.keep(f"its weights may be in {other}", guess=True)
        return folder


def inspect_by_suffix(inspection: Inspection, names: Iterable[str], certain: bool = True) -> None:
    """`certain`: a file named like one of `torch.save` is one."""
    names = sorted(names)
    for name in distributed.metadata_files({*names}):
        distributed.inspect(inspection, name)
    inspection.read_safetensors({name: () for name in names if name.endswith(".safetensors")})
    archives = [name for name in names if name.endswith(ARCHIVES)]
    if inspection.read_archives(archives, certain):
        inspection.distinct |= any(map(inspection.holds_model, archives))


def numbered(listing: Listing, prefix: str) -> list[tuple[int, str]]:
    """The subdirectories named `prefix` and a number, which a 64-bit column can hold."""
    return sorted(
        (int(digits), name)
        for name in listing.dirs
        if name.startswith(prefix)
        and (digits := name[len(prefix) :]).isdecimal()
        and len(digits) < 19
    )
