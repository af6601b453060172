import os

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage.local import LocalStorage
from tests.jobs import Job, codes, latest, write_bundle, write_series, write_state
from tests.support import cli, cli_json


def runs(path, *args):
    found = cli_json("audit", path, *args, code=None)["runs"]
    return {os.path.relpath(run["path"], path): run["ranks"] for run in found}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["rank_00", "rank_01"], {".": [0, 1]}),
        (["Rank-1", "Rank-2"], {".": [1, 2]}),
        (["worker_0", "worker_1"], {".": [0, 1]}),
        (["TASK_0", "TASK_2"], {".": [0, 2]}),
        (["rank3"], {"rank3": [3]}),
        (["trial_1", "trial_2"], {"trial_1": [], "trial_2": []}),
        (["lora_rank_8", "lora_rank_16"], {"lora_rank_8": [8], "lora_rank_16": [16]}),
        (["chief", "workertemp_1"], {"chief": []}),
    ],
)
def test_which_directories_are_ranks(tmp_path, names, expected):
    for name in names:
        write_series(tmp_path / name, [1, 2])
    assert runs(tmp_path) == expected


def test_patterns_override_names(tmp_path):
    for node in range(2):
        write_series(tmp_path / f"node{node}", [1, 2], name="at7_v")
    assert runs(tmp_path, "--rank-pattern", r"node(\d+)") == {".": [0, 1]}
    assert latest(tmp_path / "node0", "--step-pattern", r"at(\d+)") == 7
    assert "regular expression" in cli("audit", tmp_path, "--rank-pattern", "(", code=2).stderr


def test_ranks_that_share_a_directory(tmp_path):
    for rank, steps in ((0, [1, 2, 3]), (1, [1, 2])):
        write_series(tmp_path, steps, name=f"ckpt_rank{rank}")
    result = cli_json("latest", tmp_path)
    assert result["ranks"] == {str(r): f"{tmp_path}/ckpt_rank{r}-2" for r in (0, 1)}
    cli("prune", tmp_path, "--keep-last", 1, "--apply")
    assert sorted(p.stem for p in tmp_path.glob("*.index")) == [
        "ckpt_rank0-2",
        "ckpt_rank0-3",
        "ckpt_rank1-2",
    ]


@pytest.mark.parametrize("part", ["iter_rank_01", "iter_rank_01/checkpoint", "../alias"])
def test_one_rank_of_a_larger_run(tmp_path, part):
    run = Job(tmp_path / "run").train(1000).root
    (tmp_path / "alias").symlink_to(run / "iter_rank_01")
    path = os.path.normpath(run / part)
    assert codes(path) == ["part-of-run"]
    assert str(run) in cli("ls", path).stderr
    for command in (["latest"], ["prune", "--keep-last", 1], ["repair"]):
        assert f"the run {run}." in cli(*command, path, code=2).stderr


def test_a_folder_must_hold_one_run_for_latest(tmp_path):
    write_series(tmp_path / "a/checkpoints", [1])
    assert latest(tmp_path) == 1
    write_series(tmp_path / "b", [2])
    assert f"{tmp_path}/b" in cli("latest", tmp_path, code=2).stderr


def test_a_saved_model_is_no_run(tmp_path):
    write_series(tmp_path / "checkpoints", [1])
    write_bundle(tmp_path / "export/variables/variables")
    (tmp_path / "export/saved_model.pb").touch()
    (tmp_path / "vectors.index").touch()
    assert runs(tmp_path) == {"checkpoints": []}


def test_nothing_saved_is_not_nothing_usable(tmp_path):
    cli("latest", tmp_path / "typo", code=2)
    cli("latest", "", code=2)
    (tmp_path / "train.log").touch()
    (tmp_path / "ckpt-1_temp").mkdir()
    (tmp_path / "ckpt-1_temp/part-00000-of-00001.index").touch()
    assert cli_json("latest", tmp_path, code=3)["step"] is None
    assert cli_json("audit", tmp_path, code=3)["runs"] == []
    (tmp_path / "model.onnx").touch()
    assert "another format" in cli("latest", tmp_path, code=4).stderr


