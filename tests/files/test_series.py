"""Which numbered files are a series, and which of them a prune takes."""

import csv
import json
import shutil
from collections import defaultdict

import pytest

import ckptctl
from ckptctl.formats.files import names
from tests.files import helpers as h
from tests.files.helpers import FEATURES, TENSOR, WEIGHTS, optimizer, state
from tests.formats.helpers import START, archive, cut
from tests.jobs import codes
from tests.support import FIXTURES, cli, cli_json, shared, tree


def each(pattern, numbers, value):
    return {pattern.format(n): value(n) if callable(value) else value for n in numbers}


@pytest.mark.parametrize(
    ("files", "step"),
    [
        ("epoch0.pt epoch50.pt epoch100.pt", 100),
        ("checkpoint_epoch_9.pth checkpoint_epoch_10.pth", 10),
        ("ckpt_10.pth.tar ckpt_20.pth.tar", 20),
        (" ".join(f"ckpt_{n}.pt" for n in range(1, 11)), 10),
        ("ckpt_4999.pt ckpt_9999.pt", 9999),
        ("model.ckpt-5 model.ckpt-10", 10),
        ("resnet50_iter_900.pyth resnet50_iter_1000.pyth", 1000),
        ("net_500_steps.bin net_1000_steps.bin", 1000),
        ("net_9_epoch.pt net_10_epoch.pt", 10),
        ("m-epoch=05-val_loss=2.77e-01.ckpt m-epoch=09-val_loss=nan.ckpt", 9),
        ("epoch3_kappa0.712.pt epoch4_kappa0.698.pt", 4),
        ("epoch3_acc_91.pt epoch4_acc_89.pt", 4),
        ("epoch3_f1_0.71_top5_0.9.pt epoch4_f1_0.69_top5_0.8.pt", 4),
        ("epoch1_step100.pt epoch1_step200.pt epoch2_step300.pt", 300),
        ("epoch1_step100.pt epoch1_step200.pt epoch2_step100.pt", 2),
        ("e02-b015.pt e03-b005.pt e03-b010.pt", 3),
        ("epoch1_500.pt epoch2_1000.pt epoch3_1500.pt", 3),
        ("epoch1_20240101-1200.pt epoch2_20240101-1300.pt epoch3_20240101-1400.pt", 3),
    ],
)
def test_names_that_show_a_series(tmp_path, files, step):
    run = h.write(tmp_path, files)
    assert cli_json("latest", run)["step"] == step and h.notes(run) == ""
    assert h.pruned(run) == h.latest(run) == files.split()[-1]


@pytest.mark.parametrize(
    "files",
    [
        each("model_{}.pt", (1, 2, 3), lambda n: state(epoch=n)),
        each("{:06}.pth.tar", (0, 1, 2), lambda n: state(epoch=n + 1)),
        each("resnet50_{}.pt", (1, 2, 3), lambda n: state(meta={"iter": n})),
        each("epoch{}.pt", (1, 2, 3), {"weight": TENSOR, "bias": TENSOR}),
        each("epoch{}.pt", (1, 2, 3), {"model": {"w": TENSOR}}),
        each("epoch{}.pt", (1, 2, 3), {"state_dict": {"table": TENSOR}}),
        each("epoch{}.pt", (1, 2, 3), {"w": TENSOR, "optimizer": optimizer()}),
        each("model_epoch{}.pt", (1, 2, 3), {"w": TENSOR}),
        {f"ep{5 * n}_s{n}.pt": state(step=n) for n in (1, 2, 3)},
        {f"weights.00{n}-0.0{4 - n}.pt": WEIGHTS for n in (1, 2, 3)},
        each("w.00{0}-0.5{0}.pt", (1, 2, 3), lambda n: state(optimizer=optimizer(9 * n))),
        each("net{}.pt", (1, 2, 3), lambda n: state(optimizer=optimizer(391 * n))),
    ],
)
def test_recorded_keys_that_show_a_series(tmp_path, files):
    run = h.write(tmp_path, files)
    assert h.pruned(run) == h.latest(run) == [*files][-1]


