"""A role that verl's FSDP backend saved: a file of each kind for each rank."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from ckptctl import text
from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.verl import names
from ckptctl.model import File
from ckptctl.storage import Archived, Storage


def world_of(worlds: dict[int, dict[str, set[int]]], config: File | None, storage: Storage) -> int:
    """A step that was saved again by another number of ranks has both sets of files."""
    if len(worlds) > 1 and config:
        # It is written after the shards, so it names a finished set.
        with suppress(Damage, Archived):
            world = json_object(read_whole(storage, config, 1 << 20)).get("world_size")
            if isinstance(world, int) and world in worlds:
                return world
    return max(worlds, key=lambda world: (sum(map(len, worlds[world].values())) / world, world))


def need(
    folder: Folder,
    role: str,
    worlds: dict[int, dict[str, set[int]]],
    storage: Storage,
    options: Options,
) -> None:
    config = names.join(role, names.CONFIG)
    world = world_of(worlds, folder.file(config) if config in folder.names else None, storage)
    kinds: Collection[str] = worlds[world].keys()
    folder.scopes.add(f"{role}/")
    for kind in kinds:
        folder.pieces.add(Piece(f"{role}/", names.join(role, f"{kind} shards"), kind == "optim"))
    slots = [(k, r) for k in names.KINDS if k in kinds or k == "model" for r in range(world)]
    folder.need([names.shard(role, k, world, r) for k, r in slots], [r for _, r in slots])
    if not folder.ranks:  # the actor's: other roles may have a pool of their own
        folder.ranks = tuple(range(world))
        if options.world_size not in (None, world):
            folder.barred = (
                f"was saved by {text.count(world, 'rank')}, so {options.world_size} cannot load it"
            )
