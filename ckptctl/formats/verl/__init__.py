"""verl: `global_step_N/` with a directory per role, and a pointer file beside them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.stepdirs.format import StepFormat, numbered
from ckptctl.model import Checkpoint, Repair, Run
from ckptctl.storage import Listing, Tree

if TYPE_CHECKING:
    from ckptctl.formats.stepdirs.layout import Layout

POINTER = "latest_checkpointed_iteration.txt"
PREFIX = "global_step_"


class Verl(StepFormat):
    name = "verl"

    def steps(self, listing: Listing, options: Options) -> list[tuple[int, str]]:
        # The pointer holds a number, so it can name no other spelling.
        return [item for item in numbered(listing, PREFIX) if item[1] == f"{PREFIX}{item[0]}"]

    def might_be_save(self, listing: Listing) -> bool:
        return "actor" in listing.dirs or "data_0.pt" in listing.files

    def layout(self) -> Layout:
        from ckptctl.formats.verl.layout import VerlLayout

        return VerlLayout()

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        site, listing = super().detect(tree, path, options), tree.list(path)
        if site or POINTER not in listing.files:
            return site
        # Megatron's pointer has the same name. With no one's saves beside it, they were lost.
        theirs = any(name.startswith(("iter_", "release", "global_step")) for name in listing.dirs)
        return None if theirs else RunLocation(path, self.name)

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        parent, _, name = path.rpartition("/")
        if is_file and name == POINTER and (site := self.detect(tree, parent, options)):
            return RunLocation(site.path, self.name, site.members, state_file=path)
        return super().detect_named(tree, path, is_file, options)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        from ckptctl.formats.verl import pointer

        return pointer.repair(run, target)
