"""What the gate keeps, on real files and through the commands."""

import shutil
import time

import pytest

from tests.formats.helpers import START, copy, cut, date, remove, saves, step_of
from tests.jobs import SHARD, Job, steps_on_disk, write_bundle, write_series, write_state
from tests.support import cli, cli_json, shared, tree


def prune(path, *args, last=1):
    return cli("prune", path, "--keep-last", last, "--apply", *args)


def with_weights(run):
    return [
        step_of(save)
        for save in saves(run)
        if any(save.glob("model*")) or any(save.glob("actor/model*"))
    ]


def in_trash(run, pattern="*"):
    return [path for path in run.glob(f".ckptctl/trash/**/{pattern}") if path.is_file()]


@pytest.mark.parametrize("spelled", ["runs", "alias"])
def test_a_save_stays_that_a_copys_pointer_names(tmp_path, spelled):
    original = write_series(tmp_path / "runs/a", [100, 200])
    (tmp_path / "alias").symlink_to("runs")
    names = [f"{tmp_path}/{spelled}/a/ckpt-{step}" for step in (100, 200, 300)]
    write_state(original, names[:2])
    shutil.copytree(original, tmp_path / "runs/b")
    write_bundle(original / "ckpt-300")
    write_state(original, names)
    assert "named by the pointer of" in prune(tmp_path / "runs", "--all").stdout
    assert steps_on_disk(original) == [200, 300]


@pytest.mark.parametrize(
    ("name", "optimizer"), [("hf-1rank", "optimizer.pt"), ("verl-ppo", "*/optim_*")]
)
def test_saves_without_their_optimizer_are_counted_and_pruned(name, optimizer, tmp_path):
    run = copy(name, tmp_path)
    steps = with_weights(run)
    for step in steps[:-1]:
        remove(run, f"*[-_]{step}/{optimizer}")
    prune(run, last=10)
    assert with_weights(run) == steps
    prune(run, "--include-doubtful", last=2)
    assert with_weights(run) == steps[-2:]


def test_the_best_weights_stay_without_their_optimizer(tmp_path):
    run = copy("hf-1rank", tmp_path)
    remove(run, "checkpoint-[123]0/optimizer.pt")
    (tmp_path / "m.csv").write_text("step,loss\n10,5\n20,1\n30,4\n40,6\n")
    prune(run, "--keep-best", 1, "--by", "loss", "--metrics", tmp_path / "m.csv")
    assert with_weights(run) == [20, 40]


def test_checkpoints_from_before_the_world_grew_are_counted(tmp_path):
    Job(tmp_path, ranks=4).train(1500, only=[1, 2]).save(2000, only=[1, 2, 3, 4])
    prune(tmp_path, last=3)
    assert steps_on_disk(tmp_path / "iter_rank_00", "iter_rank_00") == [1000, 1500, 2000]


def test_unlisted_weights_before_a_final_save_are_counted(tmp_path):
    for name in ("cp-1", "cp-2", "cp-3", "cp-4", "final"):
        write_bundle(tmp_path / name, 1e9)
    write_state(tmp_path, ["final"])
    prune(tmp_path, "--include-unlisted", last=4)
    assert steps_on_disk(tmp_path, "cp") == [2, 3, 4]


