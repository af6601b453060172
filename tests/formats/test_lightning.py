"""What Lightning's files say, and which of them a prune leaves."""

import pickle
import shutil

import pytest

from ckptctl.containers import pickles, torch_files
from ckptctl.storage import LocalStorage
from tests.formats import helpers as h
from tests.formats import lightning_runs as L
from tests.formats.lightning_runs import callback, write
from tests.support import cli, cli_json, shared

WEIGHTS_ONLY = {"without": ("callbacks", "optimizer_states", "lr_schedulers")}


@pytest.mark.parametrize(
    ("name", "step", "file"),
    [
        ("every", 10, "epoch=4-step=10.ckpt"),
        ("last", 8, "last.ckpt"),
        ("scored", 10, "last.ckpt"),
        ("top-k", 8, "last.ckpt"),
        ("slashed", 6, "last.ckpt"),
        ("callbacks", 10, "epoch=4-step=10.ckpt"),
        ("hpc", 6, "hpc_ckpt_3.ckpt"),
    ],
)
def test_a_healthy_run_has_no_warning(name, step, file, tmp_path):
    run = L.copy(name, tmp_path)
    assert (L.latest(run), cli_json("latest", run)["step"]) == (file, step)
    assert set(L.codes(run, "--check", "data")) <= {"weights-only"}


@pytest.mark.parametrize(
    ("name", "step"),
    [("topk", 6), ("link", 8), ("clash", 4), ("versions", 6), ("restart", 40)],
)
def test_the_shared_samples(name, step):
    assert cli_json("latest", shared(f"samples/runs/lightning-{name}"))["step"] == step


@pytest.mark.parametrize(
    ("name", "stay"),
    [
        ("every", ["epoch=4-step=10"]),
        ("scored", ["last", "net-val_loss=0.30", "net-val_loss=0.80"]),
        ("top-k", ["epoch=1-step=4", "epoch=2-step=6", "epoch=3-step=8", "last"]),
        ("slashed", ["epoch=2-val/loss=0.5", "last"]),
        ("callbacks", ["accuracy-epoch=2", "epoch=4-step=10", "loss-epoch=1"]),
        ("hpc", ["hpc_ckpt_3"]),
    ],
)
def test_the_best_models_stay(name, stay, tmp_path):
    run = L.copy(name, tmp_path)
    for _ in range(2):  # what is gone changes no verdict
        assert L.prune_all_it_may(run) == [f"{stem}.ckpt" for stem in stay]
    assert set(L.codes(run)) <= {"weights-only"}


def test_keep_best_goes_by_the_recorded_scores(tmp_path):
    run = L.copy("scored", tmp_path)
    stay = L.prune(run, "--keep-best", 2, "--by", "val_loss")
    assert stay == ["last.ckpt", "net-val_loss=0.30.ckpt", "net-val_loss=0.50.ckpt"]


def test_two_files_of_one_step_count_once(tmp_path):
    stay = L.prune(L.copy("last", tmp_path), "--keep-last", 2)
    assert stay == ["epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt", "last.ckpt"]


def test_the_steps_that_a_monitor_skips_are_no_gap(tmp_path):
    top = {}
    for step in 2, 4, 6, 12, 14:
        top[f"s{step}.ckpt"] = 1 / step
        write(tmp_path / "top", f"s{step}.ckpt", step, callbacks=callback(top=top, full=False))
        write(tmp_path / "all", f"s{step}.ckpt", step)
    assert (L.codes(tmp_path / "top"), L.codes(tmp_path / "all")) == ([], ["gap"])


def test_a_best_model_that_is_gone(tmp_path):
    run = L.copy("top-k", tmp_path)
    (run / "epoch=1-step=4.ckpt").unlink()
    assert L.codes(run) == ["missing-best"]
    assert "by val_loss, epoch=1-step=4.ckpt, is gone" in cli("latest", run).output


def test_the_best_of_a_callback_with_another_directory_is_not_missed(tmp_path):
    other = callback(top={"best.ckpt": 1.0}, last="last.ckpt", dirpath="/runs/best")
    write(tmp_path / "a", "s2.ckpt", 2, callbacks=other | callback("s2.ckpt"))
    assert L.codes(tmp_path / "a") == []


def test_the_best_of_the_save_before_stays_while_the_data_may_reject_the_newest(tmp_path):
    top = {}
    for step, score in (2, 0.5), (4, 0.7), (6, 0.1):
        top[f"s{step}.ckpt"] = score
        write(tmp_path, f"s{step}.ckpt", step, callbacks=callback(top=top))
    assert L.prune_all_it_may(tmp_path, "--check", "data") == ["s2.ckpt", "s6.ckpt"]


