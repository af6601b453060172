"""Exit 3 needs proof, and no save is passed over in silence."""

import os
import shutil
import struct

import pytest

import ckptctl
from ckptctl.errors import StorageError
from ckptctl.storage.local import LocalStorage
from tests.jobs import START, Job, codes, findings, latest, write_bundle, write_series, write_state
from tests.support import FIXTURES, cli, cli_json, tree

HF = FIXTURES / "torch-runs/hf-1rank"
TORCH = (HF / "checkpoint-10/optimizer.pt").read_bytes()
LARGE = bytes(2 << 20)


def put(path, content=TORCH, time=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if time:
        os.utime(path, (time, time))
    return path


def unread(result, top):
    return [os.path.relpath(item["path"], top) for item in result["unread"]]


@pytest.fixture
def hf(tmp_path):
    run = shutil.copytree(HF, tmp_path / "hf")
    for path in run.rglob("*"):
        os.utime(path, (START, START))
    return run


@pytest.fixture
def close(monkeypatch):
    """Root reads everything, so the refusal is made where the system would give it."""
    closed = set()

    def guard(real):
        def guarded(path, *args, **kwargs):
            if isinstance(path, str) and path in closed:
                raise PermissionError(13, "Permission denied")
            return real(path, *args, **kwargs)

        return guarded

    for name in ("scandir", "open"):
        monkeypatch.setattr(os, name, guard(getattr(os, name)))
    return lambda path: closed.add(str(path))


SAVES = {
    "checkpoint.pth.tar": b"x",
    "agent_5000_steps.zip": b"x",
    "epoch_3/saved_model.pb": b"x",
    "seed_5/_CHECKPOINT_METADATA": b"{}",
    "checkpoint-500/projector.bin": TORCH,
    "a/b/c/state": b"\x80\x04\x95",
    "net": b"\x89HDF\r\n\x1a\n",
    "w.bin": struct.pack("<Q", 60) + b'{"w":',
    "trial/checkpoint": TORCH,
    "blob": LARGE,
    "wandb/run-1/files/last.ckpt": b"x",
    "train.log.pt": b"x",
    "wandb/run-1/files/pytorch_model.bin": b"x",
    "mlruns/0/a/artifacts/net": TORCH,
    **dict.fromkeys(["model.pt.e10", "model.out.100", "bpe-big.model", "opt.bin"], TORCH),
    **dict.fromkeys(["opt.pkl", "run.tar"], LARGE),
    **dict.fromkeys(["last.pkl.gz", "net-0010.params", "a.tar", "policy.onnx"], b"\x12\x01\0"),
    "xgb_checkpoint_100.json": b"1" * len(LARGE),
    "model.json": b'{"learner":{',
    "model_5.txt": b"tree\nversion=v4",
    "w.eqx": b"\x93NUMPY",
    "a.zip": b"PK\x03\x04" + bytes(26) + b"best.pt",
    ".snapshots/ckpt_1.pt": b"x",
    "seed_5/default/manifest.ocdbt": b"x",
    "seed_5/default/_METADATA": b"{}",
    "trainer_state.json": b"{}",
    "latest": b"global_step10",
    ".ckptctl/trash/1/ckpt-5.data-00000-of-00001": b"x",
}


@pytest.mark.parametrize("name", SAVES)
def test_what_may_be_a_save_forbids_a_fresh_start(tmp_path, name):
    path = put(tmp_path / name, SAVES[name])
    for command in ("latest", "audit", "ls", "repair"):
        result = cli_json(command, tmp_path, code=4)
        assert result["unread"] == [{"path": str(path), "bytes": len(SAVES[name])}]
        assert name in result["error"]
    cli("prune", tmp_path, "--keep-last", 1, code=4)
    cli("latest", tmp_path, "--exclude", path.name, code=3)


def test_all_the_bytes_of_an_orbax_save_count(tmp_path):
    names = ["seed_5/_CHECKPOINT_METADATA", "seed_5/default/d/9f3a"]
    for name in names:
        put(tmp_path / name, b"x")
    assert unread(cli_json("audit", tmp_path, code=4), tmp_path) == names


def test_what_a_job_writes_before_its_first_save_allows_one(tmp_path):
    large = """train.log train.log.1 slurm-1.out job.o123 config.yaml model.py metrics.jsonl
        tb/events.out.tfevents.1.host.0 samples/step_0.png tokenizer.json tokenizer.model
        wandb/run-1/run-1.wandb wandb/run-1/files/table mlruns/0/blob data/train.parquet
        .venv/lib/site-packages/a.pth ckpt-1.data-00000-of-00001.tempstate12"""
    for name in large.split():
        put(tmp_path / name, LARGE)
    put(tmp_path / "training_args.bin")
    put(tmp_path / "hostfile", b"node1 slots=8")
    for name in ("dataset", "notes.txt", "wandb/latest-run"):
        (tmp_path / name).symlink_to(tmp_path.parent / "absent" / "x")
    assert cli_json("latest", tmp_path, code=3)["unread"] == []
    cli("audit", tmp_path, code=3)


def test_each_path_with_unread_saves_is_named(tmp_path):
    a, b = write_series(tmp_path / "a", [1, 2]), tmp_path / "b"
    put(b / "last.ckpt")
    assert f"Not read in {b}: last.ckpt" in cli("audit", a, b).stdout
    assert f"Not read in {b}: last.ckpt" in cli("verify", a, b).stdout
    assert unread(cli_json("audit", a, b), tmp_path) == ["b/last.ckpt"]
    assert unread(cli_json("ls", tmp_path), tmp_path) == ["b/last.ckpt"]
    cli("audit", a, b, "--fail-on", "warning", code=1)
    for command in (["ls"], ["drift"], ["index"], ["prune", "--keep-last", 1]):
        assert f"Not read in {b}" in cli(*command, a, b).stderr
    assert str(b) in cli("audit", a, b, "--format", "prometheus").stderr
    (tmp_path / "c").mkdir()
    assert str(b) in cli("prune", tmp_path / "c", b, "--keep-last", 1, code=4).stderr
    assert "last.ckpt" in cli("latest", tmp_path).stderr


def test_unread_saves_inside_a_run_are_reported_once_and_never_deleted(tmp_path):
    Job(tmp_path).train(1500)
    names = ["ema.pt", "export/1/saved_model.pb", "iter_rank_01/buffer.pt"]
    for name in [*names, "inner/other.pt"]:
        put(tmp_path / name)
    write_bundle(tmp_path / "export/1/variables/variables")
    write_series(tmp_path / "inner", [1])
    (tmp_path / "alias.pt").symlink_to("ema.pt")
    result = cli_json("audit", tmp_path)
    assert unread(result, tmp_path) == ["ema.pt", "inner/other.pt", "iter_rank_01/buffer.pt"]
    outer, inner = ([f["message"] for f in run["findings"]] for run in result["runs"])
    assert ("2 files" in outer[0], "other.pt" in inner[0]) == (True, True)
    assert "Not read" in cli("ls", tmp_path).stderr
    cli("prune", tmp_path, "--keep-last", 1, "--include-unlisted", "--leftovers", "--apply")
    assert set(names) <= tree(tmp_path).keys()
    left = cli_json("audit", tmp_path, "--exclude", "*.pt", "--exclude", "export/*")
    assert left["unread"] == []


def test_the_saves_of_a_run_are_not_unread(hf):
    write_series(hf, [1, 2])
    assert cli_json("audit", hf)["unread"] == []
    assert cli_json("audit", FIXTURES / "tf-runs", code=None)["unread"] == []


def test_the_shards_of_a_v1_save_are_not_unread(tmp_path):
    for n in range(2):
        put(tmp_path / f"model.ckpt-1-0000{n}-of-00002", b"x")
    write_state(tmp_path, ["model.ckpt-1-?????-of-00002"])
    assert cli_json("audit", tmp_path)["unread"] == []


def test_latest_speaks_only_of_what_may_be_newer(hf):
    put(hf / "init.pt", time=START - 100)
    assert cli("latest", hf).stderr == ""
    assert codes(hf).count("unread") == 1
    put(hf / "step_50/projector.bin", time=START - 100)
    put(hf / "final/model.safetensors", time=START + 100)
    result = cli_json("latest", hf)
    assert result["step"] == 40
    assert unread(result, hf) == ["final/model.safetensors", "step_50/projector.bin"]
    for command in ("latest", "repair"):
        assert "perhaps newer than step 40" in cli(command, hf).stderr


def test_the_shortcut_of_latest_sees_them_too(tmp_path):
    Job(tmp_path).train(1000)
    put(tmp_path / "torch/last.pt")
    assert [item.path for item in ckptctl.latest(tmp_path).unread] == [f"{tmp_path}/torch/last.pt"]


def test_a_dangling_link_is_no_proof(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    for name in ("checkpoints", "exp7"):
        (run / name).symlink_to(tmp_path / "scratch/x")
        for command in ("latest", "repair", "audit"):
            assert "scratch/x" in cli(command, run, code=5).stderr
        cli("latest", run, "--exclude", name, code=3)
        (run / name).unlink()
    (run / "last.ckpt").symlink_to("epoch=3.ckpt")
    cli("latest", run, code=4)


def test_a_dangling_save_stops_a_resume_if_it_could_be_newer(hf, tmp_path):
    (hf / "best_model").symlink_to("checkpoint-5")
    (hf / "checkpoint-last").symlink_to(tmp_path / "old/checkpoint-40")
    assert cli("latest", hf).stderr == ""
    (hf / "checkpoint-7").symlink_to(tmp_path / "scratch/checkpoint-7")
    assert "checkpoint-7" in cli("latest", hf).stderr
    assert ("unreachable", "error") in [(f["code"], f["severity"]) for f in findings(hf)]
    (hf / "checkpoint-50").symlink_to(tmp_path / "scratch/checkpoint-50")
    for command in (["latest"], ["repair"], ["prune", "--keep-last", 1]):
        assert "checkpoint-50" in cli(*command, hf, code=5).stderr


def test_a_dangling_rank_is_not_a_smaller_job(tmp_path):
    run = Job(tmp_path / "run").train(1000).root
    (run / "iter_rank_02").symlink_to(tmp_path / "node2/iter_rank_02")
    cli("latest", run, code=5)


def test_a_closed_path_stops_only_what_it_could_change(tmp_path, close):
    run = tmp_path / "run"
    for name in ("dataset", "private", "checkpoints"):
        (run / name).mkdir(parents=True)
    close(run / "dataset")
    close(put(run / "notes.txt", b"x"))
    cli("latest", run, code=3)
    close(run / "private")
    cli("latest", run, code=5)
    write_series(run, [1, 2])
    assert "private" in cli("latest", run).stderr
    cli("prune", run, "--keep-last", 1, "--exclude", "private")
    close(run / "checkpoints")
    cli("latest", run, code=5)


def test_a_file_that_cannot_be_opened_is_no_proof(tmp_path, close):
    close(put(tmp_path / "state", b"x"))
    cli("latest", tmp_path, code=4)


def test_a_failing_store_is_never_harmless(tmp_path, monkeypatch):
    (tmp_path / "dataset").mkdir()
    real = LocalStorage.list

    def failing(self, path, prefix=""):
        if path.endswith("dataset"):
            raise StorageError(f"Cannot list {path}: Input/output error.")
        return real(self, path, prefix)

    monkeypatch.setattr(LocalStorage, "list", failing)
    cli("latest", tmp_path, code=5)


def test_a_dataset_in_a_run_does_not_slow_a_resume(tmp_path, monkeypatch):
    write_series(tmp_path, [1])
    for n in range(150):
        (tmp_path / f"evals/{n}").mkdir(parents=True)
    (tmp_path / "data").mkdir()
    listed, real = [], LocalStorage.list
    monkeypatch.setattr(LocalStorage, "list", lambda s, p, **k: listed.append(p) or real(s, p, **k))
    os.utime(tmp_path / "data", (START - 100, START - 100))
    assert latest(tmp_path) == 1
    assert len(listed) < 110 and f"{tmp_path}/data" not in listed


def test_text_and_programs_are_no_saves_whatever_their_names(tmp_path):
    small = """model.py~ model.yaml.bak model.proto train_model logs/epoch_1 job.params latest
        metadata.json model_config.json mlruns/0/a/params/model"""
    large = "logs/rank0 train.INFO log.jsonl.1 bpe.codes eval_step_5.json logs/epoch_2"
    for names, times in ((small, 1), (large, 200_000)):
        for name in names.split():
            put(tmp_path / name, "\x1b[1mloss █\r\n".encode() * times)
    binary = ".model.py.swp a.xplane.pb a.tfrecord-00000-of-00010 mlflow.db venv/bin/python"
    for name in binary.split():
        put(tmp_path / name, LARGE)
    put(tmp_path / "core.123", b"\x7fELF" + LARGE)
    put(tmp_path / "code.tar", bytes(600))
    put(tmp_path / "opt.pkl", b"\x80\x04")
    cli("latest", tmp_path, code=3)


def test_a_pointer_beside_an_emptied_save_forbids_a_fresh_start(tmp_path):
    (tmp_path / "iter_0000010").mkdir()
    put(tmp_path / "latest_checkpointed_iteration.txt", b"10")
    cli("latest", tmp_path, code=4)


@pytest.mark.parametrize(
    ("name", "target", "code"),
    [
        ("data", "checkpoints", 5),
        ("cache", "outputs", 5),
        ("sft_clean_data", "exp", 5),
        ("run1", "data", 5),
        ("llama", "llama/data", 5),
        ("base_model", "llama", 5),
        ("outputs", "x", 5),
        ("logs", "x", 3),
        ("train_data", "c4", 3),
        ("imagenet", "data", 3),
    ],
)
def test_a_link_that_is_not_named_like_saves_stops_no_resume(hf, tmp_path, name, target, code):
    (empty := tmp_path / "empty").mkdir()
    for top in (empty, hf):
        (top / name).symlink_to(tmp_path / "gone" / target)
    cli("latest", empty, code=code)
    assert (name in cli("latest", hf).stderr) == (code == 5)


def test_the_shallowest_check_sees_a_dangling_save(hf, tmp_path):
    (hf / "checkpoint-50").symlink_to(tmp_path / "gone/checkpoint-50")
    cli("latest", hf, "--check", "state", code=5)
    run = write_series(tmp_path / "tf", [1])
    (run / "ckpt-1.index").unlink()
    (run / "ckpt-1.index").symlink_to(tmp_path / "gone/x")
    assert latest(run, "--check", "state") == 1


def test_the_final_model_of_a_trainer_is_information(hf):
    for name in ("model.safetensors", "config.json", "training_args.bin", "trainer_state.json"):
        shutil.copyfile(hf / "checkpoint-40" / name, hf / name)
    assert "final-model" in cli("audit", hf, "--fail-on", "warning").stdout
    assert cli("latest", hf).stderr == ""
    for save in hf.glob("checkpoint-*"):
        shutil.rmtree(save)
    cli("latest", hf, code=4)
    (hf / "checkpoint-10").mkdir()
    said = cli("latest", hf, code=4).stderr
    assert "model.safetensors" in said and "listed" not in said


def test_latest_lists_only_the_ranks_that_changed_after_their_save(tmp_path, monkeypatch):
    Job(tmp_path).train(1000)
    for state in tmp_path.glob("*/checkpoint"):
        for path in (state, state.parent):
            os.utime(path, (START, START))
    new = put(tmp_path / "iter_rank_01/ckpt-7000.pt")
    listed, real = [], LocalStorage.list

    def spy(self, path, prefix=""):
        listed.append((path, prefix))
        return real(self, path, prefix)

    monkeypatch.setattr(LocalStorage, "list", spy)
    assert [item.path for item in ckptctl.latest(tmp_path).unread] == [str(new)]
    assert (f"{tmp_path}/iter_rank_00", "") not in listed


def test_a_quick_search_looks_first_where_saves_may_be_and_says_what_it_left(hf):
    for n in range(120):
        (hf / f"eval_step_{n}").mkdir()
    names = ["eval_step_119/a.pt", "new/ckpt/last.ckpt", "new_data/last.ckpt"]
    for name in names:
        put(hf / name)
    assert unread(cli_json("latest", hf), hf) == names
    assert "23 of the run's directories went unsearched" in cli("latest", hf).stderr


def test_a_run_inside_a_run_is_called_one(hf):
    shutil.copytree(HF, hf / "sft", copy_function=shutil.copyfile)
    said = cli("latest", hf).stderr
    assert f"inside this one: {hf}/sft" in said and "Not read" not in said
    (hf / "sft").rename(hf / "checkpoint-40/sft")
    assert "checkpoint-40/sft/checkpoint-10/optimizer.pt" in unread(cli_json("audit", hf), hf)
    assert cli_json("audit", hf, "--exclude", "sft")["unread"] == []


def test_a_save_that_is_named_is_not_taken_for_a_state_file(tmp_path):
    for command in ("latest", "audit"):
        assert "holds no run" in cli(command, put(tmp_path / "last.ckpt"), code=4).stderr


def test_the_directories_of_unread_saves_are_named(tmp_path):
    for name, size in (("a/1.pt", 1), ("b/x/1.pt", 2), ("b/2.pt", 3)):
        put(tmp_path / "runs" / name, bytes(size))
    assert "in runs/b (5 B)" in cli_json("audit", tmp_path, code=4)["error"]


@pytest.mark.parametrize("name", ["private", "my_model", "step_5"])
def test_what_a_prune_leaves_of_a_save_stops_nothing(hf, tmp_path, close, name):
    (hf / "checkpoint-10" / name).mkdir()
    (hf / "checkpoint-10/weights").symlink_to(tmp_path / "gone")
    close(hf / "checkpoint-10" / name)
    for path in (hf, hf, tmp_path):
        cli("prune", path, "--keep-last", 1, "--apply")
    assert not (hf / "checkpoint-10/optimizer.pt").exists()
    assert "unreachable" not in codes(hf)
    (hf / name).mkdir()
    close(hf / name)
    cli("audit", tmp_path, code=5)
