"""Runs that real jobs and real TensorFlow wrote."""

import json
import shutil

import pytest

from tests.jobs import codes, findings, latest
from tests.support import FIXTURES, cli, cli_json, copy_run, shared

RANK_02 = FIXTURES / "rank-02/checkpoint"
RUNS = FIXTURES / "tf-runs"
RESUMES = {
    "electra-4rank": "ckpt-6000",
    "rollback": "ckpt-3000",
    "electra-two-phase": "ckpt-p2-1000",
    "v1-saver": "model.ckpt-2500",
    "preserved": "ckpt-12000",
    "multi-shard": "ckpt-1500",
    "unicode-name": "modèle 模型🙂-1500",
}


def test_the_51_hour_job():
    (run,) = cli_json("drift", RANK_02)["runs"]
    assert (run["step_interval"], round(run["seconds_per_step"], 3)) == (500, 1.136)
    assert (run["off_cadence"], run["gaps"], run["drift"]) == ([252450], [], [])
    stalls = [(s["after"], s["before"], round(s["excess_seconds"])) for s in run["stalls"]]
    assert stalls == [(189500, 190000, 80418), (252450, 252500, 184), (273500, 274000, 2165)]
    assert "23.0 h of 51.4 h" in cli("drift", RANK_02).stdout
    assert "1,471.4 GPU-hours" in cli("drift", RANK_02, "--gpus", 64).stdout

    (run,) = cli_json("ls", RANK_02)["runs"]
    steps = [checkpoint["step"] for checkpoint in run["checkpoints"]]
    assert (run["ranks"], len(steps), steps[0], steps[-1]) == ([2], 182, 184000, 274000)
    assert codes(RANK_02) == ["no-data", "off-cadence", "stall", "stall", "stall"]
    assert cli("latest", RANK_02, code=4).stdout == ""
    assert cli("latest", RANK_02, "--check", "state", "--step").stdout == "274000\n"


@pytest.mark.parametrize("name", RESUMES)
def test_resume_points(name):
    assert cli("latest", RUNS / name).stdout.endswith(f"/{RESUMES[name]}\n")
    (run,) = cli_json("audit", RUNS / name, code=None)["runs"]
    assert run["latest"]["path"].endswith(f"/{RESUMES[name]}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("electra-4rank", ["off-cadence", "stall"]),
        ("rollback", ["rollback"]),
        ("electra-two-phase", ["phase"]),
        ("v1-saver", ["moved", "unsafe-resume"]),
        ("preserved", ["unlisted"]),
        ("multi-shard", []),
        ("unicode-name", []),
    ],
)
def test_findings(name, expected):
    assert codes(RUNS / name) == expected


def test_a_rollback_names_the_newest_whole_abandoned_checkpoint(tmp_path):
    run = copy_run("rollback", tmp_path)
    assert findings(run)[0]["hint"].endswith("--to 4000")
    (run / "iter_ckpt_rank_01/iter_ckpt_rank_01-4000.index").unlink()
    assert findings(run)[-1]["hint"].endswith("--to 3500")


@pytest.mark.parametrize("name", RESUMES)
@pytest.mark.parametrize("harm", ["remove", "empty", "cut"])
def test_any_harmed_file_of_the_newest_checkpoint_means_the_one_before(name, harm, tmp_path):
    run = copy_run(name, tmp_path)
    best = cli_json("latest", run)
    prefixes = {best["path"], *best["ranks"].values()}
    files = [p for p in run.rglob("*") if str(p).rpartition(".")[0] in prefixes]
    assert len(files) >= 2 * len(prefixes)
    for file in files:
        content = file.read_bytes()
        file.unlink()
        if harm != "remove":
            file.write_bytes(content[:-1] if harm == "cut" else b"")
        result = cli("latest", run, "--step")
        if file.suffix == ".meta":
            assert int(result.stdout) == best["step"]
        else:
            assert int(result.stdout) == best["step"] - 500
            assert file.name.rpartition(".")[0] in result.stderr
            assert {"broken-save", "unsafe-resume"} <= set(codes(run))
        file.write_bytes(content)


@pytest.mark.parametrize("name", ["rollback", "electra-4rank", "electra-two-phase"])
@pytest.mark.parametrize("lost", ["checkpoint", "iter_ckpt_rank_01/checkpoint"])
def test_a_lost_state_file_changes_no_answer(name, lost, tmp_path):
    run = copy_run(name, tmp_path)
    (run / lost).unlink()
    assert cli("latest", run).stdout.endswith(f"/{RESUMES[name]}\n")
    assert {"no-state", "unsafe-resume"} <= set(codes(run))


@pytest.mark.parametrize(
    ("change", "rejected"),
    [
        (lambda text: text.replace("\n", "\r\n").encode(), False),
        (lambda text: ("# mine\n" + text.replace('"', "'")).encode(), False),
        (lambda text: text.encode("utf-8-sig"), True),
        (lambda text: text.encode("utf-16"), True),
        (lambda text: (text + "\nowner: 3\n").encode(), True),
    ],
)
def test_a_state_file_as_people_save_it(change, rejected, tmp_path):
    file = tmp_path / "saved as.txt"
    file.write_bytes(change(RANK_02.read_text()))
    ours, theirs = (cli_json("drift", path)["runs"][0] for path in (RANK_02, file))
    assert {**ours, "path": ""} == {**theirs, "path": ""}
    assert ("bad-state" in codes(file, "--check", "state")) == rejected
    assert latest(file, "--check", "state") == 274000


def test_public_state_files():
    folders = sorted(shared("public/states").iterdir())
    assert len(folders) > 40
    for folder in folders:
        expected = json.loads((folder / "expected.json").read_text())
        if "error" in expected:
            assert codes(folder) == ["bad-state"]
            assert "checkpoint" in cli("latest", folder, code=4).stderr
            cli("ls", folder, code=2)
            continue
        (run,) = cli_json("ls", folder, "--check", "state")["runs"]
        steps = {c["saves"][0]["entry"]: c["step"] for c in run["checkpoints"]}
        paths = expected["all_model_checkpoint_paths"]
        assert [entry for entry in steps if entry in paths] == paths, folder.name
        spare = {"040": None, "047": 1}.get(folder.name[:3], -1)
        for entry, step in zip(paths, expected["steps"], strict=True):
            assert steps[entry] in (step, spare), folder.name
        assert latest(folder, "--check", "state") in (expected["head_step"], spare), folder.name


def test_public_bundles(tmp_path):
    for folder in shared("public/bundles").iterdir():
        whole = json.loads((folder / "expected.json").read_text())["unreadable_tensors"] == 0
        copy = shutil.copytree(folder, tmp_path / folder.name, copy_function=shutil.copyfile)
        cli("audit", copy, code=0 if whole else 1)
        cli("verify", copy, code=0 if whole else 1)
        cli("latest", copy, code=0 if whole else 4)