def test_files_of_the_users_stay(tmp_path):
    run = L.copy("every", tmp_path)
    for name in "paper.ckpt", "paper-2024.ckpt", "last_1.ckpt":
        shutil.copy2(run / "epoch=1-step=4.ckpt", run / name)
    (run / "other-3.ckpt").write_bytes(L.torch_save({"epoch": 3}))
    shutil.copy2(run / "epoch=4-step=10.ckpt", run / "last.ckpt")
    stay = [
        "epoch=4-step=10.ckpt",
        "last.ckpt",
        "last_1.ckpt",
        "other-3.ckpt",
        "paper-2024.ckpt",
        "paper.ckpt",
    ]
    assert L.prune(run) == stay
    assert L.prune_all_it_may(run) == [name for name in stay if name != "paper-2024.ckpt"]
    assert "unread" in L.codes(run)


def test_names_without_a_number_go_only_if_a_callback_gave_them_and_they_are_no_alias(tmp_path):
    for step, name in enumerate(["best-v1.ckpt", "model.ckpt", "model-v1.ckpt"], 1):
        write(tmp_path, name, step)
    assert L.prune_all_it_may(tmp_path) == ["best-v1.ckpt", "model-v1.ckpt"]


def test_a_save_with_no_step_stays_and_is_not_the_latest(tmp_path):
    write(tmp_path, "s1.ckpt", 1, when=999, without=["global_step"])
    L.series(tmp_path, 2)
    assert (L.latest(tmp_path), L.prune_all_it_may(tmp_path)) == ("s2.ckpt", ["s1.ckpt", "s2.ckpt"])


def test_a_final_save_beside_last_is_no_fault(tmp_path):
    write(tmp_path, "last.ckpt", 8, callbacks=callback(last="last.ckpt"))
    write(tmp_path, "final.ckpt", 8, epoch=9, callbacks=callback(last="last.ckpt"))
    assert (L.latest(tmp_path), L.codes(tmp_path)) == ("last.ckpt", [])


def test_with_no_optimizer_the_epoch_gives_the_order(tmp_path):
    for name, epoch in ("b1.ckpt", 1), ("a2.ckpt", 2):
        write(tmp_path, name, 0, epoch=epoch, weights=name.encode(), optimizer_states=[])
    assert (L.latest(tmp_path), L.prune(tmp_path)) == ("a2.ckpt", ["a2.ckpt"])


def test_weights_alone_are_no_resume_point(tmp_path):
    run = L.copy("weights-only", tmp_path)
    assert "no optimizer state" in cli("latest", run, code=4).output
    assert "Every save holds the weights alone" in cli("audit", run).output
    L.series(tmp_path / "emptied", 2)
    write(tmp_path / "emptied", "s4.ckpt", 4, optimizer_states=[])
    assert L.latest(tmp_path / "emptied") == "s2.ckpt"


def test_weights_of_unknown_score_stay_on_a_guess(tmp_path):
    write(tmp_path, "epoch=0-step=2.ckpt", 2, **WEIGHTS_ONLY)
    L.series(tmp_path, 4)
    assert L.prune(tmp_path) == ["epoch=0-step=2.ckpt", "s4.ckpt"]
    assert L.prune_all_it_may(tmp_path) == ["s4.ckpt"]


@pytest.mark.parametrize("harm", [h.cut, h.rot, lambda path: h.rewrite(path, b"")])
@pytest.mark.parametrize(
    ("name", "file", "fallback"),
    [
        ("every", "epoch=4-step=10.ckpt", "epoch=3-step=8.ckpt"),
        ("scored", "last.ckpt", "net-val_loss=0.80.ckpt"),
        ("hpc", "hpc_ckpt_3.ckpt", "hpc_ckpt_2.ckpt"),
    ],
)
def test_latest_falls_back_and_says_why(harm, name, file, fallback, tmp_path):
    run = L.copy(name, tmp_path)
    harm(run / file)
    result = cli_json("latest", run)
    assert result["path"] == str(run / fallback)
    assert result["skipped"][0]["reason"].startswith(f"{file} is ")


def test_a_cut_file_still_has_its_step(tmp_path):
    run = L.copy("scored", tmp_path)
    h.cut(run / "net-val_loss=0.50.ckpt")
    assert "At step 6, net-val_loss=0.50.ckpt is truncated" in cli("audit", run, code=1).output


def test_only_the_data_shows_a_changed_weight(tmp_path):
    L.series(tmp_path, 2, 4, weights=b"weights!")
    h.flip(tmp_path / "s4.ckpt", (tmp_path / "s4.ckpt").read_bytes().index(b"weights!"))
    assert (L.latest(tmp_path), L.latest(tmp_path, "--check", "data")) == ("s4.ckpt", "s2.ckpt")


