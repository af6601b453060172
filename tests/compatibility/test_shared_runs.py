"""A run that both the first release and today's code work on."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.formats import helpers as h
from tests.jobs import write_series
from tests.support import cli


def release_refuses(run):
    """It reads every JSON file of these folders, and changes nothing if one is not version 1."""
    records = [p for name in ("pins", "changes") for p in run.glob(f".ckptctl/{name}/[!.]*.json")]
    return any(json.loads(path.read_text())["version"] > 1 for path in records)


def test_the_release_refuses_a_run_while_a_damage_record_stands(tmp_path):
    run = h.copy("hf-1rank", tmp_path)
    good = {path: path.read_bytes() for path in run.glob("checkpoint-[34]0/optimizer.pt")}
    for path in good:
        h.rot(path)
    for path, content in good.items():
        cli("verify", run, code=1)
        assert release_refuses(run)
        cli("log", run)
        cli("prune", run, "--keep-last", 1)
        h.rewrite(path, content)
    cli("verify", run)
    assert not release_refuses(run)


@pytest.mark.parametrize("command", ["log", "audit"])
def test_the_reason_of_a_pin_with_no_event_is_masked(command, tmp_path):
    run, db = write_series(tmp_path / "run", [500]), tmp_path / "own.db"
    cli("pin", run, 500, "--why", "paper token=abc123secret")
    shutil.rmtree(run / ".ckptctl/log")
    shown = cli(command, run, "--db", db).stdout
    with closing(sqlite3.connect(db)) as index:
        stored = "".join(index.iterdump())
    assert "paper" in stored and "abc123secret" not in shown + stored
