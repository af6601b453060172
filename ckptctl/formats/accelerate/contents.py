"""What a save needs. Nothing in it lists that, so the other saves of the run must tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.containers.reading import JSON_LIMIT, Damage, json_object, read_whole
from ckptctl.formats.accelerate import names
from ckptctl.formats.stepdirs import distributed, neighbours
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import inspect_by_suffix
from ckptctl.formats.stepdirs.times import LONG
from ckptctl.model import Finding

_RANKS = "ranks"


def describe(folder: Folder) -> None:
    own = [name for name in folder.names if names.role(name)]
    # Hooks take the place of Accelerate's own files. Beside those, such weights may be an export.
    if any(map(_is_native, own)):
        own = [name for name in own if not _is_hooks(name)]
    folder.claim(own, names.MARKER)
    # The weights go next, so that what a killed prune leaves never passes for a stripped save.
    folder.own.sort(key=lambda name: (name != names.MARKER, names.role(name) != "weights"))
    if not folder.names:
        folder.need_marker(names.MARKER)
    if unjudged := names.unjudged(folder.user_files):
        folder.leave_unjudged(unjudged)
    _need_all(folder)
    if "model_index.json" in folder.names:
        folder.keep("it holds a pipeline, which may be your export", guess=True)
    folder.scopes |= {"", _RANKS}


def _need_all(folder: Folder) -> None:
    _need_weights(folder)
    _need_state(folder)
    if folder.problem and not folder.finished:
        folder.problem = replace(folder.problem, unfinished=True)
    _need_random_states(folder)


def _is_native(name: str) -> bool:
    return names.role(name) == "weights" and not names.of_hook(name)


def _is_hooks(name: str) -> bool:
    directory = name.rpartition("/")[0]
    return bool(names.of_hook(name) or (directory and not names.is_sharded(directory)))


def _part(name: str) -> str:
    """One name for all the files of a model or an optimizer, whichever way it was saved."""
    directory, leaf = distributed.split(name)
    if names.is_sharded(directory[:-1]):
        return directory + distributed.MARKER
    if (index := names.model_index(name)) is not None:
        return f"model_{index} file" if index else "model file"
    return directory or match["stem"] if (match := names.of_hook(name)) else leaf


def _need_weights(folder: Folder) -> None:
    weights = [name for name in folder.own if names.role(name) == "weights"]
    models: dict[int, str] = {}
    for name in weights:  # in name order, so safetensors come first, as they do in a load
        if (index := names.model_index(name)) is None:
            continue
        if models.setdefault(index, name) != name:
            folder.keep(f"it has both {models[index]} and {name}, and one may be yours", guess=True)
    if models:
        like = models[last := max(models)]
        first = like.replace(f"_{last}.", ".")
        folder.need([models.get(index) or names.nth(first, index) for index in range(last + 1)])
    sets = {(distributed.split(n)[0], *m.groups()) for n in weights if (m := names.of_hook(n))}
    for directory, stem, total, suffix, index_file in sorted(sets, key=repr):
        first = f"{directory}{stem}.{suffix}"
        if total:
            numbers = range(1, int(total) + 1)
            folder.need([f"{directory}{stem}-{n:05}-of-{total}.{suffix}" for n in numbers])
        elif index_file and not any(n.startswith(f"{directory}{stem}-") for n in weights):
            folder.fail(f"{first}.index.json", "lists shards that are missing")
        folder.need([f"{first}.index.json" if total or index_file else first])
        if directory and stem != "adapter_model":
            folder.need([f"{directory}config.json"])
    folder.pieces |= {Piece("", _part(name)) for name in weights}
    _need_sharded(folder, "pytorch_model_fsdp")
    if not weights and not folder.unjudged:
        if folder.finished and folder.other_state:
            folder.leave_unjudged("a model under names of the job's own")
        else:
            folder.need(["model.safetensors"])


def _need_sharded(folder: Folder, kind: str) -> None:
    for directory in folder.directories:
        if names.is_sharded(directory) and directory.startswith(kind):
            folder.need([f"{directory}/{distributed.MARKER}"])
            folder.needed += [name for name in folder.own if name.startswith(f"{directory}/")]


def _need_state(folder: Folder) -> None:
    state = [n for n in folder.own if names.role(n) == "resume" and not names.is_rng(n)]
    folder.optimizer = any(name.startswith("optimizer") for name in state)
    if folder.unjudged and not folder.optimizer:
        folder.optimizer = None
    if folder.optimizer is False and names.SCHEDULER in state:  # which schedules an optimizer
        folder.need([names.OPTIMIZER])
    for name in state:
        if "/" not in name:
            folder.need([*names.predecessors(name), name])
        folder.pieces.add(Piece("", _part(name), optimizer=name.startswith("optimizer")))
    _need_sharded(folder, "optimizer")


def _need_random_states(folder: Folder) -> None:
    """Accelerate goes on without them, with other random numbers, and says so only in its log."""
    ranks, before = names.ranks(folder.own), folder.problem
    folder.ranks = tuple(range(ranks[-1] + 1)) if ranks else ()
    folder.pieces |= {Piece(_RANKS, names.rng(rank)) for rank in ranks if rank}
    folder.need_marker(names.MARKER)
    folder.need([*map(names.rng, folder.ranks)], folder.ranks)
    if folder.problem and not before:
        folder.problem = replace(folder.problem, loads_anyway=True)


def compare(folders: Sequence[Folder], world: int | None) -> list[Finding]:
    """`folders` are in the order in which they were saved."""
    finished = [folder for folder in folders if folder.finished]
    _disown_additions(folders, finished)

    def meant(folder: Folder, piece: Piece) -> bool | None:
        return None if world is None or piece.scope != _RANKS else world > len(folder.ranks)

    findings = neighbours.compare(folders, meant)
    witness = finished[0] if finished else None
    for folder in folders:
        lacking = sorted(witness.pieces - folder.pieces) if witness else []
        needed = [piece for piece in lacking if piece.scope != _RANKS]
        if problem := folder.problem:
            of_weights = _model_parts(witness) if witness else set()
            # Of the pieces that are missing, only the first was looked for.
            folder.weights_harmed |= any(piece.label in of_weights for piece in needed)
            only_random = problem.loads_anyway or " has no random_states_" in problem.message
            folder.problem = replace(problem, loads_anyway=only_random and not needed)
        if folder.finished and not folder.problem:
            witness = folder
    return findings


def _model_parts(folder: Folder) -> set[str]:
    return {_part(name) for name in folder.own if names.role(name) == "weights"}


def _disown_additions(folders: Sequence[Folder], finished: Sequence[Folder]) -> None:
    """A model that one save has and no other was put there by the user, not by a hook."""
    count = Counter(part for folder in finished for part in _model_parts(folder))
    if max(count.values(), default=0) < 2:
        return
    for folder in folders:
        rare = {part for part in _model_parts(folder) if count[part] <= folder.finished}
        theirs = [name for name in folder.own if _is_hooks(name) and _home(name) in rare]
        if folder.finished and len(finished) < 3:  # the other save may as well have lost it
            marked = folder.file(names.MARKER).mtime
            late = {_home(name) for name in theirs if folder.file(name).mtime > marked + LONG}
            theirs = [name for name in theirs if _home(name) in late]
        if theirs and not folder.dangling:
            folder.own = [name for name in folder.own if name not in theirs]
            folder.problem, folder.weights_harmed = None, False
            folder.needed, folder.pieces = [], set()
            _need_all(folder)


def _home(name: str) -> str:
    return distributed.split(name)[0] or _part(name)


def inspect(inspection: Inspection) -> None:
    files = inspection.files
    models = sorted(name for name in files if names.model_index(name) is not None)
    loaded = {names.model_index(name): name for name in reversed(models)}
    unread = {*models} - {*loaded.values()}  # a second copy, which no load reads
    inspect_by_suffix(inspection, files.keys() - unread)
    for name, file in files.items():
        is_needed = name.endswith((".index.json", "/config.json"))
        if is_needed and file.size <= JSON_LIMIT:
            with inspection.about(name):
                content = json_object(read_whole(inspection.storage, file))
                if name.endswith(".index.json") and not content.get("weight_map"):
                    raise Damage("is corrupt: it lists no weights")
    inspection.read_archives(sorted(n for n in files if n.endswith(".pkl")))
    inspection.distinct |= bool(inspection.archives.get(names.OPTIMIZER))
    save = text.printable(text.name(inspection.save.path))
    others = [f for f in inspection.faults if not f.message.startswith(f"{save}/random_states_")]
    inspection.faults = others or [replace(f, loads_anyway=True) for f in inspection.faults]
