"""What the index remembers of adapters' bases and of jobs' histories."""

from __future__ import annotations

import json
from collections.abc import Iterable

from ckptctl.database.connection import Index
from ckptctl.formats.trail import Mark, Trail
from ckptctl.scan.adapters import Adapter

MODEL = "model"  # in place of a format, for an adapter that is in no save


def adapters(index: Index) -> list[Adapter]:
    rows = index.rows("SELECT holder, path, base, fault, output FROM adapters ORDER BY holder")
    return [Adapter(*row) for row in rows]


def set_adapters(index: Index, holder: str, format: str, found: Iterable[Adapter]) -> None:
    """What a configuration said stands for as long as it cannot be read."""
    where, key = "WHERE holder = ? AND format = ?", [holder, format]
    query = f"SELECT holder, path, base, fault, output FROM adapters {where}"
    old, new = {Adapter(*row) for row in index.rows(query, key)}, {*found}
    if any(adapter.fault for adapter in new) and any(adapter.base for adapter in old):
        new = {adapter for adapter in old | new if adapter.base}
    if new != old:
        with index.writing():
            index.sql.execute(f"DELETE FROM adapters {where}", key)
            rows = [(format, *adapter) for adapter in new]
            index.sql.executemany("INSERT INTO adapters VALUES (?, ?, ?, ?, ?, ?)", rows)


def trails(index: Index) -> dict[str, Trail]:
    found = {}
    for path, stored in index.rows("SELECT path, trail FROM trails"):
        *facts, saves, before = json.loads(stored)
        found[path] = Trail._make(
            [*facts, tuple(map(tuple, saves)), tuple(map(Mark._make, before))]
        )
    return found


def set_trail(index: Index, path: str, trail: Trail) -> None:
    stored = json.dumps(trail, separators=(",", ":"))
    if index.rows("SELECT trail FROM trails WHERE path = ?", [path]) != [(stored,)]:
        with index.writing():
            index.sql.execute("INSERT OR REPLACE INTO trails VALUES (?, ?)", [path, stored])


def holders(index: Index) -> list[str]:
    return [holder for (holder,) in index.rows("SELECT DISTINCT holder FROM adapters")]


def forget(index: Index, holder: str) -> None:
    with index.writing():
        index.sql.execute("DELETE FROM adapters WHERE holder = ?", [holder])
