"""The checks of any format whose saves are directories."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence

from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.formats.base import Format, Part
from ckptctl.formats.stepdirs import checks
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.formats.stepdirs.layout import ARCHIVES, inspect_by_suffix
from ckptctl.model import Depth, Problem, Save, Verdict
from ckptctl.storage import Storage

_READABLE = (*ARCHIVES, ".safetensors", ".distcp")


class Checked(Format):
    @abstractmethod
    def inspection(self, storage: Storage, save: Save) -> Inspection:
        """A new one, which knows the files that hold the model."""

    @abstractmethod
    def inspect(self, inspection: Inspection) -> None:
        """Read the indexes and headers of those of the trainer's files that are there."""

    def _inspected(self, storage: Storage, save: Save) -> tuple[Inspection, Verdict]:
        inspection = self.inspection(storage, save.as_stripped() if save.stripped else save)
        try:
            self.inspect(inspection)
            # A save that has lost files is still known by the fingerprint that it had.
            as_written = save.whole and (not save.weights_only or "mixed" in save.roles)
            named = inspection.distinct and as_written
            fingerprint = inspection.digest.hexdigest()[:32] if named else None
            if not save.unjudged:  # there the model may be a placeholder
                inspection.need_tensors()
            inspect_by_suffix(inspection, inspection.turn_to_extras(), certain=False)
        except Broken as broken:
            return inspection, Verdict(Depth.index, broken.problem)
        fault = min(inspection.faults, key=lambda fault: fault.message, default=None)
        return inspection, Verdict(Depth.index, fault, None if fault else fingerprint)

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return self._inspected(storage, save)[1]

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        inspection, (_, fault, _) = self._inspected(storage, save)
        if fault and not fault.spares_weights:  # it has changed since `check_index`
            return [Part("index", 0, fault)]
        return [*inspection.parts(), *([Part("index", 0, fault)] if fault else [])]

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        if isinstance(part.spec, Problem):
            return part.spec
        return checks.check_part(storage, save, part.spec, progress)

    def has_master_weights(self, path: str) -> bool:
        return "zero_pp_rank_" in path and path.endswith("optim_states.pt")

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.unjudged:
            return (
                f"ckptctl cannot tell whether {save.unjudged} is whole."
                " It never deletes such a save, and names one only if the trainer would load it."
            )
        read = {file.path for file in save.also_checked if file.path.endswith(_READABLE)}
        state = {file.path for file in save.user_files if file.path.endswith(SAVE_SUFFIXES)}
        if depth > Depth.state and state - read:
            return (
                "A save holds state of yours that is not checked:"
                " no other save has a file of that name, or ckptctl cannot read its kind."
            )
        if depth == Depth.data and any(file.path.endswith(".safetensors") for file in save.files):
            return "safetensors files have no checksums, so a changed weight cannot be seen."
        return None
