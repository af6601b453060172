"""The `index` check of one Trainer save."""

from __future__ import annotations

from collections.abc import Callable

from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats.huggingface import names, records
from ckptctl.formats.stepdirs import distributed, pretrained
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.model import File
from ckptctl.storage import Storage


def inspect(inspection: Inspection, engine: Callable[[Inspection], None] | None = None) -> None:
    """`engine` checks the state that a resume reads in place of the usual weights."""
    storage, files = inspection.storage, inspection.files
    if names.STATE in files:
        with inspection.about(names.STATE):
            state = read_whole(storage, files[names.STATE])
            records.parse_state(state)
            inspection.digest.update(state)
    for name in ("config.json", "adapter_config.json"):  # a resume reads these if they are there
        if name in files:
            with inspection.about(name):
                json_object(read_whole(storage, files[name]))

    if engine:
        engine(inspection)
    for name in [] if engine else names.weights(files)[:1]:
        if name in pretrained.INDEXES.values():
            _inspect_shards(inspection, name)
        else:
            _inspect_weights(inspection, {name: []})
    for directory in names.SHARDED:
        if f"{directory}/.metadata" in files:
            distributed.inspect(inspection, f"{directory}/.metadata")

    ranks = names.rng_ranks(files)
    if ranks and names.RNG not in files and (engine or any(map(names.is_optimizer, files))):
        # The listing cannot show that the highest ranks are gone from every save.
        world = records.read_arguments(storage, files.get(names.ARGUMENTS)).world
        if (world or 0) > len(ranks):
            inspection.fail(
                f"rng_state_{min({*range(len(ranks) + 1)} - {*ranks})}.pth", "is missing"
            )
    archives = [name for name in names.ARCHIVES if name in files]
    inspection.read_archives([*archives, *(f"rng_state_{rank}.pth" for rank in ranks)])
    # Headers and state alone can be equal in two jobs that differ in every weight.
    telling = (names.OPTIMIZER, names.FSDP_OPTIMIZER, names.FSDP_WEIGHTS)
    inspection.distinct |= any(inspection.archives.get(name) for name in telling)


def shards_of(storage: Storage, index: File) -> dict[str, list[str]]:
    """The tensors that an index places in each file."""
    places = json_object(read_whole(storage, index)).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise Damage("is corrupt: it lists no weights")
    shards: dict[str, list[str]] = {}
    for tensor, shard in places.items():
        if not isinstance(shard, str) or len(shard) > 255:
            raise Damage("is corrupt: it names no file for a tensor")
        shards.setdefault(shard, []).append(tensor)
    return shards


def _inspect_shards(inspection: Inspection, index: str) -> None:
    shards: dict[str, list[str]] = {}
    with inspection.about(index):
        shards = shards_of(inspection.storage, inspection.file(index))
    _inspect_weights(inspection, shards)


def _inspect_weights(inspection: Inspection, expected: dict[str, list[str]]) -> None:
    safe = {name: tensors for name, tensors in expected.items() if name.endswith(".safetensors")}
    inspection.read_safetensors(safe)
    if zipped := sorted(expected.keys() - safe.keys()):
        inspection.distinct |= inspection.read_archives(zipped)