def test_a_save_that_a_later_one_overtook_is_not_deleted_while_it_is_written(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    remove(run, "step-30/.metadata")
    for save in saves(run):
        date(save, time.time() - 100 + step_of(save))
    assert "--grace" in prune(run).stdout
    assert (run / "step-30/__0_0.distcp").exists()
    prune(run, "--grace", 0)
    assert not (run / "step-30").exists()


def test_a_slow_save_is_not_moved_without_stopped(tmp_path):
    run = copy("hf-1rank", tmp_path)
    remove(run, "checkpoint-40/trainer_state.json")
    for save in saves(run):  # a copy squeezed the times together, so the run does not look live
        date(save, time.time() - 1800 + step_of(save) / 10)
    assert "--stopped" in cli("repair", run, "--apply", code=5).stderr
    assert (run / "checkpoint-40").exists()
    cli("repair", run, "--apply", "--stopped")
    assert not (run / "checkpoint-40").exists()


def test_a_guess_is_lifted_by_the_option_that_it_names(tmp_path):
    run = copy("dcp-2rank", tmp_path)
    date(run / "step-20", START + 10**6)  # as if the job had gone back to it
    assert "--include-doubtful" in prune(run).stdout
    assert len(saves(run)) > 1
    prune(run, "--include-doubtful")
    assert [step_of(save) for save in saves(run)] == [40]


def test_the_weights_that_torchtitan_ends_with_stay(tmp_path):
    run = shutil.copytree(shared("samples/runs/torchtitan-dcp/checkpoint"), tmp_path / "run")
    prune(run, "--stopped")
    assert [step_of(save) for save in saves(run)] == [6, 8]
    assert "--to 6" in cli("repair", run, "--apply", "--stopped", code=4).stderr
    assert "no optimizer" in cli("repair", run, "--to", 8, "--apply", "--stopped", code=4).stderr
    assert (run / "step-8").exists()
    cli("repair", run, "--to", 6, "--apply", "--stopped")
    assert not (run / "step-8").exists()


def test_a_last_save_without_its_optimizer_moves_only_with_to(tmp_path):
    run = copy("hf-1rank", tmp_path)
    remove(run, "checkpoint-[24]0/optimizer.pt")
    before = tree(run)
    assert "--to 30" in cli("repair", run, "--apply", code=4).stderr
    assert "no optimizer" in cli("repair", run, "--to", 20, "--apply", code=4).stderr
    assert tree(run) == before
    cli("repair", run, "--to", 30, "--apply")
    assert with_weights(run) == [10, 20, 30]


def test_weights_are_read_before_they_stop_a_repair(tmp_path):
    run = copy("hf-1rank", tmp_path)
    remove(run, "checkpoint-40/optimizer.pt")
    cut(run / "checkpoint-40/model.safetensors")
    assert "weights are whole" not in cli("repair", run, "--apply").stderr
    assert with_weights(run) == [10, 20, 30]


def test_an_unjudged_save_is_a_target_with_a_warning_and_outlives_the_trash(tmp_path):
    run = copy("hf-1rank", tmp_path)
    for step in 20, 40:
        state = run / f"checkpoint-{step}/global_step{step}/mp_rank_00_model_states.pt"
        state.parent.mkdir()
        state.write_bytes(b"DeepSpeed's")
    assert "cannot judge" in cli("repair", run, "--to", 20, "--apply", "--stopped").stderr
    cli("empty-trash", run)
    assert [path.parent.name for path in in_trash(run, "model.safetensors")] == ["checkpoint-40"]


@pytest.mark.parametrize("name", ["tensorflow", "dcp-2rank"])
def test_the_only_whole_checkpoint_outlives_empty_trash_and_comes_back(name, tmp_path):
    tf = name == "tensorflow"
    run = write_series(tmp_path / "run", [30, 40]) if tf else copy(name, tmp_path)
    prune(run, "--trash")
    cut(run / (f"ckpt-40{SHARD}" if tf else "step-40/__0_0.distcp"))
    assert "no checkpoint that is known to be whole" in cli("empty-trash", run).stderr
    cli("undo", run, "--apply")
    assert cli_json("latest", run)["step"] == 30


@pytest.mark.parametrize("name", ["tensorflow", "dcp-2rank", "hf-1rank", "verl-ppo"])
def test_the_trash_comes_back_when_nothing_else_is_left(name, tmp_path):
    run = write_series(tmp_path / "run", [30, 40]) if name == "tensorflow" else copy(name, tmp_path)
    prune(run, "--trash")
    remove(run, "[!.]*")
    cli("empty-trash", run, code=None)
    cli("undo", run, "--apply")
    assert cli_json("ls", run)["runs"] and tree(run) and not in_trash(run)


def test_the_trash_stays_if_verify_found_the_rest_corrupt(tmp_path):
    run = write_series(tmp_path, [30, 40])
    prune(run, "--trash")
    shard = run / f"ckpt-40{SHARD}"
    shard.write_bytes(bytes(shard.stat().st_size))
    cli("verify", run, code=1)
    assert cli_json("empty-trash", run)["files"] == 0


@pytest.mark.parametrize(
    "target",
    [
        "checkpoint-40",
        "checkpoint-40/model.safetensors",
        ".ckptctl/trash/00000001-repair/checkpoint-40",
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_a_links_target_outlives_empty_trash(target, inside, tmp_path):
    run = copy("hf-1rank", tmp_path / "runs")
    cli("repair", run, "--to", 30, "--apply")
    link = (run if inside else run.parent) / "production"
    link.symlink_to(run / target)
    args = ["empty-trash", run] if inside else ["empty-trash", run.parent, "--all-runs"]
    # In a folder of runs, a link that dangles is also an error.
    assert "stays: the target of the symbolic link" in cli(*args, code=None).stderr
    assert in_trash(run, "model.safetensors")
    link.unlink()
    cli(*args)
    assert not in_trash(run)


def test_a_repair_says_that_it_moves_a_links_target(tmp_path):
    run = copy("hf-1rank", tmp_path / "runs")
    (run.parent / "production").symlink_to(run / "checkpoint-40")
    assert "production" in cli("repair", run.parent, "--to", 30).stderr


def test_a_nested_runs_records_outlive_empty_trash(tmp_path):
    run = copy("hf-1rank", tmp_path)
    cli("pin", write_series(run / "checkpoint-40/finetune", [1]), 1)
    cli("repair", run, "--to", 30, "--apply")
    cli("empty-trash", run)
    assert in_trash(run, "pins/1.json") and not in_trash(run, "model.safetensors")


@pytest.mark.parametrize("in_policy", [False, True])
def test_what_is_excluded_is_not_pruned(tmp_path, in_policy):
    runs = [write_series(tmp_path / "runs" / name, [1, 2, 3]) for name in ("a", "old")]
    (tmp_path / "p.toml").write_text('exclude = ["old", "ckpt-1"]')
    given = (
        ["--policy", tmp_path / "p.toml"] if in_policy else ["--exclude=old", "--exclude=ckpt-1"]
    )
    assert len(cli_json("prune", tmp_path / "runs", "--keep-last", 1, *given)["runs"]) == 1
    for paths in ([tmp_path / "runs"], runs):  # as a shell would expand runs/*
        cli("prune", *paths, "--keep-last", 1, "--apply", *given)
        assert [steps_on_disk(run) for run in runs] == [[1, 3], [1, 2, 3]]


def test_what_is_excluded_stays_in_the_trash(tmp_path):
    runs = [write_series(tmp_path / "runs" / n, [s, 9]) for s, n in enumerate(("a", "b", "c"))]
    prune(tmp_path / "runs", "--trash")
    cli("empty-trash", tmp_path / "runs", "--all-runs", "--exclude=a", "--exclude=ckpt-1")
    assert [bool(in_trash(run)) for run in runs] == [True, True, False]


@pytest.mark.parametrize(
    "content", ["exclude = 3", "exclude = ['']", "[[override]]\nruns = 'a'\nexclude = ['b']"]
)
def test_a_bad_exclude_is_refused(tmp_path, content):
    (tmp_path / "p.toml").write_text(f"keep-last = 1\n{content}")
    run = write_series(tmp_path / "run", [1, 2])
    said = cli("prune", run, "--policy", tmp_path / "p.toml", code=2).stderr
    assert "p.toml" in said and "exclude" in said
