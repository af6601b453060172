"""The `torch` format: a directory for each rank, on a grid whose size only the args record."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import torch_files
from ckptctl.containers.pickles import Call
from ckptctl.containers.reading import Damage
from ckptctl.formats.base import Options
from ckptctl.formats.megatron.names import EARLY_MODEL, MODEL, OPTIMIZER, is_legacy
from ckptctl.formats.stepdirs import dist_checkpointing, rank_directories
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.rank_directories import Place
from ckptctl.model import Depth, File
from ckptctl.storage import Archived, Storage, Tree

_TRIES = 3  # files to read before the names alone must do
_SAME_SIZE = 1024  # bytes: like saves differ a little, in their RNG state


class Recorded(NamedTuple):
    """What one rank's file says of the job."""

    places: Sequence[Place]  # empty if it has no args
    replica: int  # the ranks that one copy of the model needs
    optimizer: bool
    distributed: bool  # the optimizer's tensors are in files of their own


def wrote(tree: Tree, path: str) -> bool:
    ranks = sorted(filter(rank_directories.place, tree.list(path).dirs))
    return any(
        is_legacy(f"{rank}/{name}") for rank in ranks for name in tree.list(f"{path}/{rank}").files
    )


def places_of(names: Sequence[str], leaf: str = "") -> list[Place]:
    found = (rank_directories.place(n.partition("/")[0]) for n in names if n.endswith(leaf))
    return sorted({place for place in found if place})


def describe(folder: Folder, own: Sequence[str], tree: Tree, options: Options) -> None:
    if early := [name for name in own if name.endswith(f"/{EARLY_MODEL}")]:
        folder.claim(own, early[0])
        folder.need(early)
        folder.leave_unjudged(f"state in Megatron's earlier {EARLY_MODEL} layout")
        return
    present = places_of(own, f"/{MODEL}")
    named = sorted({*present, *places_of(own, f"/{OPTIMIZER}")}) or places_of(folder.directories)
    recorded = None if options.depth is Depth.state else _recorded(folder, present, tree)
    if recorded and recorded.places:
        places = recorded.places
    elif grid := rank_directories.grid(rank_directories.sizes(named)):
        places = list(grid)
    else:
        places = named
        folder.leave_unjudged(f"a grid of over {rank_directories.LIMIT:,} ranks")
    models = [f"{rank_directories.name(place)}/{MODEL}" for place in places]
    folder.claim(own, models[0])
    folder.ranks = tuple(range(len(places)))
    folder.need(models, folder.ranks)
    # There is no marker: each rank writes its model file last.
    folder.finished = all(name in folder.names for name in models)
    if not folder.names:
        folder.need_marker(models[0])
    elif folder.problem and not folder.finished:
        folder.problem = replace(folder.problem, unfinished=True)
    if not (recorded and recorded.places):  # then only other saves show a lost top rank
        folder.scopes.add("grid")
    folder.pieces.update(Piece("grid", name) for name in models)

    apart = any(name.endswith(f"/{OPTIMIZER}") for name in own)
    distributed = bool(recorded and recorded.optimizer and recorded.distributed)
    if apart or distributed:
        _need_optimizer(folder, models, tree.storage if recorded and apart else None)
    folder.optimizer = apart or (recorded.optimizer and not distributed if recorded else None)
    if recorded and options.world_size and options.world_size % recorded.replica:
        ranks = text.count(recorded.replica, "rank")
        folder.barred = f"splits its model over {ranks}, so {options.world_size} cannot load it"


def _need_optimizer(folder: Folder, models: Sequence[str], storage: Storage | None) -> None:
    """A rank whose parameters are all frozen saves none, and its own file says so."""
    wanted = dict(enumerate(name.replace(MODEL, OPTIMIZER) for name in models))
    for rank, model in enumerate(models):
        if storage and wanted[rank] not in folder.names and model in folder.names:
            recorded = _read(storage, folder.file(model))
            if not recorded or recorded.optimizer:
                break
            del wanted[rank]
    folder.need([*wanted.values()], [*wanted])


def _recorded(folder: Folder, present: Sequence[Place], tree: Tree) -> Recorded | None:
    """The newest first: a step that was saved again on another grid has both sets of files."""
    files = {place: folder.file(f"{rank_directories.name(place)}/{MODEL}") for place in present}
    order = sorted(present, key=lambda place: (any(place), any(place) or -files[place].mtime))
    notes = dist_checkpointing.notes(tree)
    for place in order[:_TRIES]:
        kind = (folder.path.rpartition("/")[0], files[place].size // _SAME_SIZE, *folder.names)
        recorded: Recorded | None = notes.get(kind) or _read(tree.storage, files[place])
        if recorded is None:
            continue
        if place not in recorded.places:  # a converter kept the args of its source
            return recorded._replace(places=(), replica=1)
        apart = f"{rank_directories.name(place)}/{OPTIMIZER}" in folder.names
        if {*recorded.places} == {*present} and recorded.distributed == apart:
            notes[kind] = recorded
        return recorded
    return None


def _read(storage: Storage, file: File) -> Recorded | None:
    with suppress(Damage, Archived):  # `index` and `data` report it
        state = torch_files.read(storage, file).value
        if isinstance(state, dict):
            args = state.get("args")
            values = args.state if isinstance(args, Call) else args
            values = values if isinstance(values, dict) else {}
            distributed = values.get("use_distributed_optimizer") is True
            return Recorded(*_grid(values), state.get("optimizer") is not None, distributed)
    return None


def _grid(args: Mapping[object, object]) -> tuple[list[Place], int]:
    def size(name: str, default: int) -> int:
        value = args.get(name)
        return value if isinstance(value, int) and 0 < value <= rank_directories.LIMIT else default

    tensor = size("tensor_model_parallel_size", size("model_parallel_size", 0))
    stages = size("pipeline_model_parallel_size", 1)
    stages += size("encoder_pipeline_model_parallel_size", 0)
    experts = size("expert_model_parallel_size", 1)
    # Experts may be split less finely than the rest. Then only some pairs of ranks exist.
    split = size("expert_tensor_parallel_size", tensor) if experts > 1 else tensor
    stage = math.lcm(tensor, split * experts)
    uneven = size("encoder_tensor_model_parallel_size", tensor) != tensor
    if uneven or not 0 < stage * stages <= rank_directories.LIMIT:
        return [], 1
    places = {
        (rank % tensor, *[at][: stages > 1], *[rank // split % experts][: experts > 1])
        for rank in range(stage)
        for at in range(stages)
    }
    return sorted(places), stage * stages
