"""Unpack what the first release wrote, as if it had been written there and never touched."""

import hashlib
import json
import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from tests.support import FIXTURES

FIXTURE = FIXTURES / "release-1"
WRITTEN_AT = "/tmp/release-1"
FORMATS = ["tensorflow", "verl", "dcp", "huggingface"]


def recorded(name, home=WRITTEN_AT):
    return json.loads((FIXTURE / name).read_text().replace(WRITTEN_AT, str(home)))


def unpack(home, *folders):
    """All of it, or only these folders and the files beside them. The index is `index.db`."""
    home = Path(home)
    with tarfile.open(FIXTURE / "share.tar.xz") as archive:
        for member in archive:
            top, _, rest = member.name.partition("/")
            if not folders or top in folders or (member.isfile() and not rest):
                archive.extract(member, home, filter="data")
    for record in home.glob("**/.ckptctl/*/*.json"):
        when = record.stat().st_mtime
        record.write_text(record.read_text().replace(WRITTEN_AT, str(home)))
        os.utime(record, (when, when))
    with closing(sqlite3.connect(home / "index.db")) as db, db:
        _move_index(db, home)
        _sign_again(db, home)
    return home


def _move_index(db, home):
    columns = """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.type = 'table' AND c.type = 'TEXT'"""
    for table, column in db.execute(columns).fetchall():
        db.execute(
            f'UPDATE "{table}" SET "{column}" = replace("{column}", ?, ?)', [WRITTEN_AT, str(home)]
        )


def signature(files):
    """How the release tells that a save is unchanged. Today's code must come to the same."""
    whole = " ".join(f"{s.st_size}:{s.st_ctime_ns}" for s in map(os.stat, files))
    return whole if len(whole) <= 100 else hashlib.sha256(whole.encode()).hexdigest()[:32]


def _sign_again(db, home):
    """A signature holds each file's change time, which no archive can restore."""
    for old, names in json.loads((home / "signed.json").read_text()).items():
        files = [home / name for name in names]
        if files[0].exists():
            db.execute(
                "UPDATE saves SET signature = ? WHERE signature = ?", [signature(files), old]
            )
