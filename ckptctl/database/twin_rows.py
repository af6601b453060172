"""The saves of a run with thousands, without reading or writing the rows that have not changed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckptctl.database import scans
from ckptctl.database.connection import Index
from ckptctl.database.scans import IndexedRun
from ckptctl.formats.base import RunLocation
from ckptctl.scan.twins import Twin

_STAMPS = """SELECT rowid, path, step, rank, timestamp, CASE
    WHEN status != 'whole' OR problem NOT NULL OR phase != :phase OR outside OR NOT listed THEN NULL
    WHEN checked = 'data' THEN signature
    WHEN checked = 'index' AND substr(signature, -:n) = :version
        THEN replace(signature, :version, '')
    END FROM saves WHERE run_id = :run"""


class Stamps(NamedTuple):
    rows: Mapping[int, int] = {}  # each row's id by its stamp, as `twins.find` takes them
    phase: str = ""  # of all those whose stamp can match
    version: tuple[int, int] | None = None  # of the index


def stamps(index: Index, site: RunLocation) -> Stamps:
    query = """SELECT id, (SELECT phase FROM checkpoints WHERE run_id = id ORDER BY position DESC)
        FROM runs WHERE path = ? AND format = ?"""
    with index.transaction():
        run, phase = index.sql.execute(query, [site.path, site.format]).fetchone() or (None, "")
        version = scans.CHECK_VERSION
        values = {"run": run, "phase": phase or "", "version": version, "n": len(version)}
        rows = {hash(row[1:]): row[0] for row in index.sql.execute(_STAMPS, values)}
        return Stamps(rows, phase or "", scans.version(index))


def recall(
    index: Index, site: RunLocation, stamps: Stamps, twins: Sequence[Twin]
) -> IndexedRun | None:
    """The run less the rows that these twins have matched. None after a write by someone else."""
    matched = {stamp for twin in twins for stamp in twin.stamps}
    rest = [row for stamp, row in stamps.rows.items() if stamp not in matched]
    memory = scans.recall(index, site.path, site.format, json.dumps(rest))
    return replace(memory, twins=twins) if memory.stamp in (None, stamps.version) else None
