"""The Format of every described layout.

It holds no description: a worker, or a record of an earlier change, knows only the layout's name.
What it needs comes in the options, or in the run and its saves.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.reading import JSON_LIMIT, Damage, Reader, json_object, read_whole
from ckptctl.errors import InputError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.described import directory, parts
from ckptctl.formats.described.description import Description
from ckptctl.formats.stepdirs.checked import Checked
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.layout import inspect_by_suffix
from ckptctl.model import Checkpoint, Cut, Edit, Moment, Repair, Run, Save
from ckptctl.storage import Storage, Tree


class _Notes(NamedTuple):
    reader: directory.Highest
    runs: Sequence[Run]  # one for each part


class Described(Checked):
    def __init__(self, name: str) -> None:
        self.name = name

    def _layout(self, path: str, options: Options) -> Description:
        for layout in registry.layouts(options):
            if layout.name == self.name:
                return layout
        raise InputError(
            f"{path} was read as {text.printable(self.name)}, which is not built in. "
            "Pass its --layout, or install the package that adds it."
        )

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        layout = self._layout(path, options)
        reader = directory.reader(layout)
        if not layout.parts:
            return reader.detect(tree, path, options)
        if {*layout.parts} <= {*tree.list(path).dirs} and any(
            reader.detect(tree, f"{path}/{part}", options) for part in layout.parts
        ):
            return RunLocation(path, self.name, layout.parts)
        return None

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        layout = self._layout(path, options)
        if not layout.parts:
            return directory.reader(layout).detect_named(tree, path, is_file, options)
        parent, _, name = path.rpartition("/")
        if name in layout.parts and not is_file and self.detect(tree, parent, options):
            return RunLocation(path, self.name, (*sorted(tree.list(path).dirs),), part_of=parent)
        return None

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        layout = self._layout(site.path, options)
        reader = directory.reader(layout)
        if layout.parts and not site.part_of:
            sites = [RunLocation(f"{site.path}/{part}", self.name) for part in layout.parts]
        else:
            sites = [replace(site, part_of=None) if layout.parts else site]
        runs = [reader.load(tree, one, options, cut, past) for one in sites]
        run = runs[0] if runs[0].path == site.path else parts.joined(site.path, runs)
        pointers = (f"{one.path}/{layout.pointer}" for one in runs if layout.pointer)
        return replace(run, detail=_Notes(reader, runs), state_files=(*pointers,))

    def loads_highest(self, run: Run) -> bool:
        return _notes(run).reader.resumes_highest

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        reader, runs = _notes(run)
        if len(runs) == 1:
            return reader.start_afresh(replace(parts.share(run, 0), detail=runs[0].detail))
        return None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        reader, runs = _notes(run)
        each = [
            reader.repair(
                replace(parts.share(run, n), detail=own.detail),
                replace(target, saves=(target.saves[n],)),
            )
            for n, own in enumerate(runs)
        ]
        return Repair(
            tuple(edit for one in each for edit in one.edits),
            tuple(save for one in each for save in one.cut),
            tuple(sorted((s for one in each for s in one.aside), key=lambda s: s.step or 0)),
        )

    def stripped_mark(self) -> str | None:
        return known.Trainer(self.name).stripped_mark

    def inspection(self, storage: Storage, save: Save) -> Inspection:
        names = (file.path[len(save.path) + 1 :] for file in save.files)
        roles = dict(zip(names, save.roles, strict=True))
        return Inspection(storage, save, lambda name: roles.get(name) in ("weights", "mixed"))

    def inspect(self, inspection: Inspection) -> None:
        inspect_by_suffix(inspection, inspection.files, certain=False)
        for name, file in inspection.files.items():
            with inspection.about(name):
                if name.endswith(".json") and 0 < file.size <= JSON_LIMIT:
                    # Any value will do, and not only an object.
                    json_object(b'{"": %b}' % read_whole(inspection.storage, file))
                elif name.endswith((".pkl", ".pickle")) and file.size:
                    reader = Reader(inspection.storage, file.path, file.size)
                    first, last = reader.read(0, 1), reader.read(file.size - 1, file.size)
                    if first == b"\x80" and last != b".":
                        raise Damage("is truncated")


def _notes(run: Run) -> _Notes:
    assert isinstance(run.detail, _Notes)
    return run.detail
