"""Where `--by` finds a metric, under which names, and what the commands do with it."""

import csv
import json
import math
import shutil

import pytest

import ckptctl
from ckptctl.formats.naming.scores import labelled
from ckptctl.metrics import events
from tests.formats import lightning_runs
from tests.metrics.logs import RUNS, as_copied, kept, log, save, values, write_events
from tests.support import FIXTURES, cli, cli_json

LOSSES = [0.9, 0.2, 0.5, 0.6]
LAUNCH = "lightning/lightning_logs/version_0"


@pytest.fixture
def runs(tmp_path):
    return as_copied(shutil.copytree(RUNS, tmp_path / "runs"), 2e9)


@pytest.mark.parametrize(
    "name",
    ["val_loss", "validation/epoch_loss", "eval/loss", "Loss/valid", "logs/validation/epoch_loss"],
)
def test_keras_is_scored_by_the_attempt_that_wrote_each_save(name, runs):
    assert values(runs / "keras", name) == {1: 0.9, 2: 0.8, 3: 0.7, 4: 0.3, 5: 0.5, 6: 0.6}


def test_a_prune_keeps_the_best_and_says_how_it_knows(runs):
    command = ("prune", runs / "keras", "--keep-best", 1, "--by", "val_loss", "--apply")
    assert "validation/epoch_loss is from 2 event files in logs/validation" in cli(*command).stdout
    cli(*command)
    assert values(runs / "keras") == {4: 0.3, 6: 0.6}


@pytest.mark.parametrize("source", ["*tfevents*", "metrics.csv"])
def test_lightning_logs_the_step_before_its_saves(source, runs):
    next((runs / LAUNCH).glob(source)).unlink()
    assert values(runs / LAUNCH) == dict(zip((2, 4, 6, 8), LOSSES, strict=True))
    assert kept(runs / LAUNCH / "checkpoints") == [4, 8]


@pytest.mark.parametrize(
    ("change", "last"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), 0.625),
        (lambda text: text.replace(",", ";").replace(".", ","), 0.625),
        (str.upper, 0.625),
        (lambda text: text[:-1], 0.625),
        (lambda text: text[:-2], None),
        (lambda text: text[:-4], None),
    ],
)
def test_lightnings_table_as_it_is_saved_or_cut(change, last, runs):
    next((runs / LAUNCH).glob("*tfevents*")).unlink()
    content = "epoch,step,val_loss\n0,1,0.75\n1,2,\n1,3,0.25\n2,5,0.5\n3,7,0.625\n"
    (runs / LAUNCH / "metrics.csv").write_bytes(change(content).encode())
    assert values(runs / LAUNCH) == {2: 0.75, 4: 0.25, 6: 0.5, 8: last}


def test_lightnings_table_named_as_a_file_scores_nothing_and_says_what_to_do(runs):
    result = cli(
        "ls", runs / LAUNCH, "--by", "val_loss", "--metrics", runs / LAUNCH / "metrics.csv"
    )
    assert f"--metrics {runs / LAUNCH}" in result.stderr and " best\n" not in result.stdout


def test_a_script_that_saves_epochs_from_one_and_logs_them_from_zero(runs):
    assert kept(runs / "loop/checkpoints") == [2, 4]
    said = cli("ls", runs / "loop", "--by", "train_loss", code=2).stderr
    assert "up to step 39 and the saves are numbered up to 4" in said


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("epoch_loss", "may mean train/epoch_loss or validation/epoch_loss"),
        ("loss", "may mean train/epoch_loss or validation/epoch_loss"),
        ("batch_loss", "is logged by batches"),
        ("evaluation_loss_vs_iterations", "is logged by batches"),
        ("val_lose", "no metric 'val_lose'; it records validation/epoch_loss"),
    ],
)
def test_a_name_that_settles_nothing_is_refused(name, said, runs):
    assert said in cli("prune", runs / "keras", "--keep-best", 1, "--by", name, code=2).stderr