def test_a_huge_state_file_and_link_loops_hide_no_run(tmp_path):
    write_series(tmp_path / "good", [1])
    (tmp_path / "huge").mkdir()
    with open(tmp_path / "huge/checkpoint", "wb") as file:
        file.truncate(1 << 33)
    (tmp_path / "good/up").symlink_to(tmp_path)
    (tmp_path / "root").symlink_to(tmp_path.parent)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "alias").symlink_to(tmp_path / "good")
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/checkpoint")
    assert runs(tmp_path) == {"good": [], "huge": []}
    for command in ("audit", "latest", "repair"):
        assert "64 MiB" in cli(command, tmp_path / "huge", code=2).stderr


def test_a_failed_listing_is_an_error_and_hides_no_other_run(tmp_path, monkeypatch):
    Job(tmp_path / "a").train(1000).save(1500, only=[0])
    write_series(tmp_path / "b", [1])
    real = LocalStorage.list

    def denied(self, path, prefix=""):
        if path.endswith("iter_rank_01"):
            raise StorageError(f"Cannot list {path}: Permission denied.")
        return real(self, path, prefix)

    monkeypatch.setattr(LocalStorage, "list", denied)
    assert cli("latest", tmp_path / "a", code=5).stdout == ""
    result = cli_json("audit", tmp_path, code=5)
    assert [run["path"] for run in result["runs"]] == [f"{tmp_path}/b"]
    assert "Permission denied" in result["failures"][0]["message"]


def test_a_sweep_during_a_scan_means_a_second_look(tmp_path, monkeypatch):
    job = Job(tmp_path, keep=2).train(1000)
    real = LocalStorage.read

    def racing(self, path, *span):
        if path.endswith(".index") and job.step == 1000:
            job.train(2000)
        return real(self, path, *span)

    monkeypatch.setattr(LocalStorage, "read", racing)
    (run,) = cli_json("audit", tmp_path)["runs"]
    assert (run["latest"]["step"], run["findings"]) == (2000, [])


def test_leftovers(tmp_path):
    write_series(tmp_path, [1, 2])
    (tmp_path / f"checkpoint.tmp{'a' * 32}").touch()
    (tmp_path / "ckpt-3_temp").mkdir()
    (tmp_path / "ckpt-3_temp/part-00000-of-00001.index.tempstate123").touch()
    assert codes(tmp_path) == ["leftover"]


@pytest.mark.parametrize(
    "entry", ["a\\000b/c-1", "/", "//x//", "s3://b/c-1", "../../../../../..", "x" * 5000]
)
def test_odd_entries_give_an_answer(tmp_path, entry):
    write_series(tmp_path, [2])
    write_state(tmp_path, ["ENTRY", "ckpt-2"])
    state = tmp_path / "checkpoint"
    state.write_text(state.read_text().replace("ENTRY", entry))
    assert latest(tmp_path) == 2
    cli("audit", tmp_path)


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("old", {"new"}),
        ("old/", {"new"}),
        ("old/*", {"new"}),
        ("./old", {"new"}),
        ("{top}/old", {"new"}),
        ("runs/old", {"new"}),
        ("*/a", {"new", "old/b"}),
        ("[ab]", {"new"}),
        ("runs", {"new", "old/a", "old/b"}),
    ],
)
def test_exclude(tmp_path, monkeypatch, pattern, left):
    monkeypatch.chdir(tmp_path)
    top = tmp_path / "runs"
    for name in ("new", "old/a", "old/b"):
        write_series(top / name, [1])
    assert runs(top, "--exclude", pattern.format(top=top)).keys() == left


def test_exclude_hides_no_rank_from_its_run(tmp_path):
    Job(tmp_path).train(1000).save(1500, only=[0, 1])
    assert latest(tmp_path, "--exclude", "iter_rank_01") == 1000
