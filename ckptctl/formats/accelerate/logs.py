"""Accelerate's automatic names count saves, which no log does."""

from __future__ import annotations

from ckptctl import text
from ckptctl.formats.logs import Logging
from ckptctl.model import Checkpoint


class AccelerateLogging(Logging):
    def number(self, checkpoint: Checkpoint) -> int | None:
        above, _, name = checkpoint.saves[0].path.rpartition("/")
        automatic = name.startswith("checkpoint_") and text.name(above) == "checkpoints"
        return None if automatic else checkpoint.step