def test_an_exact_name_comes_before_a_like_one(tmp_path):
    rows = [(tag, n, n, n + k) for n in (1, 2) for k, tag in enumerate(["val_loss", "eval_loss"])]
    write_events(save(tmp_path, [1, 2]), rows)
    assert values(as_copied(tmp_path), "eval_loss") == {1: 2, 2: 3}
    assert "eval_loss or val_loss" in cli("ls", tmp_path, "--by", "valid/loss", code=2).stderr


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("eval/loss", "eval_loss"), ("val_loss", "eval_loss"), ("train/loss", "loss")],
)
def test_the_trainers_record_answers_to_other_spellings(name, recorded):
    metric = ckptctl.ls(FIXTURES / "nan-runs/hf-nan", by=name).runs[0].metric
    assert metric == (recorded, "trainer_state.json", False)


@pytest.mark.parametrize(
    "options",
    [(), ("--metrics", "{run}/runs"), ("--metrics", "{run}/checkpoint-80/trainer_state.json")],
)
def test_the_trainers_loss_of_zero_never_wins_though_no_weights_are_sampled(options):
    run = FIXTURES / "nan-runs/hf-nan"
    rows = cli_json(
        "ls",
        run,
        "--by",
        "train/loss" if "{run}/runs" in options else "loss",
        "--check",
        "files",
        *options,
    )["runs"][0]["checkpoints"]
    assert [row["step"] for row in rows if row["best"]] == [10]


@pytest.mark.parametrize("options", [(), ("--metrics", "{run}/runs")])
def test_nor_does_what_else_it_logged_after_that(options):
    run, name = FIXTURES / "nan-runs/hf-nan", "train/learning_rate:max"
    rows = cli_json("ls", run, "--by", name, "--check", "files", *options)["runs"][0]["checkpoints"]
    assert [row["step"] for row in rows if row["best"]] == [30]


def test_tensorflow_logs_under_its_saves_steps():
    rows = ckptctl.ls(FIXTURES / "nan-runs/tf-nan", by="loss").runs[0].checkpoints
    assert [row.step for row in rows if row.best] == [30] and math.isnan(rows[-1].metric)


@pytest.mark.parametrize(("name", "odd"), [("val_loss", -math.inf), ("val_loss:max", math.inf)])
def test_what_is_not_finite_never_wins(name, odd, tmp_path):
    log(save(tmp_path, range(1, 6)), [0.5, odd, math.nan, 0.1 if odd < 0 else 0.9, 0.5])
    assert kept(tmp_path, name) == [2, 3, 4, 5]


@pytest.mark.parametrize(("tag", "stay"), [("train_loss", [2, 3, 4, 5]), ("val_loss", [3, 5])])
def test_values_from_after_the_training_loss_turned_to_nan(tag, stay, tmp_path):
    losses, errors = [1, 1, math.nan, math.nan, math.nan], [0.5, 0.4, 0.0, 0.3, 0.3]
    rows = [
        r for n in range(5) for r in ((tag, n + 1, n, losses[n]), ("error", n + 1, n, errors[n]))
    ]
    write_events(save(tmp_path, range(1, 6)), rows)
    assert kept(as_copied(tmp_path), "error") == stay


def test_one_overflow_is_no_divergence(tmp_path):
    norms = [1, math.nan, math.nan, 1, math.nan]
    rows = [r for n in range(5) for r in (("grad_norm", n + 1, n, norms[n]), ("e", n + 1, n, 1))]
    write_events(save(tmp_path, range(1, 6)), rows)
    assert all(values(as_copied(tmp_path), "e").values())


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("epoch=3-step=40-val_f1=0.91-val/acc=0.5-v1.ckpt", {"val_f1": 0.91, "val/acc": 0.5}),
        ("epoch=1_val_loss=1e-05.ckpt", {"val_loss": 1e-5}),
        ("ckpt-10-loss0.25", {"loss": 0.25}),
        ("ckpt-70-8.25", {}),
    ],
)
def test_labelled_values_in_names(name, found):
    assert labelled(name) == found


def test_names_keep_ties_and_a_zero_which_stands_for_no_value(tmp_path):
    for step, loss in enumerate(["0.00", "0.20", "0.20", "0.30", "0.40"], 1):
        lightning_runs.write(tmp_path, f"step={step}-val_loss={loss}.ckpt", step)
    assert kept(tmp_path, "val_loss", "--include-doubtful") == [1, 2, 3, 5]


