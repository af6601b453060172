"""The check of a save's headers, whichever kinds of file it is made of."""

from __future__ import annotations

from ckptctl import text
from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats import registry
from ckptctl.formats.base import Part
from ckptctl.formats.files import saved_models
from ckptctl.formats.files.names import SHARD_INDEX
from ckptctl.formats.singles import contents
from ckptctl.model import Depth, File, Problem, Role, Save, Verdict
from ckptctl.storage import Storage

BUNDLES = "tensorflow"  # the format that reads a SavedModel's variables


def inspect(storage: Storage, save: Save) -> tuple[list[Part], Verdict]:
    """The parts of a SavedModel's variables are not among those returned."""
    home = save.path.rpartition("/")[0]
    roles: dict[File, Role] = {
        file: "side" if file.path.endswith((".json", ".json.bkp")) else role
        for file, role in zip(save.files, save.roles, strict=True)
        if file.path.rpartition("/")[0] == home
    }
    indexes = (file for file in roles if file.path.endswith(SHARD_INDEX))
    faults = (_check_shards(storage, save, file) for file in indexes)
    fault = next(filter(None, faults), None) or saved_models.check_graphs(storage, save)
    fingerprint = None
    for name, bundle in saved_models.bundles(save):
        if not fault:
            _, fault, fingerprint = registry.get(BUNDLES).check_index(storage, bundle)
            fault = fault and saved_models.placed(name, fault)
    if fault:
        return [Part("index", 0, fault)], Verdict(Depth.index, fault)
    loose = save._replace(files=tuple(roles), roles=tuple(roles.values()))
    parts, verdict = contents.inspect(storage, loose)
    return parts, verdict._replace(fingerprint=verdict.fingerprint or fingerprint)


def _check_shards(storage: Storage, save: Save, index: File) -> Problem | None:
    """Keras's index lists, for each group of weights, the shard or shards that hold it."""
    there = {text.name(file.path) for file in save.files}
    try:
        places = json_object(read_whole(storage, index)).get("weight_map")
        if not isinstance(places, dict):
            raise Damage("is corrupt: it has no weight_map")
    except Damage as damage:
        return Problem(text.printable(f"{text.name(index.path)} {damage}"), Depth.index)
    for shards in places.values():
        for shard in shards if isinstance(shards, list) else [shards]:
            if not isinstance(shard, str) or shard not in there:
                return Problem(text.printable(f"{str(shard)[:255]} is missing"), Depth.index)
    return None
