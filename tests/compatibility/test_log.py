"""The log of what the first release did, and what that release makes of today's records."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

import ckptctl
from ckptctl.records import journal
from tests.compatibility.release import FORMATS, unpack
from tests.jobs import write_series
from tests.support import cli

APPLY = {"apply": True, "stopped": True}


@pytest.mark.parametrize("format", FORMATS)
def test_the_releases_changes_show_what_they_have(format, tmp_path):
    states = {
        "pruned": ("prune", "finished", False),
        "trashed": ("prune", "finished", True),
        "repaired": ("repair", "finished", True),
        "unfinished-pruned": ("prune", "unfinished", False),
    }
    home = unpack(tmp_path, *states)
    for state, expected in states.items():
        run = home / state / format
        (entry,) = ckptctl.log(run).changes
        (record,) = run.glob(".ckptctl/changes/*")
        content = json.loads(record.read_text())
        assert (entry.kind, entry.status, entry.trash) == expected
        assert (entry.id, entry.time) == (record.stem, content["time"])
        assert {*entry.steps} == {save[1] for save in content["saves"]} != set()
        assert (entry.user, entry.host, entry.command, entry.bytes) == (None,) * 4
        shown = cli("log", run).stdout
        assert "not recorded" in shown and "None" not in shown


def test_whoever_finishes_the_releases_change_is_not_its_author(tmp_path):
    run = unpack(tmp_path, "unfinished-pruned") / "unfinished-pruned/tensorflow"
    ckptctl.prune(run, ckptctl.Policy(keep_last=1), **APPLY, command=["finisher"])
    (entry,) = ckptctl.log(run).changes
    assert (entry.status, entry.user, entry.bytes) == ("finished", None, None)
    assert [one.command for one in entry.continued] == ["finisher"]


def test_the_releases_pin_shows_in_its_place(tmp_path):
    run = unpack(tmp_path, "runs") / "runs/pretrain"
    ckptctl.pin(run, 400)
    found = [(e.kind, e.user is None, e.why) for e in ckptctl.log(run).changes]
    assert found == [("pin", True, "the paper"), ("prune", True, ""), ("pin", False, "")]


def contents(index):
    with closing(sqlite3.connect(index)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        tables = {name: db.execute(f'SELECT * FROM "{name}"').fetchall() for (name,) in names}
        return db.execute("PRAGMA user_version").fetchone()[0], tables


def test_the_releases_index_gains_the_view_and_loses_nothing(tmp_path):
    home = unpack(tmp_path, "runs")
    index = home / "index.db"
    version, old = contents(index)
    assert version == 1 and old["saves"] and "changes" not in old
    ckptctl.log(home / "runs", db=index)
    version, new = contents(index)
    assert version == 1  # or the release would prune without what the index knows
    assert all(new[name][: len(rows)] == rows for name, rows in old.items())
    with closing(sqlite3.connect(index)) as db:
        rows = db.execute("SELECT run, user FROM change_log WHERE kind = 'prune'").fetchall()
    assert rows == [(str(home / "runs/pretrain"), None)]


def test_the_releases_index_is_read_where_it_cannot_be_upgraded(tmp_path, monkeypatch):
    home = unpack(tmp_path, "runs")
    index = home / "index.db"
    before, real = index.read_bytes(), os.access
    monkeypatch.setattr(os, "access", lambda path, *a, **k: path != index and real(path, *a, **k))
    assert len(ckptctl.lineage.trials(db=index).trials) == 2
    with pytest.raises(ckptctl.StorageError, match="readonly"):
        ckptctl.index(home / "runs", db=index)
    assert index.read_bytes() == before


def test_the_kinds_that_the_release_knows_are_written_as_it_reads_them(tmp_path):
    theirs = unpack(tmp_path / "share", "trashed") / "trashed/tensorflow/.ckptctl/changes"
    model = json.loads(next(theirs.iterdir()).read_text())
    run = write_series(tmp_path / "run", [1, 2, 3, 4])
    ckptctl.pin(run, 3)
    ckptctl.prune(run, ckptctl.Policy(keep_last=3), **APPLY)
    for take_back in lambda: ckptctl.undo(run, **APPLY), lambda: ckptctl.empty_trash(run):
        ckptctl.prune(run, ckptctl.Policy(keep_last=1), trash=True, **APPLY)
        take_back()
    ckptctl.repair(run, to=3, **APPLY)
    records = [json.loads(path.read_text()) for path in sorted(run.glob(".ckptctl/changes/*"))]
    assert [record["kind"] for record in records] == ["prune", "trash", "trash", "repair"]
    for record in records:
        assert record["version"] == 1 and record.keys() >= model.keys()
        assert {len(save) for save in record["saves"]} == {len(model["saves"][0])}
    assert json.loads((run / ".ckptctl/pins/3.json").read_text())["version"] == 1


def test_a_repair_that_the_release_would_misread_has_a_version_that_it_refuses(tmp_path):
    def versions():
        paths = sorted(tmp_path.glob(".ckptctl/changes/*"))
        return [json.loads(path.read_text())["version"] for path in paths]

    write_series(tmp_path, [1, 2, 3, 4])
    ckptctl.repair(tmp_path, to=2, **APPLY)
    ckptctl.repair(tmp_path, to=4, **APPLY)
    assert versions() == [1, 2]
    ckptctl.undo(tmp_path, **APPLY)
    assert versions() == [1, 1]


def test_any_other_kind_has_a_version_that_the_release_refuses():
    first = {kind.name for kind in journal._KINDS.values() if kind.version == 1}
    assert first == {"prune", "trash", "repair"}