def test_a_record_of_some_saves_stands_and_the_plan_names_the_logs(tmp_path):
    run = shutil.copytree(FIXTURES / "lightning-runs/callbacks", tmp_path / "checkpoints")
    write_events(tmp_path, [("val_loss", 2 * n + 1, n, 1 + n) for n in range(5)])
    plan = cli_json("prune", as_copied(tmp_path) / run.name, "--keep-best", 1, "--by", "val_loss")
    assert not plan["runs"][0]["remove"] and f"--metrics {tmp_path}" in plan["runs"][0]["notes"][1]
    assert all(values(run, "val_loss", "--metrics", tmp_path).values())


def test_damage_is_said_and_the_save_whose_value_it_took_stays(tmp_path):
    path = log(save(tmp_path, range(1, 5)), [0.9, 0.8, 0.1, 0.6])
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    plan = cli_json("prune", tmp_path, "--keep-best", 1, "--by", "val_loss")["runs"][0]
    assert [k["step"] for k in plan["keep"]] == [2, 3, 4] and "is corrupt in 1" in plan["notes"][1]


def test_a_metric_that_may_rise_keeps_both_ends_until_one_is_named(tmp_path):
    log(save(tmp_path, range(1, 5)), [0.5, 0.9, 0.6, 0.7], "val_acc")
    assert kept(tmp_path, "val_acc") == [1, 2, 4]
    assert kept(tmp_path, "val_acc:min") == [1, 4]
    assert "write val_acc:max" in cli("ls", tmp_path, "--by", "val_acc").stderr
    command = ("prune", tmp_path, "--keep-best", 1, "--by")
    assert "write val_accuracy:max" in cli(*command, "val_accuracy").stdout
    assert "write" not in cli(*command, "val_accuracy:min").stdout


@pytest.mark.parametrize("name", ["scores.csv", "events.out.tfevents.1.host-tag-accuracy.csv"])
def test_in_a_table_the_lowest_wins_whatever_its_name_with_a_warning(name, tmp_path):
    run, table = save(tmp_path / "run", range(1, 5)), tmp_path / name
    table.write_text("step,accuracy\n1,0.5\n2,0.9\n3,0.6\n4,0.7\n")
    assert kept(run, "accuracy", "--metrics", table) == [1, 4]
    command = ("prune", run, "--keep-best", 1, "--metrics", table, "--by")
    said = " ".join(cli(*command, "accuracy").stdout.split())
    assert "the lowest wins, but higher may be better. If so, write accuracy:max" in said
    assert "Warning" not in cli(*command, "accuracy:min").stdout


def monitored(run, scores, label=""):
    """A ModelCheckpoint that keeps every save and monitors `val_q`, with its `label`."""
    top = {}
    for step, score in scores.items():
        top[name := f"s{step}.ckpt"] = score
        mode = "max" if "max" in label else "min"
        [state] = lightning_runs.callback(top=top, dirpath=str(run), mode=mode).values()
        callbacks = {f"ModelCheckpoint{{{label}}}": {**state, "monitor": "val_q"}}
        lightning_runs.write(run, name, step, callbacks=callbacks)
    return as_copied(run)


def test_the_trainer_may_show_that_a_metric_rises(tmp_path):
    monitored(tmp_path, {1: 1.0, 2: 9.0, 3: 8.0, 4: 2.0, 5: 3.0}, "'mode': 'max'")
    command = ("prune", tmp_path, "--keep-best", 2, "--by")
    assert not cli_json(*command, "eval/q")["runs"][0]["remove"]
    # By its exact name the lowest two win, and the trainer's own best stays.
    plan = cli_json(*command, "val_q")["runs"][0]
    assert [item["step"] for item in plan["remove"]] == [3]
    assert "write val_q:max" in plan["notes"][0]


@pytest.mark.parametrize(
    "label", ["'every_n_train_steps': 2", "'train_time_interval': datetime.timedelta(seconds=9)"]
)
def test_a_callback_that_saves_by_steps_records_the_validation_before(label, tmp_path):
    monitored(tmp_path, {4: 9.0, 6: 1.0, 8: 8.0, 10: 7.0}, label)
    assert kept(tmp_path, "val_q") == [4, 6, 8, 10]
    assert "saves before it validates" in cli("ls", tmp_path, "--by", "val_q").stderr
    write_events(tmp_path, [("val_q", 2 * n + 1, n, q) for n, q in enumerate([9, 1, 8, 7, 6])])
    assert values(as_copied(tmp_path), "val_q") == {4: 1, 6: 8, 8: 7, 10: 6}


