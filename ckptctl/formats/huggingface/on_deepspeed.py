"""A save of the Trainer on DeepSpeed. A resume reads the engine's tag, and not the usual weights.

Those are a second copy, for `from_pretrained`. Only while that copy is whole is the tag mere
resume state.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckptctl import text
from ckptctl.containers.reading import Damage
from ckptctl.formats.base import Options
from ckptctl.formats.huggingface import gathered, names
from ckptctl.formats.stepdirs import pretrained
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.engine import names as engine
from ckptctl.formats.stepdirs.engine import state
from ckptctl.formats.stepdirs.engine.names import POINTER
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Depth, File, Finding, Role
from ckptctl.storage import Archived, Storage

FORMAT = "deepspeed"  # the first release judged no such save, so `--formats` must name this
_IN_TAG = re.compile(rf"({engine.DEFAULT_TAG.pattern})/([^/]+)")
_LONGEST_TAG = 4096


def role(name: str) -> Role | None:
    """`latest` and the scripts are not here: only beside a tag are they the trainer's."""
    match = _IN_TAG.fullmatch(name) if name.startswith(engine.PREFIX) else None
    return engine.role(match[3]) if match else None


def is_tag(name: str) -> bool:
    return engine.DEFAULT_TAG.fullmatch(name) is not None


def tags(files: Iterable[str]) -> list[str]:
    """Lowest first."""
    found = {name.partition("/")[0] for name in files if role(name)}
    return sorted(found, key=lambda tag: (len(tag), tag))


def own(folder: Folder) -> list[str]:
    """The engine's files. None if the Trainer also saved an optimizer its own way."""
    if any(map(names.is_optimizer, folder.names)):
        return []
    inside = [name for name in folder.names if role(name)]
    beside = [name for name in folder.names if engine.is_beside(name)]
    return [*inside, *beside] if inside or beside != [POINTER] else []


def _pointed(storage: Storage, file: File) -> str:
    raw = storage.read(file.path, 0, _LONGEST_TAG) if file.size else b""
    return raw.decode(errors="replace").strip().rstrip("/")


def _wrong(tag: str, there: Collection[str]) -> str | None:
    if tag in there:
        return None
    return f"names {tag[:100]}, which holds no DeepSpeed state" if tag else "is empty"


def _tag(folder: Folder, storage: Storage, options: Options) -> str:
    """The tag that a resume loads, or would if `latest` were right."""
    there = tags(folder.own)
    folder.need([POINTER])
    if POINTER not in folder.names or options.depth is Depth.state:
        return there[-1]
    if not there[1:] and folder.file(POINTER).size == len(there[0]):
        return there[0]  # `inspect` reads it
    try:
        tag = _pointed(storage, folder.file(POINTER))
    except Archived:
        return there[-1]
    if tag not in there and tag in folder.directories and not is_tag(tag):
        folder.leave_unjudged("DeepSpeed state under another tag")
    elif wrong := _wrong(tag, there):
        folder.fail(POINTER, wrong)
    return tag if tag in there else there[-1]


def engine_of(folder: Folder, storage: Storage, options: Options) -> state.State:
    read = tags(folder.needed) or tags(folder.own)
    return state.State(folder, f"{read[-1]}/", storage, options)


def describe(folder: Folder, storage: Storage, options: Options) -> None:
    """For a folder that has a tag."""
    tag = _tag(folder, storage, options)
    found = state.State(folder, f"{tag}/", storage, options)
    if found.unjudged:
        folder.leave_unjudged(found.unjudged)
        folder.optimizer = None
        return
    ranks = names.rng_ranks(folder.names)
    needs = found.needs(world=ranks[-1] + 1 if ranks else 0)
    weights = names.weights(folder.names)
    if weights[1:]:
        folder.keep(f"it has both {weights[0]} and {weights[1]}, and one may be yours", guess=True)
    if weights and weights[0] in pretrained.INDEXES.values():
        folder.also_checked += [n for n in folder.other_state if n.endswith(names.SHARD_SUFFIXES)]

    copy = gathered.Copy()
    lacking = any(f"{tag}/{name}" not in folder.names for name in needs.files)
    if options.depth > Depth.state and (lacking or folder.problem or not options.resume_only):
        files = [name for name in (*folder.own, *folder.also_checked) if "/" not in name]
        copy = gathered.judge(storage, {name: folder.file(name) for name in files})
    if copy.fault and folder.finished:
        folder.findings.append(_damaged_copy(folder, *copy.fault))
    # An earlier attempt at this step may have left another tag, which nothing loads.
    folder.roles |= dict.fromkeys(filter(role, folder.own), "resume" if copy.whole else "mixed")
    found.require(needs, "resume" if copy.whole else None)
    converted = copy.whole and needs.partitioned and weights[0] not in pretrained.ADAPTERS
    if converted and options.for_prune and found.record.gathers is False:
        folder.keep(f"the job did not gather its weights, so {weights[0]} may be yours", guess=True)


def _damaged_copy(folder: Folder, name: str, what: str) -> Finding:
    return Finding(
        "broken-save",
        "error",
        text.printable(f"{folder.name}/{name} {what}.")
        + " A resume does not read it, but from_pretrained does.",
        "Remove that copy of the weights, or write it again with the save's zero_to_fp32.py.",
        steps=() if folder.step is None else (folder.step,),
    )


def inspect(inspection: Inspection) -> None:
    storage, files = inspection.storage, inspection.files
    there = tags(files)
    tag = there[-1]
    if POINTER in files and not inspection.save.unjudged:
        with inspection.about(POINTER):
            if wrong := _wrong(named := _pointed(storage, files[POINTER]), there):
                raise Damage(wrong)
            tag = named
    copy = gathered.judge(storage, inspection.others | files)
    if copy.whole:  # only these have checksums to compare
        inspection.read_archives([n for n in copy.files if not n.endswith(".safetensors")])
    else:  # or its shards would be read as the user's, and break the save
        inspection.others = {n: f for n, f in inspection.others.items() if n not in copy.files}
    record = state.inspect(inspection, f"{tag}/", "resume" if copy.whole else None)
    # The engine keeps the state of a scheduler of its own. The Trainer saves any other.
    if record.scheduler is False and names.SCHEDULER not in files and names.has_rng(files):
        inspection.fail(names.SCHEDULER, "is missing")
