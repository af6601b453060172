"""Keras names a save by its epoch from 1, and logs epochs from 0."""

from __future__ import annotations

from collections.abc import Mapping

from ckptctl import text
from ckptctl.formats.files import names
from ckptctl.formats.logs import MaybeKeras
from ckptctl.model import Checkpoint, Run


def _reading(checkpoint: Checkpoint) -> names.Reading | None:
    return names.read(text.name(checkpoint.saves[0].path))


class FilesLogging(MaybeKeras):
    record = "the saves' names and contents"
    rough = True

    def counts_epochs(self, run: Run) -> bool:
        readings = [r for r in map(_reading, run.checkpoints) if r and r.digits]
        return all(r.step is None or r.basis in ("habit", "bare") for r in readings) and all(
            names.split_suffix(r.name)[1] in names.KERAS_SUFFIXES for r in readings
        )

    def number(self, checkpoint: Checkpoint) -> int | None:
        """An epoch's score is not that of a save in the middle of it."""
        reading = _reading(checkpoint)
        if reading and reading.epoch is not None:
            within = reading.batch is not None or reading.step not in (None, checkpoint.step)
            return None if within else checkpoint.step
        return checkpoint.step

    def in_name(self, checkpoint: Checkpoint) -> Mapping[str, float]:
        return {}  # they are in `Checkpoint.metrics`
