"""Saves of several files, damage, and `best` and `last` beside a series."""

import os
import re

import pytest

from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.storage import LocalStorage, Tree
from tests.files import helpers as h
from tests.files.helpers import WEIGHTS, optimizer, state
from tests.formats.helpers import START, cut, date, flip, rewrite, rot
from tests.support import cli, cli_json, shared, tree

# Each run, with a pattern for the needed files of its newest save, and the save before it.
RUNS = {
    "torch-loop": ("ckpt_6.pt", "ckpt_4.pt"),
    "torch-pairs": ("*_3.pt", "model_2.pt"),
    "torch-gan": ("*_3.pth", "generator_epoch_2.pth"),
    "torch-old": ("003.*", "002.pth.tar"),
    "safetensors": ("*3.safetensors", "lora-000002.safetensors"),
    "keras-zip": ("model-03-*", "model-02-*"),
    "keras-weights": ("03.*", "02.weights.h5"),
    "keras-legacy": ("model_3.h5", "model_2.h5"),
    "keras-sharded": ("epoch3*", "epoch2.weights.json"),
    "keras-backup": ("*[5n]", "latest.weights.h5.bkp"),
    "saved-models": ("epoch_3/**/[sv]*.*", "epoch_2"),
}
DAMAGE = {"removed": os.unlink, "emptied": lambda path: rewrite(path, b""), "cut": cut}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", RUNS)
def test_latest_falls_back_from_any_damaged_file(tmp_path, name, damage):
    newest, before = RUNS[name]
    needed = [*(h.RUNS / name).glob(newest)]
    assert needed
    for n, file in enumerate(needed):
        run = h.copy(name, tmp_path / str(n))
        DAMAGE[damage](run / file.relative_to(h.RUNS / name))
        assert [h.latest(run)] == [path.name for path in run.glob(before)], file
        if needed[1:] or damage != "removed":
            [reason] = h.skipped(run)
            assert file.name in reason


@pytest.mark.parametrize("name", [name for name in RUNS if name != "keras-backup"])
def test_repair_prune_and_undo(tmp_path, name):
    run = h.copy(name, tmp_path)
    assert "no problems" in cli("verify", run).stdout
    cut(max(run.glob(RUNS[name][0])))
    before, [target] = tree(run), run.glob(RUNS[name][1])
    cli("repair", run, "--apply")
    h.pruned(run, "--trash")
    assert h.latest(run) == target.name and h.notes(run) == ""
    assert len(tree(run)) == len(before) // 3
    for _ in range(2):
        cli("undo", run, "--apply")
    assert tree(run) == before


@pytest.mark.parametrize(
    ("name", "file", "at"),
    [
        ("torch-pairs", "optim_3.pt", None),
        ("keras-zip", "model-03-*", 9000),
        ("saved-models", "epoch_3/variables/*data*", 3),
    ],
)
def test_a_changed_byte_shows_in_the_data(tmp_path, name, file, at):
    run = h.copy(name, tmp_path)
    [path] = run.glob(file)
    flip(path, at) if at else rot(path)
    assert cli_json("latest", run, "--check", "files")["step"] == 3
    assert cli_json("latest", run, "--check", "data")["step"] == 2


def roles(run):
    files, tree = registry.get("files"), Tree(LocalStorage())
    found = files.load(tree, files.detect(tree, str(run), Options()), Options(), {})
    save = found.checkpoints[-1].saves[0]
    return {os.path.basename(f.path): role for f, role in zip(save.files, save.roles, strict=True)}


def test_only_a_file_with_no_model_in_it_is_for_resuming(tmp_path):
    assert roles(h.RUNS / "torch-pairs") == {"model_3.pt": "mixed", "optim_3.pt": "resume"}
    run = h.write(tmp_path, {"G_step5.pt": WEIGHTS, "D_and_optim_step5.pt": state()})
    h.write(run, {"opt_step5.pt": WEIGHTS})
    assert "resume" not in roles(run).values()


