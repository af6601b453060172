"""The `index` check of one Trainer save."""

from __future__ import annotations

from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats.huggingface import names, records
from ckptctl.formats.stepdirs import distributed, pretrained
from ckptctl.formats.stepdirs.checks import Inspection


def inspect(inspection: Inspection) -> None:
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

    for name in names.weights(files)[:1]:
        if name in pretrained.INDEXES.values():
            _inspect_shards(inspection, name)
        else:
            _inspect_weights(inspection, {name: []})
    for directory in names.SHARDED:
        if f"{directory}/.metadata" in files:
            distributed.inspect(inspection, f"{directory}/.metadata")

    ranks = names.rng_ranks(files)
    if ranks and names.RNG not in files and any(map(names.is_optimizer, files)):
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


def _inspect_shards(inspection: Inspection, index: str) -> None:
    shards: dict[str, list[str]] = {}
    with inspection.about(index):
        places = json_object(read_whole(inspection.storage, inspection.file(index))).get(
            "weight_map"
        )
        if not isinstance(places, dict) or not places:
            raise Damage("is corrupt: it lists no weights")
        for tensor, shard in places.items():
            if not isinstance(shard, str) or len(shard) > 255:
                raise Damage("is corrupt: it names no file for a tensor")
            shards.setdefault(shard, []).append(tensor)
    _inspect_weights(inspection, shards)


def _inspect_weights(inspection: Inspection, expected: dict[str, list[str]]) -> None:
    safe = {name: tensors for name, tensors in expected.items() if name.endswith(".safetensors")}
    inspection.read_safetensors(safe)
    if zipped := sorted(expected.keys() - safe.keys()):
        inspection.distinct |= inspection.read_archives(zipped)
