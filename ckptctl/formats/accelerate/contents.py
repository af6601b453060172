"""What a save needs, as far as its own files show."""

from __future__ import annotations

from dataclasses import replace

from ckptctl import text
from ckptctl.containers.reading import JSON_LIMIT, Damage, json_object, read_whole
from ckptctl.formats.accelerate import names
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import distributed
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.engine import names as engine
from ckptctl.formats.stepdirs.engine import state
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import inspect_by_suffix
from ckptctl.storage import Storage

RANKS = "ranks"


def describe(folder: Folder, storage: Storage, options: Options) -> None:
    own = [name for name in folder.names if names.role(name)]
    # Hooks take the place of Accelerate's own files. Beside those, such weights may be an export.
    if any(map(_is_native, own)):
        own = [name for name in own if not is_hooks(name)]
    if tags := names.tags(own):  # then a model in one file is a conversion
        own = [name for name in own if names.model_index(name) is None]
        own += filter(engine.is_beside, folder.names)
    folder.claim(own, names.MARKER)
    # The weights go next, so that what a killed prune leaves never passes for a stripped save.
    folder.own.sort(key=lambda n: (n != names.MARKER, not engine.is_beside(n), not is_model(n)))
    if not folder.names:
        folder.need_marker(names.MARKER)
    if unjudged := names.unjudged(folder.user_files):
        folder.leave_unjudged(unjudged)
    for tag in tags:
        _need_engine(folder, state.State(folder, tag, storage, options))
    need_all(folder)
    if "model_index.json" in folder.names:
        folder.keep("it holds a pipeline, which may be your export", guess=True)
    folder.scopes |= {"", RANKS}


def need_all(folder: Folder) -> None:
    _need_weights(folder)
    _need_state(folder)
    if folder.problem and not folder.finished:
        folder.problem = replace(folder.problem, unfinished=True)
    _need_random_states(folder)


def is_model(name: str) -> bool:
    return names.role(name) in ("weights", "mixed")


def _is_native(name: str) -> bool:
    return is_model(name) and not names.of_hook(name)


def is_hooks(name: str) -> bool:
    directory = name.rpartition("/")[0]
    in_component = directory and not (names.is_sharded(directory) or names.tag_of(name))
    return bool(names.of_hook(name) or in_component)


def part(name: str) -> str:
    """One name for all the files of a model or an optimizer, whichever way it was saved."""
    directory, leaf = distributed.split(name)
    if names.is_sharded(directory[:-1]):
        return directory + distributed.MARKER
    if tag := names.tag_of(name):
        return tag
    if (index := names.model_index(name)) is not None:
        return f"model_{index} file" if index else "model file"
    if directory:
        return f"weights in {directory}"
    return match["stem"] if (match := names.of_hook(name)) else leaf


def _need_engine(folder: Folder, found: state.State) -> None:
    """Accelerate names the tag to load, so DeepSpeed's own pointer is not needed."""
    if found.unjudged:
        folder.leave_unjudged(found.unjudged)
        return
    had = folder.optimizer  # a later engine may be a frozen model's
    found.require(found.needs(world=1 + max(names.ranks(folder.own), default=-1)))
    folder.optimizer = had or folder.optimizer


def _need_weights(folder: Folder) -> None:
    weights = [*filter(is_model, folder.own)]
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
    for name in (name for name in folder.own if name.endswith("/config.json")):
        folder.need([name])  # a hook loads its model with `from_pretrained`
        folder.pieces.add(Piece("", name))
    folder.pieces |= {Piece("", part(name)) for name in weights}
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
    own = (name for name in folder.own if not (names.is_rng(name) or names.tag_of(name)))
    files = [name for name in own if names.role(name) == "resume"]
    if any(name.startswith("optimizer") for name in files):
        folder.optimizer = True
    elif not (folder.unjudged or names.tags(folder.own)):
        folder.optimizer = False
        if names.SCHEDULER in files:  # which schedules an optimizer
            folder.need([names.OPTIMIZER])
    for name in files:
        if "/" not in name:
            folder.need([*names.predecessors(name), name])
        folder.pieces.add(Piece("", part(name), optimizer=name.startswith("optimizer")))
    _need_sharded(folder, "optimizer")


def _need_random_states(folder: Folder) -> None:
    """Accelerate goes on without them, with other random numbers, and says so only in its log."""
    ranks, before = names.ranks(folder.own), folder.problem
    folder.ranks = tuple(range(max(len(folder.ranks), 1 + max(ranks, default=-1))))
    folder.pieces |= {Piece(RANKS, names.rng(rank)) for rank in ranks if rank}
    folder.need_marker(names.MARKER)
    # Accelerate can take DeepSpeed's ranks for one process, so rank 0's file alone proves nothing.
    needed = folder.ranks if ranks != [0] else ranks
    folder.need([*map(names.rng, needed)], needed)
    if folder.problem and not before:
        folder.problem = replace(folder.problem, loads_anyway=True)


def inspect(inspection: Inspection) -> None:
    files = inspection.files
    models = sorted(name for name in files if names.model_index(name) is not None)
    loaded = {names.model_index(name): name for name in reversed(models)}
    unread = {*models} - {*loaded.values()}  # a second copy, which no load reads
    for tag in names.tags(files):
        state.inspect(inspection, tag)
    inspect_by_suffix(inspection, (n for n in files.keys() - unread if not names.tag_of(n)))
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
