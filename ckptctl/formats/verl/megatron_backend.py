"""A role that verl's Megatron backend saved, in any of its three layouts.

Up to 0.4.0: `model/mp_rank_NN/model.pt`, `optim/` and `rng_states/`.
Then: one `dist_ckpt/`, and the weights in it or in `huggingface/`.
Now: a `dist_ckpt/` in each of `model/`, `optimizer/` and `extra/`, or `model/huggingface/`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import dist_checkpointing, pretrained, rank_directories
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.dist_checkpointing import COMMON, MARKER, notes
from ckptctl.formats.stepdirs.distributed import MARKER as METADATA
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import inspect_by_suffix
from ckptctl.formats.verl import names
from ckptctl.formats.verl.names import MANIFEST, PARTS, SINGLE
from ckptctl.model import Depth, File
from ckptctl.storage import Archived, Tree

UNKNOWN = "state of a backend other than FSDP or Megatron"
_MODEL, _OPTIMIZER, _EXTRA = PARTS
_BY_RANK = re.compile(r"(.+)_pp([0-9]{1,3})_tp([0-9]{1,3})(?:_cp([0-9]{1,3})_dp([0-9]{1,5}))?\.pt")


class Outcome(NamedTuple):
    marker: str | None = None  # the last file of its shards; None if it has none
    finished: bool = True
    optimizer: bool | None = None
    from_export: bool = False  # a resume reads the weights from `huggingface/`


def _inside(found: Collection[str], base: str) -> list[str]:
    return [name[len(base) :] for name in found if name.startswith(base)]


def _parts(inner: Collection[str]) -> list[str]:
    """A migrated save keeps the old directory beside the new ones, and no load reads it."""
    parts = [part for part in PARTS if dist_checkpointing.inside(inner, part)]
    return parts or ([SINGLE] if dist_checkpointing.inside(inner, SINGLE) else [])


def _is_split(inner: Collection[str]) -> bool:
    return any(name.startswith(names.SPLIT) for name in inner)


def _export(inner: Collection[str]) -> str:
    return names.EXPORT if _is_split(inner) else "huggingface/"


def obstacle(folder: Folder, role: str, tree: Tree, options: Options) -> str | None:
    """What in the role cannot be judged."""
    base = names.join(role, "")
    inner = _inside(folder.names, base)
    if any(name.startswith("adapter_checkpoint/") for name in inner):
        return "an adapter in verl's earlier format"
    for part in (*PARTS, SINGLE):
        if dist_checkpointing.is_other_backend(folder, base + part):
            return "state in Zarr arrays"
        there = dist_checkpointing.inside(inner, part)
        if METADATA in there and MARKER not in there and COMMON not in there:
            found = dist_checkpointing.contents(folder, base + part, tree, options)
            if not (folder.stripped or (found and found.common)):  # a strip takes this file last
                return UNKNOWN
    export = _inside(inner, _export(inner))
    if any(n.endswith(".safetensors") and "/" not in n and not pretrained.role(n) for n in export):
        return "a model with unusual file names"
    return None


def describe(folder: Folder, role: str, tree: Tree, options: Options) -> Outcome:
    base = names.join(role, "")
    inner = [name for name in _inside(folder.names, base) if names.role(base + name)]
    parts = _parts(inner)
    if not parts and any(map(names.BY_RANK.fullmatch, inner)):
        return _describe_by_rank(folder, base, inner)
    split = _is_split(inner) or MANIFEST in inner
    wanted = {*parts, *_promised(folder, base, parts, tree, options)} if split else {SINGLE}
    holder = next((part for part in (_MODEL, SINGLE) if part in wanted), None)
    exported = any(map(pretrained.is_weights, _inside(inner, _export(inner))))
    if holder in parts:
        from_export = _lacks_model(folder, f"{base}{holder}{METADATA}", tree, options)
    else:
        from_export = holder is None or (holder == SINGLE and exported)

    finished, optimizer = True, list[bool | None]()
    order = [part for part in (*PARTS, SINGLE) if part in wanted]
    for part in order:
        found = None
        if from_export:  # so whatever the part is named, it holds no weights
            leaves = dist_checkpointing.inside(inner, part)
            folder.roles.update((base + part + leaf, "resume") for leaf in leaves)
        harmed = folder.weights_harmed
        if part in parts:
            found = dist_checkpointing.contents(folder, base + part, tree, options)
            finished &= dist_checkpointing.need(folder, base + part, found)
        else:
            folder.fail(base + part + METADATA, "is missing", unfinished=True)
            finished = False
        if from_export:  # nor does a file that is gone
            folder.weights_harmed = harmed
        if part in parts and part != _EXTRA:
            optimizer.append(part == _OPTIMIZER or (found.optimizer if found else None))
    if from_export:
        _need_export(folder, base + _export(inner), tree, options)
    if split:
        folder.scopes.add(scope := f"{base} split")
        folder.pieces.update(Piece(scope, base + part) for part in parts if part != _OPTIMIZER)
    has_optimizer = any(optimizer) or (None if None in optimizer else False)
    marker = base + order[0] + MARKER if order else None
    return Outcome(marker, finished, has_optimizer, from_export)


def _promised(
    folder: Folder, base: str, parts: list[str], tree: Tree, options: Options
) -> list[str]:
    """The parts that the manifest lists. No load reads it, so a bad one is no damage."""
    if base + MANIFEST not in folder.names or options.depth is Depth.state:
        return []
    file = folder.file(base + MANIFEST)
    kind = (folder.path.rpartition("/")[0], base, file.size, *parts)
    if len(parts) == len(PARTS) or kind in notes(tree):
        return []
    with suppress(Damage, Archived):
        listed = json_object(read_whole(tree.storage, file, 1 << 20)).get("contents")
        entries = listed.values() if isinstance(listed, dict) else ()
        paths = [entry.get("path") for entry in entries if isinstance(entry, dict)]
        if lacking := [part for part in PARTS if part[:-1] in paths and part not in parts]:
            return lacking
        notes(tree)[kind] = True
    return []


def _lacks_model(folder: Folder, metadata: str, tree: Tree, options: Options) -> bool:
    if metadata not in folder.names or options.depth is Depth.state:
        return False
    file, known = folder.file(metadata), notes(tree)
    kind = (folder.path.rpartition("/")[0], metadata, file.size)
    if known.get(kind) is None:
        known[kind] = dist_checkpointing.names_model(tree.storage, file)
    return known[kind] is False


def _need_export(folder: Folder, base: str, tree: Tree, options: Options) -> None:
    there = _inside(folder.names, base)
    sets = {
        (m[0].partition("-")[0], m[2], m[3]) for m in map(pretrained.SHARD.fullmatch, there) if m
    }
    choices = [[name] for name in pretrained.SINGLE if name in there]
    for stem, count, suffix in sorted(sets):
        index = pretrained.INDEXES[suffix]
        first = 0 if f"{stem}-00000-of-{count}.{suffix}" in there else 1
        numbers = range(first, first + max(int(count), 1))
        shards = [f"{stem}-{n:05d}-of-{count}.{suffix}" for n in numbers]
        # The export copies its source's names, and those may start at 0 or skip a number.
        if index in there and options.depth > Depth.state:
            shards = _indexed(folder, base + index, there, tree) or shards
        choices.append([*shards, index])
    best = min(choices, key=lambda files: len({*files}.difference(there)), default=None)
    folder.need([base + name for name in best or pretrained.SINGLE[:1]])


def _indexed(folder: Folder, index: str, there: list[str], tree: Tree) -> list[str]:
    """The shards that an index names. None of them if it is unreadable, which `inspect` reports."""
    file, known = folder.file(index), notes(tree)
    kind = (folder.path.rpartition("/")[0], index, file.size, *sorted(there))
    if not known.get(kind):
        with suppress(Damage, Archived):
            places = json_object(read_whole(tree.storage, file)).get("weight_map")
            shards = places.values() if isinstance(places, dict) else ()
            known[kind] = sorted({n for n in shards if isinstance(n, str) and pretrained.role(n)})
    return list(known.get(kind, ()))


def _describe_by_rank(folder: Folder, base: str, inner: list[str]) -> Outcome:
    """Nothing records the grid. Each kind of file shows some of it, and other saves the rest."""
    inner = [name for name in inner if names.BY_RANK.fullmatch(name)]
    models = (rank_directories.place(n.split("/")[1]) for n in inner if n.startswith("model/"))
    sizes = rank_directories.sizes([place for place in models if place] or [(0,)])
    kinds: dict[str, list[tuple[int, ...]]] = {}
    for match in filter(None, map(_BY_RANK.fullmatch, inner)):
        pipeline, tensor, *more = (int(n) for n in match.groups()[1:] if n)
        kinds.setdefault(match[1], []).append((pipeline, tensor, *more))
        sizes[0] = max(sizes[0], tensor + 1)
        if pipeline:
            sizes[1:2] = [max([*sizes[1:2], pipeline + 1])]
    wanted = [f"model/{rank_directories.name(p)}/model.pt" for p in _grid(folder, sizes)]
    if not folder.ranks:
        folder.ranks = tuple(range(len(wanted)))
    stages = max((place[0] + 1 for places in kinds.values() for place in places), default=1)
    for stem, places in sorted(kinds.items()):
        rest = [max(numbers) + 1 for numbers in zip(*places, strict=False)][2:]
        for place in _grid(folder, [stages, sizes[0], *rest]):
            axes = zip(("pp", "tp", "cp", "dp"), place, strict=False)
            wanted.append(stem + "".join(f"_{axis}{n}" for axis, n in axes) + ".pt")
    folder.need([base + name for name in dict.fromkeys(wanted + inner)])
    folder.scopes.add(scope := f"{base} by rank")
    folder.pieces.update(Piece(scope, base + n, n.startswith("optim")) for n in inner)
    return Outcome(optimizer=any(name.startswith("optim/") for name in inner))


def _grid(folder: Folder, sizes: list[int]) -> list[tuple[int, ...]]:
    if (grid := rank_directories.grid(sizes)) is None:
        folder.leave_unjudged(f"a grid of over {rank_directories.LIMIT:,} ranks")
    return list(grid or ())


def inspect(inspection: Inspection, role: str) -> None:
    base = names.join(role, "")
    files: Mapping[str, File] = inspection.files
    inner = _inside(files, base)
    parts = _parts(inner)
    if not parts and (by_rank := sorted(filter(names.BY_RANK.fullmatch, inner))):
        inspect_by_suffix(inspection, [base + name for name in by_rank])
        return
    export = base + _export(inner)
    weights = [name for name in files if name.startswith(export) and names.role(name) == "weights"]
    holder = next((base + part + METADATA for part in (_MODEL, SINGLE) if part in parts), None)
    if weights and (
        holder is None
        or (
            holder in files
            and dist_checkpointing.names_model(inspection.storage, files[holder]) is False
        )
    ):
        for name in (name for name in weights if name.endswith(".json")):
            with inspection.about(name):
                json_object(read_whole(inspection.storage, files[name]))
        inspect_by_suffix(inspection, weights)
    for part in parts:
        dist_checkpointing.inspect(inspection, base + part)
