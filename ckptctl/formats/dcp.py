"""PyTorch distributed checkpoints: `step-N/` with `.metadata` and `__R_K.distcp` shards."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

from ckptctl import text
from ckptctl.containers import dcp_metadata
from ckptctl.containers.dcp_metadata import LIMIT, SHARD
from ckptctl.containers.reading import Damage, read_whole
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import dist_checkpointing, distributed, neighbours
from ckptctl.formats.stepdirs.distributed import MARKER, RANK_MARKER, RANK_METADATA, metadata_files
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.formats.stepdirs.layout import numbered
from ckptctl.model import Depth, Finding, Role, Save
from ckptctl.storage import Archived, Listing, Storage, Tree

_TORCHTITAN = "step-"  # any other name is a job's own
_OPTIMIZER = Piece("", "optimizer state", optimizer=True)
_MUCH_SMALLER = 0.75
_SAME_ITEMS = 64  # bytes: the metadata of like saves differs only in its path and a few numbers


class Dcp(StepFormat):
    name = "dcp"

    def role(self, name: str) -> Role | None:
        return "mixed" if distributed.writes(name) else None

    def holds_model(self, name: str) -> bool:
        return "/" not in name

    def steps(self, listing: Listing, options: Options) -> Steps:
        if options.step_pattern:
            return _matching(listing, options.step_pattern)
        spellings = {name.rstrip("0123456789") for name in listing.dirs}
        # Numbers after different words do not compare, so a run has one spelling.
        for prefix in (word + mark for word in self.trainer.prefixes for mark in (*"-_=", "")):
            if prefix in spellings and (steps := numbered(listing, prefix)):
                return steps
        return []

    def others_mark(self, names: Iterable[str]) -> str | None:
        """Under any name, megatron-core's save needs more than this format checks."""
        marks = (dist_checkpointing.MARKER, dist_checkpointing.COMMON)
        return next((name for name in names if name in marks), None)

    def recognises(self, tree: Tree, path: str) -> bool:
        files = tree.list(path).files
        return any(map(distributed.writes, files)) and not self.others_mark(files)

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        if dist_checkpointing.wrote_run(tree, path, saves):
            return None
        basis = super().basis(tree, path, saves, options)
        return basis if basis == "files" or saves[0].startswith(_TORCHTITAN) else None

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        shards = {name: int(m[1]) for name in folder.names if (m := SHARD.fullmatch(name))}
        per_rank = [int(m[1]) for name in folder.names if (m := RANK_METADATA.fullmatch(name))]
        marker = RANK_MARKER if per_rank and MARKER not in folder.names else MARKER
        folder.claim(filter(distributed.writes, folder.names), marker)
        folder.need_marker(marker)
        folder.ranks = tuple(range(max([*shards.values(), *per_rank], default=-1) + 1))
        folder.needed += shards  # an empty one is normal, so only the metadata can judge them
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
        # torchtitan passes over saves with no metadata. A job's own code may take the highest.
        return not name.startswith(_TORCHTITAN)

    def point(self, draft: Draft, steps: Steps) -> None:
        for _, name in reversed(steps):
            files = draft.tree.list(f"{draft.path}/{name}").files
            if self.picks_by_name(name) or MARKER in files or RANK_MARKER in files:
                draft.pointer = f"{draft.path}/{name}"
                return

    def stands_alone(self, draft: Draft, folder: Folder) -> bool:
        return bool(folder.optimizer or _has_optimizer(draft.tree.storage, [folder]))

    def judge(self, draft: Draft) -> None:
        finished = [folder for folder in draft.folders if folder.finished]
        reads = draft.options.depth > Depth.state
        distributed.refuse_large(draft)
        for at, folder in enumerate(finished):
            nearby = {name for other in finished[max(at - 1, 0) : at + 2] for name in other.needed}
            nearby.update(f"__{rank}_0.distcp" for rank in folder.ranks or (0,))
            if reads and any(map(SHARD.fullmatch, nearby - {*folder.own})):
                _find_missing_shards(draft.tree.storage, folder)
        if reads:
            _find_optimizers(draft, finished)

        def meant(folder: Folder, piece: Piece) -> bool | None:
            resized = not piece.optimizer and draft.options.world_size == len(folder.ranks)
            return False if resized else None

        draft.findings += neighbours.compare(draft.folders, meant)

    def annotate(self, draft: Draft) -> None:
        if draft.options.resume_only:
            return
        # A job may have its own names for optimizer state. Then only the size shows its absence.
        largest_later = None
        for folder in reversed([f for f in draft.folders if f.finished and not f.problem]):
            size = sum(folder.file(name).size for name in folder.own)
            if largest_later is not None and largest_later < size * _MUCH_SMALLER:
                folder.keep("later saves are much smaller, and may hold only the weights", True)
            largest_later = max(size, largest_later or 0)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if depth < Depth.data or save.unjudged:
            return super().unchecked(save, depth)
        return (
            ".metadata has no checksum, and a shard of the same size"
            " copied from another step would go unnoticed."
        )


