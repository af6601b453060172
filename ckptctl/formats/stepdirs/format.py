"""The part of the Format interface that is the same for every directory-per-step trainer."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from ckptctl.formats.base import Format, Options, Part, Site
from ckptctl.model import Checkpoint, Cut, Depth, Problem, Repair, Run, Save, Series, Verdict
from ckptctl.storage import Storage, Tree


class StepFormat(Format):
    pattern: re.Pattern[str]
    marker: str

    def detect(self, tree: Tree, path: str, options: Options) -> Site | None:
        names = sorted(name for name in tree.list(path).dirs if self.pattern.fullmatch(name))
        if any(self.marker in tree.list(f"{path}/{name}").files for name in names):
            return Site(path, self.name, tuple(names))
        return None

    def load(self, tree: Tree, site: Site, options: Options, cut: Mapping[str, Cut]) -> Run:
        return Run(site.path, self.name, (Series(site.path),), ())

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return Verdict(Depth.index)

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        return ()

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        return None

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        return Repair()
