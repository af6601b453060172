"""A PyTorch distributed checkpoint, wherever in a save it lies."""

from __future__ import annotations

from ckptctl.containers.dcp_metadata import LIMIT, Shard, parse
from ckptctl.containers.reading import Damage, Reader, read_whole
from ckptctl.formats.stepdirs.checks import Inspection, directory


def inspect(inspection: Inspection, name: str) -> None:
    """Check the metadata file `name`, and the size and last item of each shard that it lists."""
    storage, prefix = inspection.storage, name[: name.rfind("/") + 1]
    with inspection.about(name):
        raw = read_whole(storage, inspection.file(name), LIMIT)
        metadata = parse(raw)
    inspection.digest.update(raw)
    inspection.distinct |= metadata.has_id

    def check(item: tuple[str, Shard]) -> None:
        shard, (size, spans) = prefix + item[0], item[1]
        file = inspection.file(shard)
        with inspection.about(shard):
            if file.size != size:
                state = "cut" if file.size < size else "too long"
                raise Damage(f"is {state}: it has {file.size:,} bytes and {name} says {size:,}")
            if spans:  # a shard can hold thousands of archives: the others wait for `data`
                directory(Reader(storage, file.path, size, ahead=16 << 10), spans[-1])

    shards = sorted(metadata.shards.items())
    storage.each(check, shards)
    inspection.shards.update((prefix + shard, spans) for shard, (_, spans) in shards)
