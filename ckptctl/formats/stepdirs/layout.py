"""What differs between the trainers that save a directory per step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptctl import text
from ckptctl.formats.base import Options, Part
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Depth, Finding, Leftover, Save, Verdict
from ckptctl.storage import Storage, Tree

Steps = Sequence[tuple[int, str]]
_LITTER = {".DS_Store", ".gitkeep", ".keep"}


@dataclass
class Draft:
    """A run while it is being judged."""

    tree: Tree
    path: str
    options: Options
    folders: list[Folder] = field(default_factory=list)
    pointer: str | None = None
    pointer_fault: str | None = None
    findings: list[Finding] = field(default_factory=list)
    swept: list[Folder] = field(default_factory=list)  # the trainer removed them: no gap
    leftovers: list[Leftover] = field(default_factory=list)
    needs_repair: str | None = None
    over_limit: str | None = None
    strays: tuple[Save, ...] = ()
    pointer_file: bytes | None = None


class Layout(ABC):
    name: str

    @abstractmethod
    def recognises(self, tree: Tree, path: str) -> bool:
        """Whether the directory holds a file that only this trainer writes."""

    def picks_by_name(self, name: str) -> bool:
        """Whether the trainer would take this directory, if highest, whatever it holds."""
        return False

    def is_own_directory(self, name: str) -> bool:
        return False

    @abstractmethod
    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        """Fill in what the folder's own listing shows."""

    @abstractmethod
    def point(self, draft: Draft, steps: Steps) -> None:
        """Set the draft's pointer, listing as little as possible."""

    @abstractmethod
    def judge(self, draft: Draft) -> None:
        """Whatever takes more than one folder to see."""

    def annotate(self, draft: Draft) -> None:  # noqa: B027
        """Add holds and metrics, which no resume depends on."""

    def stands_alone(self, folder: Folder) -> bool:
        """Whether older saves can say nothing against one that agrees with its predecessor."""
        return True

    @abstractmethod
    def inspect(self, inspection: Inspection) -> None:
        """Read the save's indexes and headers, and raise Broken at the first fault."""

    @abstractmethod
    def unchecked(self, save: Save, depth: Depth) -> str | None: ...

    def is_lone_save(self, tree: Tree, path: str) -> bool:
        return self.recognises(tree, path)

    def lone_step(self, tree: Tree, path: str) -> int | None:
        """The step of a save whose name does not give it."""
        return None

    def folder(self, tree: Tree, path: str, step: int | None, options: Options) -> Folder:
        folder = Folder(tree, path, step, self.is_own_directory)
        self.describe(folder, tree, options)
        return folder

    def members(
        self, tree: Tree, path: str, steps: Steps, options: Options
    ) -> tuple[str, ...] | None:
        """The subdirectories that are this trainer's saves, or None if this is not its run."""
        names = tuple(name for _, name in steps)
        if not self.owns(tree, path, names, options):
            return None
        if options.resume_only:
            return names
        tree.preload(path)
        return tuple(
            name
            for name in names
            if self.recognises(tree, f"{path}/{name}")
            or not self.folder(tree, f"{path}/{name}", None, options).foreign
        )

    def owns(self, tree: Tree, path: str, saves: Sequence[str], options: Options) -> bool:
        if any(self.recognises(tree, f"{path}/{name}") for name in reversed(saves)):
            return True
        # A first save that was killed early is still not "nothing saved", if no one else's.
        if any(
            n in ("checkpoint", "latest") or n.endswith(".index") for n in tree.list(path).files
        ):
            return False
        folders = (self.folder(tree, f"{path}/{name}", None, options) for name in saves)
        return all(text.name(name) in _LITTER for f in folders for name in f.user_files)

    def verdict(self, storage: Storage, save: Save) -> Verdict:
        inspection = Inspection(storage, save)
        try:
            self.inspect(inspection)
        except Broken as broken:
            return Verdict(Depth.index, broken.problem)
        fingerprint = inspection.digest.hexdigest()[:32] if inspection.distinct else None
        return Verdict(Depth.index, None, fingerprint)

    def parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        inspection = Inspection(storage, save)
        try:
            self.inspect(inspection)
        except Broken as broken:  # it has changed since `check_index`
            return [Part("index", 0, broken.problem)]
        return inspection.parts()