def test_empty_tensors_are_broken_and_a_model_kept_elsewhere_is_unjudged(tmp_path):
    write(tmp_path, "s1.ckpt", 1, state_dict={})
    L.series(tmp_path, 2)
    L.series(tmp_path, 4, size=0)
    assert cli_json("latest", tmp_path)["skipped"][0]["reason"] == "s4.ckpt holds no tensor data"
    assert "s1.ckpt" in L.prune_all_it_may(tmp_path)


def test_a_file_that_is_no_save_at_all_stays_on_a_guess(tmp_path):
    run = L.copy("every", tmp_path)
    h.rewrite(run / "epoch=0-step=2.ckpt", b"version https://git-lfs.github.com/spec/v1\n")
    assert L.prune(run) == ["epoch=0-step=2.ckpt", "epoch=4-step=10.ckpt"]


def test_a_pickle_past_the_limit_is_never_deleted_and_may_name_any_best(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "OPCODE_LIMIT", 500)
    L.series(tmp_path, 2, 8, log=[*range(1000)])
    L.series(tmp_path, 4, 6)
    assert (L.latest(tmp_path), len(L.prune(tmp_path))) == ("s6.ckpt", 4)
    assert L.prune_all_it_may(tmp_path) == ["s2.ckpt", "s6.ckpt", "s8.ckpt"]


def test_old_versions_are_known_by_their_keys(tmp_path):
    old = {"without": ("pytorch-lightning_version", "callbacks")}
    for step in 1, 2, 3:
        best = {"checkpoint_callback_best_model_path": "C:\\runs\\epoch=1.ckpt"}
        write(tmp_path, f"epoch={step}.ckpt", step, **old, **best)
    assert L.prune(tmp_path) == ["epoch=1.ckpt", "epoch=3.ckpt"]


def test_the_first_items_of_the_format_before_zips(tmp_path):
    parts = (0x1950A86A20F9469CFC6C, 1001, {}, {"epoch": 1, "global_step": 7, "rest": {"a": 1}})
    (tmp_path / "old").write_bytes(b"".join(pickle.dumps(part, 2) for part in parts)[:-5])
    found = torch_files.first_items(h.STORAGE, h.STORAGE.stat(str(tmp_path / "old")))
    assert found == {"epoch": 1, "global_step": 7}


def test_other_ckpt_files_are_not_lightnings(tmp_path):
    for step in 1, 2:
        content = {"epoch": step, "global_step": step, "state_dict": {"w": L.Tensor(1)}}
        (tmp_path / f"epoch={step}.ckpt").write_bytes(L.torch_save(content))
    (tmp_path / "epoch=3.ckpt").mkdir()
    (tmp_path / "epoch=3.ckpt/saved_model.pb").write_bytes(b"\x08\x01")
    assert "lightning" not in {
        run["format"] for run in cli_json("audit", tmp_path, code=None)["runs"]
    }


def test_a_stray_file_does_not_hide_the_one_run_that_was_read_before(tmp_path):
    write(tmp_path, "pretrained.ckpt", 99)
    run = h.copy("hf-1rank", tmp_path)
    assert cli_json("latest", tmp_path)["path"].startswith(f"{run}/")


def test_nemos_marker_and_ema_file_go_with_their_save(tmp_path):
    for step in 2, 4, 6:
        L.series(tmp_path, step)
        shutil.copy2(tmp_path / f"s{step}.ckpt", tmp_path / f"s{step}-EMA.ckpt")
    (tmp_path / "s6-unfinished").touch()
    h.date(tmp_path / "s6-unfinished", h.START)
    assert "s6-unfinished marks s6.ckpt as unfinished" in cli("latest", tmp_path).output
    L.repair(tmp_path)
    assert L.prune(tmp_path) == ["s4-EMA.ckpt", "s4.ckpt"]
    L.series(tmp_path, 3)
    (tmp_path / "s4.ckpt").unlink()
    assert L.latest(tmp_path) == "s3.ckpt"


def test_nemos_last_file_stays(tmp_path):
    write(tmp_path, "m-2-last.ckpt", 2, callbacks=callback(last="m-2-last.ckpt"))
    write(tmp_path, "m-4.ckpt", 4, callbacks=callback("m-4.ckpt", last="m-2-last.ckpt"))
    assert (L.prune_all_it_may(tmp_path), L.codes(tmp_path)) == (["m-2-last.ckpt", "m-4.ckpt"], [])


def test_the_highest_hpc_save_stays_beside_last(tmp_path):
    run = L.copy("hpc", tmp_path)
    shutil.copy(run / "hpc_ckpt_2.ckpt", run / "hpc_ckpt_4.ckpt")
    shutil.copy(run / "hpc_ckpt_3.ckpt", run / "last.ckpt")
    assert L.prune_all_it_may(run) == ["hpc_ckpt_3.ckpt", "hpc_ckpt_4.ckpt", "last.ckpt"]


