"""The command and the function behind it."""

import configparser
import html
import os
import re
import subprocess
import sys

import pytest

import ckptctl
from ckptctl.analysis import cadence, findings, resume, timeline
from ckptctl.api.report import report
from ckptctl.errors import StorageError
from ckptctl.lineage.graph import Lineage, Node
from ckptctl.model import Depth
from ckptctl.retention.policy import Policy
from ckptctl.storage.local import LocalStorage
from ckptctl.views import html as page
from ckptctl.views.html import maps, sections
from tests.report import runs
from tests.support import FIXTURES, ROOT, cli, cli_json, copy_run, tree


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def words(path):
    body = path.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def page_of(run):
    measured = cadence.measure(run, timeline.whole_life(run))
    found = findings.ordered(findings.collect(run, measured, findings.Circumstances(2e9)))
    given = {"checked": Depth.index, "live": False, "pins": {}, "plan": None}
    given["lineage"] = Lineage(run.path, None, (), (), {run.path: Node(run.path)}, {}, "index")
    section = sections.draw(run, resume.latest(run), measured, found, **given)
    return page.render([section], [], [], 2e9, None, "1")


def test_errors_in_a_run_exit_0_and_nothing_there_changes(tmp_path, out):
    run = runs.damaged(tmp_path)
    before = tree(run)
    said = cli("report", run, "-o", out, "--keep-last", 1).stdout
    assert said.startswith(f"Wrote {out}") and said.endswith("1 run, 1 with errors.\n")
    assert tree(run) == before and not (run / ".ckptctl").exists()


def test_json_holds_the_audit(tmp_path, out):
    run = runs.damaged(tmp_path)
    result = cli_json("report", run, "-o", out, "--max-age", "1h")
    assert (result["output"], result["bytes"]) == (str(out), out.stat().st_size)
    assert result["runs"] == cli_json("audit", run, "--max-age", "1h", code=1)["runs"]
    assert "stale" in words(out)


def test_the_plan_is_the_one_that_prune_makes(tmp_path, out):
    run = copy_run("electra-4rank", tmp_path)
    ckptctl.pin(run, 1500, why="<b>paper</b>")
    rules = tmp_path / "my policy.toml"
    rules.write_text("keep-every = 2000\n")
    flags = ["--keep-last", 2, "--keep-step", 500, "--keep-step", 1000, "--policy", rules]
    cli("report", run, "-o", out, *flags)
    plan = cli_json("prune", run, *flags)["runs"][0]
    freed = ckptctl.text.size(plan["bytes"])
    assert f"remove {len(plan['remove'])} checkpoints and free {freed}." in words(out)
    assert "1500 pinned: <b>paper</b>" in words(out)
    assert f"--keep-last 2 --keep-step 500 --keep-step 1000 --policy '{rules}'" in words(out)


def test_no_rules_means_no_retention(tmp_path, out):
    cli("report", copy_run("rollback", tmp_path), "-o", out)
    assert "Retention" not in words(out) and "keep rules" not in words(out)
    assert "abandoned" in words(out) and "back to 2500" in words(out)


def test_a_refused_prune_says_why(tmp_path, out):
    run = copy_run("electra-4rank", tmp_path)
    report(run / "iter_ckpt_rank_01", out, Policy(keep_last=1))
    assert re.search("A prune would be refused. .* is only a part of the run", words(out))
    (run / "checkpoint").write_text("nonsense {")
    report(run, out, Policy(keep_last=1))
    assert re.search("A prune would be refused. .* Repair it first", words(out))


def test_pruned_saves_keep_their_place_in_the_chart(tmp_path, out):
    run = copy_run("electra-4rank", tmp_path)
    ckptctl.prune(run, Policy(keep_last=2), apply=True)
    report(run, out)
    assert "stall 40.0 min at 3500" in words(out)


def test_a_slow_rank_is_named(tmp_path, out, demo):
    demo["build_run"](tmp_path / "run", runs.EPOCH)
    report(tmp_path / "run", out)
    assert "Rank 2 usually finished saving 24 s after the rest." in words(out)
    report(copy_run("electra-4rank", tmp_path), out)
    assert "Lag between ranks" not in words(out)


def test_an_unreadable_run_is_listed_and_the_rest_shown(tmp_path, out, monkeypatch):
    for name in ("good", "locked"):
        runs.write_series(tmp_path / "runs" / name, runs.steady(3))
    real = LocalStorage.list

    def listing(self, path, prefix=""):
        if path.endswith("locked"):
            raise StorageError(f"Cannot list {path}: permission denied.")
        return real(self, path, prefix)

    monkeypatch.setattr(LocalStorage, "list", listing)
    result = cli("report", tmp_path / "runs", "-o", out, "--keep-last", 1)
    assert "2 runs, 1 unreadable" in result.stdout and "permission denied" in result.stderr
    assert words(out).count("permission denied") == 1 and "Resume from step 1500" in words(out)


