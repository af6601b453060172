"""The `files` format. It claims a directory only where names or recorded keys show saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ckptctl import text
from ckptctl.containers.reading import Damage, json_object, read_whole
from ckptctl.formats import registry
from ckptctl.formats.base import Options, Part, RunLocation
from ckptctl.formats.files import backups, jobs, saved_models
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import SHARD_INDEX
from ckptctl.formats.singles import contents
from ckptctl.formats.singles.draft import Draft
from ckptctl.formats.singles.format import FileFormat
from ckptctl.model import Checkpoint, Depth, File, Problem, Repair, Role, Run, Save, Verdict
from ckptctl.storage import Storage, Tree

_BUNDLES = "tensorflow"  # the format that reads a SavedModel's variables
_NO_CHECKSUMS = (".safetensors", ".h5", ".hdf5", ".h5.bkp")


class Files(FileFormat):
    name = "files"

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        if backups.shows_in(tree, tree.list(path)):
            return RunLocation(path, self.name)
        found = jobs.find(Directory(tree, path, options.step_pattern))
        return RunLocation(path, self.name, found.directories) if found else None

    def gather(self, draft: Draft) -> None:
        if backups.shows_in(draft.tree, draft.listing):
            backups.gather(draft)
        elif found := jobs.find(Directory(draft.tree, draft.path, draft.options.step_pattern)):
            found.gather(draft)

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return _inspect(storage, save)[1]

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        parts, verdict = _inspect(storage, save)
        for name, bundle in () if verdict.problem else saved_models.bundles(save):
            own = registry.get(_BUNDLES).data_parts(storage, bundle)
            parts += [Part(f"{name}/{p.key}", p.bytes, saved_models.Work(name, p)) for p in own]
        return parts

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        if not isinstance(work := part.spec, saved_models.Work):
            return super().check_part(storage, save, part, progress)
        bundle = dict(saved_models.bundles(save))[work.name]
        fault = registry.get(_BUNDLES).check_part(storage, bundle, work.part, progress)
        return fault and saved_models.placed(work.name, fault)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if depth is Depth.files:
            return "A listing cannot show that a file is truncated. Use --check index."
        if depth is Depth.data and any(file.path.endswith(_NO_CHECKSUMS) for file in save.files):
            return "HDF5 and safetensors have no checksums, so a changed weight cannot be seen."
        return None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        """Later numbered saves go aside. `last` and the like stay, recorded as abandoned."""
        if not isinstance(run.detail, jobs.Notes):
            return backups.repair(run, target)
        return _repair(run, target, run.detail.special)


def _repair(run: Run, target: Checkpoint, special: Mapping[str, int | None]) -> Repair:
    own = [c for c in run.checkpoints if c.phase == target.phase]
    at = [c.saves[0].path for c in own].index(target.saves[0].path)
    aside = [c for c in own[at + 1 :] if c.saves[0].path not in special]
    left = [c for c in own[at + 1 :] if c.saves[0].path in special]
    if any(c.consistent for c in aside):  # with those gone, these would be the newest
        steps = ((c, special.get(c.saves[0].path, 0)) for c in own[:at])
        left += [c for c, step in steps if step is None or step > (target.step or 0)]
    names = [text.printable(text.name(c.saves[0].path)) for c in left]
    note = (
        f"A repair does not move {text.some(names, 3)}. If your job loads such a file by its name,"
        f" have it load {text.quote(target.saves[0].path)} instead."
    )
    return Repair(
        aside=tuple(c.saves[0] for c in aside),
        cut=tuple(c.saves[0] for c in left if c.consistent and not c.cut),
        note=note if left else "",
    )


def _inspect(storage: Storage, save: Save) -> tuple[list[Part], Verdict]:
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
            _, fault, fingerprint = registry.get(_BUNDLES).check_index(storage, bundle)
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