def test_an_optimizer_deleted_from_an_older_save_is_no_damage(tmp_path):
    run = h.copy("torch-pairs", tmp_path)
    (run / "optim_2.pt").unlink()
    assert "weights-only" in cli("audit", run, "--fail-on", "warning").stdout
    cut(run / "model_3.pt")
    assert h.latest(run) == "model_1.pt"


def test_a_save_without_its_discriminator_is_passed_over(tmp_path):
    run = h.copy("torch-gan", tmp_path)
    (run / "discriminator_epoch_2.pth").unlink()
    cli("audit", run, "--fail-on", "warning")
    cut(run / "generator_epoch_3.pth")
    assert h.latest(run) == "generator_epoch_1.pth"


def test_the_only_save_needs_its_damaged_part(tmp_path):
    run = h.write(tmp_path, {"model_epoch1.pt": WEIGHTS, "optim_epoch1.pt": b""})
    assert "optim_epoch1.pt is empty" in cli("latest", run, code=4).stderr


def test_weights_beside_a_lost_file_stay(tmp_path):
    run = h.write(tmp_path, "ema_step10.pt ema_step20.pt model_step20.pt")
    assert "ema_step10.pt" in h.pruned(run)


def test_pairs_with_no_count_are_a_series_by_their_spacing(tmp_path):
    run = h.write(tmp_path, " ".join(f"model_{n}.pt optim_{n}.pt" for n in (2, 4, 6)))
    assert h.pruned(run, keep=2) == "model_4.pt model_6.pt optim_4.pt optim_6.pt"
    assert h.pruned(run) == "model_6.pt optim_6.pt" and h.latest(run) == "model_6.pt"


def test_an_optimizer_goes_with_the_only_model_whatever_its_name(tmp_path):
    run = h.write(tmp_path, "vae_epoch1.pt optimizer_epoch1.pt vae_epoch2.pt")
    assert h.skipped(run) == ["optimizer_epoch2.pt is missing"]


def test_parts_that_were_trained_in_turn_are_two_series(tmp_path):
    run = h.write(tmp_path, "encoder_ep1.pt encoder_ep2.pt encoder_ep3.pt decoder_ep1.pt")
    assert h.skipped(run) == [] and h.pruned(run) == "decoder_ep1.pt encoder_ep3.pt"


def test_an_average_may_be_saved_less_often(tmp_path):
    files = "model_ep1.pt model_ep2.pt ema_ep2.pt model_ep3.pt"
    assert h.latest(h.write(tmp_path / "a", files)) == "model_ep3.pt"
    assert h.latest(h.write(tmp_path / "b", f"ema_ep1.pt {files}")) == "model_ep2.pt"


def ranks(*worlds):
    return " ".join(f"step{s}_rank{r}.pt" for s, w in enumerate(worlds, 1) for r in range(w))


def test_ranks_and_shards_of_a_step_go_together(tmp_path):
    assert h.skipped(h.write(tmp_path / "a", ranks(2, 2, 1))) == ["step3_rank1.pt is missing"]
    assert h.pruned(h.write(tmp_path / "b", ranks(2, 2))) == "step2_rank0.pt step2_rank1.pt"
    run = h.write(tmp_path / "c", "step5-00001-of-00003.pt step5-00002-of-00003.pt")
    assert "has 2 of its 3 shards" in cli("latest", run, code=4).stderr


def test_a_rank_may_follow_a_step_that_has_no_label(tmp_path):
    run = h.write(tmp_path, "ckpt_500_rank0.pt ckpt_500_rank1.pt ckpt_1000_rank0.pt")
    assert h.skipped(run) == ["ckpt_1000_rank1.pt is missing"]


def test_both_sides_of_a_cyclegan_are_one_save(tmp_path):
    nets = ("G_A", "G_B", "D_A", "D_B")
    run = h.write(tmp_path, " ".join(f"{n}_net_{net}.pth" for n in (5, 10) for net in nets))
    cut(run / "10_net_G_A.pth")
    assert h.latest(run) == "5_net_G_A.pth"


