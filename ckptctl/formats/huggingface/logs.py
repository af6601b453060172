"""The Trainer logs and saves under the same step, and renames each metric for TensorBoard."""

from __future__ import annotations

from ckptctl.formats.logs import ByTrainer


class TrainerLogging(ByTrainer):
    def tag(self, recorded: str) -> str:
        split, _, rest = recorded.partition("_")
        return f"{split}/{rest}" if split in ("eval", "test") and rest else f"train/{recorded}"
