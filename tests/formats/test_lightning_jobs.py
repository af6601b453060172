"""Several launches of Lightning: in one directory, or each in its `version_N`."""

import pytest

from tests.formats import helpers as h
from tests.formats import lightning_runs as L
from tests.formats.lightning_runs import callback, write
from tests.support import cli

DAY = 86400


def test_a_second_job_with_its_own_last_file(tmp_path):
    run = L.copy("clash", tmp_path)
    assert (L.latest(run), L.codes(run)) == ("last-v1.ckpt", ["mixed-jobs"])
    before = L.left(run)
    stay = L.prune_all_it_may(run, "--trash")
    assert stay == ["epoch=1-step=4-v1.ckpt", "epoch=3-step=8.ckpt", "last-v1.ckpt", "last.ckpt"]
    cli("undo", run, "--apply", "--stopped")
    assert L.left(run) == before


def test_in_a_copy_that_lost_its_times_the_later_launch_goes_on(tmp_path):
    run = L.copy("clash", tmp_path)
    h.date(run, h.START)
    h.date(run / "last.ckpt", h.START + 1)
    assert (L.latest(run), L.codes(run)) == ("last-v1.ckpt", ["mixed-jobs", "unsafe-resume"])
    L.repair(run)
    assert L.loaded_as_last(run) == (run / "last-v1.ckpt").read_bytes()


def test_a_slow_copy_does_not_bring_back_the_earlier_launch(tmp_path):
    run = L.copy("clash", tmp_path)
    for number, path in enumerate(sorted(run.iterdir())):  # last.ckpt comes after last-v1.ckpt
        h.date(path, h.START + 300 * number)
    assert L.latest(run) == "last-v1.ckpt"
    for name in "epoch=3-step=8.ckpt", "last.ckpt":  # but the first job may really have gone on
        h.date(run / name, h.START + DAY)
    assert L.latest(run) == "last.ckpt"


def test_with_no_times_the_job_that_overwrote_the_last_file_goes_on(tmp_path):
    write(tmp_path, "s8.ckpt", 8, 0, size=2, callbacks=callback("s8.ckpt", last="last.ckpt"))
    write(tmp_path, "last.ckpt", 2, 0, callbacks=callback(last="last.ckpt"))
    assert L.latest(tmp_path) == "last.ckpt"


@pytest.mark.parametrize(("name", "when"), [("s2b.ckpt", DAY), ("s2-v1.ckpt", 700)])
def test_latest_sees_a_second_job_below_the_steps_that_it_reads(name, when, tmp_path):
    L.series(tmp_path, *range(1, 13))
    write(tmp_path, name, 2, when, weights=b"new2")
    assert L.latest(tmp_path) == name


def test_repair_can_go_over_to_the_other_job(tmp_path):
    run = L.copy("clash", tmp_path)
    before = L.left(run)
    L.repair(run, "--to", 8)
    assert L.loaded_as_last(run) == (run / "last.ckpt").read_bytes()
    assert (L.latest(run), L.codes(run)) == ("last-repair-8.ckpt", ["mixed-jobs"])
    cli("undo", run, "--apply", "--stopped")
    assert L.left(run) == before


def test_the_job_that_a_repair_chose_goes_on_though_its_next_save_is_cut(tmp_path):
    run = L.copy("clash", tmp_path)
    L.repair(run, "--to", 8)
    h.cut(run / "last.ckpt")
    h.date(run / "last.ckpt", (run / "last-repair-8.ckpt").stat().st_mtime + 600)
    assert L.latest(run) in ("epoch=3-step=8.ckpt", "last-repair-8.ckpt")


def test_a_repair_leaves_the_other_jobs_higher_steps_and_can_be_undone(tmp_path):
    run = L.copy("clash", tmp_path)
    h.cut(run / "last-v1.ckpt")
    before = L.left(run)
    L.repair(run)
    assert L.loaded_as_last(run) == (run / "epoch=1-step=4-v1.ckpt").read_bytes()
    assert {*before} - {*L.left(run)} == {"last-v1.ckpt"}
    cli("undo", run, "--apply", "--stopped")
    assert L.left(run) == before