def test_a_smaller_world_keeps_the_save_that_shows_it(tmp_path):
    run = h.write(tmp_path, ranks(2, 1, 1))
    assert h.pruned(run) == "step2_rank0.pt step3_rank0.pt"


def test_a_killed_prune_leaves_no_save_that_looks_whole(tmp_path, monkeypatch):
    run, real, calls = h.copy("torch-gan", tmp_path), LocalStorage.delete, []

    def dying(self, root, files):
        if any("discriminator" in file.path for file in files) and not calls:
            calls.append(files)
            raise KeyboardInterrupt
        return real(self, root, files)

    monkeypatch.setattr(LocalStorage, "delete", dying)
    cli("prune", run, "--keep-last", 1, "--apply", code=None)
    assert calls and "generator_epoch_1.pth" not in h.names(run)
    assert h.pruned(run) == "discriminator_epoch_3.pth generator_epoch_3.pth"


def test_an_undo_brings_back_no_save_whose_other_file_is_in_the_way(tmp_path):
    run = h.copy("torch-pairs", tmp_path)
    h.pruned(run, "--trash")
    h.write(run, {"optim_1.pt": optimizer(2)}, START - 100)
    cli("undo", run, "--partial", "--apply")
    assert "model_1.pt" not in h.names(run) and "model_2.pt" in h.names(run)


def test_links_and_their_targets_stay(tmp_path):
    run = h.write(tmp_path / "run", "epoch2.pt epoch3.pt epoch4.pt")
    (run / "epoch1.pt").symlink_to(h.write(tmp_path / "other", "a.pt", START - 100) / "a.pt")
    (run / "latest.pt").symlink_to("epoch2.pt")
    assert "latest.pt is a link to epoch2.pt, though epoch4.pt is newer" in h.notes(run)
    assert h.pruned(run) == "epoch1.pt epoch2.pt epoch4.pt latest.pt"


def test_one_save_can_be_named(tmp_path):
    run = h.copy("torch-pairs", tmp_path)
    cut(run / "model_3.pt")
    assert cli_json("verify", run / "optim_2.pt")["runs"][0]["latest"]["step"] == 2
    assert "model_3.pt is truncated" in cli("verify", run / "model_3.pt", code=None).stdout
    assert "only a part" in cli("prune", run / "model_2.pt", "--keep-last", 1, code=2).stderr


SERIES = {f"epoch{n}.pt": state(epoch=n) for n in (1, 2, 3)}


def test_special_names_stay_and_use_up_no_count(tmp_path):
    special = [
        "best.pt",
        "last.pt",
        "model_final.pt",
        "best_epoch2.pt",
        "checkpoint.pth.tar",
        "ema.pt",
    ]
    run = h.write(tmp_path, SERIES | dict.fromkeys(special, state(epoch=2)))
    left = h.pruned(run, "--include-doubtful", keep=2)
    assert left.split() == sorted([*special, "epoch2.pt", "epoch3.pt"])
    assert h.latest(run) == "epoch3.pt"


@pytest.mark.parametrize("name", ["last.pt", "checkpoint.pth.tar", "best.pt"])
def test_a_special_save_that_records_a_later_step_is_the_resume_point(tmp_path, name):
    run = h.write(tmp_path, SERIES | {name: state(epoch=7)})
    assert (h.latest(run), cli_json("latest", run)["step"]) == (name, 7)
    cli("audit", run, "--fail-on", "warning")
    cli("prune", run, "--keep-step", 7, "--apply")
    assert h.names(run) == sorted([name, "epoch3.pt"])
    cli("repair", run, "--to", 3, "--apply")
    assert h.latest(run) == "epoch3.pt" and name in h.names(run)
    h.write(run, {name: state(epoch=4, seed=1)}, START * 2)
    assert h.latest(run) == name


