"""Every change keeps the last finite saves, and `repair` goes back to one."""

import shutil
from unittest import mock

import pytest

import ckptctl
from ckptctl.survey import diverged
from tests.diverged import runs as r
from tests.files import helpers as files
from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.jobs import SHARD, START, write_state
from tests.support import cli, cli_json, tree

ONE = ("--keep-last", 1)
ANYTHING = (
    *ONE,
    "--include-abandoned",
    "--include-doubtful",
    "--include-diverged",
    "--grace",
    "1s",
)
real_runs = pytest.mark.parametrize(("name", "last"), [("tf-nan", 50), ("hf-nan", 30)])


def in_trash(run):
    return sorted(step for change in run.glob(".ckptctl/trash/*") for step in r.present(change))


@real_runs
@pytest.mark.parametrize("check", ["files", "index", "data"])
def test_prune_keeps_the_last_finite_save_and_two_more(name, last, check, tmp_path):
    run = r.copy(name, tmp_path)
    said = cli("prune", run, *ONE, "--check", check, *r.NOW).output
    assert r.present(run) == [*range(last - 20, 81, 10)]
    assert "has diverged" in said


def test_strip_archive_and_du_agree(tmp_path):
    run = r.copy("tf-nan", tmp_path)
    assert r.removed(run, *ONE, "--to", tmp_path / "cold", command="archive") == [10, 20]
    savings = {one["kind"]: one["bytes"] for one in cli_json("du", run, *ONE)["savings"]}
    assert savings["prune"] == sum(f.stat().st_size for f in run.glob("ckpt-[12]0.*"))
    run = r.copy("hf-nan", tmp_path)
    assert r.removed(run, *ONE, command="strip") == []


def test_the_report_plans_as_prune_does_whatever_it_checked(tmp_path):
    page = tmp_path / "page.html"
    cli("report", r.copy("tf-nan", tmp_path), *ONE, "--check", "files", "-o", page, code=None)
    assert "one of the last finite saves" in page.read_text()


def test_nan_saves_go_on_request_but_for_the_trainers_own_pick(tmp_path):
    run = r.copy("tf-nan", tmp_path)
    rules = ("--keep-every", 60, "--keep-within", "1s", "--keep-step", 70)
    assert r.removed(run, *rules, "--include-diverged") == [10, 20, 60]
    cli("prune", run, *ANYTHING, *r.NOW)
    assert r.present(run) == [30, 40, 50, 80]


def test_nan_in_the_middle_uses_up_no_count_and_goes_no_sooner_than_before(tmp_path):
    run = r.made(tmp_path, "fffNNff")
    assert r.removed(run, "--keep-last", 3) == [10, 20, 40]
    assert r.removed(run, "--keep-last", 3, "--include-diverged") == [10, 20, 40, 50]
    assert r.removed(run, *ONE) == [10, 20, 30, 40, 50, 60]


def test_a_nan_milestone_has_a_finite_one_stand_in(tmp_path):
    assert r.removed(r.made(tmp_path, "ffNfff"), "--keep-every", 30) == [10, 20, 50]


def test_a_nan_save_is_never_best(tmp_path):
    run, scores = r.made(tmp_path / "run", "ffNNff"), tmp_path / "scores.csv"
    scores.write_text("step,loss\n10,2\n20,3\n30,0\n40,0\n50,4\n60,5\n")
    rules = ("--keep-best", 1, "--by", "loss", "--metrics", scores, "--include-diverged")
    assert r.removed(run, *rules) == [20, 30, 40, 50]


def test_a_healthy_prune_samples_only_what_it_counts(tmp_path):
    run = r.made(tmp_path, "f" * 12, steps=[*range(100, 1001, 100), 1010, 1020])
    with r.sampled() as seen:
        assert r.removed(run, *ONE, "--keep-every", 100) == [1010]
    assert sorted(seen) == [1000, 1020]


