"""Which files make a distributed checkpoint, and which save a job would load."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from ckptctl import text
from ckptctl.containers import dcp_metadata
from ckptctl.containers.dcp_metadata import SHARD
from ckptctl.containers.reading import Damage, read_whole, too_large
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import distributed, neighbours
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import Draft, Layout, Steps
from ckptctl.model import Depth, Save
from ckptctl.storage import Storage, Tree

MARKER, RANK_MARKER = ".metadata", "__0.metadata"
_RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")
_OTHER = re.compile(r"(__[0-9]{1,6})?\.metadata(\.tmp)?")
_MEGATRON = ("metadata.json", "common.pt")
_MUCH_SMALLER = 0.75


def writes(name: str) -> bool:
    return bool(SHARD.fullmatch(name) or _OTHER.fullmatch(name))


class DcpLayout(Layout):
    name = "dcp"

    def recognises(self, tree: Tree, path: str) -> bool:
        files = tree.list(path).files
        return any(map(writes, files)) and not any(name in files for name in _MEGATRON)

    def owns(self, tree: Tree, path: str, saves: Sequence[str], options: Options) -> bool:
        if "latest_checkpointed_iteration.txt" in tree.list(path).files:
            return False  # Megatron's or verl's, which follow that pointer
        if saves[0].startswith("step-"):
            return super().owns(tree, path, saves, options)
        return any(self.recognises(tree, f"{path}/{name}") for name in reversed(saves))

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        shards = {name: int(m[1]) for name in folder.names if (m := SHARD.fullmatch(name))}
        per_rank = [int(m[1]) for name in folder.names if (m := _RANK_METADATA.fullmatch(name))]
        marker = RANK_MARKER if per_rank and MARKER not in folder.names else MARKER
        folder.claim(filter(writes, folder.names), marker)
        folder.need_marker(marker)
        folder.ranks = tuple(range(max([*shards.values(), *per_rank], default=-1) + 1))
        folder.needed += shards  # an empty one is normal, so only the metadata can judge them
        if any(name in folder.names for name in _MEGATRON):
            folder.keep("it holds Megatron's files, which are not judged")
        if marker == MARKER:
            folder.need([MARKER])
            if per_rank:
                folder.keep("it has both shared and per-rank metadata")
            return
        folder.need([f"__{rank}.metadata" for rank in folder.ranks], folder.ranks)
        folder.scopes.add("ranks")
        folder.pieces = {Piece("ranks", f"files of rank {rank}") for rank in folder.ranks}
        if options.world_size not in (None, len(folder.ranks)):
            folder.barred = (
                f"has metadata for each of {text.count(len(folder.ranks), 'rank')},"
                f" so {options.world_size} cannot load it"
            )

    def picks_by_name(self, name: str) -> bool:
        # `step-N` is torchtitan's name, and it passes over saves with no metadata. Any other
        # name is a job's own, and the least that its code may do is take the highest.
        return not name.startswith("step-")

    def point(self, draft: Draft, steps: Steps) -> None:
        for _, name in reversed(steps):
            files = draft.tree.list(f"{draft.path}/{name}").files
            if self.picks_by_name(name) or MARKER in files or RANK_MARKER in files:
                draft.pointer = f"{draft.path}/{name}"
                return

    def judge(self, draft: Draft) -> None:
        finished = [folder for folder in draft.folders if folder.finished]
        for at, folder in enumerate(finished):
            for name in _metadata_files(folder.own):
                if (size := folder.file(name).size) > dcp_metadata.LIMIT:
                    draft.over_limit = f"{folder.path}/{name} {too_large(size, dcp_metadata.LIMIT)}"
            nearby = {name for other in finished[max(at - 1, 0) : at + 2] for name in other.needed}
            nearby.update(f"__{rank}_0.distcp" for rank in folder.ranks or (0,))
            if draft.options.depth > Depth.state and any(
                map(SHARD.fullmatch, nearby - {*folder.own})
            ):
                _find_missing_shards(draft.tree.storage, folder)
        world = draft.options.world_size
        draft.findings += neighbours.compare(
            draft.folders, lambda folder, _: False if world == len(folder.ranks) else None
        )

    def annotate(self, draft: Draft) -> None:
        # torchtitan ends a job with a save of the weights alone. Only its size shows that.
        largest_later = None
        for folder in reversed([f for f in draft.folders if f.finished and not f.problem]):
            size = sum(folder.file(name).size for name in folder.own)
            if largest_later is not None and largest_later < size * _MUCH_SMALLER:
                folder.keep("later saves are much smaller, and may hold only the weights")
            largest_later = max(size, largest_later or 0)

    def inspect(self, inspection: Inspection) -> None:
        for name in _metadata_files(sorted(inspection.files)) or [MARKER]:
            distributed.inspect(inspection, name)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if depth < Depth.data:
            return None
        return (
            ".metadata has no checksum, and none ties a shard to its save:"
            " a whole shard of the same size from another step passes."
        )


def _metadata_files(names: Sequence[str]) -> list[str]:
    return [MARKER] if MARKER in names else [n for n in names if _RANK_METADATA.fullmatch(n)]


def _find_missing_shards(storage: Storage, folder: Folder) -> None:
    """The listing suggests that a shard is gone. Only the metadata knows if it was needed."""
    for name in _metadata_files(folder.own):
        with suppress(Damage):  # `index` reports it
            listed = dcp_metadata.parse(read_whole(storage, folder.file(name), dcp_metadata.LIMIT))
            for shard in sorted(listed.shards.keys() - folder.names.keys()):
                folder.fail(shard, "is missing")