def test_a_repair_abandons_the_special_saves_that_it_goes_back_past(tmp_path):
    run = h.write(tmp_path, SERIES | {"best.pt": state(epoch=1), "last.pt": state(epoch=3)})
    assert "does not move last.pt." in cli("repair", run, "--to", 1, "--apply").stderr
    assert h.latest(run) == "epoch1.pt" and h.names(run) == ["best.pt", "epoch1.pt", "last.pt"]
    cli("undo", run, "--apply")
    assert h.latest(run) == "epoch3.pt"


def test_the_optimizers_count_places_it_too(tmp_path):
    files = {f"epoch{n}.pt": state(optimizer=optimizer(10 * n)) for n in (1, 2)}
    run = h.write(tmp_path, files | {"last.pt": state(optimizer=optimizer(50))})
    assert cli_json("latest", run)["step"] == 5
    h.write(run, {"last.pt": state(optimizer=optimizer(55))})
    assert h.latest(run) == "last.pt" and h.pruned(run) == "epoch2.pt last.pt"
    cli("repair", run, "--to", 2, "--apply")
    assert h.latest(run) == "epoch2.pt"


def test_the_only_file_with_an_optimizer_is_the_resume_point_unless_it_is_behind(tmp_path):
    run = h.write(tmp_path, "1epoch.pth 2epoch.pth 3epoch.pth")
    for keys, time, wanted in [
        ({}, START + 190, "checkpoint.pth"),
        ({}, START, "3epoch.pth"),
        ({"epoch": 1}, START + 190, "3epoch.pth"),
    ]:
        assert h.latest(h.write(run, {"checkpoint.pth": state(**keys)}, time)) == wanted


def test_later_weights_alone_are_no_resume_point(tmp_path):
    run = h.write(tmp_path, SERIES | {"final.pt": {"model": WEIGHTS, "epoch": 4}})
    assert h.latest(run) == "epoch3.pt" and "no optimizer state" in h.skipped(run)[0]


def test_a_last_that_records_no_step_is_named_if_it_may_be_newer(tmp_path):
    run = h.write(tmp_path, SERIES | {"last.pt": state()})
    assert "last.pt records no step, and may be newer than epoch3.pt" in h.notes(run)
    date(run / "last.pt", START)
    assert h.notes(run) == ""
    date(run, START)
    assert "last.pt" in h.notes(run)


def test_a_last_that_another_job_began_is_named(tmp_path):
    run = h.write(h.write(tmp_path, SERIES), {"last.pt": state(epoch=1)}, START + 9000)
    assert "last.pt was written later" in h.notes(run)


def test_a_damaged_last_is_skipped(tmp_path):
    run = h.write(tmp_path, SERIES | {"last.pt": state(epoch=4)})
    cut(run / "last.pt")
    assert h.skipped(run) == ["last.pt is truncated"]
    assert h.latest(run, "--check", "files") == "epoch3.pt"


def test_what_is_only_named_like_a_last_save_is_none(tmp_path):
    others = {"latest": b"3", "last.pkl": b"\x80\x04K\x01.", "final.pt": b"\x80\x04K\x01."}
    run = h.write(tmp_path, SERIES | others)
    assert h.latest(run) == "epoch3.pt" and h.skipped(run) == []


def test_a_file_that_names_the_save_to_resume_from_is_followed_and_repaired(tmp_path):
    run = h.write(tmp_path, SERIES | {"last_checkpoint": b"/old/place/epoch1.pt\n"})
    assert "it would load step 1" in h.notes(run)
    assert h.pruned(run) == "epoch1.pt epoch3.pt last_checkpoint"
    cli("repair", run, "--apply")
    assert (run / "last_checkpoint").read_text() == "/old/place/epoch3.pt\n"


def test_last_stands_in_for_a_damaged_save_of_its_step(tmp_path):
    run = h.write(tmp_path, SERIES | {"last.pt": state(epoch=3)})
    cut(run / "epoch3.pt")
    assert h.latest(run) == "last.pt"