NO_SERIES = {
    "shards": each("model-{:05}-of-00003.bin", (1, 2, 3), WEIGHTS),
    "checkpoint shards": each("ckpt_{}_of_3.pt", (1, 2, 3), WEIGHTS),
    "consolidated": each("consolidated.{:02}.pth", (0, 1, 2), WEIGHTS),
    "bare numbers": each("{}.pt", (100, 200, 300), WEIGHTS),
    "members": each("model_{}.pt", (0, 1, 2), state(epoch=30)),
    "early stops": each("model_{}.pt", (1, 2, 3), lambda n: state(epoch=n * n + 4)),
    "folds": each("model_fold{}.pt", (1, 2, 3), lambda n: state(epoch=n)),
    "clients": each("client_{}.pt", (1, 2, 3), lambda n: state(epoch=n)),
    "scored folds": each("model_{0}_0.8{0}.pt", (1, 2, 3), WEIGHTS),
    "seeds": each("model_{}.pt", (1, 2, 3), lambda n: state(seed=n, epoch=n)),
    "ranks of a checkpoint": each("checkpoint_{}.pt", (0, 1, 2), state(step=500)),
    "folds of a checkpoint": each("ckpt_{}.pt", (0, 1, 2), lambda n: state(fold=n)),
    "round seeds": each("ckpt_{}.pt", (10, 20, 30), lambda n: state(seed=n)),
    "slots": {"ckpt_0.pt": state(step=900), "ckpt_1.pt": state(step=800)},
    "folds, then epochs": each("ckpt_{}_100.pt", (0, 1, 2), WEIGHTS),
    "checkpoints with optimizers": each("ckpt_{}.pt", (0, 1), WEIGHTS)
    | each("optim_{}.pt", (0, 1), optimizer(500)),
    "seeds in the settings": each("ckpt_{}.pt", (10, 20), lambda n: state(args={"seed": n})),
    "named folds": each("fold_ckpt_{}.pt", (0, 1, 2), WEIGHTS),
    "sizes": each("ckpt_{}M.pt", (125, 350, 760), WEIGHTS),
    "resolutions": each("model_{}px.pt", (100, 200, 300), WEIGHTS),
    "shares of the data": each(
        "model_{}.pt", (25, 50, 100), lambda n: state(epoch=20, optimizer=optimizer(40 * n))
    ),
    "what a named model put out": each("step_{}.pt", (1, 2), FEATURES | {"model": {"name": "a"}}),
    "the best of each number": each("best_model_{}.pt", (0, 1, 2), WEIGHTS),
    "thousands": each("model_step{}k.pt", (2, 4, 6), WEIGHTS),
    "billions": each("ckpt_{}b.pt", (10, 20, 30), WEIGHTS),
    "layers": each("layer_{}.pt", (0, 1, 2), WEIGHTS),
    "tasks in turn": each("skill_{}.pt", (1, 2, 3), lambda n: state(optimizer=optimizer(50 * n))),
    "ranks with optimizers": each("model_{}.pt", (0, 1), WEIGHTS)
    | each("optim_{}.pt", (0, 1), optimizer()),
    "seeds with optimizers": each("model_{}.pt", (10, 20), WEIGHTS)
    | each("optim_{}.pt", (10, 20), optimizer(500)),
    "samples": each("step_{}.pt", (1, 2, 3), lambda n: FEATURES | {"step": n}),
    "episodes": each("episode_{}.pt", (1, 2, 3), FEATURES),
    "gradients": each("grads_step_{}.pt", (1, 2, 3), WEIGHTS),
    "outputs": each("model_outputs_epoch{}.pt", (1, 2, 3), WEIGHTS),
    "attention": each("attention_weights_epoch{}.pt", (1, 2, 3), TENSOR),
    "settings": each("dqn_n_step_{}.pt", (1, 2, 3), WEIGHTS),
    "lengths": each("model_{}_epochs.pt", (10, 20, 30), lambda n: state(epoch=n)),
    "distilled": each("lora_{}step.pt", (2, 4, 8), WEIGHTS),
    "images": each("ckpt_{}.zip", (1, 2, 3), archive({"a.png": b"1"})),
    "backups": each("ckpt_{}.pt.bak", (1, 2, 3), WEIGHTS),
    "optimizers alone": each("optimizer_epoch{}.pt", (1, 2, 3), optimizer()),
    "Lightning's": each("epoch{}.pt", (1, 2), state(**{"pytorch-lightning_version": "2"})),
    "the best of each fold": each("best_fold{}.pt", (0, 1, 2), WEIGHTS),
    "a starting point": {"mae_pretrained_epoch800.pt": WEIGHTS},
    "the best of what is unread": dict.fromkeys(["best.pt", "100.pt", "200.pt"], WEIGHTS),
    "a model": {"model.pt": WEIGHTS, "pytorch_model.bin": WEIGHTS},
}


