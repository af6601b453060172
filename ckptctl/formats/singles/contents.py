"""Check a save's files for what their first bytes say they are, whatever their names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from ckptctl import text
from ckptctl.containers import hdf5, keras_zip, torch_files, zips
from ckptctl.containers.reading import Damage, Reader, TooLarge
from ckptctl.formats.base import Part
from ckptctl.formats.singles.draft import HOLDS_MODEL
from ckptctl.formats.stepdirs import checks
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.model import Depth, File, Problem, Save, Verdict
from ckptctl.storage import Storage

Kind = Literal["zip", "old torch", "hdf5", "safetensors"]

_HEAD = 32


def kind(storage: Storage, file: File) -> Kind | None:
    head = Reader(storage, file.path, file.size).read(0, min(file.size, _HEAD))
    if head.startswith(zips.LOCAL):
        return "zip"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if torch_files.is_old_format(head):
        return "old torch"
    return "hdf5" if head.startswith(b"\x89HDF\r\n") else None


def _is_pickle(storage: Storage, file: File) -> bool:
    """It begins and ends as one does, which is all that is checked."""
    reader = Reader(storage, file.path, file.size)
    return reader.read(0, 1) + reader.read(file.size - 1, file.size) == b"\x80."


def _read(inspection: Inspection, name: str) -> None:
    storage, file = inspection.storage, inspection.files[name]
    if not file.size:
        raise Damage("is empty")
    found = kind(storage, file)
    if found == "zip":
        if name.endswith(".keras"):
            with suppress(TooLarge):
                keras_zip.check(storage, file)
        if inspection.read_archives([name]):
            inspection.distinct |= inspection.holds_model(name)
    elif found == "safetensors":
        inspection.read_safetensors({name: ()})
    elif found == "hdf5":
        with suppress(TooLarge):
            hdf5.check(storage, file)
    elif found == "old torch":
        with suppress(TooLarge):  # it may well be whole
            torch_files.read(storage, file)
    elif found is None and not _is_pickle(storage, file):
        raise Damage("is truncated or corrupt: it does not begin as a save does")


def _as_directory(save: Save) -> Save:
    """The checks of step directories name files from a save's path. Ours lie beside it."""
    return save._replace(path=save.path.rpartition("/")[0])


def _named_plainly(directory: Save, fault: Problem) -> Problem:
    prefix = text.printable(f"{text.name(directory.path)}/")
    return replace(fault, message=fault.message.removeprefix(prefix), ranks=())


def inspect(storage: Storage, save: Save) -> tuple[list[Part], Verdict]:
    """The verdict at `index`, and the parts that a check of the data reads."""
    directory = _as_directory(save)
    names = (file.path[len(directory.path) + 1 :] for file in save.files)
    roles = dict(zip(names, save.roles, strict=True))
    inspection = Inspection(storage, directory, lambda name: roles[name] in HOLDS_MODEL)
    try:
        for name in (name for name, role in roles.items() if role != "side"):
            with inspection.about(name):
                _read(inspection, name)
        inspection.need_tensors()
    except Broken as broken:
        fault = _named_plainly(directory, broken.problem)
        return [Part("index", 0, fault)], Verdict(Depth.index, fault)
    parts = inspection.parts()
    if inspection.faults:
        fault = _named_plainly(directory, inspection.faults[0])
        return [*parts, Part("index", 0, fault)], Verdict(Depth.index, fault)
    named = inspection.distinct and save.whole and not save.weights_only
    return parts, Verdict(Depth.index, None, inspection.digest.hexdigest()[:32] if named else None)


def check_part(
    storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
) -> Problem | None:
    if isinstance(part.spec, Problem):
        return part.spec
    directory = _as_directory(save)
    fault = checks.check_part(storage, directory, part.spec, progress)
    return fault and _named_plainly(directory, fault)
