"""Imported trial tables. Rows are joined to runs when asked, so either may come first."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptctl.database.connection import Index
from ckptctl.lineage.evidence import real
from ckptctl.lineage.joins import RowKey, RowMatcher
from ckptctl.lineage.tables import Table

_TABLES = ("trial_keys", "trials", "trial_tables")


class Trial(NamedTuple):
    source: str
    line: int
    name: str
    cells: dict[str, str]


def _drop(index: Index, source: str) -> None:
    for table in _TABLES:
        index.db.execute(f"DELETE FROM {table} WHERE source = ?", [source])


def store(index: Index, source: str, table: Table, keys: Mapping[str, Sequence[RowKey]]) -> bool:
    """Replace what this file gave before, and any table of the same rows. False if no change."""
    column = next(iter(keys))
    rows = [(source, row.line, row.cells[column], json.dumps(row.cells)) for row in table.rows]
    ways = {(source, key.line, key.kind, key.value) for found in keys.values() for key in found}
    digest = hashlib.sha256("".join(row[3] for row in rows).encode()).hexdigest()
    with index.writing():
        query = "SELECT source, digest FROM trial_tables WHERE source = ? OR digest = ?"
        before = index.rows(query, [source, digest])
        old = set(index.rows("SELECT * FROM trial_keys WHERE source = ?", [source]))
        if before == [(source, digest)] and old == ways:
            return False
        for other, _ in before:
            _drop(index, other)
        index.db.execute("INSERT INTO trial_tables VALUES (?, ?, ?)", [source, column, digest])
        index.db.conn.executemany("INSERT INTO trials VALUES (?, ?, ?, ?)", rows)
        index.db.conn.executemany("INSERT INTO trial_keys VALUES (?, ?, ?, ?)", sorted(ways))
        return True


def forget(index: Index, source: str) -> int:
    """The number of rows that went."""
    with index.writing():
        rows = index.db.table("trials").count_where("source = ?", [source])
        _drop(index, source)
        return rows


def sources(index: Index) -> dict[str, str]:
    """Each table's file, with the column that names its rows."""
    return dict(index.rows("SELECT source, key FROM trial_tables ORDER BY 1"))


def matcher(index: Index) -> RowMatcher:
    found = index.rows("SELECT source, kind, value, line FROM trial_keys")
    return RowMatcher((source, RowKey(*key)) for source, *key in found)


def one(index: Index, source: str, line: int) -> Trial:
    """With no cells if another process has just replaced the table."""
    query = "SELECT name, cells FROM trials WHERE source = ? AND line = ?"
    [(name, cells)] = index.rows(query, [source, line]) or [("", "{}")]
    return Trial(source, line, name, json.loads(cells))


def every(index: Index) -> list[Trial]:
    found = index.rows("SELECT * FROM trials ORDER BY source, line")
    return [Trial(source, line, name, json.loads(cells)) for source, line, name, cells in found]


def runs_by_row(matcher: RowMatcher, runs: Iterable[Mapping[str, Any]]) -> dict[Any, list[Any]]:
    """Each row's runs, with the directory that it named."""
    found: dict[Any, list[Any]] = {}
    for run in {(real(run["path"]), run["format"]): run for run in runs}.values():
        for hit in matcher.hits(run["path"], real(run["path"])):
            found.setdefault((hit.source, hit.line), []).append((run, real(hit.directory)))
    return found
