"""Metrics, CSV, and hostile names in them and on the terminal."""

import csv
import io
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ckptctl
from ckptctl import text
from ckptctl.api.audit import Audit
from ckptctl.api.listing import indexed_runs
from ckptctl.session import Failure
from ckptctl.views import exports, usage_exports
from tests.report import runs
from tests.support import FIXTURES, ROOT, cli, copy_run, unavailable

CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff]")


def samples(content):
    found = [s for family in text_string_to_metric_families(content) for s in family.samples]
    series = [(s.name, *sorted(s.labels.items())) for s in found]
    assert len(set(series)) == len(series)
    assert all(s.name.startswith("ckptctl_") and s.timestamp is None for s in found)
    return found


def values(result):
    return {
        (s.name[8:], *(s.labels[k] for k in ("code", "severity") if k in s.labels)): s.value
        for s in samples(exports.prometheus(result))
    }


def rows(content):
    return list(csv.DictReader(io.StringIO(content), strict=True))


@pytest.fixture
def hostile(tmp_path):
    """Each name as a run, and as the name of a run's saves. Each run has a broken save."""
    top = tmp_path / "runs"
    for number, name in enumerate(runs.HOSTILE):
        for run, prefix in ((top / name, "ckpt"), (top / f"z{number}", name.replace("/", ""))):
            runs.write_series(run, runs.steady(4), prefix)
            (run / f"{prefix}-2000.index").write_bytes(b"")
    return top


def test_metrics_of_a_damaged_run(tmp_path, monkeypatch):
    result = ckptctl.audit(runs.damaged(tmp_path))
    run = result.runs[0]
    monkeypatch.setattr(time, "time", lambda: run.latest.time + 90)
    found = values(result)
    assert found[("latest_step",)] == 5000 and found[("resumable",)] == 1
    assert found[("latest_timestamp_seconds",)] == run.latest.time
    assert found[("latest_age_seconds",)] == 90
    assert found["findings", "error"] == run.count("error") > 0
    assert found["findings", "info"] == found[("unreadable_runs",)] == 0
    assert found["findings_by_code", "stall", "warning"] == 1
    assert found[("size_bytes",)] == run.bytes
    assert found[("stalled_seconds",)] == pytest.approx(2400, abs=5)


def test_what_is_unknown_is_absent_and_not_zero():
    found = values(ckptctl.audit(FIXTURES / "rank-02"))
    assert found[("resumable",)] == 0
    assert not any(name.startswith("latest") for name, *_ in found)
    assert ("size_bytes",) not in values(ckptctl.audit(FIXTURES / "rank-02", check="state"))


def test_no_series_is_written_twice():
    run = ckptctl.audit(FIXTURES / "rank-02").runs[0]
    failure = Failure("/runs/locked", "Cannot list it.", 5)
    found = samples(exports.prometheus(Audit((run, run), (failure, failure))))
    assert sum(s.name == "ckptctl_resumable" for s in found) == 2
    assert [s.value for s in found if "unreadable" in s.name] == [1, 1]


