"""What `latest`, `audit` and `ls` say of runs that turned to NaN."""

import math
import re
import shutil

import pytest

import ckptctl
from ckptctl.api.listing import indexed_runs
from ckptctl.scan import sampling
from ckptctl.storage import Missing
from ckptctl.storage.base import Denied
from ckptctl.survey import diverged
from tests.diverged import runs as r
from tests.formats import helpers as h
from tests.formats import lightning_runs
from tests.jobs import SHARD, START
from tests.support import cli, cli_json

real_runs = pytest.mark.parametrize(("name", "last"), [("tf-nan", 50), ("hf-nan", 30)])


@real_runs
def test_latest_passes_over_nan_saves_and_says_so(name, last, tmp_path):
    run = r.copy(name, tmp_path)
    result = cli("latest", run, "--step")
    assert result.stdout == f"{last}\n"
    assert f"The last finite save, step {last}, looks ruined already" in result.stderr
    found = cli_json("latest", run)
    assert [one["step"] for one in found["skipped"]] == [*range(80, last, -10)]
    assert all("diverged" in one["reason"] for one in found["skipped"])
    assert found["sampled"]


@real_runs
def test_audit_has_one_error_with_the_loss_and_the_way_back(name, last, tmp_path):
    run = r.copy(name, tmp_path)
    (finding,) = r.problems(run)
    assert (finding.code, finding.severity) == ("diverged", "error")
    assert finding.steps == (*range(last, 81, 10),)
    assert re.search(rf"loss was .* at {last - 10}, [0-9.]+e\+\d+ at {last}", finding.message)
    assert re.findall(r"--to (\d+)", finding.hint) == [str(last), str(last - 10)]
    assert "N diverged" in cli("audit", run, code=1).stdout
    assert 'code="diverged"' in cli("audit", run, "--format", "prometheus", code=None).stdout
    (indexed,) = indexed_runs()
    assert [c["step"] for c in indexed["checkpoints"] if c["status"] == "diverged"] == [
        *range(last + 10, 81, 10)
    ]


def test_the_page_marks_them(tmp_path):
    cli("report", r.copy("tf-nan", tmp_path), "-o", tmp_path / "page.html", code=None)
    assert '<path class="diverged"' in (tmp_path / "page.html").read_text()


def test_with_no_loss_the_last_finite_save_is_still_doubted(tmp_path):
    (finding,) = r.problems(r.made(tmp_path, "ffN"))
    assert finding.message.endswith("step 20, may be ruined already, as such saves often are.")
    assert finding.hint == f"ckptctl repair {tmp_path} --to 20"


@pytest.mark.parametrize(
    ("losses", "sane"),
    [
        ([9, 1, 0.1, 0.1, 0.1, 2], 4),
        ([1, 1, 50, 1e4, 1e9], 1),
        ([1, 1, math.nan], 1),
        ([1, 50, 1, 1], None),
        ([-2, -3, 5], None),
        ([0, 0, 1], None),
    ],
)
def test_when_the_loss_shows_ruin(losses, sane):
    assert diverged.last_sane(dict(enumerate(losses))) == sane


