"""A PyTorch distributed checkpoint, wherever in a save it lies."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckptctl.containers import dcp_arrays
from ckptctl.containers.dcp_metadata import LIMIT, SHARD, Metadata, Shard, parse
from ckptctl.containers.reading import Damage, Reader, read_whole, too_large
from ckptctl.containers.zips import Span
from ckptctl.formats.stepdirs.checks import Inspection, directory, may_hold_tensors
from ckptctl.formats.stepdirs.draft import Draft
from ckptctl.formats.stepdirs.folder import Folder

MARKER, RANK_MARKER = ".metadata", "__0.metadata"
RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")
_ANY_METADATA = re.compile(r"(__[0-9]{1,6})?\.metadata(\.tmp)?")
_LEAST_METADATA = 500  # bytes: a smaller file of that name, with no shards, is something else
_EMPTY_ITEM = 4096  # bytes: the archive of an empty tensor is smaller


def writes(name: str) -> bool:
    return bool(SHARD.fullmatch(name) or _ANY_METADATA.fullmatch(name))


def metadata_files(names: Collection[str]) -> list[str]:
    """Those that a load reads: in each directory the shared one, or else each rank's."""
    found = []
    for name in names:
        if name.endswith(MARKER):
            prefix, leaf = split(name)
            if leaf == MARKER or (RANK_METADATA.fullmatch(leaf) and prefix + MARKER not in names):
                found.append(name)
    return sorted(found)


def refuse_large(draft: Draft) -> None:
    for folder in draft.folders:
        for name in metadata_files(folder.own) if folder.finished else ():
            if (size := folder.file(name).size) > LIMIT:
                draft.over_limit = f"{folder.path}/{name} {too_large(size, LIMIT)}"


def need_nested(folder: Folder) -> None:
    """Have the distributed checkpoints among the user's files checked too."""
    files = [name for name in folder.user_files if name in folder.names]
    signs = [name for name in files if SHARD.fullmatch(split(name)[1])]
    signs += [name for name in metadata_files(files) if folder.file(name).size > _LEAST_METADATA]
    for prefix in sorted({split(name)[0] for name in signs}):
        inside = [name for name in files if (at := split(name))[0] == prefix and writes(at[1])]
        folder.also_checked += inside
        if not metadata_files(inside):
            folder.fail(prefix + MARKER, "is missing")


def inspect(inspection: Inspection, name: str) -> None:
    """Check the metadata file `name`, and the size and last item of each shard that it lists."""
    storage, prefix = inspection.storage, split(name)[0]

    def check(item: tuple[str, Shard]) -> None:
        shard, (size, spans) = prefix + item[0], item[1]
        with inspection.about(shard):
            file = inspection.file(shard)
            if file.size != size:
                state = "truncated" if file.size < size else "too long"
                raise Damage(f"is {state}: it has {file.size:,} bytes and {name} says {size:,}")
            if spans:  # a shard can hold thousands of archives: the others wait for `data`
                directory(Reader(storage, file.path, size, ahead=16 << 10), spans[-1])
                whole[shard] = spans

    whole: dict[str, list[Span]] = {}
    with inspection.about(name):
        raw = read_whole(storage, inspection.file(name), LIMIT)
        metadata = parse(raw)
        dcp_arrays.remember(inspection.file(name), metadata)
        inspection.digest.update(raw)
        inspection.distinct |= metadata.has_id
        storage.each(check, sorted(metadata.shards.items()))
        inspection.shards.update(sorted(whole.items()))
        if inspection.holds_model(name):
            inspection.has_data[name] = _has_data(inspection, prefix, metadata)


def _has_data(inspection: Inspection, prefix: str, metadata: Metadata) -> bool:
    for size, spans in metadata.shards.values():
        if (size and not spans) or any(span.end - span.start >= _EMPTY_ITEM for span in spans):
            return True
    for name, (size, spans) in metadata.shards.items():
        reader = Reader(inspection.storage, inspection.file(prefix + name).path, size, 16 << 10)
        with inspection.about(prefix + name):
            if any(may_hold_tensors(directory(reader, span)) for span in spans):
                return True
    return False


def split(name: str) -> tuple[str, str]:
    at = name.rfind("/") + 1
    return name[:at], name[at:]
