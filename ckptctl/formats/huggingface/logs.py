"""The Trainer logs and saves under the same step, and renames each metric for TensorBoard."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckptctl.formats.logs import ByTrainer
from ckptctl.model import Run


class TrainerLogging(ByTrainer):
    record = "trainer_state.json"
    records_all = True

    def tag(self, recorded: str) -> str:
        split, _, rest = recorded.partition("_")
        return f"{split}/{rest}" if split in ("eval", "test") and rest else f"train/{recorded}"

    def value(self, tag: str, logged: float) -> float:
        """Its `logging_nan_inf_filter` leaves a loss of exactly 0 where every step's was NaN."""
        return math.nan if tag == "train/loss" and not logged else logged

    def after_divergence(self, run: Run) -> Sequence[str]:
        """Some objectives have a loss of 0, but then the gradients have a norm."""
        if not any("grad_norm" in checkpoint.metrics for checkpoint in run.checkpoints):
            return ()
        zero = (c for c in run.checkpoints if c.metrics.get("loss") == 0)
        return [c.saves[0].path for c in zero if "grad_norm" not in c.metrics]