@pytest.mark.parametrize("kind", NO_SERIES)
def test_numbered_files_that_are_no_series_stay_unread(tmp_path, kind):
    h.write(tmp_path, NO_SERIES[kind])
    assert len(cli_json("latest", tmp_path, code=4)["unread"]) == len(NO_SERIES[kind])


def test_a_prune_of_them_all_deletes_nothing(tmp_path):
    for n, files in enumerate(NO_SERIES.values()):
        h.write(tmp_path / f"d{n}", files)
        h.write(tmp_path / f"d{n}/run", "epoch1.pt")
    before = tree(tmp_path)
    options = ["--formats", "all", "--include-doubtful", "--leftovers", "--apply"]
    cli("prune", tmp_path, "--keep-last", 1, *options)
    assert tree(tmp_path) == before


DOUBTFUL = {
    "folds": each("ckpt_{}.pt", range(10), WEIGHTS),
    "seeds": each("checkpoint_{}.pt", (41, 42, 43), WEIGHTS),
    "sizes": each("checkpoint_{}.pt", (128, 256, 512), WEIGHTS),
    "early stops": each("ckpt_{}.pt", (0, 1, 2), lambda n: state(epoch=n * n + 4)),
    "scored folds": each("ckpt_{0}_0.8{0}.pt", (0, 1, 2), WEIGHTS),
    "one step": each("ckpt_{}.pt", (10, 20, 30), state(step=500)),
    "round numbers": each("model_{}.pt", (100, 200, 300), WEIGHTS),
    "even numbers": each("model_{}.pt", (4, 8, 12), WEIGHTS),
    "lengths": each("model_{}epoch.pt", (10, 20, 50), WEIGHTS),
    "batch sizes": each("model_epoch10_batch{}.pt", (20, 50, 100), WEIGHTS),
    "batch sizes in the first epoch": each("model_epoch1_batch{}.pt", (16, 32, 64), WEIGHTS),
    "short seeds": each("model_ep1_s{}.pt", (42, 43, 44), WEIGHTS),
    "rates": dict.fromkeys(["ep7_0.01.pt", "ep9_0.001.pt", "ep12_0.05.pt"], WEIGHTS),
    "padded rates": dict.fromkeys(
        ["net_010-0.01.pt", "net_020-0.001.pt", "net_030-0.05.pt"], WEIGHTS
    ),
    "embeddings": each("checkpoint_{}.pt", (1000, 2000, 3000), TENSOR),
    "attention maps": each("step_{}.pt", (1, 2, 3), lambda n: {"weights": TENSOR, "step": n}),
    "episodes": each("episode_{}.pt", (1, 2, 3), {"world_model": {"pred": TENSOR}}),
    "padded folds": each(
        "model_00{0}-0.8{0}.pt", (1, 2, 3), lambda n: state(optimizer=optimizer(400 + n * n))
    ),
    "other weights": each("ckpt_{}.pt", (10, 20, 30), lambda n: {f"h.{n}.weight": TENSOR}),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_what_may_be_no_series_is_read_and_kept(tmp_path, kind):
    run, files = h.write(tmp_path, DOUBTFUL[kind]), [*DOUBTFUL[kind]]
    (run / ".ckptctl").mkdir()  # as a pin does
    assert h.pruned(run).split() == sorted(files)
    assert h.pruned(run, "--include-doubtful", keep=2).split() == sorted(files[-2:])
    assert h.latest(run) == files[-1]


def test_a_smaller_keras_model_is_not_replaced_by_a_larger(tmp_path):
    raw = min((h.RUNS / "keras-legacy").iterdir()).read_bytes()
    run = h.write(tmp_path, {f"epoch{n}.h5": raw + bytes(5000 * (n > 2)) for n in (1, 2, 3, 4)})
    assert h.pruned(run) == "epoch2.h5 epoch4.h5"


def test_a_prune_of_doubtful_files_does_not_vouch_for_the_rest(tmp_path):
    run = h.write(tmp_path, DOUBTFUL["round numbers"])
    assert h.pruned(run, "--include-doubtful", keep=2) == h.pruned(run)


def test_safetensors_of_another_shape_are_another_model(tmp_path):
    def weights(n):
        entry = {"dtype": "U8", "shape": [size := 1 + (n > 2)], "data_offsets": [0, size]}
        header = json.dumps({"fc.weight": entry}).encode()
        return len(header).to_bytes(8, "little") + header + bytes(size)

    run = h.write(tmp_path, each("epoch{}.safetensors", (1, 2, 3), weights))
    assert h.pruned(run) == "epoch2.safetensors epoch3.safetensors"


def test_a_job_may_end_between_its_usual_steps(tmp_path):
    run = h.write(tmp_path, each("ckpt_{}.pt", (500, 1000, 1500, 1733), WEIGHTS))
    assert h.pruned(run) == "ckpt_1733.pt"


def test_a_series_stays_one_when_a_prune_has_thinned_it(tmp_path):
    run = h.write(tmp_path, each("ckpt_{}.pt", range(12), WEIGHTS))
    assert h.pruned(run, keep=2) == "ckpt_10.pt ckpt_11.pt" and h.pruned(run) == "ckpt_11.pt"


def test_a_prune_makes_no_series_of_other_numbered_files(tmp_path):
    run = h.write(tmp_path, "epoch1.pt epoch2.pt model_0.pt model_1.pt")
    h.write(run, {"resnet_50.pt": state(epoch=90)}, START + 1000)
    assert "epoch1.pt" not in h.pruned(run) and h.latest(run) == "epoch2.pt"


@pytest.mark.parametrize(
    "files",
    [
        "lora_rank4_step5.pt lora_rank8_step5.pt lora_rank8_step10.pt",
        "gpu0_epoch7.pt gpu1_epoch9.pt",
    ],
)
def test_ranks_that_are_no_pieces_of_one_save_are_jobs(tmp_path, files):
    assert "holds 2 series" in h.notes(h.write(tmp_path, files)) and not h.skipped(tmp_path)


def test_a_directory_of_folds_holds_no_series(tmp_path):
    cli("latest", h.write(tmp_path / "folds", "ckpt_0.pt ckpt_1.pt ckpt_2.pt"), code=4)


def test_saves_on_a_better_score_leave_no_gaps(tmp_path):
    run = h.write(tmp_path, each("epoch{0}_loss0.{0}.pt", (1, 2, 3, 4, 7, 8), WEIGHTS))
    assert "gap" not in codes(run)


def test_hdf5_that_keras_did_not_write_is_data(tmp_path):
    raw = (h.RUNS / "keras-weights/01.weights.h5").read_bytes().replace(b"layers", b"action")
    h.write(tmp_path, each("episode_{}.hdf5", (0, 1, 2), raw))
    cli("latest", tmp_path, code=4)


def test_the_users_pattern_vouches_for_bare_numbers(tmp_path):
    run = h.write(tmp_path, NO_SERIES["bare numbers"])
    assert h.pruned(run, "--step-pattern", r"(\d+)\.pt") == "300.pt"


def test_the_users_pattern_vouches_for_no_folds_or_features_unless_it_names_them(tmp_path):
    run = h.write(tmp_path, "fold_1.pt fold_2.pt feats_1.pt feats_2.pt m_1_of_2.pt m_2_of_2.pt")
    h.write(run, "m_1.pt m_2.pt", START + 1000)
    left = h.pruned(run, "--step-pattern", r"_(\d+)").split()
    assert len(left) == 7 and "m_1.pt" not in left
    assert "fold_1.pt" not in h.pruned(run, "--step-pattern", r"fold_(\d+)")


def test_padded_numbers_of_keras_that_nothing_confirms_are_read_and_kept(tmp_path):
    raw = (h.RUNS / "keras-weights/01.weights.h5").read_bytes().replace(b"optimizer", b"unheardof")
    run = h.write(tmp_path, each("model-{:02}.weights.h5", (1, 2), raw))
    assert "may be folds" in h.notes(run)
    assert len(h.pruned(run).split()) == 2
    assert h.pruned(run, "--include-doubtful") == "model-02.weights.h5"


def test_a_stranger_is_neither_resumed_from_nor_deleted(tmp_path):
    files = each("model_{}.pt", range(1, 9), lambda n: state(epoch=90 if n == 2 else n))
    run = h.write(tmp_path, {**files, "model_42.pt": state(epoch=9)})
    assert h.latest(run) == "model_8.pt" and "model_42.pt" in h.notes(run)
    assert h.pruned(run) == "model_2.pt model_42.pt model_8.pt"


def test_a_prune_does_not_make_a_save_of_a_model_beside_the_series(tmp_path):
    run = h.write(tmp_path, "epoch1.pt epoch2.pt resnet_50.pt")
    assert h.pruned(run) == "epoch2.pt resnet_50.pt" and h.latest(run) == "epoch2.pt"


def test_other_content_under_a_saves_name_stays(tmp_path):
    run = h.write(tmp_path, {"step1.pt": FEATURES, "step2.pt": WEIGHTS, "step3.pt": WEIGHTS})
    assert h.pruned(run) == "step1.pt step3.pt"


@pytest.mark.parametrize(
    "pattern",
    [
        "fold{}_epoch{}.pt",
        "model_{}_epoch{}.pt",
        "epoch{1}_seed{0}.pt",
        "epoch{1}_lr0.0{0}.pt",
        "m_0.{}5_step{}.pt",
        "f{}_epoch{}.pt",
        "loss{}_epoch{}.pt",
        "epoch{1}_kl0.{0}5.pt",
        "epoch{1}_kl0.00{0}.pt",
        "run_2024010{}_ckpt_{}.pt",
    ],
)
def test_each_series_in_a_directory_is_counted_apart(tmp_path, pattern):
    long, short = (
        [pattern.format(job, n) for n in steps]
        for job, steps in ((1, (1, 3, 5, 7)), (2, (2, 4, 6)))
    )
    run = h.write(tmp_path, " ".join(long + short))
    assert h.latest(run) == short[-1] and "holds 2 series" in h.notes(run)
    assert h.pruned(run, "--trash", keep=2).split() == sorted(long[-2:] + short[-2:])


def test_a_change_to_one_series_does_not_bar_the_undo_of_another(tmp_path):
    run = h.write(tmp_path, "a_epoch7.pt a_epoch8.pt a_epoch9.pt b_epoch1.pt b_epoch2.pt")
    cut(run / "b_epoch2.pt")
    before = tree(run)
    assert h.pruned(run, "--trash") == "a_epoch9.pt b_epoch1.pt b_epoch2.pt"
    cli("repair", run, "--apply")
    assert h.names(run) == ["a_epoch9.pt", "b_epoch1.pt"]
    cli("undo", run, "--id", "00000001-trash", "--apply")
    cli("undo", run, "--apply")
    assert tree(run) == before and "abandoned" not in cli("ls", run).stdout


def test_a_repair_does_not_hand_the_resume_to_another_job(tmp_path):
    run = h.write(tmp_path, "b_epoch1.pt a_epoch5.pt a_epoch6.pt b_epoch2.pt")
    cut(run / "b_epoch2.pt")
    cli("repair", run, "--apply")
    assert h.latest(run) == "b_epoch1.pt"
    assert "answers from b_epoch*.pt" in cli("repair", run, "--to", 5).stderr


def test_jobs_that_each_left_one_save_keep_it(tmp_path):
    files = "m_1_epoch3.pt m_2_epoch6.pt m_3_epoch9.pt n_20240101_epoch4.pt n_20240102_epoch9.pt"
    assert h.pruned(h.write(tmp_path, f"{files} n_20240103_epoch11.pt")).count(" ") == 5


def test_unknown_parts_keep_the_last_step_that_they_share(tmp_path):
    run = h.write(tmp_path, "unet_epoch1.pt vae_epoch1.pt unet_epoch2.pt vae_epoch2.pt")
    h.write(run, "unet_epoch3.pt", START + 1000)
    assert h.pruned(run) == "unet_epoch2.pt unet_epoch3.pt vae_epoch2.pt"


def test_epochs_that_began_again_keep_both_branches(tmp_path):
    run = h.write(tmp_path, "epoch3.pt epoch4.pt epoch1.pt epoch2.pt")
    assert "rollback" in h.notes(run) and len(h.pruned(run).split()) == 4
    cli("repair", run, "--to", 2, "--apply")
    assert h.notes(run) == "" and h.pruned(run) == "epoch2.pt"


def test_a_step_that_was_saved_twice_keeps_both(tmp_path):
    run = h.write(tmp_path, "ep1_loss0.9.pt ep2_loss0.8.pt ep2_loss0.7.pt")
    assert h.latest(run) == "ep2_loss0.7.pt"
    assert h.pruned(run) == "ep2_loss0.7.pt ep2_loss0.8.pt"


def test_the_step_orders_saves_whose_epochs_began_again(tmp_path):
    run = h.write(tmp_path, "epoch4_step400.pt epoch5_step500.pt epoch0_step600.pt")
    assert h.latest(run) == "epoch0_step600.pt"
    assert h.pruned(run) == "epoch0_step600.pt epoch5_step500.pt"


def test_scores_come_from_names_and_from_recorded_keys(tmp_path):
    files = {
        f"epoch{n}-val_acc={a}.pt": state(loss=x) for n, a, x in [(1, 0.9, 3.0), (2, 0.7, 1.0)]
    }
    run = h.write(tmp_path, files | {"epoch3-val_acc=0.8.pt": state(loss=2.0)})
    for metric, gone in (("val_acc:max", [2]), ("loss:min", [1])):
        plan = cli_json("prune", run, "--keep-best", 1, "--by", metric)["runs"][0]
        assert [item["step"] for item in plan["remove"]] == gone


def test_files_beside_another_formats_saves_are_not_a_run(tmp_path):
    run = shutil.copytree(FIXTURES / "torch-runs/hf-1rank", tmp_path / "hf")
    h.write(run, "ema_step10.pt ema_step20.pt")
    assert "ema_step10.pt" in h.pruned(run, "--formats", "all")
    assert [one["format"] for one in cli_json("audit", run)["runs"]] == ["huggingface"]


def test_a_directory_for_each_step_is_not_a_run_for_each(tmp_path):
    for n in (1, 2):
        h.write(tmp_path / f"epoch_{n}", f"checkpoint.pt model_epoch_{n}.pt")
    assert len(cli_json("latest", tmp_path, code=4)["unread"]) == 4


def test_a_dataset_is_not_opened_file_by_file(tmp_path, monkeypatch):
    from ckptctl.formats.files import recorded

    h.write(tmp_path, each("item_{}.pt", range(300), h.saved(FEATURES)))
    h.write(tmp_path, {f"{'x' * n}_7.pt": h.saved(FEATURES) for n in range(1, 60)})
    opened, real = [], recorded.read
    monkeypatch.setattr(recorded, "read", lambda s, file: opened.append(file) or real(s, file))
    with pytest.raises(ckptctl.NoUsableCheckpoint):
        ckptctl.latest(tmp_path)
    assert len(opened) < 10


def test_public_names(tmp_path):
    with shared("public/names.tsv").open() as table:
        rows = [*csv.DictReader(table, delimiter="\t")]
    directories = defaultdict(list)
    for row in rows:
        reading, role = names.read(row["file name"]), row["role"].split()[0]
        assert bool(reading.special) == (role in ("best", "last", "final")), row
        if not reading.special:
            label = row["step"] or row["epoch"]
            assert (reading.number if reading.place else "") == (label and int(label)), row
            assert bool(reading.parts) == (role == "part"), row
        directories[row["repository"], row["directory"]].append(reading)
    for n, readings in enumerate(directories.values()):
        run = h.write(tmp_path / f"d{n}", " ".join(reading.name for reading in readings))
        cli("prune", run, "--keep-last", 1, "--apply", code=None)
        assert {r.name for r in readings if r.special or not r.place} <= {*h.names(run)}
