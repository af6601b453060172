"""Each audit made twice from one index: as it is, and by the full scan that `report` uses."""

import os
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import ckptctl
from ckptctl.errors import CkptctlError
from ckptctl.scan import twins
from ckptctl.session import Session
from ckptctl.storage.local import LocalStorage
from ckptctl.survey import audits, reuse
from ckptctl.survey.rescan import Rescan
from tests.jobs import START
from tests.support import FIXTURES

_NAN_INDEXES = (FIXTURES / "nan-runs/tf-nan").rglob("*.index")
NAN = max(_NAN_INDEXES, key=lambda path: (len(path.name), path.name)).with_suffix("")


def rows(db):
    """Of every table and view, less the kept audits."""
    with closing(sqlite3.connect(db)) as index:
        query = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        names = {name for (name,) in index.execute(query)} - {"audits", "_sqlite_migrations"}
        return {name: Counter(index.execute(f"SELECT * FROM {name}")) for name in names}


def rewrite(file, content):
    """In place, and with its time put back."""
    before = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


class Pair:
    """`ways` counts how the audits went: "reused", with "twins" left out, or in "full"."""

    def __init__(self, monkeypatch, db):
        self.monkeypatch, self.db = monkeypatch, db
        self.now, self.free, self.ways, self.way = START, 10**12, Counter(), None
        monkeypatch.setattr(Session, "now", staticmethod(lambda: self.now))
        monkeypatch.setattr(LocalStorage, "free_bytes", lambda *_: self.free)
        monkeypatch.setattr(twins, "LEAST_RANKS", 6)
        self._note(reuse, "as_of_now", lambda *_: "reused")
        self._note(Rescan, "finish", lambda own: "twins" if own.scan.run.twins else "full")

    def _note(self, owner, name, way):
        real = getattr(owner, name)

        def noted(*args):
            self.way = way(*args)
            return real(*args)

        self.monkeypatch.setattr(owner, name, noted)

    @staticmethod
    def _outcome(path, db, options):
        try:
            audit = ckptctl.audit(path, db=db, **options)
        except CkptctlError as error:
            return type(error), str(error)
        return audit.to_json(), audit

    def audit(self, path, **options):
        """Checks that the two agree, and returns the JSON."""
        other = self.db.with_suffix(".fresh")
        other.unlink(missing_ok=True)
        if self.db.exists():
            shutil.copy(self.db, other)
        with self.monkeypatch.context() as patch:
            patch.setattr("ckptctl.api.audit.audits", audits.in_full)
            fresh = self._outcome(path, other, options)
        self.way = None
        assert self._outcome(path, self.db, options) == fresh
        self.ways[self.way] += 1
        if other.exists():
            ours, theirs = rows(self.db), rows(other)
            for name, own in ours.items():
                assert own == theirs[name], (self.way, own - theirs[name], theirs[name] - own)
        return fresh[0]