def sharded(run, name, step):
    write(run, f"{name}/meta.pt", step, without=["state_dict"])
    (run / name / "__0_0.distcp").write_bytes(b"\1" * 9)
    (run / name / ".metadata").write_bytes(b"\1")
    h.date(run / name, h.START + 60 * step)


def test_sharded_saves_are_reported_and_never_deleted(tmp_path):
    sharded(tmp_path, "a2.ckpt", 2)
    sharded(tmp_path, "epoch=1-step=4.ckpt", 4)
    assert "step 4: it holds a sharded Lightning save" in cli("latest", tmp_path, code=4).output
    sharded(tmp_path, "last.ckpt", 6)
    result = cli("latest", tmp_path, "--check", "data")
    assert result.stdout == f"{tmp_path}/last.ckpt\n" and "cannot tell whether" in result.stderr
    assert cli_json("latest", tmp_path)["step"] == 6
    before = L.left(tmp_path)
    assert L.prune_all_it_may(tmp_path) == before
    assert "Pass that path as ckpt_path" in L.repair(tmp_path, "--to", 4, code=4)
    h.cut(tmp_path / "last.ckpt/meta.pt")
    assert "last.ckpt/meta.pt is truncated" in cli("latest", tmp_path, code=4).output


def test_the_deepspeed_strategys_saves_are_one_run(tmp_path):
    for name in "a.ckpt", "epoch=1-step=4.ckpt":
        write(tmp_path, f"{name}/checkpoint/mp_rank_00_model_states.pt", 4)
    (tmp_path / "a.ckpt/latest").write_text("checkpoint")
    [run] = cli_json("audit", tmp_path, code=1)["runs"]
    assert run["format"] == "lightning" and "unread" not in L.codes(tmp_path)


def test_another_trainers_run_in_a_directory_named_like_a_save_is_still_found(tmp_path):
    h.copy("hf-1rank", tmp_path).rename(tmp_path / "last.ckpt")
    assert [run["format"] for run in cli_json("audit", tmp_path)["runs"]] == ["huggingface"]


def test_one_file_can_be_verified_and_not_pruned(tmp_path):
    run = L.copy("every", tmp_path)
    [report] = cli_json("verify", run / "epoch=1-step=4.ckpt")["runs"]
    assert (report["format"], report["latest"]["step"]) == ("lightning", 4)
    cli("prune", run / "epoch=1-step=4.ckpt", "--keep-last", 1, "--apply", code=2)


@pytest.mark.parametrize("template", ["epoch={0}-step={0}.ckpt", "s{0}.ckpt"])
def test_latest_reads_few_pickles_of_a_long_run(template, tmp_path, monkeypatch):
    for step in range(1, 31):
        write(tmp_path, template.format(step), step)
    read, real = [], torch_files.read
    monkeypatch.setattr(torch_files, "read", lambda *args: read.append(args) or real(*args))
    assert L.latest(tmp_path) == template.format(30)
    *records, (_, sampled) = read  # so small a file is walked again, to look for NaN
    assert len(records) == 3 and sampled.path.endswith(template.format(30))
    for step in range(27, 31):
        write(tmp_path, template.format(step), step, **WEIGHTS_ONLY)
    assert L.latest(tmp_path) == template.format(26)
    write(tmp_path, "epoch=0-step=0.ckpt", 0, when=9999, size=2)  # a new job
    assert L.latest(tmp_path) == "epoch=0-step=0.ckpt"


@pytest.mark.parametrize("at", [1, 2])
def test_a_file_that_a_live_job_replaces_meanwhile_is_no_damage(at, tmp_path, monkeypatch):
    write(tmp_path, "last.ckpt", 2)
    reads, real = [], LocalStorage.read

    def read(*args):
        reads.append(args)
        if len(reads) == at:
            write(tmp_path, "last.ckpt", 4, padding="x" * 99)
        return real(*args)

    monkeypatch.setattr(LocalStorage, "read", read)
    assert cli_json("latest", tmp_path)["step"] == 4


def test_the_best_of_a_callback_that_was_taken_out_stays(tmp_path):
    write(tmp_path, "s2.ckpt", 2, callbacks=callback("s2.ckpt", mode="max"))
    L.series(tmp_path, 4, 6)
    assert L.prune_all_it_may(tmp_path) == ["s2.ckpt", "s6.ckpt"]


def test_a_best_that_a_cut_save_displaced_is_not_missed(tmp_path):
    write(tmp_path, "last.ckpt", 2, callbacks=callback(top={"s2.ckpt": 0.5}, last="last.ckpt"))
    write(tmp_path, "s4.ckpt", 4)
    h.cut(tmp_path / "s4.ckpt")
    assert L.codes(tmp_path) == ["broken-save"]
