"""The saves of one directory that are spelled alike: numbers after other words do not compare."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from ckptctl import text
from ckptctl.formats import known, registry
from ckptctl.formats.accelerate import contents, names, order, peers
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import pretrained
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.engine import state
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.formats.stepdirs.layout import numbered
from ckptctl.model import Depth, File, Role, Save
from ckptctl.storage import Listing, Storage, Tree

_PROBED = 5  # saves from each end: if none of them is Accelerate's, the run is not


class Spelling(StepFormat):
    name = "accelerate"
    skims = False  # file times put its saves in order

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.automatic = prefix == names.AUTOMATIC

    def role(self, name: str) -> Role | None:
        return names.role(name)

    def is_own_directory(self, name: str) -> bool:
        return names.is_own_directory(name)

    def is_final_model(self, name: str) -> bool:
        return pretrained.is_weights(name) or bool(names.of_hook(name))

    def steps(self, listing: Listing, options: Options) -> Steps:
        return numbered(listing, self._prefix) if self._prefix else []

    def recognises(self, tree: Tree, path: str) -> bool:
        files = tree.list(path).files
        return self.trainer.stripped_mark in files or any(map(names.is_rng, files))

    def with_weights(self, storage: Storage, save: Save, state: Sequence[File]) -> Iterable[File]:
        """Whatever the job registered for checkpointing, which is often an average of weights."""
        return [file for file in state if text.name(file.path).startswith("custom_checkpoint_")]

    def is_lone_save(self, tree: Tree, path: str) -> bool:
        hosts = map(known.named, self.trainer.yields_to)
        return self.recognises(tree, path) and not any(h.shows_in(tree.list(path)) for h in hosts)

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        probed = (*saves[: -_PROBED - 1 : -1], *saves[:_PROBED])
        if not any(self.recognises(tree, f"{path}/{name}") for name in probed):
            # A first save that was killed early is still not "nothing saved".
            first = self.automatic and text.name(path) == names.FOLDER and len(saves) == 1
            return super().basis(tree, path, saves, options) if first else None
        # Saves that also have another trainer's files stay that trainer's run, with its records.
        for host in map(known.named, self.trainer.yields_to):
            # A host lists every save. Outside `checkpoints` it was asked, and has done so already.
            shows = (host.shows_in(tree.list(f"{path}/{name}")) for name in probed)
            if text.name(path) == names.FOLDER and self.automatic and not any(shows):
                continue
            run = registry.get(host.name).detect(tree, path, options)
            if run and run.basis == "files" and not set(run.members).isdisjoint(saves):
                return None
        return "files"

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        contents.describe(folder, tree.storage, options)
        world, have = options.world_size, len(folder.ranks)
        # With names of its own, a job may save on the main process alone, as diffusers' scripts do.
        if world and have == 1 and not self.automatic:
            folder.ranks = tuple(range(world))
        elif world and 0 < have < world:
            folder.barred = (
                folder.barred or f"has RNG state for {text.count(have, 'rank')}, not {world}"
            )

    def judge(self, draft: Draft) -> None:
        peers.disown_additions(draft)
        if self.automatic:
            order.arrange(draft)
        draft.findings += peers.compare(draft.folders, draft.options.world_size)

    def inspect(self, inspection: Inspection) -> None:
        contents.inspect(inspection)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        return super().unchecked(save, depth) or state.unchecked(save, depth)
