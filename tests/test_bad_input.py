"""Damaged, oversized and oddly saved input: the right answer, or a message that names the cause."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from ckptctl.errors import InputError
from ckptctl.retention import metrics, policy
from tests.formats import helpers
from tests.jobs import Job
from tests.support import cli, cli_json

ROWS = [{"step": 10, "loss": 0.5}, {"step": 20, "loss": 0.25}]
LINES = "\n".join(map(json.dumps, ROWS))


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        f"# exported today\n\n{json.dumps(ROWS, indent=2)}",
        f"# exported today\n// by hand\n{LINES}\n# the end\n",
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        f'{LINES}\n{{"step": 30, "lo',
        json.dumps({"global_step": 20, "log_history": ROWS}, indent=2),
        "# exported today\nstep,loss\n10,0.5\n20,0.25\n",
        "[run 3]\nstep,loss\n10,0.5\n20,0.25\n",
    ],
)
def test_metrics_as_people_save_them(content):
    assert metrics.parse(content, "loss", "m") == {10: 0.5, 20: 0.25}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(ROWS)[:-1], "never closes"),
        (json.dumps(ROWS)[:-9], "line 1, is not JSON"),
        ("[[1700000000, 10, 0.5]]", "not a JSON object"),
        ('# note\n[\n{"step": 1, "loss": 1},\n{"step": 2, "loss": "low"}\n]', "line 4: loss is"),
        (f'{LINES}\n{{"step": 30, "loss": 1,}}\n', "line 3, is not JSON"),
        ("[]", "it has: nothing"),
    ],
)
def test_metrics_that_cannot_be_read_name_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        metrics.parse(content, "loss", "m")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('version = "1"', "Write version = 1, with no quotes"),
        ("version = 1.0", r"Write version = 1\."),
        ("version = 2", "Upgrade"),
        ('keep-last = "3"', "Leave out the quotes"),
    ],
)
def test_a_policy_says_what_is_wrong_with_a_number(line, cause):
    with pytest.raises(InputError, match=cause):
        policy.parse(line, "p")


def edit(index, statement, *values):
    connection = sqlite3.connect(index)
    with connection:
        connection.execute(statement, values)
    connection.close()


@pytest.mark.parametrize("table", ["runs", "saves", "checkpoints", "history"])
def test_no_damaged_column_of_the_index_changes_an_answer(tmp_path, private_index, table):
    run = Job(tmp_path / "run", ranks=1).train(1500).root
    cli("index", run)
    sound = shutil.copy(private_index, tmp_path / "sound.db")
    with sqlite3.connect(sound) as connection:
        columns = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
    connection.close()
    for column in sorted({*columns} - {"id"}):
        for value in ("{bad", None):
            shutil.copy(sound, private_index)
            edit(private_index, f"UPDATE OR IGNORE {table} SET {column} = ?", value)
            cli("ls", code=None)
            cli("lineage", "show", run, code=None)
            assert cli("latest", run).stdout.strip().endswith("ckpt-1500"), (column, value)
            cli("audit", run)


def test_a_damaged_row_costs_one_run_and_the_message_mends_it(tmp_path, private_index):
    first = Job(tmp_path / "runs/a", ranks=1).train(1000).root
    cli("index", first)
    edit(private_index, "UPDATE saves SET problem = '{bad'")
    Job(tmp_path / "runs/b", ranks=1).train(1000)
    said = cli("audit", tmp_path / "runs").stderr
    assert said.count("damaged row") == 1 and f"index --forget {first}" in said
    assert len(cli_json("ls")["runs"]) == 2
    edit(private_index, "UPDATE runs SET ranks = 'x' WHERE path = ?", str(first))
    assert "damaged row" in cli("index", first, code=5).stderr
    cli("index", "--forget", first)
    assert "damaged" not in cli("index", first).stderr


def capped(*args):
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (600 << 20,) * 2)\n"
        "from ckptctl.cli import main; main()"
    )
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize(("size", "cause"), [(8 << 30, "past the limit"), (900 << 20, "memory")])
def test_an_oversized_record_is_named_and_stops_a_prune(tmp_path, size, cause):
    run = Job(tmp_path / "run", ranks=1).train(1500).root
    cli("pin", run, 500)
    os.truncate(run / ".ckptctl/pins/500.json", size)
    done = capped("prune", run, "--keep-last", 1, "--apply")
    assert done.returncode == 5 and "500.json" in done.stderr and cause in done.stderr
    assert capped("latest", run).stdout.strip().endswith("ckpt-1500")


@pytest.mark.parametrize("command", [["latest"], ["audit"], ["prune", "--keep-last=1", "--apply"]])
def test_a_state_too_large_for_memory_is_named_and_is_no_damage(tmp_path, command):
    run = helpers.copy("hf-1rank", tmp_path)
    state = run / "checkpoint-40/trainer_state.json"
    helpers.rewrite(state, b'{"global_step": 40, "log_history": [%b{}]}' % (b"{}," * 10_000_000))
    done = capped(command[0], run, *command[1:])
    assert done.returncode == 2 and f"not enough memory to read {state}" in done.stderr
    assert len(helpers.saves(run)) == 4