def test_a_log_alone_proves_nothing(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    finite = (run / "checkpoint-20/model.safetensors").read_bytes()
    for weights in run.glob("*/model.safetensors"):
        h.rewrite(weights, finite)
    assert (r.latest(run), r.problems(run, check="data")) == (80, [])


@pytest.mark.parametrize("kinds", ["N", "NNN"])
def test_a_run_of_only_nan_is_no_fresh_start(kinds, tmp_path):
    run = r.made(tmp_path, kinds)
    assert "The weights are NaN" in cli("latest", run, code=4).stderr
    assert len(cli_json("latest", run, code=4)["skipped"]) == len(kinds)
    cli("repair", run, "--allow-fresh-start", *r.NOW, code=4)
    cli("prune", run, "--keep-last", 1, "--include-diverged", *r.NOW, code=4)
    assert [finding.code for finding in r.problems(run)] == ["diverged"]
    assert len(r.present(run)) == len(kinds)


@pytest.mark.parametrize(
    ("check", "steps"), [("state", []), ("files", []), ("index", [40]), ("data", [10, 20, 30, 40])]
)
def test_what_each_depth_samples_of_a_healthy_run(check, steps, tmp_path):
    run = r.made(tmp_path, "ffff")
    with r.sampled() as seen:
        ckptctl.latest(run, check=check)
    assert seen == steps[-1:]
    with r.sampled() as seen:
        ckptctl.ls(run, check=check)
    assert sorted(seen) == steps


def test_verify_finds_nan_that_the_job_got_past(tmp_path):
    run = r.made(tmp_path, "fNNff")
    assert r.problems(run) == []
    (finding,) = r.problems(run, check="data")
    assert (finding.code, finding.severity, finding.steps) == ("diverged", "warning", (20, 30))
    cli("verify", run, "--step", 20, code=1)
    cli("verify", run, "--step", 40)


def test_verify_of_the_last_finite_step_passes(tmp_path):
    cli("verify", r.made(tmp_path, "ffN"), "--step", 20)


@pytest.mark.parametrize("finite", [1, 37, 150, 286, 287, 288, 299])
def test_a_long_stretch_takes_few_samples(finite, tmp_path):
    run = r.made(tmp_path, "f" * 300)
    with r.sampled(lambda c: "nan" if c.step > 10 * finite else "finite") as seen:
        found = ckptctl.latest(run)
    assert (found.step, len(found.skipped)) == (10 * finite, 300 - finite)
    assert found.step in seen
    assert len({*seen}) <= 27


@pytest.mark.parametrize("kinds", ["ffNNfN", "fNfNNNNNNN", "fNNfNNNNNNNNNNNN"])
def test_the_newest_finite_save_is_found_between_two_divergences(kinds, tmp_path):
    assert r.latest(r.made(tmp_path, kinds)) == 10 * kinds.rindex("f") + 10


def test_far_back_it_is_found_by_the_pause_before_it(tmp_path):
    kinds = "f" * 5 + "N" * 5 + "ff" + "N" * 38
    times = [START + 60 * n + 900 * (n >= 10) for n in range(len(kinds))]
    assert r.latest(r.made(tmp_path, kinds, times=times)) == 120


def test_with_no_pause_it_takes_every_sample_as_a_change_does(tmp_path):
    run = r.made(tmp_path, "f" * 5 + "N" * 5 + "ff" + "N" * 38)
    assert (r.latest(run), r.latest(run, "--check", "data")) == (50, 120)
    assert "--to 120" in cli("repair", run, code=4).stderr
    assert not {110, 120} & {*r.removed(run, "--keep-last", 1, "--include-diverged")}


def test_broken_and_unsampleable_saves_are_passed_over_too(tmp_path):
    run = r.made(tmp_path, "ffffN")
    h.cut(run / f"ckpt-40{SHARD}")
    with r.sampled(lambda c: c.step == 30 and "unknown"):
        found = ckptctl.latest(run)
        (listing,) = ckptctl.ls(run).runs
    assert (found.step, [one.step for one in found.skipped]) == (20, [50, 40, 30])
    assert found.skipped[2].reason.endswith("cannot be sampled: it is encrypted")
    assert listing.checkpoints[2].reason == found.skipped[2].reason


def test_weights_that_cannot_be_sampled_are_no_noise(tmp_path):
    run = r.made(tmp_path, "ff")
    with r.sampled(lambda c: "unknown"):
        assert cli("latest", run).stderr == ""
        assert cli_json("latest", run)["sampled"] is False
        assert "it is encrypted" in cli("latest", run, "--check", "data").stderr
        (finding,) = ckptctl.audit(run).runs[0].findings
        assert r.removed(run, "--keep-last", 1) == [10]
    assert (finding.code, finding.severity) == ("unchecked", "info")


def test_a_job_that_saves_only_weights_is_audited_too(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    h.remove(run, "checkpoint-[1-7]0/optimizer.pt", "checkpoint-[1-7]0/scheduler.pt")
    (finding,) = r.problems(run)
    assert (finding.code, finding.steps[0]) == ("diverged", 30)
    cli("latest", run, code=4)


def test_a_live_job_is_not_taken_to_be_saving(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: START + 190)
    (audit,) = ckptctl.audit(r.made(tmp_path, "fffN")).runs
    assert (audit.live, [finding.code for finding in audit.findings]) == (True, ["diverged"])


def test_a_resume_point_that_vanishes_is_sampled_again(tmp_path):
    faults = [Missing("gone")] * 2

    def flaky(checkpoint):
        if faults:
            raise faults.pop()

    with r.sampled(flaky):
        assert r.latest(r.made(tmp_path, "fN")) == 10


def test_weights_that_may_not_be_read_stop_only_a_change(tmp_path, monkeypatch):
    def refuse(*_):
        raise Denied("no")

    monkeypatch.setattr(sampling, "sample", refuse)
    run = r.made(tmp_path, "ffN")
    assert r.latest(run) == 30
    assert "may not read" in cli("prune", run, "--keep-last", 1, *r.NOW, code=5).stderr


def test_an_archived_save_that_may_be_finite_is_named(tmp_path):
    run = r.made(tmp_path / "run", "ffffNN")
    with r.sampled(lambda c: "finite"):
        rules = ("--keep-last", 2, "--keep-step", 10)
        cli("archive", run, "--to", tmp_path / "cold", *rules, *r.NOW)
    result = cli("latest", run, "--step")
    assert result.stdout == "10\n"
    assert f"ckptctl restore {run} 40" in result.stderr


def test_no_hint_gives_a_repair_that_would_be_refused(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    h.cut(run / "checkpoint-80/optimizer.pt")
    hints = {finding.code: finding.hint for finding in r.problems(run)}
    assert hints["broken-save"] == f"ckptctl ls {run}"
    assert "--to 30" in hints["diverged"]


def test_a_save_that_latest_would_not_have_read_is_read_once_nan_shows(tmp_path):
    for step in range(1, 13):
        without = ("optimizer_states", "lr_schedulers", "callbacks") if step == 6 else ()
        lightning_runs.write(tmp_path, f"epoch={step}-step={step}.ckpt", step, without=without)
    with r.sampled(lambda c: "nan" if c.step > 6 else "finite"):
        assert r.latest(tmp_path) == 5


def test_latest_has_the_loss_from_the_trainers_record(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    shutil.rmtree(run / "runs")
    assert "--to 20 for the last save before the loss rose" in cli("latest", run).stderr
