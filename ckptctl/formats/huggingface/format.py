"""What a Trainer save needs, and what the saves of a run say about each other."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Literal

from ckptctl import text
from ckptctl.containers.reading import JSON_LIMIT, too_large
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.huggingface import (
    headers,
    histories,
    names,
    on_deepspeed,
    records,
    staging,
    trained,
)
from ckptctl.formats.huggingface.logs import TrainerLogging
from ckptctl.formats.huggingface.names import SHARD_SUFFIXES
from ckptctl.formats.stepdirs import neighbours, pretrained
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.engine import names as engine
from ckptctl.formats.stepdirs.engine import state
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.format import StepFormat
from ckptctl.formats.trail import Trail
from ckptctl.model import Depth, File, Role, Run, Save
from ckptctl.storage import Archived, Storage, Tree

_TRAINING = Piece("", "optimizer, scheduler or RNG state", optimizer=True)
_SCALER = Piece("training", names.SCALER)
_SCHEDULER = Piece("engine", names.SCHEDULER)
_SIGNS = (names.STATE, names.ARGUMENTS, names.INCOMPLETE, names.RNG, "rng_state_0.pth")


class HuggingFace(StepFormat):
    name = "huggingface"
    logging = TrainerLogging()

    def role(self, name: str) -> Role | None:
        return names.role(name) or on_deepspeed.role(name)

    def holds_model(self, name: str) -> bool:
        if role := self.role(name):
            return role in ("weights", "mixed")
        # An index may list shards under any name.
        return name == names.SHARDED_WEIGHTS or ("/" not in name and name.endswith(SHARD_SUFFIXES))

    def recognises(self, tree: Tree, path: str) -> bool:
        return any(name in tree.list(path).files for name in _SIGNS)

    def is_own_directory(self, name: str) -> bool:
        return name in names.SHARDED or on_deepspeed.is_tag(name)

    def resume_reads(self, folder: Folder, link: str) -> bool:
        if on_deepspeed.tags(folder.own) and names.role(link) == "weights":
            return False
        return super().resume_reads(folder, link)

    def is_final_model(self, name: str) -> bool:
        # Under ZeRO-3 a job that gathers no weights ends with the engine's state instead.
        return (
            pretrained.is_weights(name) or bool(on_deepspeed.role(name)) or name == engine.POINTER
        )

    def saves(self, tree: Tree, path: str, options: Options) -> Steps:
        return staging.with_upload(self, tree, path, super().saves(tree, path, options))

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        site = super().detect(tree, path, options)
        if site is None:
            return None
        staged = (name for _, name in staging.staged(tree.list(path)))
        uploaded = site.members == (staging.UPLOADED,)
        return replace(site, members=(*site.members, *staged), newly_found=uploaded)

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        """A job's own loop may give DeepSpeed a `checkpoint-N` for each save."""
        basis = super().basis(tree, path, saves, options)
        paths = [f"{path}/{name}" for name in reversed(saves)]
        shown = any(self.trainer.shows_in(tree.list(at)) for at in paths)
        if not shown and any(self.others_mark(tree.list(at).files) for at in paths):
            return None  # other scripts save their arguments under the Trainer's name too
        folders = (self.folder(tree, f"{path}/{name}", None, options) for name in saves)
        return None if basis == "names" and any(folder.opt_in for folder in folders) else basis

    def is_lone_save(self, tree: Tree, path: str) -> bool:
        # Many jobs end by writing their model and state to the output directory. That is no save.
        files = tree.list(path).files
        if self.trainer.stripped_mark in files:
            return True
        if names.rng_ranks(files) or any(name in files for name in names.ARCHIVES):
            return True
        return bool(records.read_arguments(tree.storage, files.get(names.ARGUMENTS)).model_only)

    def lone_step(self, tree: Tree, path: str) -> int | None:
        with suppress(Archived):
            state = records.read_state(tree.storage, tree.list(path).files.get(names.STATE))
            return state.step if state else None
        return None

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        engines = on_deepspeed.own(folder)
        folder.claim([*names.own(folder.names), *engines], names.STATE)
        folder.opt_in = on_deepspeed.FORMAT if engines else None
        staging.mark_upload(folder)
        folder.like_export = all(pretrained.role(n) or n == "README.md" for n in folder.own)
        if names.INCOMPLETE in folder.names:
            folder.fail(names.INCOMPLETE, "says that the save did not finish", unfinished=True)
        folder.need_marker(names.STATE)
        folder.need([names.STATE])
        if unjudged := names.unjudged(folder.user_files, bool(on_deepspeed.tags(engines))):
            folder.leave_unjudged(unjudged)
        folder.also_checked += names.named_adapters(folder.names)
        folder.optimizer = any(map(names.is_optimizer, folder.own))
        folder.scopes.add("")
        if on_deepspeed.tags(engines):
            self._describe_engine(folder, tree, options)
            return
        _need_weights(folder, optional=bool(unjudged))
        if engines and not unjudged and names.has_rng(folder.names):
            folder.fail(f"{engine.PREFIX}{folder.step or '*'}", "is missing")
        _need_training_state(folder, bool(unjudged))
        world = options.world_size
        if world and 0 < len(folder.ranks) < world:
            if _arguments(tree.storage, folder).world == len(folder.ranks):
                have = text.count(len(folder.ranks), "rank")
                folder.barred = f"has RNG state for {have}, not {world}"
            else:
                folder.need([f"rng_state_{rank}.pth" for rank in range(world)], range(world))

    def _describe_engine(self, folder: Folder, tree: Tree, options: Options) -> None:
        on_deepspeed.describe(folder, tree.storage, options)
        if not self.recognises(tree, folder.path):
            folder.keep("nothing shows that the Trainer wrote it", guess=True)
        if names.SCHEDULER in folder.names:
            folder.need([names.SCHEDULER])
            folder.pieces.add(_SCHEDULER)
        elif not names.has_rng(folder.names) and _arguments(tree.storage, folder).model_only:
            # ZeRO-3 saves the engine all the same, since that is where its weights are.
            if not on_deepspeed.engine_of(folder, tree.storage, options).record.scheduler:
                why = f"it was saved with save_only_model, and a resume needs {names.SCHEDULER}"
                folder.barred = folder.barred or why
            return
        folder.pieces.add(_TRAINING)
        folder.scopes.add(_SCHEDULER.scope)
        if folder.ranks:
            _need_rng(folder)

    def stands_alone(self, draft: Draft, folder: Folder) -> bool:
        return _TRAINING in folder.pieces

    def judge(self, draft: Draft) -> None:
        arguments = cache(lambda folder: _arguments(draft.tree.storage, folder))

        def meant(folder: Folder, piece: Piece) -> bool | None:
            if piece == _SCHEDULER:
                found = on_deepspeed.engine_of(folder, draft.tree.storage, draft.options)
                return None if found.record.scheduler is None else not found.record.scheduler
            model_only, fp16, world = arguments(folder)
            if piece == _TRAINING:
                return None if model_only is None else not model_only
            if piece == _SCALER:
                return False if fp16 is False else None
            if piece.scope != "ranks":
                return None
            world = world or draft.options.world_size
            return None if world is None else world > len(folder.ranks)

        draft.findings += neighbours.compare(draft.folders, meant)
        finished = [folder for folder in draft.folders if folder.finished]
        for folder in finished:
            if (size := folder.file(names.STATE).size) > JSON_LIMIT:
                draft.over_limit = f"{folder.path}/{names.STATE} {too_large(size, JSON_LIMIT)}"
        stripped = finished and not any(_TRAINING in folder.pieces for folder in draft.folders)
        if stripped and meant(finished[-1], _TRAINING):
            for folder in finished:
                if not folder.problem:
                    folder.lack(_TRAINING, "though the job did not set save_only_model")

    def annotate(self, draft: Draft) -> None:
        storage = draft.tree.storage

        def is_whole(folder: Folder) -> bool:
            with suppress(Archived):
                return not self.check_index(storage, folder.save()).problem
            return False

        histories.annotate(draft, is_whole)
        draft.leftovers += staging.leftovers(self, draft, is_whole)

    def inspect(self, inspection: Inspection) -> None:
        tagged = on_deepspeed.tags(inspection.files)
        headers.inspect(inspection, on_deepspeed.inspect if tagged else None)

    def trail(self, storage: Storage, run: Run, steps: Collection[int]) -> Trail | None:
        from ckptctl.formats.huggingface import trails

        return trails.read(storage, run, steps)

    def with_weights(self, storage: Storage, save: Save, state: Sequence[File]) -> Iterable[File]:
        return trained.only_in_engine(storage, save, state)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        return super().unchecked(save, depth) or state.unchecked(save, depth)