@pytest.mark.parametrize(
    "sign",
    [{"size": 2}, {"hyper_parameters": {"rate": 2}}, {"dirpath": "/runs/b"}, {"last": "last.ckpt"}],
    ids=str,
)
def test_each_sign_of_another_job_keeps_its_last_save(sign, tmp_path):
    def save(step, dirpath="/runs/a", last="last-v1.ckpt", hyper_parameters=None, **options):
        own = callback(dirpath=dirpath, last=last)
        settings = hyper_parameters or {"rate": 1, "name": str(step)}
        name = f"epoch=0-step={step}.ckpt"
        write(tmp_path, name, step, callbacks=own, hyper_parameters=settings, **options)

    save(1, **sign), save(2, **sign), save(3), save(4)
    assert "mixed-jobs" in L.codes(tmp_path)
    assert L.prune_all_it_may(tmp_path) == ["epoch=0-step=2.ckpt", "epoch=0-step=4.ckpt"]


@pytest.mark.parametrize(("mode", "scores"), [("min", (0.1, 0.5)), ("max", (0.5, 0.1))])
def test_a_job_never_gives_up_its_best_for_a_worse_one(mode, scores, tmp_path):
    for run, own in (tmp_path / "two", scores), (tmp_path / "one", scores[::-1]):
        for step, score in enumerate(own, 1):
            name = f"s{step}.ckpt"
            write(run, name, step, callbacks=callback(top={name: score}, mode=mode))
    assert L.prune_all_it_may(tmp_path / "two") == ["s1.ckpt", "s2.ckpt"]
    assert L.prune_all_it_may(tmp_path / "one") == ["s2.ckpt"]


def test_a_job_that_was_resumed_with_another_rate_is_one_job(tmp_path):
    top = {}
    for step in 1, 2:
        top[f"s{step}.ckpt"] = 1 / step
        own = {"callbacks": callback(top=top), "hyper_parameters": {"rate": step}}
        write(tmp_path, f"s{step}.ckpt", step, **own)
    assert L.codes(tmp_path) == []


@pytest.mark.parametrize(("steps", "latest"), [(2, "s2-v1.ckpt"), (5, "s5.ckpt")])
def test_with_no_last_file_two_saves_of_one_step_show_two_jobs(steps, latest, tmp_path):
    L.series(tmp_path, 1, 2, 3)
    for step in range(1, steps + 1):
        name = f"s{step}{'-v1' * (step < 4)}.ckpt"
        write(tmp_path, name, step, when=DAY + 60 * step, weights=b"new%d" % step)
    assert (L.latest(tmp_path), L.codes(tmp_path)) == (latest, ["mixed-jobs"])
    clash = min(steps, 3)  # either file of this step may be a job's last
    stay = {"s3.ckpt", latest, f"s{clash}.ckpt", f"s{clash}-v1.ckpt"}
    assert {*L.prune_all_it_may(tmp_path)} == stay


def test_a_last_file_that_is_newer_than_higher_steps_is_a_new_launch(tmp_path):
    L.series(tmp_path, 2, 6, 8)
    write(tmp_path, "last.ckpt", 4, when=DAY, callbacks=callback("s2.ckpt", last="last.ckpt"))
    assert (L.latest(tmp_path), L.codes(tmp_path)) == ("last.ckpt", ["mixed-jobs"])
    assert L.prune_all_it_may(tmp_path) == ["last.ckpt", "s2.ckpt", "s8.ckpt"]


def test_a_pretrained_model_is_not_the_resume_point_and_no_fallback(tmp_path):
    L.series(tmp_path, 2)
    theirs = callback(top={"s900.ckpt": 1.0}, dirpath="/elsewhere")
    write(tmp_path, "base-900.ckpt", 900, callbacks=theirs)
    assert L.latest(tmp_path) == "s2.ckpt"
    (tmp_path / "s2-unfinished").touch()
    assert "it is another job's" in cli("latest", tmp_path, code=4).output


def test_latest_follows_a_job_through_its_versions(tmp_path):
    logs = L.copy("versions", tmp_path) / "lightning_logs"
    (logs / "version_1").rename(logs / "version_10")
    (logs / "version_0").rename(logs / "version_9")
    (logs / "version_11").mkdir()
    assert L.latest(logs) == "version_10/checkpoints/epoch=3-step=8.ckpt"
    for path in (logs / "version_10/checkpoints").iterdir():
        h.cut(path)
    assert L.latest(logs) == "version_9/checkpoints/epoch=1-step=4.ckpt"
    assert "Skipped version_10: epoch=3-step=8.ckpt is truncated" in cli("latest", logs).stderr


