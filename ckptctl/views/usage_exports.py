"""`du` for other programs: CSV and Prometheus metrics."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckptctl import text
from ckptctl.analysis.usage import KINDS
from ckptctl.views import exports

if TYPE_CHECKING:
    from ckptctl.api.du import Usage

_FATES = ("prune", "strip", "archive")
_METRICS = {
    "du_bytes": "Size of all files of one kind, a hard-linked one once.",
    "du_run_bytes": "Size of one run's files of one kind. Absent when there is none.",
    "du_run_idle_seconds": "Time since a file of the run was written.",
    "du_owner_bytes": "Size of one user's files.",
    "du_age_bytes": "Size of the files of one age.",
    "du_saving_bytes": "What one kind of saving would free. Savings overlap.",
    "du_unlisted_directories": "Directories that could not be listed, and are not counted.",
    "du_timestamp_seconds": "When the count ended, as Unix time.",
}


def csv(usage: Usage, by: str) -> str:
    """The rows' bytes add up to the total."""
    kinds = " ".join(KINDS)
    if by == "kind":
        return exports.table("kind bytes", usage.kinds.items())
    if by != "run":
        shares = usage.owners if by == "owner" else usage.ages
        return exports.table(
            f"{by} bytes {kinds}", ((s.name, s.bytes, *s.kinds.values()) for s in shares)
        )
    rows: list[Sequence[object]] = [
        (
            *(run.path, run.format, run.owner, run.bytes, *run.kinds.values(), run.idle_seconds),
            *(run.checkpoints, run.duplicate_of, *map(run.frees.get, _FATES)),
        )
        for run in usage.runs
    ]
    rows += [(s.name, None, None, s.bytes, *s.kinds.values(), *[None] * 6) for s in usage.outside]
    frees = " ".join(f"{fate}_frees" for fate in _FATES)
    header = f"path format owner bytes {kinds} idle_seconds checkpoints duplicate_of {frees}"
    return exports.table(header, rows)


def _samples(usage: Usage) -> Iterator[exports.Sample]:
    for kind, size in usage.kinds.items():
        yield "du_bytes", size, {"kind": kind}
    seen: set[tuple[str, str]] = set()
    for run in usage.runs:
        labels = exports.run_labels(run.path, run.format, seen)
        labels |= {"owner": text.printable(run.owner)} if run.owner else {}
        for kind, size in run.kinds.items():
            yield "du_run_bytes", size or None, {**labels, "kind": kind}
        yield "du_run_idle_seconds", run.idle_seconds, labels
    for share in usage.owners:
        if share.name:
            yield "du_owner_bytes", share.bytes, {"owner": text.printable(share.name)}
    for share in usage.ages:
        yield "du_age_bytes", share.bytes, {"age": share.name or ""}
    savings = Counter[str]()
    for saving in usage.savings:
        savings[saving.kind] += saving.bytes
    for kind, size in savings.items():
        yield "du_saving_bytes", size, {"saving": kind}
    yield "du_unlisted_directories", len(usage.failures), {}
    yield "du_timestamp_seconds", round(time.time(), 3), {}


def prometheus(usage: Usage) -> str:
    return exports.gauges(_METRICS, _samples(usage))