def test_a_cache_decides_nothing(tmp_path):
    run = r.made(tmp_path, "ffffN")
    with r.sampled(lambda c: "finite"):
        cli("verify", run)
    assert r.removed(run, *ONE) == [10]


def test_saves_that_resume_and_whole_weights_are_counted_apart(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    h.remove(run, "checkpoint-[56]0/optimizer.pt", "checkpoint-[56]0/scheduler.pt")
    with r.sampled(lambda c: "nan" if c.step > 60 else "finite"):
        assert r.removed(run, *ONE) == [10]
        assert r.latest(run) == 40


def test_a_save_that_only_its_index_shows_broken_uses_up_no_count(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    h.cut(run / "checkpoint-50/optimizer.pt")
    with r.sampled(lambda c: "nan" if c.step > 60 else "finite"):
        assert r.removed(run, *ONE, "--check", "files") == [10]


def test_lightnings_nan_files_move_aside(tmp_path):
    run = SPECIMENS["lightning"].copy(tmp_path / "run")
    with r.sampled(lambda c: "nan" if c.step == 10 else "finite"):
        cli("repair", run, "--to", 8, *r.NOW)
    assert SPECIMENS["lightning"].present(run) == [2, 4, 6, 8]


def test_an_unsampleable_save_uses_up_no_count(tmp_path):
    run = r.made(tmp_path, "fffffNN")
    with r.sampled(lambda c: c.step in (40, 70) and "unknown"):
        assert r.removed(run, *ONE) == [10, 60]


def test_a_rollback_by_hand_keeps_them_until_the_job_is_past(tmp_path):
    run = r.made(tmp_path, "ffffNNf", steps=[10, 20, 30, 40, 50, 60, 35])
    cli("prune", run, *ANYTHING, *r.NOW)
    assert r.present(run) == [20, 30, 35, 40]
    r.go_on(run, 55)
    assert r.removed(run, *ANYTHING) == []
    r.go_on(run, 65)
    assert r.removed(run, *ANYTHING) == [20, 30, 40, 35, 55]


def phases(run, **kinds):
    saves = [(name, 10 * n, kind) for name in kinds for n, kind in enumerate(kinds[name], 1)]
    for name, step, kind in saves:
        r.write(run, step, kind, name)
    times = [START + 60 * n for n in range(len(saves))]
    write_state(run, [f"{name}-{step}" for name, step, _ in saves], times)


def test_to_reaches_an_earlier_phase_only_where_latest_does(tmp_path):
    phases(tmp_path, warm="fff", main="NNN")
    cli("repair", tmp_path, "--to", 20, *r.NOW, code=4)
    cli("repair", tmp_path, "--to", 30, *r.NOW)
    assert cli_json("latest", tmp_path, "--check", "files")["path"].endswith("warm-30")


def test_each_fold_is_a_model_of_its_own(tmp_path):
    names = [f"fold{fold}_epoch{epoch}.pt" for fold in (0, 1) for epoch in range(1, 6)]
    files.write(tmp_path, {name: files.state() for name in names})

    def nan_from(*firsts):
        return r.sampled(lambda c: "nan" if c.step >= firsts["fold1" in c.phase] else "finite")

    with nan_from(5, 9):
        assert r.removed(tmp_path, *ONE) == [1, 1, 2, 3, 4]
    with nan_from(5, 1):
        cli("latest", tmp_path, code=4)
        error, warning = (f for f in r.problems(tmp_path) if f.code == "diverged")
    assert ("No save" in error.message, warning.steps) == (True, (5,))


def test_another_jobs_progress_does_not_lift_it(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    r.go_on(run, 90, 100)
    assert 30 not in r.removed(run, *ANYTHING)


def test_an_earlier_phase_keeps_its_own(tmp_path):
    phases(tmp_path, warm="ffffN", main="ffffff")
    (plan,) = ckptctl.prune(tmp_path, ckptctl.Policy(keep_last=1)).runs
    assert [one.step for one in plan.remove if one.phase == "warm"] == [10]
    assert [(f.code, f.severity) for f in r.problems(tmp_path)] == [("diverged", "warning")]


@real_runs
def test_repair_goes_back_only_to_a_named_step_with_finite_weights(name, last, tmp_path):
    run = r.copy(name, tmp_path)
    before = tree(run)
    assert f"--to {last}" in cli("repair", run, "--allow-fresh-start", *r.NOW, code=4).stderr
    assert "diverged" in cli("repair", run, "--to", 70, "--check", "files", *r.NOW, code=4).stderr
    assert tree(run) == before

    assert "ruined" in cli("repair", run, "--to", last, *r.NOW).stderr
    assert r.latest(run, "--check", "files") == last
    assert [f.code for f in r.problems(run) if f.severity == "error"] == []
    cli("repair", run, *r.NOW)
    cli("undo", run, *r.NOW)
    assert tree(run) == before


@real_runs
def test_they_stay_after_the_nan_saves_are_gone_until_the_job_is_past(name, last, tmp_path):
    run, three = r.copy(name, tmp_path), [last - 20, last - 10, last]
    cli("repair", run, "--to", last, *r.NOW)
    cli("empty-trash", run)
    cli("prune", run, *ANYTHING, *r.NOW)
    assert (r.present(run), in_trash(run)) == (three, [])
    r.go_on(run, 70)
    assert r.removed(run, *ANYTHING) == []
    r.go_on(run, 80)
    assert {last - 20, 70} <= {*r.removed(run, *ANYTHING)}


def test_a_repair_to_an_earlier_step_leaves_the_last_finite_one_in_the_trash(tmp_path):
    run = r.copy("hf-nan", tmp_path)
    said = cli("repair", run, "--to", 20, *r.NOW).stderr
    assert "checkpoint-30 moves aside (one of the last finite saves" in said
    assert "one of the last finite saves" in cli("empty-trash", run).stderr
    assert 30 in in_trash(run)
    r.go_on(run, 90)
    cli("empty-trash", run)
    assert in_trash(run) == []


def test_what_was_trashed_before_the_job_diverged_is_spared(tmp_path):
    run = r.made(tmp_path, "fffff")
    for count in (4, 1):
        cli("prune", run, "--keep-last", count, "--trash", *r.NOW)
    r.go_on(run, 60)
    r.write(run, 60, "N")
    cli("empty-trash", run)
    assert in_trash(run) == [20, 30, 40]

    cli("repair", run, "--to", 50, *r.NOW)
    cli("prune", run, *ANYTHING, *r.NOW)
    cli("undo", run, "--id", 2, *r.NOW)
    assert r.removed(run, *ANYTHING) == [20]


def test_with_only_nan_left_the_whole_trash_is_spared(tmp_path):
    run = r.made(tmp_path, "fffff")
    for count in (4, 1):
        cli("prune", run, "--keep-last", count, "--trash", *r.NOW)
    r.write(run, 50, "N")
    cli("empty-trash", run)
    assert in_trash(run) == [10, 20, 30, 40]


@pytest.mark.parametrize("one", SPECIMENS.values(), ids=SPECIMENS)
def test_every_trainer_is_led_back_to_what_latest_names(one, tmp_path):
    run, (*_, finite, nan) = one.copy(tmp_path / "run"), one.steps
    with r.sampled(lambda c: "nan" if c.step == nan else "finite"):
        assert r.latest(run) == finite
        cli("repair", run, *r.NOW, code=4)
        cli("repair", run, "--to", finite, *r.NOW)
        assert [f.code for f in r.problems(run) if f.severity == "error"] == []
        assert not {*one.steps[-4:-1]} & {*r.removed(run, *ANYTHING)}
    assert r.latest(run, "--check", "files") == finite


def test_the_save_before_the_loss_blew_up_stays_however_far_back(tmp_path):
    run = r.copy("tf-nan", tmp_path)
    losses = {0: 1.0, 1: 1.0, 2: 1e3, 3: 1e6, 4: 1e9, 5: 1e12}  # by position: step 20 is sane
    with (
        mock.patch.object(diverged, "_loss", lambda *_: ("loss", losses)),
        r.sampled(lambda c: "nan" if c.step > 60 else "finite"),
    ):
        assert "--to 20 for the last save before the loss rose" in cli("prune", run, *ONE).output
        assert r.removed(run, *ONE) == [10, 30]
        cli("repair", run, "--to", 60, *r.NOW)
        cli("prune", run, *ANYTHING, *r.NOW)
        cli("prune", run, *ANYTHING, *r.NOW)
    assert r.present(run) == [20, 40, 50, 60]


def test_trashed_saves_that_may_be_nan_use_up_no_count(tmp_path):
    """A release that samples nothing has trashed one save each night."""
    run = r.made(tmp_path, "ffNNNNN")
    with r.sampled(lambda c: "finite"):
        for count in (5, 4, 3, 1):
            cli("prune", run, "--keep-last", count, "--keep-step", 10, "--trash", *r.NOW)
    cli("empty-trash", run)
    assert 20 in in_trash(run)
    assert "The trash has steps 50, 60, which may be finite" in cli("latest", run).stderr


def test_nan_that_only_verify_sees_is_known_to_every_command_until_a_clean_verify(tmp_path):
    run = r.ranks(tmp_path, 4, "ffffN", odd=1)
    assert r.latest(run) == 50
    cli("verify", run, code=1)
    assert (r.latest(run), r.statuses(run)[50]) == (40, "diverged")

    r.ranks(run, 4, "ffffNN", odd=1)  # the job saves again
    cli("verify", run / "rank_0")
    assert (r.latest(run), r.removed(run, *ONE)) == (40, [10])
    assert [finding.code for finding in r.problems(run)] == ["diverged"]

    cli("repair", run, "--to", 40, *r.NOW)
    cli("prune", run, *ANYTHING, "--check", "data", *r.NOW)
    assert [*run.glob(".ckptctl/damage/*")]  # it had not sampled every save by then
    cli("verify", run)
    assert not [*run.glob(".ckptctl/damage/*"), *run.glob(".ckptctl/pins/*")]


def test_verify_records_no_nan_that_every_command_sees(tmp_path):
    cli("verify", r.made(tmp_path, "fN"), code=1)
    assert not (tmp_path / ".ckptctl").exists()


def test_a_nan_save_is_no_stand_in_for_one_that_only_the_index_knows_corrupt(tmp_path):
    run = r.made(tmp_path, "ffffNf")
    data = bytearray((shard := run / f"ckpt-60{SHARD}").read_bytes())
    data[len(data) // 2] ^= 1
    h.rewrite(shard, bytes(data))
    cli("verify", run, code=1)
    shutil.rmtree(run / ".ckptctl")
    assert r.removed(run, *ONE, "--include-diverged") == [10, 50]


def test_a_run_that_was_archived_whole_is_not_told_to_go_on_from_nan(tmp_path):
    run = r.made(tmp_path / "run", "ffN")
    cli("pin", run, 30)
    said = cli("archive", run, "--whole-run", "--to", tmp_path / "cold", *r.NOW).stdout
    assert (r.present(run), "latest:" in said) == ([30], False)
    assert "--to 30" not in cli("latest", run, code=4).stderr


def test_a_change_finds_nan_in_any_one_rank(tmp_path):
    run = r.ranks(tmp_path, 6, "ffffNN", odd=4)
    assert r.latest(run) == 60
    assert "Only some ranks" in cli("prune", run, *ONE, *r.NOW).stderr
    assert r.present(run / "rank_4") == [20, 30, 40, 50, 60]
