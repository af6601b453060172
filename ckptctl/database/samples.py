"""Forget samples of weights. `lineage/weights/stored.py` reads and writes them."""

from __future__ import annotations

from collections.abc import Collection

from ckptctl.database.connection import Index


def runs(index: Index) -> list[str]:
    """Runs and exported models. Readable whatever else is damaged."""
    query = "SELECT DISTINCT run FROM samples WHERE typeof(run) = 'text'"
    return [run for (run,) in index.rows(query)]


def forget(index: Index, paths: Collection[str]) -> None:
    """Within a transaction. Any edge may have rested on what goes."""
    if index.sql.executemany("DELETE FROM samples WHERE run = ?", zip(paths)).rowcount > 0:
        for statement in (
            "DELETE FROM sample_values WHERE digest NOT IN (SELECT digest FROM samples)",
            "DELETE FROM sample_layouts WHERE digest NOT IN (SELECT layout FROM sample_values)",
            "DELETE FROM sample_edges",
            "UPDATE samples SET related = 0",
        ):
            index.sql.execute(statement)
