"""The files of one tree of arrays, as far as a listing shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.ocdbt import MANIFEST
from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.containers.zarr import HEADERS
from ckptctl.formats.orbax import names, notes
from ckptctl.formats.orbax.names import AGGREGATE, MARKER, SHARDING, TREE, inside
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.model import ARCHIVED, Depth
from ckptctl.storage import Archived, Storage


class Files(NamedTuple):
    own: list[str]
    keys: list[str]  # the listing shows the loss of any of these


def describe(folder: Folder, storage: Storage, at: str, files: Sequence[str]) -> Files:
    """`files` are named from `at`, the tree's directory. The answer is from the top of the save."""
    stored = [name for name in files if names.OCDBT.fullmatch(name)]
    small = [name for name in files if names.TREE_JSON.fullmatch(name) or name == AGGREGATE]
    data, keys = (stored, [MANIFEST]) if stored else _plain(folder, storage, at, files)
    old = MARKER not in folder.names
    if old and AGGREGATE in files and TREE not in files:
        folder.leave_unjudged(f"a tree from before Orbax wrote {TREE}")
    else:
        keys.append(TREE)
    # Of an OCDBT store's data files, only its index knows which are needed.
    folder.need([at + name for name in dict.fromkeys([*keys, *small, *([] if stored else data)])])
    folder.needed += [at + name for name in stored]
    # Whether these were written shows only in other saves.
    for name in (SHARDING, AGGREGATE, TREE) if old else (SHARDING,):
        folder.scopes.add(label := text.printable(at + name))
        if name in files:
            folder.pieces.add(Piece(label, label))
    return Files([at + name for name in (*data, *small)], [at + name for name in keys])


def _plain(folder: Folder, storage: Storage, at: str, files: Sequence[str]) -> Files:
    """Each array is a directory, and only the tree's own list tells those from the user's."""
    leaves = None
    if TREE in files:
        try:
            leaves = notes.leaves(notes.read(storage, folder.file(at + TREE)))
        except (Damage, Archived) as error:
            report(folder, at + TREE, error)
    present = {name.rpartition("/")[0] for name in files if text.name(name) in HEADERS}
    arrays = {*leaves.arrays} if leaves else {n for n in present if ".zarr/" not in f"{n}/"}

    def in_array(name: str) -> bool:
        return any(
            array in arrays and names.IN_ARRAY.fullmatch(name[len(inside(array)) :])
            for array in (*text.ancestry(name.rpartition("/")[0]), "")
        )

    own = [*filter(in_array, files)]
    if leaves is None:
        return Files(own, [])
    if leaves.ocdbt and arrays:
        return Files(own, [MANIFEST])
    if arrays - present and present - arrays:
        folder.leave_unjudged("arrays under other names than their tree gives")
        return Files(own, [])
    headers = [inside(array) + HEADERS[leaves.zarr3] for array in sorted(arrays)]
    return Files(own, headers + [AGGREGATE] * leaves.aggregated)


def report(folder: Folder, name: str, error: Damage | Archived) -> None:
    """A JSON file that the listing had to read, and could not."""
    if isinstance(error, Archived | TooLarge):
        folder.leave_unjudged(ARCHIVED if isinstance(error, Archived) else str(error))
        return
    known = folder.problem
    folder.fail(name, str(error))
    if folder.problem and not known and folder.file(name).size:
        folder.problem = replace(folder.problem, depth=Depth.index)