def test_the_docs_name_every_metric_and_no_other():
    named = set(re.findall(r"ckptctl_(\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert named == {*exports._METRICS, *usage_exports._METRICS}


def test_ls_csv_has_a_row_for_each_checkpoint(tmp_path):
    table = rows(exports.ls_csv(ckptctl.ls(runs.damaged(tmp_path))))
    assert len(table) == 13 and table[0]["saved_utc"] == "2024-08-18 17:02:48"
    assert [row["step"] for row in table if row["latest"] == "1"] == ["5000"]
    assert table[-1]["status"] == "broken" and "rank 1" in table[-1]["reason"]
    (indexed,) = rows(exports.indexed_csv(indexed_runs()))
    assert (indexed["latest_step"], indexed["ranks"], indexed["checkpoints"]) == ("5000", "4", "13")


def test_drift_csv_puts_each_event_on_its_save():
    result = ckptctl.drift(FIXTURES / "rank-02", gpus=8)
    table = rows(exports.drift_csv(result))
    assert len(table) == 182
    stalled = [row for row in table if float(row["stalled_seconds"] or 0)]
    assert [row["step"] for row in stalled] == ["190000", "252500", "274000"]
    hours = sum(float(row["stalled_gpu_hours"]) for row in stalled)
    assert hours == pytest.approx(result.runs[0].to_json()["stalled_gpu_hours"])
    assert [row["step"] for row in table if row["off_cadence"] == "1"] == ["252450"]


def test_a_stall_is_not_repeated_when_its_steps_are_trained_again(tmp_path):
    first = [(step, time + (9000 if step >= 4000 else 0)) for step, time in runs.steady(10)]
    ckptctl.index(runs.write_series(tmp_path / "run", first))
    again = [(step, time + 20000) for step, time in runs.steady(12)[5:]]
    run = runs.write_series(tmp_path / "run", first[:5] + again)
    table = rows(exports.drift_csv(ckptctl.drift(run)))
    assert [row["stalled_seconds"] for row in table if row["step"] == "4000"] == ["9000.0", "0.0"]


def test_a_negative_number_stays_a_number(tmp_path):
    saves = [(step, min(time, 5000 + time / 2)) for step, time in runs.steady(40)]
    table = rows(exports.drift_csv(ckptctl.drift(runs.write_series(tmp_path / "run", saves))))
    assert [row["drift_percent"] for row in table if row["drift_percent"]] == ["-50.0"]


def test_hostile_names_stay_text_in_metrics(hostile):
    content = cli("audit", hostile, "--format", "prometheus", code=1).stdout
    labels = {s.labels.get("run") for s in samples(content)}
    assert labels >= {text.printable(f"{hostile}/{name}") for name in runs.HOSTILE}
    assert not CONTROLS.search(content)


def test_hostile_names_stay_text_in_csv(hostile):
    outputs = [
        cli(*args, "--format", "csv").stdout
        for args in (["ls", hostile], ["drift", hostile], ["ls"])
    ]
    for content in outputs:
        assert not CONTROLS.search(content)
        assert f"{hostile}/{runs.HOSTILE[1]}" in {row["run"] for row in rows(content)}
        for delimiter in ",;":
            cells = [
                c for row in csv.reader(io.StringIO(content), delimiter=delimiter) for c in row
            ]
            assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert "'=1+1-500" in {row["name"] for row in rows(outputs[0])}


@pytest.mark.parametrize(
    "command", [["audit", "--all"], ["ls"], ["drift"], ["prune", "--keep-last", "1"]]
)
def test_hostile_names_stay_text_on_the_terminal(hostile, command):
    # CliRunner would strip colour codes, and so hide a leak.
    result = cli_in_colour(*command, hostile)
    assert not CONTROLS.search(result.output)
    for name in runs.HOSTILE:
        assert text.printable(name) in result.stdout


def test_latest_prints_hostile_names_as_text_on_a_terminal(hostile):
    shown = on_a_terminal("latest", hostile / "z6") + on_a_terminal(
        "latest", hostile / runs.HOSTILE[6]
    )
    assert shown.count(text.printable(runs.HOSTILE[6])) == 3
    assert "\x07" not in shown and "\x9b" not in shown and "\x1b[31mred" not in shown


def cli_in_colour(*args):
    from click.testing import CliRunner

    from ckptctl.cli import main

    return CliRunner().invoke(main, [*map(str, args)], color=True, catch_exceptions=False)


def on_a_terminal(*args):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "ckptctl", *args]
    subprocess.run(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "dumb"}, check=True
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # its end is an error
        while chunk := terminal.read(4096):
            shown += chunk
    return shown.decode()


def test_audit_warns_when_three_more_checkpoints_do_not_fit(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    except (OSError, subprocess.CalledProcessError):
        unavailable("mounting a tmpfs is not permitted")
    try:
        run = copy_run("electra-4rank", disk)
        each = ckptctl.ls(run).runs[0].checkpoints[-1].bytes
        block, free = os.statvfs(disk).f_frsize, shutil.disk_usage(disk).free
        (disk / "filler").write_bytes(bytes(free - (3 * each // block + 1) * block))
        assert ("findings_by_code", "low-space", "warning") not in values(ckptctl.audit(run))
        (disk / "last-straw").write_bytes(bytes(block))
        result = ckptctl.audit(run)
        assert values(result)["findings_by_code", "low-space", "warning"] == 1
        (finding,) = [f for f in result.runs[0].findings if f.code == "low-space"]
        assert "room for 2 more checkpoints" in finding.message and result.ok
    finally:
        subprocess.run(["umount", disk], check=True)