def _arguments(storage: Storage, folder: Folder) -> records.Arguments:
    there = names.ARGUMENTS in folder.names
    return records.read_arguments(storage, folder.file(names.ARGUMENTS) if there else None)


def _need_sharded(folder: Folder, directory: str) -> None:
    folder.need([f"{directory}/.metadata"])
    folder.needed += [name for name in folder.own if name.startswith(f"{directory}/")]


def _need_weights(folder: Folder, optional: bool) -> None:
    weights = names.weights(folder.names)
    shards = [match for name in folder.own if (match := pretrained.SHARD.fullmatch(name))]
    if len(weights) > 1:
        folder.keep(f"it has both {weights[0]} and {weights[1]}, and one may be yours", guess=True)
    if weights and weights[0] in pretrained.INDEXES.values():
        # Shards under a model's own names are read, but stay the user's to delete.
        folder.also_checked += [n for n in folder.other_state if n.endswith(SHARD_SUFFIXES)]
    if weights and weights[0] not in pretrained.INDEXES.values():
        folder.need(weights[:1])
    elif shards:
        folder.need(weights[:1] or [pretrained.INDEXES[shards[0][3]]])
        # With stale shards of another count beside them, only the index knows which are needed.
        if len({match.group(2, 3) for match in shards}) == 1:
            stem, (total, suffix) = shards[0][0].partition("-")[0], shards[0].group(2, 3)
            folder.need([f"{stem}-{n:05}-of-{total}.{suffix}" for n in range(1, int(total) + 1)])
    elif weights:
        if not any(name.endswith(SHARD_SUFFIXES) for name in folder.user_files):
            folder.fail(weights[0], "lists shards that are missing")
        folder.need(weights[:1])
    if names.SHARDED_WEIGHTS in folder.directories:
        _need_sharded(folder, names.SHARDED_WEIGHTS)
    elif names.FSDP_WEIGHTS in folder.names:
        folder.need([names.FSDP_WEIGHTS])
    elif not weights and not optional:
        if names.named_adapters(folder.names) and "adapter_config.json" not in folder.names:
            folder.leave_unjudged("a set of adapters in subdirectories")
        else:
            adapter = "adapter_config.json" in folder.names
            folder.need([pretrained.ADAPTERS[0] if adapter else pretrained.SINGLE[0]])
    if weights and weights[0] in pretrained.ADAPTERS:
        folder.need(["adapter_config.json"])


