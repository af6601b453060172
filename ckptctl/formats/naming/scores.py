"""The labelled values in a save's name: `val_loss=0.25`, or `acc0.93`."""

from __future__ import annotations

import re

_VALUE = r"-?\d+\.\d+(?:e[-+]?\d+)?|(?<==)(?:-?\d+(?:e[-+]?\d+)?|nan|-?inf)"
_LABELLED = re.compile(
    rf"(?<![a-z@])([a-z][\w/@]{{0,100}}?)(?:=|(?<=[a-z])[-_]?)({_VALUE})(?![\d=])",
    re.ASCII | re.IGNORECASE,
)
# Where a counter ends, a label may begin: `epoch3_val_loss0.25`.
_COUNTER = re.compile(r"(?i)(?<![a-z])(?:epoch|step|iter|ckpt|checkpoint)[-_=]?\d+(?!\.?\d)")
_NO_SCORE = re.compile(r"(?i)v|ckpt|checkpoint|model|weights|epoch|step")


def labelled(name: str) -> dict[str, float]:
    found = _LABELLED.findall(_COUNTER.sub("-", name))
    return {label: float(value) for label, value in found if not _NO_SCORE.fullmatch(label)}
