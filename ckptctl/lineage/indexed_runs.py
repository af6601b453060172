"""What the index knows of the relations between runs."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ckptctl.database.connection import Index
from ckptctl.lineage.content import RunFingerprints, SaveContent

_COLUMNS = "saves.path, phase, step, rank, timestamp, status, fingerprint"


class ListedSave(NamedTuple):
    """A save that a run's state file names, or once named, outside that run."""

    run: str
    path: str
    step: int | None
    rank: int | None


class DeclaredLink(NamedTuple):
    child: str
    parent: str
    step: int


def writes(index: Index) -> int:
    """Rises whenever this connection changes the index."""
    return int(index.db.conn.total_changes)


def run_ids(index: Index) -> dict[tuple[str, str], int]:
    """By path and format."""
    return {(p, f): id for p, f, id in index.rows("SELECT path, format, id FROM runs")}


def _save(root: str, path: str, *rest: Any) -> SaveContent:
    return SaveContent(f"{root}/{path}", *rest)


def fingerprints(index: Index, run_id: int, root: str) -> RunFingerprints:
    """Leaves out the ranks beside a shared series: they can be a thousand times as many."""
    query = f"SELECT {_COLUMNS} FROM saves WHERE run_id = ? AND NOT outside"
    rows = index.rows(f"{query} AND rank IS NULL", [run_id])
    rows = rows or index.rows(query, [run_id])
    return RunFingerprints(root, run_id, [_save(root, *row) for row in rows])


def holding(index: Index, fingerprints: Collection[str]) -> dict[int, str]:
    """The runs that hold, or held, any of these, by id."""
    query = """SELECT id, path FROM runs WHERE id IN (SELECT run_id FROM saves
        WHERE fingerprint IN (SELECT value FROM json_each(?)) AND NOT outside) ORDER BY id"""
    return dict(index.rows(query, [json.dumps(list(fingerprints))]))


def matching(index: Index, fingerprint: str) -> list[tuple[str, SaveContent]]:
    """Each save of this content, with its run."""
    query = f"""SELECT runs.path, {_COLUMNS} FROM saves JOIN runs ON runs.id = run_id
        WHERE fingerprint = ? AND NOT outside ORDER BY run_id, step, rank"""
    return [(row[0], _save(*row)) for row in index.rows(query, [fingerprint])]


def listed(index: Index) -> list[ListedSave]:
    query = """SELECT runs.path, saves.path, step, rank FROM saves JOIN runs ON runs.id = run_id
        WHERE outside"""
    return [ListedSave(*row) for row in index.rows(query)]


def declared(index: Index) -> list[DeclaredLink]:
    return [DeclaredLink(*row) for row in index.rows("SELECT * FROM links")]


def set_parents(index: Index, child: str, parents: Iterable[tuple[str, int]]) -> None:
    """Mirror a child's records, for a parent that could not be written."""
    rows = {(child, parent, step) for parent, step in parents}
    if rows == set(index.rows("SELECT * FROM links WHERE child = ?", [child])):
        return
    with index.writing():
        index.db.execute("DELETE FROM links WHERE child = ?", [child])
        index.db.conn.executemany("INSERT INTO links VALUES (?, ?, ?)", rows)


def drop(index: Index, links: Iterable[DeclaredLink]) -> None:
    query = "DELETE FROM links WHERE child = ? AND parent = ? AND step = ?"
    with index.writing():
        index.db.conn.executemany(query, links)
