"""State entries that travel with their saves: into an archive's list, and back."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from ckptctl.formats.tensorflow import state
from ckptctl.formats.tensorflow.drafts import StateFile
from ckptctl.model import Listed, Run

Row = tuple[str, float | None]


def listed(run: Run, saves: Collection[str]) -> list[Listed]:
    found: list[Listed] = []
    for ledger in {one.path: one for one in cast("Sequence[StateFile]", run.detail)}.values():
        old = ledger.parsed.state if ledger.parsed else None
        if old is None:
            continue
        rows = {}
        for n, (entry, place) in enumerate(
            zip([*old.paths, old.pointer], ledger.places, strict=False)
        ):
            path = f"{place.directory}/{place.name}"
            if path in saves and (n < len(old.paths) or path not in rows):
                time = old.timestamps[n] if n < min(len(old.timestamps), len(old.paths)) else None
                rows[path] = Listed(ledger.path, path, entry, time, old.last_preserved)
        found += rows.values()
    return found


def _split(entry: str) -> tuple[str, str]:
    head, _, name = entry.replace("\\", "/").rpartition("/")
    return head, name


def _number(entry: str) -> int:
    digits = re.findall(r"[0-9]{1,30}", _split(entry)[1])
    return int(digits[-1]) if digits else 0


def _is_later(row: Row, new: Row) -> bool:
    if row[1] is not None and new[1] is not None and row[1] != new[1]:
        return row[1] > new[1]
    return _number(row[0]) > _number(new[0])


def relist(content: bytes | None, entries: Sequence[Listed], point: bool) -> bytes | None:
    old = state.State() if content is None else state.parse(content).state
    if old is None:
        return None
    times = [*old.timestamps, *[None] * len(old.paths)]
    rows: list[Row] = [*zip(old.paths, times, strict=False)]
    heads = {_split(entry)[0] for entry in (*old.paths, old.pointer)}
    names = {_split(entry)[1] for entry in (old.paths or [old.pointer])}
    if not (new := [one for one in entries if _split(one.entry)[1] not in names]):
        return content
    for one in new:
        # A spelling that the list no longer uses may lead to where the run once was.
        relative = posixpath.relpath(f"/{one.save}", posixpath.dirname(f"/{one.state}"))
        row = (
            one.entry if not point and _split(one.entry)[0] in heads else relative,
            one.timestamp,
        )
        at = len(rows)
        while at and _is_later(rows[at - 1], row):
            at -= 1
        rows.insert(at, row)
    stamps = [time for _, time in rows if time is not None]
    return state.render(
        replace(
            old,
            pointer=rows[-1][0] if point or not old.pointer else old.pointer,
            paths=tuple(entry for entry, _ in rows),
            # They pair from the start, so one that is unknown takes a neighbour's.
            timestamps=_filled(rows) if stamps and (old.timestamps or not old.paths) else (),
            last_preserved=old.last_preserved if content else new[0].origin,
        )
    )


def _filled(rows: Sequence[Row]) -> tuple[float, ...]:
    stamps, later = list[float](), None
    for _, time in reversed(rows):
        later = later if time is None else time
        stamps += [] if later is None else [later]
    return tuple(reversed(stamps))
