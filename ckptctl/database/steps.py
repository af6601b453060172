"""The steps that build the index, known by name before sqlite-utils is imported to apply them."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlite_utils import Database

Step = Callable[["Database"], None]


class Steps:
    def __init__(self, name: str) -> None:
        self._name, self._steps = name, list[Step]()

    def __call__(self) -> Callable[[Step], None]:
        """A decorator, as in sqlite-utils' `Migrations`."""
        return self._steps.append

    def are_applied(self, connection: sqlite3.Connection) -> bool:
        if not connection.execute("PRAGMA table_info(_sqlite_migrations)").fetchall():
            return False
        query = "SELECT name FROM _sqlite_migrations WHERE migration_set = ?"
        applied = {name for (name,) in connection.execute(query, [self._name])}
        return applied.issuperset(step.__name__ for step in self._steps)

    def apply(self, db: Database) -> None:
        from sqlite_utils import Migrations

        migrations = Migrations(self._name)
        for step in self._steps:
            migrations()(step)
        migrations.apply(db)