def test_the_last_of_another_job_is_unread(tmp_path):
    run = h.write(tmp_path, SERIES | {"vgg_last.pt": state(epoch=9)})
    assert h.latest(run) == "epoch3.pt" and "Not read" in h.notes(run)


def test_with_no_series_the_recorded_step_or_the_name_chooses(tmp_path):
    files = {"checkpoint.pth.tar": state(epoch=9), "model_best.pth.tar": state(epoch=4)}
    run = h.write(tmp_path / "a", files)
    assert cli_json("latest", run)["step"] == 9 and h.pruned(run).split() == [*files]
    cut(run / "checkpoint.pth.tar")
    assert h.latest(run) == "model_best.pth.tar" and h.skipped(run)
    assert h.latest(h.write(tmp_path / "b", "last.pt best.pt")) == "last.pt"


def test_an_interrupted_keras_save_shows_by_its_size(tmp_path):
    run = h.copy("keras-interrupted", tmp_path)
    assert re.match(r"epoch2.weights.h5 is unfinished: it has [\d,]+ bytes", h.skipped(run)[0])
    small = (run / "epoch2.weights.h5").read_bytes()
    h.write(run, {"epoch3.weights.h5": small, "epoch4.weights.h5": small})  # a change of settings
    assert h.pruned(run) == "epoch1.weights.h5 epoch2.weights.h5 epoch4.weights.h5"


def test_a_saved_model_leaves_the_users_files(tmp_path):
    run = h.copy("saved-models", tmp_path)
    (run / "epoch_1/notes.txt").write_text("mine")
    assert h.pruned(run) == "epoch_1 epoch_3" and h.names(run / "epoch_1") == ["notes.txt"]
    cli("audit", run, "--fail-on", "warning")


def test_assets_alone_are_no_saved_model(tmp_path):
    run = h.copy("saved-models", tmp_path)
    h.write(run / "epoch_0/assets", {"plot.png": b"1"}, START - 100)
    assert h.pruned(run) == "epoch_0 epoch_3"


def test_a_backup_is_never_pruned(tmp_path):
    assert len(h.pruned(h.copy("keras-backup", tmp_path), "--include-doubtful").split()) == 4


@pytest.mark.parametrize("file", ["latest.weights.h5", "training_metadata.json"])
def test_half_a_backup_is_no_resume_point(tmp_path, file):
    run = h.copy("keras-backup", tmp_path)
    for path in (run / file, *run.glob("*.bkp")):
        path.unlink()
    assert f"{file} is missing" in cli("latest", run, code=4).stderr


def test_an_interrupted_backup_shows_beside_its_copy(tmp_path):
    run = h.copy("keras-backup", tmp_path)
    small = (h.RUNS / "keras-interrupted/epoch2.weights.h5").read_bytes()
    rewrite(run / "latest.weights.h5", small)
    assert h.latest(run) == "latest.weights.h5.bkp" and "would not resume" in h.notes(run)


def test_the_repair_of_a_backup(tmp_path):
    run = h.copy("keras-backup", tmp_path)
    rewrite(run / "training_metadata.json", b"")
    assert "cp " in cli("repair", run, "--apply", code=4).stderr
    (run / "latest.weights.h5").unlink()
    assert "would not resume" in h.notes(run)
    cli("repair", run, "--apply")
    assert "would not resume" not in h.notes(run) and cli_json("latest", run)["step"] == 2


@pytest.mark.parametrize(
    ("sample", "step"),
    {
        "plain-torch-save": 6,
        **dict.fromkeys(["keras-zip", "keras-weights", "keras-restart"], 4),
        **dict.fromkeys(["keras-batches", "keras-backup", "keras-backup-double"], 3),
        **dict.fromkeys(["keras-best", "keras-sharded"]),
        **{
            f"keras-{how}/{kind}": 1
            for how in ("killed", "interrupted")
            for kind in ("h5", "keras", "weights.h5")
        },
    }.items(),
)
def test_the_shared_samples(sample, step):
    assert cli_json("latest", shared(f"samples/runs/{sample}"))["step"] == step