@pytest.mark.parametrize(
    "saves",
    [
        [(0, 0.0)],
        [(1, 0.0), (2, 0.0), (3, 0.0)],
        [(1, 0.0), (2, 1e-6), (3, 2e-6)],
        [(n * 10**15, float(n)) for n in range(1, 5)],
        [(1, 0.0), (2, 1.0), (3, 2.0), (4, 1e300)],
        [(n, n * 1e200) for n in range(1, 5)],
        [(9, 0.0), (8, 5.0), (7, 10.0), (6, 15.0)],
        [(n, float(n * n)) for n in range(1, 700)],
    ],
)
def test_odd_histories_still_draw(tmp_path, out, saves):
    report(runs.write_series(tmp_path / "run", saves), out)
    assert f"Resume from step {saves[-1][0]}" in words(out)


def test_saves_with_no_step_go_by_name(tmp_path, out):
    run = runs.write_series(tmp_path / "run", runs.steady(1))
    for file in run.glob("ckpt-500.*"):
        file.rename(run / file.name.replace("ckpt-500", "best"))
    (run / "checkpoint").write_text('model_checkpoint_path: "best"\n')
    report(run, out)
    assert "Resume from best" in words(out) and "Time per step" not in words(out)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("run/checkpoint", "is not an HTML page"),
        ("run/ckpt-500.index", "is not an HTML page"),
        ("link.html", "is not an HTML page"),
        ("run", "not a regular file"),
        ("nowhere/report.html", "does not exist"),
        ("-", "goes to a file"),
    ],
)
def test_a_bad_output_is_refused(tmp_path, monkeypatch, output, cause):
    monkeypatch.chdir(tmp_path)
    run = runs.write_series(tmp_path / "run", runs.steady(2))
    (tmp_path / "link.html").symlink_to(run / "checkpoint")
    before = tree(tmp_path)
    assert cause in cli("report", run, "-o", output, code=2).stderr
    assert tree(tmp_path) == before


def test_a_failed_write_leaves_the_old_page(tmp_path, out, monkeypatch):
    run = runs.write_series(tmp_path / "run", runs.steady(2))
    out.write_text("old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert str(out) in cli("report", run, "-o", out, code=5).stderr
    assert out.read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["report.html", "run"]


def test_nothing_saved_writes_no_page(tmp_path, out):
    assert cli_json("report", tmp_path, "-o", out, code=3)["output"] is None
    assert not out.exists()


def test_the_page_can_go_to_a_url(tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}/report.html"
    written = report(FIXTURES / "rank-02", url)
    assert len(fsspec.filesystem("memory").cat_file(url)) == written.bytes


@pytest.mark.parametrize("share", [0.002, 0.75])
def test_256_ranks_by_182_saves_stay_small(share):
    content = page_of(runs.scattered(256, 182, share))
    assert len(content) < 600_000
    assert b'viewBox="0 0 182 256"' in content  # every cell has its own place
    assert b"Ranks 24-31 usually finished" in content


def test_merged_cells_show_the_worst():
    run = runs.scattered(300, 400, 0.0002)
    drawn = maps.draw(run, 0)
    assert (drawn.columns, drawn.bands[-1].rows) == (200, 256)
    assert {"broken", "incomplete"} <= drawn.bands[-1].paths.keys()
    assert "share columns" in drawn.note and "share rows" in drawn.note


def test_fifty_runs_can_be_mailed(tmp_path, out):
    for number in range(50):
        (tmp_path / f"runs/job{number}").mkdir(parents=True)
        state = (FIXTURES / "rank-02/checkpoint").read_bytes()
        (tmp_path / f"runs/job{number}/checkpoint").write_bytes(state)
    written = report(tmp_path / "runs", out, Policy(keep_last=3), check="state")
    assert len(written.runs) == 50 and written.bytes < 2_500_000


def test_the_command_loads_no_drawing_library_until_it_runs():
    code = "import sys, ckptctl.cli.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "prometheus_client"} & set(loaded)


def test_an_install_would_hold_the_templates():
    # An editable install finds them whether or not they are declared.
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    package = ROOT / "ckptctl/views/html"
    declared = set(package.glob(setup["options.package_data"]["ckptctl.views.html"]))
    assert declared == set((package / "templates").rglob("*")) != set()
