"""A directory that megatron-core's `dist_checkpointing` wrote, wherever in a save it lies.

It is a PyTorch distributed checkpoint, then `metadata.json`. What is not sharded is in `common.pt`,
or in newer versions an item like the others. Each `prefix` is empty or ends in a slash.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ckptctl import text
from ckptctl.containers import dcp_metadata, opcodes
from ckptctl.containers.dcp_metadata import LIMIT, SHARD
from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import distributed
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.distributed import MARKER as METADATA
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Depth, File
from ckptctl.storage import Archived, Storage, Tree

MARKER, COMMON, INTEGRITY = "metadata.json", "common.pt", "integrity.json"
RELEASE = "release"
_MARKER_LIMIT = 1 << 20
_ITERATION = re.compile(r"iter_([0-9]{7}|[1-9][0-9]{7,17})")
_SHARDS = re.compile(rb"__[0-9]{1,6}_[0-9]{1,9}\.distcp")
_COMMON_ITEM = b"common_state/shard_0_1"
# What megatron-core adds to PyTorch's `.metadata`. It shows a save that was copied only in part.
_OWN_ITEM = re.compile(rb"/shard_[0-9][0-9.]{0,40}_[0-9]|mcore_data|all_local_plans")
_OPTIMIZER_ITEM = re.compile(rb"\x8c.(?:chained_[0-9]+\.)*optimizer\.", re.DOTALL)
_NOT_MODEL = re.compile(
    r"(chained_[0-9]+\.)*(optimizer|lr_scheduler|opt_param_scheduler|common_state|\w*rng_state)\b"
    r"|rerun_state"
)
_NOTES: WeakKeyDictionary[Tree, dict[Hashable, Any]] = WeakKeyDictionary()


class Contents(NamedTuple):
    """What `.metadata` names. Searched for as bytes, since it can take a minute to parse."""

    shards: frozenset[str]
    optimizer: bool
    common: bool  # the item that replaces `common.pt`
    plain: bool  # a Megatron job saved it with PyTorch's own code, which writes no MARKER


def notes(tree: Tree) -> dict[Hashable, Any]:
    """What one scan has read of whole saves, so that it reads one of each kind and not all."""
    return _NOTES.setdefault(tree, {})


def writes(name: str) -> bool:
    return name in (MARKER, COMMON, INTEGRITY, METADATA, f"{METADATA}.tmp") or _is_shard(name)


def _is_shard(name: str) -> bool:
    return SHARD.fullmatch(name) is not None


def inside(names: Collection[str], prefix: str) -> list[str]:
    """Those of its files that are there, less the prefix."""
    leaves = (name[len(prefix) :] for name in names if name.startswith(prefix))
    return sorted(filter(writes, leaves))


def wrote(tree: Tree, path: str) -> bool:
    """Jobs have a `metadata.json` and a `common.pt` of their own, so a name is not enough."""
    files = tree.list(path).files
    if MARKER in files:
        with suppress(Damage, Archived):
            return bool(_backend(tree.storage, files[MARKER]))
    return COMMON in files and any(map(distributed.writes, files))


def wrote_run(tree: Tree, run: str, saves: Sequence[str]) -> bool:
    """Whether these are a Megatron job's saves, even with no pointer beside them.

    Not if any is PyTorch's own: that job may have started from a save of Megatron's.
    """
    paths = [f"{run}/{name}" for name in saves if _ITERATION.fullmatch(name)]
    release = [f"{run}/{name}" for name in saves if name == RELEASE]
    shown = any(wrote(tree, path) for path in reversed(release + paths))
    if not shown and len(paths) != 1:  # one may be a first save, killed before its last file
        return False
    for files in (tree.list(path).files for path in paths):
        if METADATA in files and MARKER not in files and COMMON not in files:
            with suppress(Damage, Archived):
                if not _OWN_ITEM.search(read_whole(tree.storage, files[METADATA], LIMIT)):
                    return False
                shown = True
    return shown


def _backend(storage: Storage, file: File) -> str:
    backend = json_object(read_whole(storage, file, _MARKER_LIMIT)).get("sharded_backend")
    if not isinstance(backend, str):
        raise Damage("is corrupt: it names no sharded_backend")
    return backend


def contents(folder: Folder, prefix: str, tree: Tree, options: Options) -> Contents | None:
    """None if `.metadata` cannot be read, which `index` then reports."""
    names = inside(folder.names, prefix)
    if METADATA not in names or options.depth is Depth.state:
        return None
    file = folder.file(prefix + METADATA)
    kind = (folder.path.rpartition("/")[0], prefix, file.size, *names)
    found: Contents | None = notes(tree).get(kind)
    if found:
        return found
    with suppress(Damage, Archived):
        raw = read_whole(tree.storage, file, LIMIT)
        if raw.startswith(b"\x80") and raw.endswith(b"."):
            found = Contents(
                frozenset(name.decode() for name in {*_SHARDS.findall(raw)}),
                b"optim" in raw
                and (bool(_OPTIMIZER_ITEM.search(raw)) or dcp_metadata.has_optimizer(raw)),
                _COMMON_ITEM in raw,
                b"checkpoint_version" in raw,
            )
            if found.shards.issubset(names):
                notes(tree)[kind] = found
    return found


def names_model(storage: Storage, file: File) -> bool | None:
    """Whether this `.metadata` names anything besides what only a resume needs."""
    with suppress(Damage, Archived):
        return any(
            key == "fqn" and isinstance(value, str) and not _NOT_MODEL.match(value)
            for key, value in pairwise(opcodes.values(read_whole(storage, file, LIMIT)))
        )
    return None


def is_other_backend(folder: Folder, prefix: str) -> bool:
    """The older `zarr` backend has a directory for each tensor."""
    return prefix + METADATA not in folder.names and any(
        name.startswith(prefix) and name.endswith("/.zarray") for name in folder.names
    )


def need(folder: Folder, prefix: str, found: Contents | None, marked: bool = True) -> bool:
    """Note what a load reads and what is missing. True if the save was finished."""
    names = inside(folder.names, prefix)
    last = [METADATA, MARKER] if marked else [METADATA]
    if lacking := [name for name in last if name not in names]:
        folder.fail(prefix + lacking[0], "is missing", unfinished=last[-1] in lacking)
    common = COMMON in names or (marked and found is not None and not found.common)
    folder.need([prefix + name for name in last + [COMMON] * common])
    shards = {*filter(_is_shard, names)}
    folder.needed += [prefix + name for name in sorted(shards)]
    listed = sorted(found.shards if found else ())  # one that it does not list may be empty
    folder.need([prefix + name for name in listed], [_rank(name) for name in listed])
    if not folder.ranks:
        folder.ranks = tuple(range(max(map(_rank, shards.union(listed)), default=-1) + 1))
    return not lacking


def _rank(shard: str) -> int:
    return int(shard.split("_")[2])


def inspect(inspection: Inspection, prefix: str) -> None:
    files = inspection.files
    if prefix + MARKER in files:
        with inspection.about(prefix + MARKER):
            backend = _backend(inspection.storage, files[prefix + MARKER])
            if backend != "torch_dist" and prefix + METADATA in files:
                raise Damage(f"is corrupt: it names the backend {text.printable(backend[:40])}")
    if prefix + METADATA in files:
        distributed.inspect(inspection, prefix + METADATA)
    if (common := prefix + COMMON) in files:
        inspection.read_archives([common])
        del inspection.has_data[common]  # its few tensors are not the model
