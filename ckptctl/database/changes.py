"""A copy of each run's log, for queries across runs. The runs' own records are the truth."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ckptctl import text
from ckptctl.database.connection import Index
from ckptctl.records.log import LogEntry


def _row(position: int, entry: LogEntry) -> tuple[object, ...]:
    # SQLite cannot hold the bytes of a name that is not UTF-8.
    user, host, command, why = (
        words and text.printable(words)
        for words in (entry.user, entry.host, entry.command, entry.why)
    )
    return (
        entry.run, entry.id, position, entry.kind, entry.status, entry.time, user, host, command,
        json.dumps(entry.rules), json.dumps(entry.steps), entry.bytes, int(entry.trash),
        json.dumps(entry.of), why,
    )  # fmt: skip


def store(index: Index, run: str, entries: Sequence[LogEntry]) -> None:
    rows = [_row(position, entry) for position, entry in enumerate(entries)]
    with index.reading():
        query = "SELECT * FROM changes WHERE run = ? ORDER BY position"
        if index.sql.execute(query, [run]).fetchall() == rows:
            return
    with index.writing():
        index.sql.execute("DELETE FROM changes WHERE run = ?", [run])
        if rows:
            marks = ", ".join("?" * len(rows[0]))
            index.sql.executemany(f"INSERT OR REPLACE INTO changes VALUES ({marks})", rows)


def runs(index: Index) -> list[str]:
    with index.reading():
        return [run for (run,) in index.sql.execute("SELECT DISTINCT run FROM changes ORDER BY 1")]