def _matching(listing: Listing, pattern: re.Pattern[str]) -> Steps:
    group = "step" if "step" in pattern.groupindex else min(pattern.groups, 1)
    steps = []
    for name in listing.dirs:
        match = pattern.search(name)
        digits = (match[group] or "") if match else ""
        if digits.isdecimal() and len(digits) < 19:
            steps.append((int(digits), name))
    return sorted(steps)


def _find_missing_shards(storage: Storage, folder: Folder) -> None:
    """The listing suggests that a shard is gone. Only the metadata knows if it was needed."""
    for name in metadata_files(folder.own):
        with suppress(Damage, Archived):  # `index` reports it
            listed = dcp_metadata.parse(read_whole(storage, folder.file(name), LIMIT))
            for shard in sorted(listed.shards.keys() - folder.names.keys()):
                folder.fail(shard, "is missing")


def _has_optimizer(storage: Storage, alike: Sequence[Folder]) -> bool | None:
    """The answer of the first of these saves whose metadata can be read."""
    for folder in alike:
        with suppress(Damage, Archived):
            files = map(folder.file, metadata_files(folder.own))
            return any(dcp_metadata.has_optimizer(read_whole(storage, f, LIMIT)) for f in files)
    return None


def _find_optimizers(draft: Draft, finished: Sequence[Folder]) -> None:
    """Only the metadata names what a save holds. One of each size is read."""
    kinds: list[list[Folder]] = []
    sizes = {f: sum(f.file(name).size for name in metadata_files(f.own)) for f in finished}
    for folder in sorted(finished, key=sizes.__getitem__):
        if not kinds or sizes[folder] - sizes[kinds[-1][-1]] > _SAME_ITEMS:
            kinds.append([])
        kinds[-1].append(folder)
    lone = len(draft.folders) == 1 and draft.folders[0].name.startswith(_TORCHTITAN)
    for alike in kinds if kinds[1:] or lone or any(f.other_state for f in finished[-2:]) else ():
        answer = _has_optimizer(draft.tree.storage, alike)
        for folder in alike:
            folder.optimizer = answer or (None if folder.other_state else answer)
    full = [folder for folder in finished if folder.optimizer]
    for folder in full:
        folder.pieces.add(_OPTIMIZER)
    for folder in (folder for folder in finished if folder.optimizer is False):
        if not folder.name.startswith(_TORCHTITAN):
            folder.scopes.add(_OPTIMIZER.scope)
        elif full:  # torchtitan ends a job with a save of the weights alone
            folder.weights_only = not folder.problem
        elif lone:
            message = f"{folder.name} names no optimizer state."
            hint = "If torchtitan ended a job with it, the job cannot resume from it."
            draft.findings.append(Finding("less-saved", "warning", message, hint))
