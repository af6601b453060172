"""Open the index, and write to it beside other processes."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptctl import text
from ckptctl.database import columns, schema
from ckptctl.errors import StorageError

if TYPE_CHECKING:
    from sqlite_utils import Database

_WAIT_SECONDS = 30
_CACHE_KIB = 32 << 10  # fingerprints come in no order, so their index is written all over


class IndexUnusable(StorageError):
    """The index cannot be read or written. Most commands warn and go on without it."""


class DamagedRow(IndexUnusable):
    """The rest of the index can still be used."""


def location(given: str | os.PathLike[str] | None) -> Path:
    if path := given or os.environ.get("CKPTCTL_DB"):
        return Path(os.path.expanduser(path))
    import platformdirs

    return platformdirs.user_data_path("ckptctl") / "index.db"


def _writable(path: Path) -> bool:
    """SQLite writes its journal beside the file."""
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


class Index:
    """The journal is SQLite's default: WAL fails on the network home directories of clusters."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.sql = connection = sqlite3.connect(path, timeout=_WAIT_SECONDS)
        try:
            with self.reading():
                self.sql.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
                version = self._version()
                current = version == schema.VERSION and schema.migrations.are_applied(self.sql)
                # An earlier release's index that is someone else's can still be read.
                copied = version and not current and not _writable(path)
                if copied:
                    self.sql = sqlite3.connect(":memory:")
                    with closing(connection):
                        connection.backup(self.sql)
            if not current:
                with self.writing():
                    self._version()  # again, now that no other process can be migrating
                    schema.migrations.apply(self.db)
                    self.sql.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                    self.sql.execute(f"PRAGMA user_version = {schema.VERSION}")
            if copied:
                self.sql.execute("PRAGMA query_only = ON")
        except BaseException:
            self.close()
            raise

    @cached_property
    def db(self) -> Database:
        """An audit does without it: sqlite-utils takes 0.1 s to import where NumPy is installed."""
        from sqlite_utils import Database

        return Database(self.sql, recursive_triggers=False, execute_plugins=False)

    def _version(self) -> int:
        version, owner, tables = self.sql.execute(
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
        except UnicodeEncodeError as error:
            raise IndexUnusable(
                f"The index cannot hold a name that is not UTF-8: {text.printable(error.object)}. "
                "Rename that file or directory to have its run indexed."
            ) from error
        except (sqlite3.Error, OSError, UnicodeError, OverflowError) as error:
            raise IndexUnusable(
                f"The index {self.path} cannot be used: {error}. Choose another file with --db."
            ) from error

    def rows(self, query: str, values: Sequence[Any] = (), run: str = "") -> list[tuple[Any, ...]]:
        """Every read of stored rows comes through here. `run` is the one that they are of."""
        return self._fetch(query, values, run)[1]

    def dicts(self, query: str, values: Sequence[Any] = (), run: str = "") -> list[dict[str, Any]]:
        names, rows = self._fetch(query, values, run)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _fetch(self, query: str, values: Sequence[Any], run: str) -> tuple[list[str], list[Any]]:
        with self.reading():
            cursor = self.sql.execute(query, values)
            names, rows = [column[0] for column in cursor.description], cursor.fetchall()
        for name, column in zip(names, zip(*rows, strict=True), strict=False):
            if not columns.are_sound(name, column):
                forget = f"Run `ckptctl index --forget {text.quote(run)}`, or move"
                raise DamagedRow(
                    f"The index {self.path} has a damaged row: its {name} cannot be read. "
                    f"{forget if run else 'Move'} the file away; then index the runs again."
                )
        return names, rows

    def writing(self) -> AbstractContextManager[None]:
        """One transaction. A deferred one would fail, not wait, on meeting another writer."""
        return self.transaction("IMMEDIATE")

    @contextmanager
    def transaction(self, kind: str = "DEFERRED") -> Iterator[None]:
        with self.reading():
            self.sql.execute(f"BEGIN {kind}")
            try:
                yield
                self.sql.commit()
            finally:
                self.sql.rollback()

    def close(self) -> None:
        self.sql.close()
