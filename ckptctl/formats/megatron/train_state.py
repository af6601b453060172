"""`latest_train_state.pt`, a copy of a save's `train_state.pt`, overrides the text tracker."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

from ckptctl import text
from ckptctl.containers import torch_files
from ckptctl.containers.reading import Damage, read_whole, too_large
from ckptctl.formats.megatron import names
from ckptctl.formats.megatron.names import STATE_POINTER, TRAIN_STATE
from ckptctl.formats.stepdirs.pointer import LIMIT
from ckptctl.model import Edit, File, Save
from ckptctl.storage import Storage, Tree


@dataclass(frozen=True)
class Pointers:
    """Both, in a run that has the second."""

    tracked: str | None  # the directory that the text tracker names
    tracker_fault: str | None
    named: str | None  # the directory that this one names
    fault: str | None
    raw: bytes | None  # None: it is past the limit
    storage: Storage = field(compare=False)  # a repair copies a file that no scan needs to read


def read(tree: Tree, file: File, tracked: str | None, tracker_fault: str | None) -> Pointers:
    raw = named = fault = None
    if file.size > LIMIT:
        fault = f"{file.path} {too_large(file.size, LIMIT)}"
    else:
        raw = tree.storage.read(file.path, 0, LIMIT) if file.size else b""
        try:
            named = _directory(tree.storage, file)
        except Damage as damage:
            fault = f"{STATE_POINTER} {damage}, so Megatron cannot resume"
    return Pointers(tracked, tracker_fault, named, fault, raw, tree.storage)


def _directory(storage: Storage, file: File) -> str:
    saved = torch_files.read(storage, file)
    state = saved.value if isinstance(saved.value, dict) else {}
    step = saved.scalar(state.get("step"))
    if not isinstance(step, int) or not 0 <= step < 10**18:
        raise Damage("does not hold a step")
    return names.RELEASE if saved.flag(state.get("release")) else names.directory(step)


def edit(run_path: str, pointers: Pointers, target: Save) -> Edit:
    """With no file to copy, the pointer goes: Megatron then follows the text tracker."""
    name, after = text.name(target.path), None
    for file in target.files:
        if file.path == f"{target.path}/{TRAIN_STATE}":
            with suppress(Damage):
                raw = read_whole(pointers.storage, file, LIMIT)
                after = raw if _directory(pointers.storage, file) == name else None
    summary = f"{pointers.named or 'unreadable'} -> {name}"
    if after is None:
        summary = f"removed, since {name} has no {TRAIN_STATE} that names it"
    return Edit(f"{run_path}/{STATE_POINTER}", pointers.raw, after, summary)