def _need_training_state(folder: Folder, unjudged: bool) -> None:
    """The optimizer, the scheduler and the RNG state are saved together or not at all."""
    ranks = names.rng_ranks(folder.names)
    sharded = names.SHARDED_OPTIMIZER in folder.directories
    present = [name for name in names.ARCHIVES[1:] if name in folder.names]
    if not (ranks or sharded or present or unjudged):
        return
    folder.pieces.add(_TRAINING)
    folder.scopes.add(_SCALER.scope)
    if sharded:
        _need_sharded(folder, names.SHARDED_OPTIMIZER)
    elif not unjudged:
        fsdp = names.FSDP_OPTIMIZER in folder.names or names.FSDP_WEIGHTS in folder.names
        folder.need([names.FSDP_OPTIMIZER if fsdp else names.OPTIMIZER])
    if not unjudged:
        folder.need([names.SCHEDULER])
    if names.SCALER in folder.names:
        folder.pieces.add(_SCALER)
        folder.need([names.SCALER])
    if ranks:
        folder.ranks = tuple(range(max(ranks[-1] + 1, 2)))  # one rank alone gets no number
        _need_rng(folder)
        folder.scopes.add("ranks")
        folder.pieces.update(Piece("ranks", f"rng_state_{rank}.pth") for rank in ranks)
    elif present or not unjudged:
        folder.ranks = (0,)
        _need_rng(folder)


def _need_rng(folder: Folder) -> None:
    before = folder.problem
    files = [f"rng_state_{rank}.pth" for rank in folder.ranks] if folder.ranks[1:] else [names.RNG]
    folder.need(files, folder.ranks)
    if folder.ranks[1:] and folder.problem and not before:  # the Trainer only logs an absent one
        folder.problem = replace(folder.problem, loads_anyway=True)