def test_logs_only_add_to_what_a_lagging_record_keeps(tmp_path):
    monitored(tmp_path, {2: 9.0, 4: 8.0, 6: 1.0, 8: 2.0, 10: 7.0}, "'every_n_train_steps': 2")
    write_events(tmp_path, [("val_q", 2 * n + 1, n, q) for n, q in enumerate([8, 1, 2, 7, 6])])
    command = ("prune", as_copied(tmp_path), "--keep-best", 2, "--by", "val_q")
    for options, gone in (((), [2]), (("--metrics", tmp_path), [2, 8])):
        assert [item["step"] for item in cli_json(*command, *options)["runs"][0]["remove"]] == gone


def test_single_files_that_tie_by_their_rounded_names_all_stay(tmp_path):
    for epoch, loss in enumerate(["0.30", "0.20", "0.20", "0.40"], 1):
        save(tmp_path, [epoch], name=f"epoch_{{}}_val_loss_{loss}.pt")
    assert kept(tmp_path) == [2, 3, 4]


def test_on_a_store(store, runs):
    url = store.upload(runs, "runs")
    assert kept(f"{url}/keras", "val_loss", *store.args) == [4, 6]
    assert kept(f"{url}/loop/checkpoints", "val_loss", *store.args) == [2, 4]


def test_the_other_fates_and_du(runs, tmp_path):
    rule = (runs / "keras", "--keep-best", 1, "--by", "val_loss")
    plan = cli_json("archive", *rule, "--to", tmp_path / "cold")["runs"][0]
    assert [item["step"] for item in plan["remove"]] == [1, 2, 3, 5]
    assert "keep-best 1 by val_loss: 4" in cli("strip", *rule).stdout
    assert f"{plan['bytes']}" in cli("du", *rule, "--json").stdout


def test_a_policy_names_a_metric_for_each_format(runs, tmp_path):
    policy, start = tmp_path / "p.toml", 'version = 1\nformats = ["all"]\nkeep-best = 1\n[by]\n'

    def prune(table, code=0):
        policy.write_text(start + table)
        return cli("prune", runs, "--policy", policy, "--json", code=code)

    out = prune('lightning = "val_loss:max"\ndefault = "val_loss"').stdout
    stay = [[kept["step"] for kept in run["keep"]] for run in json.loads(out)["runs"]]
    assert stay == [[4, 6], [2, 8], [2, 4]]
    assert "names no metric for" in prune('lightning = "val_loss"', code=2).stderr
    assert "by.keras is for no format" in prune('keras = "val_loss"', code=2).stderr
    assert "move it above [by]" in prune("keep-last = 3", code=2).stderr


def test_ls_shows_the_metric_and_the_best(runs):
    lines = cli("ls", runs / "keras", "--by", "val_loss:max").stdout.splitlines()
    assert "validation/epoch_loss" in lines[1] and " 0.9 " in lines[2] and lines[2].endswith("best")
    table = cli("ls", runs / LAUNCH, "--by", "val_loss", "--format", "csv").stdout
    best = [row for row in csv.DictReader(table.splitlines()) if row["best"] == "1"]
    assert [(r["step"], r["metric_name"], r["metric"][:3]) for r in best] == [
        ("4", "val_loss", "0.2")
    ]
    assert "metric" not in cli("ls", runs / LAUNCH, "--format", "csv").stdout.splitlines()[0]
    cli("ls", "--by", "val_loss", code=2)
    cli("ls", runs, "--metrics", runs, code=2)


def test_ls_lists_a_run_without_the_metric_beside_one_that_has_it(runs):
    save(runs / "bare", [1, 2])
    result = cli("ls", runs, "--by", "val_loss")
    assert "epoch_2.pt" in result.stdout and "bare records no metric" in result.stderr


def test_latest_and_a_prune_with_no_metric_read_no_events(runs, monkeypatch):
    monkeypatch.setattr(events.EventReader, "__init__", None)
    cli("latest", runs / "keras")
    cli("prune", runs / "keras", "--keep-last", 1)
