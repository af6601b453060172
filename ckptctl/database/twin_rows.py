"""The saves of a run with thousands, without reading or writing the rows that have not changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ckptctl.database.connection import Index
from ckptctl.model import Run
from ckptctl.scan.twins import Twin

Row = tuple[Any, ...]


def outside(index: Index, run_id: int, run: str, folders: Collection[str]) -> dict[str, Row]:
    """The rows of the saves in none of these folders, which the key lets us skip."""
    names = sorted(f"{folder.removeprefix(f'{run}/')}/" for folder in folders)
    starts = ["", *(f"{name[:-1]}0" for name in names)]  # "0" follows "/"
    query = "SELECT * FROM saves WHERE run_id = ? AND path >= ? AND path < ?"
    # A blob sorts after any text.
    spans = zip(starts, [*names, b""], strict=True)
    return {row[1]: row for span in spans for row in index.rows(query, [run_id, *span], run)}


def new(run_id: int, run: Run, twins: Sequence[Twin], version: str) -> Iterator[Row]:
    """Of the saves that no stamp vouched for. `version` is that of the `index` check."""
    phase = run.checkpoints[-1].phase
    for twin in twins:
        path, rank, names, steps, times, _ = twin.series
        folder, sizes = path.removeprefix(f"{run.path}/"), twin.bytes()
        for n, (signature, fingerprint) in enumerate(twin.checks(), twin.stamped):
            deep = n in twin.verified
            yield (
                run_id, f"{folder}/{names[n]}", phase, steps[n], rank, times[n], sizes[n], 1, 0,
                "whole", signature if deep else signature + version,
                "data" if deep else "index", None, fingerprint,
            )  # fmt: skip
