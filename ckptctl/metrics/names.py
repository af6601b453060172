"""Which of a run's metrics a name means. Each trainer spells the same few in its own way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

_WORD = re.compile(r"[^\W_]+")
_SPLITS = {
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("train", "training"), "train"),
    "test": "test",
}
_SAME = {**_SPLITS, "acc": "accuracy", "ppl": "perplexity", "losses": "loss"}
_BETTER_HIGH = re.compile(
    r"(acc(uracy)?|f1|auc|auroc|auprc|(sacre)?bleu|rouge(l|lsum)?|meteor|rewards?|returns?|m?ap"
    r"|m?iou|dice|precision|recall|psnr|ssim|ndcg|mrr|match|success|correlation|pearsonr?"
    r"|spearmanr?|r2|score)\d*"
)
_BETTER_LOW = frozenset({"loss", "error", "err", "fid", "brier"})

Key = tuple[str, ...]


@lru_cache(maxsize=4096)
def key(name: str, folder: str = "") -> Key:
    """Equal for `val_loss`, `eval/loss`, `Loss/valid`, and `epoch_loss` in `validation/`."""
    words = [_SAME.get(word, word) for word in _WORD.findall(name.lower())]
    words = [word for word in words if word not in ("epoch", "lm")] or words
    if _SPLITS.keys().isdisjoint(words):
        words += [word for word in key(folder) if word in _SPLITS][:1] if folder else ()
    return tuple(sorted(words))


def without_split(words: Key) -> Key:
    return tuple(word for word in words if word not in _SPLITS)


def split_of(folder: str) -> str:
    """The last name of a directory, if that tells what its metrics were measured on."""
    name = folder.rpartition("/")[2]
    dated = re.search(r"\d{5}|\d\d[-_:]\d\d", name)
    return name if not dated and key(name) != without_split(key(name)) else ""


def may_mean(name: str, tag: str) -> bool:
    return name.endswith(tag) or without_split(key(name)) == without_split(key(tag))


def is_loss(words: Key) -> bool:
    return without_split(words) in (("loss",), ("loss", "total"))


def is_better_high(name: str) -> bool:
    return _BETTER_LOW.isdisjoint(key(name)) and any(map(_BETTER_HIGH.fullmatch, key(name)))


def nearest_first(name: str, choices: Iterable[str]) -> list[str]:
    wanted = set(key(name))
    return sorted(set(choices), key=lambda choice: (-len(wanted & set(key(choice))), choice))
