"""The Trainer logs and saves under the same step, and renames each metric for TensorBoard."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ckptctl import text
from ckptctl.formats.huggingface import names, records, trails
from ckptctl.formats.logs import ByTrainer
from ckptctl.model import Run
from ckptctl.storage import Tree


def _newest_state(tree: Tree, run: Run) -> records.State | None:
    saves = (c.saves[0] for c in reversed(run.checkpoints) if not c.abandoned)
    files = (f for save in saves for f in save.files if text.name(f.path) == names.STATE)
    return next(filter(None, (records.read_state(tree.storage, file) for file in files)), None)


class TrainerLogging(ByTrainer):
    record = "trainer_state.json"
    records_all = True

    def tag(self, recorded: str) -> str:
        split, _, rest = recorded.partition("_")
        return f"{split}/{rest}" if split in ("eval", "test") and rest else f"train/{recorded}"

    def save_steps(self, tree: Tree, run: Run) -> int | None:
        trail = trails.read(tree.storage, run, [c.step or 0 for c in run.checkpoints])
        return trail.interval if trail else None

    def monitor(self, tree: Tree, run: Run) -> str | None:
        """The state has the best value, and its history shows which metric had that."""
        state = _newest_state(tree, run)
        rows, best = ([*state.metrics().values()], state.best_metric) if state else ([], None)
        for name in (n for row in rows for n in row if row[n] == best and n.startswith("eval_")):
            values = [row[name] for row in rows if name in row]
            if best is not None and min(values) < max(values):
                return f"{name}:{'max' if max(values) - best < best - min(values) else 'min'}"
        return None

    def curve(self, tree: Tree, run: Run, name: str) -> Sequence[tuple[int, float]]:
        state, tag = _newest_state(tree, run), self.tag(name)
        rows = state.history if state and isinstance(state.history, list) else []
        pairs = ((row.get("step"), row.get(name)) for row in rows if isinstance(row, dict))
        return [
            (step, self.value(tag, value))
            for step, value in pairs
            if isinstance(step, int) and 0 <= step < 1 << 63 and isinstance(value, float)
        ]

    def value(self, tag: str, logged: float) -> float:
        """Its `logging_nan_inf_filter` leaves a loss of exactly 0 where every step's was NaN."""
        return math.nan if tag == "train/loss" and not logged else logged

    def after_divergence(self, run: Run) -> Sequence[str]:
        """Some objectives have a loss of 0, but then the gradients have a norm."""
        if not any("grad_norm" in checkpoint.metrics for checkpoint in run.checkpoints):
            return ()
        zero = (c for c in run.checkpoints if c.metrics.get("loss") == 0)
        return [c.saves[0].path for c in zero if "grad_norm" not in c.metrics]
