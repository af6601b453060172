"""Lightning logs the step that it is in, and names a save by the number that it has done."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ckptctl.formats.lightning import names, records
from ckptctl.formats.logs import ByTrainer
from ckptctl.formats.naming import scores
from ckptctl.model import Checkpoint, Run
from ckptctl.storage import Tree

_EVERY = re.compile(r"'every_n_train_steps': ([1-9][0-9]{0,17})\b")  # in a callback's key


def _newest_callbacks(tree: Tree, checkpoints: Sequence[Checkpoint]) -> list[records.Callback]:
    saves = (c.saves[0] for c in reversed(checkpoints) if c.consistent)
    newest = next((save for save in saves if not save.unjudged), None)
    record = records.read(tree, newest.files[0], "").record if newest else None
    return [*record.callbacks.values()] if record else []


class LightningLogging(ByTrainer):
    table = "metrics.csv"
    record = "ModelCheckpoint's record"

    def __init__(self) -> None:
        super().__init__(offset=1)

    def save_steps(self, tree: Tree, run: Run) -> int | None:
        """A callback with a monitor saves only when the score is good."""
        saves = (c.saves[0] for c in reversed(run.checkpoints) if c.consistent and not c.unjudged)
        record = next((records.read(tree, save.files[0], "").record for save in saves), None)
        keys = [key for key, own in record.callbacks.items() if not own.monitor] if record else []
        return min((int(every) for key in keys for every in _EVERY.findall(key)), default=None)

    def lags(self, tree: Tree, run: Run, name: str) -> bool:
        callbacks = _newest_callbacks(tree, run.checkpoints)
        return any(c.mid_epoch for c in [c for c in callbacks if c.monitor == name] or callbacks)

    def monitor(self, tree: Tree, run: Run) -> str | None:
        for callback in _newest_callbacks(tree, [c for c in run.checkpoints if c.metrics]):
            if callback.monitor and callback.monitor not in ("step", "epoch"):
                return f"{callback.monitor}:{'max' if callback.highest else 'min'}"
        return None

    def in_name(self, checkpoint: Checkpoint) -> Mapping[str, float]:
        *above, name = checkpoint.saves[0].path.split("/")
        if names.follows_slash(name) and names.ends_at_slash(above[-1]):
            name = f"{above[-1]}/{name}"
        # It writes 0 for a metric that has not been logged yet.
        return {label: value for label, value in scores.labelled(name).items() if value}