@pytest.mark.parametrize(
    ("newest", "why"),
    [
        ({"step": 2}, "version_1 is at step 2, and version_0 got to step 4."),
        ({"step": 6, "size": 2}, "version_1 has other settings than version_0."),
        ({"step": 6, "without": ["optimizer_states"]}, ""),
    ],
)
def test_latest_does_not_choose_among_unrelated_versions(newest, why, tmp_path):
    write(tmp_path / "version_0/checkpoints", "s.ckpt", 4)
    write(tmp_path / "version_1/checkpoints", "s.ckpt", **newest)
    advice = f"{why} For the newest: ckptctl latest {tmp_path}/version_1/checkpoints"
    assert advice in cli("latest", tmp_path, code=2).output


def test_versions_of_two_experiments_are_not_one_job(tmp_path):
    write(tmp_path / "a/version_0/checkpoints", "s.ckpt", 4)
    write(tmp_path / "b/version_1/checkpoints", "s.ckpt", 6)
    assert "holds 2 runs" in cli("latest", tmp_path, code=2).output


@pytest.mark.parametrize("state", [{"top": {"s2.ckpt": 0.5}}, {"best": "s2.ckpt"}], ids=str)
def test_a_stale_last_file_that_was_copied_late_is_no_new_launch(state, tmp_path):
    scored = callback(**state, last="last.ckpt")
    write(tmp_path, "last.ckpt", 2, when=DAY, callbacks=scored)
    write(tmp_path, "s2.ckpt", 2, callbacks=scored)
    write(tmp_path, "s8.ckpt", 8, callbacks=scored | callback("s8.ckpt", mode="max"))
    assert L.latest(tmp_path) == "s8.ckpt"


def test_other_files_of_a_jobs_step_are_that_jobs(tmp_path):
    L.series(tmp_path, 2)
    write(tmp_path, "tuned.ckpt", 2, hyper_parameters={"rate": 1}, without=["callbacks"])
    write(tmp_path, "again.ckpt", 2, hyper_parameters={"rate": 2}, without=["callbacks"])
    write(tmp_path, "ema.ckpt", 2, weights=b"mean", without=["callbacks", "optimizer_states"])
    assert L.codes(tmp_path) == ["weights-only"]


def test_a_name_that_another_job_has_taken_ties_nothing(tmp_path):
    write(tmp_path, "s1.ckpt", 1, size=2, callbacks=callback(top={"s1.ckpt": 0.9}))
    write(tmp_path, "s2.ckpt", 2, callbacks=callback(top={"s1.ckpt": 0.2, "s2.ckpt": 0.1}))
    assert L.codes(tmp_path) == ["mixed-jobs"]


def test_another_job_keeps_a_fallback_while_the_data_may_reject_its_last_save(tmp_path):
    for step in 1, 2, 3:
        write(tmp_path, f"epoch=0-step={step}.ckpt", step, size=2, without=["callbacks"])
    L.series(tmp_path, 9)
    stay = ["epoch=0-step=2.ckpt", "epoch=0-step=3.ckpt", "s9.ckpt"]
    assert L.prune_all_it_may(tmp_path, "--check", "data") == stay


def test_a_job_that_went_back_and_wrote_its_last_file_again(tmp_path):
    def save(name, step, when, weights):
        own = callback(name, last="last.ckpt")
        write(tmp_path, name, step, when, weights, callbacks=own)
        write(tmp_path, "last.ckpt", step, when, weights, callbacks=own)

    for step in 2, 4, 6:
        save(f"s{step}.ckpt", step, step, b"old%d" % step)
    save("s4-v1.ckpt", 4, 9, b"new4")
    assert (L.latest(tmp_path), L.codes(tmp_path)) == ("last.ckpt", ["mixed-jobs"])
    assert L.prune_all_it_may(tmp_path) == ["last.ckpt", "s4-v1.ckpt", "s4.ckpt", "s6.ckpt"]
