"""What a manager's own retention shows. It records neither its `best_fn` nor its `keep_period`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ckptctl.formats.stepdirs.folder import Folder

_LOWER = {"loss", "err", "error", "ppl", "perplexity", "nll", "mse", "rmse", "mae", "wer", "fid"}
_HIGHER = {"acc", "accuracy", "reward", "return", "auc", "bleu", "psnr"}
_NO_SCORE = {"step", "global_step", "epoch", "lr", "learning_rate", "time"}


def keep_best(folders: Sequence[Folder]) -> None:
    """Any metric may be the one that ranks. Of equal saves, the manager takes the latest."""
    loadable = [f for f in reversed(folders) if f.weights_whole and not f.cut]
    for metric in sorted({metric for folder in loadable for metric in folder.metrics}):
        if metric.lower().rpartition("/")[2] in _NO_SCORE:
            continue
        words = {*re.split(r"[^a-z]+", metric.lower())}
        negated = bool(words & {"neg", "negative", "minus"})
        scores = {f: f.metrics[metric] for f in loadable if metric in f.metrics}
        for pick, own, opposite in (min, _LOWER, _HIGHER), (max, _HIGHER, _LOWER):
            if negated or words & own or not words & opposite:
                best = pick(scores, key=scores.__getitem__)
                best.keep(f"it may be the manager's best, by {metric}", guess=True)


def thinned(steps: Sequence[int]) -> int:
    """How many of the first steps are those that `keep_period` spared, before `max_to_keep`."""
    if len(steps) < 3:
        return 0
    interval, recent = steps[-1] - steps[-2], len(steps) - 2
    while recent and steps[recent] - steps[recent - 1] == interval:
        recent -= 1
    old = steps[:recent]
    period = math.gcd(*old)
    if not period:  # every period spares step 0
        return len(old)
    none_lost = old[0] <= period and [*old] == [*range(old[0], steps[recent], period)[: recent + 1]]
    return recent if none_lost and period > interval else 0
