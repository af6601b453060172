"""Open the index, and write to it beside other processes."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import platformdirs
from sqlite_utils import Database

from ckptctl.database import schema
from ckptctl.errors import StorageError

_WAIT_SECONDS = 30


class IndexUnusable(StorageError):
    """The index cannot be read or written. Most commands warn and go on without it."""


def location(given: str | os.PathLike[str] | None) -> Path:
    path = (
        given or os.environ.get("CKPTCTL_DB") or platformdirs.user_data_path("ckptctl") / "index.db"
    )
    return Path(os.path.expanduser(path))


def _writable(path: Path) -> bool:
    """SQLite writes its journal beside the file."""
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


class Index:
    """The journal is SQLite's default: WAL fails on the network home directories of clusters."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(path, timeout=_WAIT_SECONDS)
            self.db = Database(connection, execute_plugins=False)
        try:
            with self.reading():
                version = self._version()
                current = version == schema.VERSION and not schema.migrations.pending(self.db)
                # An earlier release's index that is someone else's can still be read.
                copied = version and not current and not _writable(path)
                if copied:
                    self.db = Database(sqlite3.connect(":memory:"), execute_plugins=False)
                    with closing(connection):
                        connection.backup(self.db.conn)
            if not current:
                with self.writing():
                    self._version()  # again, now that no other process can be migrating
                    schema.migrations.apply(self.db)
                    self.db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                    self.db.execute(f"PRAGMA user_version = {schema.VERSION}")
            if copied:
                self.db.execute("PRAGMA query_only = ON")
        except BaseException:
            self.close()
            raise

    def _version(self) -> int:
        version, owner, tables = self.db.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if version > schema.VERSION and (owner == schema.APPLICATION_ID or not tables):
            raise IndexUnusable(
                f"The index {self.path} has format version {version}, and this ckptctl reads up "
                f"to {schema.VERSION}. Upgrade ckptctl, or choose another file with --db."
            )
        if tables and owner != schema.APPLICATION_ID:
            raise IndexUnusable(
                f"{self.path} is another program's database. Choose another file with --db."
            )
        return int(version)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeError, OverflowError) as error:
            raise IndexUnusable(
                f"The index {self.path} cannot be used: {error}. Choose another file with --db."
            ) from error

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction. A deferred one would fail, not wait, on meeting another writer."""
        with self.reading():
            self.db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.db.commit()
            finally:
                self.db.rollback()

    def close(self) -> None:
        self.db.close()
