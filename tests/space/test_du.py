"""`du`: each byte once, and savings that their commands bear out."""

import csv
import io
import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ckptctl
from ckptctl.api import du as du_module
from ckptctl.errors import InputError
from ckptctl.storage import sizes
from tests.report import runs
from tests.support import FIXTURES, cli, cli_json, copy_run

HF = FIXTURES / "torch-runs/hf-1rank"


def on_disk(*tops, records=True):
    """By `find`'s rules, with no help from ckptctl."""
    inodes = {}
    for top in map(Path, tops):
        for path in (top, *top.rglob("*")):
            ours = ".ckptctl" in path.parts and "trash" not in path.parts
            ours = ours or path.name == "checkpoint"  # a state file, which a prune rewrites
            if path.is_file() and not path.is_symlink() and (records or not ours):
                inodes[path.stat().st_ino] = path.stat().st_size
    return sum(inodes.values())


def age(top, days):
    for path in top.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def linked(source, target):
    return Path(shutil.copytree(source, target, copy_function=os.link))


def steps(run):
    return sorted(run.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))


@pytest.fixture
def share(tmp_path):
    top = tmp_path / "my share"
    age(shutil.copytree(HF, top / "hf"), 2)
    shutil.copytree(top / "hf", top / "hf-backup")
    age(shutil.copytree(FIXTURES / "accelerate-runs/auto", top / "team/old"), 200)
    tf = copy_run("rollback", top)
    (tf / "ckpt-9000.index.tempstate123").write_bytes(b"x" * 70)
    (tf / "foreign.pth").write_bytes(b"x" * 5000)
    ckptctl.prune(tf, ckptctl.Policy(keep_last=5), apply=True, trash=True, stopped=True)
    linked(tf, top / "snapshot")
    (top / "data/.git").mkdir(parents=True)
    (top / "data/.git/pack").write_bytes(b"x" * 300)
    (top / "data/link").symlink_to(top / "hf")
    (top / "data/notes.txt").symlink_to("gone.txt")
    os.mkfifo(top / "data/pipe")
    os.link(steps(top / "hf")[-1] / "model.safetensors", top / "a-best.txt")
    return top


def test_the_total_is_each_inode_once_however_it_is_split(share):
    result = cli_json("du", share)
    assert result["bytes"] == on_disk(share) == sum(result["kinds"].values())
    for rows in (result["runs"] + result["outside"], result["owners"], result["ages"]):
        assert sum(row["bytes"] for row in rows) == result["bytes"]
    kinds, by_name = result["kinds"], {Path(run["path"]).name: run for run in result["runs"]}
    assert (kinds["leftover"], kinds["unread"]) == (70, 5000)
    assert kinds["trash"] == on_disk(share / "rollback/checkpoints/.ckptctl/trash") > 0
    # The link named `a-best.txt` is met first, and the file is the save's all the same.
    assert by_name["hf"]["kinds"]["weights"] == on_disk(*share.glob("hf/*/model.safetensors"))
    assert by_name["hf"]["kinds"]["resume"] >= on_disk(*share.glob("hf/*/optimizer.pt"))
    assert by_name["snapshot"]["bytes"] == 0 < by_name["snapshot"]["shared_bytes"]
    assert by_name["old"]["idle_seconds"] == pytest.approx(200 * 86400, abs=600)
    assert [(row["path"], row["bytes"]) for row in result["outside"]] == [(f"{share}/data", 300)]
    assert result["linked_outside_bytes"] == 0


def test_odd_paths(share):
    save, state = steps(share / "hf")[-1], share / "rollback/checkpoints/checkpoint"
    (share / "empty").mkdir()
    for paths in (
        [share / "hf", share, share / "data/link", share],
        [share / "snapshot", share / "rollback"],
        [save],
        [save / "optimizer.pt"],
        [state],
        [share / "data/.git/pack"],
        [share / "empty"],
        [share / "rollback/checkpoints/.ckptctl"],
    ):
        assert cli_json("du", *paths)["bytes"] == on_disk(*paths), paths
        cli("du", *paths)
    assert cli_json("du", save)["kinds"]["weights"] == on_disk(save / "model.safetensors")
    assert cli_json("du", share / "data/link")["bytes"] == on_disk(share / "hf")
    assert "also has hard links elsewhere" in cli("du", share / "snapshot").stdout
    left = cli_json("du", share, "--exclude", "team", "--exclude", "pack")["bytes"]
    assert left == on_disk(share) - on_disk(share / "team") - 300
    assert "does not exist" in cli("du", share / "nothing", code=2).stderr


def test_a_closed_directory_is_said_and_its_run_is_not_called_idle(share, monkeypatch):
    (share / "team/old/private").mkdir()
    real = os.open

    def refuse(path, *args, **kwargs):
        if str(path).endswith("/private"):
            raise PermissionError(13, "Permission denied")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", refuse)
    shown = cli("du", share, code=5)
    assert shown.stdout.startswith("At least") and "old/private" in shown.stdout
    assert "Permission denied" in shown.stderr and "run.idle" not in shown.stdout
    selected = cli("ls", share, "--where", "run.idle>90d")
    assert "run.idle is not known" in selected.stderr and "selects none" in selected.stderr


def test_a_run_with_a_closed_save_is_counted_as_far_as_it_is_open(tmp_path, monkeypatch):
    run = shutil.copytree(HF, tmp_path / "run")
    closed, rest = str(steps(run)[0]), on_disk(run) - on_disk(steps(run)[0])
    for name in ("open", "scandir"):

        def refuse(path, *args, real=getattr(os, name), **kwargs):  # noqa: B008
            if path == closed:
                raise PermissionError(13, "Permission denied")
            return real(path, *args, **kwargs)

        monkeypatch.setattr(os, name, refuse)
    result = cli_json("du", run, code=5)
    assert (result["bytes"], [one["path"] for one in result["failures"]]) == (rest, [closed])


def test_a_store(tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(HF), f"{url}/hf", recursive=True)
    fsspec.filesystem("memory").pipe(f"{url}/notes.txt", b"12345")
    result = ckptctl.du(url)
    assert result.bytes == on_disk(HF) + 5 and result.runs[0].owner is None
    assert result.runs[0].kinds == ckptctl.du(HF).runs[0].kinds
    assert ckptctl.du(f"{url}/notes.txt").bytes == 5
    assert "tells no owner" in cli("du", url, "--by", "owner").stdout
    assert not ckptctl.du(url, where=["run.owner!=root"]).runs


@pytest.mark.parametrize(
    "kind", ["prune", "strip", "archive", "idle", "retire", "duplicate", "trash"]
)
def test_a_saving_s_command_frees_what_it_says(share, tmp_path, kind):
    options = ["--to", tmp_path / "cold"] if kind in ("archive", "retire") else []
    options += ["--keep-last", 2] if kind == "archive" else []
    [saving] = [s for s in cli_json("du", share, *options)["savings"] if s["kind"] == kind]
    before, words = on_disk(share, records=False), shlex.split(saving["command"])[1:]
    preview = cli_json(*words)
    assert on_disk(share, records=False) == before
    words = [word for word in words if word != "--dry-run"] + ["--apply"] * (kind != "trash")
    done = cli_json(*words)
    for result in (preview, done):
        said = result["bytes"] if kind == "trash" else sum(r["bytes"] for r in result["runs"])
        assert said == saving["bytes"] > 0
    assert before - on_disk(share, records=False) == saving["bytes"]


@pytest.mark.parametrize("command", ["prune", "strip", "archive"])
def test_no_command_claims_what_another_link_holds(tmp_path, command):
    run = shutil.copytree(HF, tmp_path / "runs/a")
    kept = linked(run, tmp_path / "elsewhere")
    linked(run, tmp_path / "runs/b")
    own = steps(run)[0] / "optimizer.pt"
    (kept / own.relative_to(run)).unlink()
    size = own.stat().st_size
    options = ["--keep-last", 1, "--stopped", *["--to", tmp_path / "cold"] * (command == "archive")]
    for apply in ([], ["--apply"]):
        result = cli_json(command, tmp_path / "runs", *options, *apply)["runs"]
        assert [one["bytes"] for one in result] == [0, size]
        assert "other hard links hold it" in " ".join(result[0]["notes"])
    assert sum(change["bytes"] for change in cli_json("log", tmp_path / "runs")["changes"]) == size


def test_nor_does_the_trash_or_the_report(tmp_path):
    run = shutil.copytree(HF, tmp_path / "run")
    linked(run, tmp_path / "elsewhere")
    cli("report", run, "-o", tmp_path / "page.html", "--keep-last", 1)
    assert "and free 0 B." in (tmp_path / "page.html").read_text()
    ckptctl.prune(run, ckptctl.Policy(keep_last=1), apply=True, trash=True)
    assert ckptctl.du(run).kinds["trash"] and not ckptctl.du(run).savings
    emptied = ckptctl.empty_trash(run)
    assert emptied.files and not emptied.bytes


def test_each_fate_follows_its_own_section(share, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('[strip]\nkeep-last = 1\n[archive]\nkeep-last = 2\nto = "cold"\n')
    found = {s.kind: s for s in ckptctl.du(share, policy).savings}
    assert "prune" not in found and "--to" not in found["archive"].command
    for fate in ("strip", "archive"):
        planned = cli_json(fate, share, "--policy", policy)["runs"]
        assert found[fate].bytes == sum(run["bytes"] for run in planned) > 0
    cli("report", share / "hf", "-o", tmp_path / "page.html", "--policy", policy)
    assert "Archive frees" in (tmp_path / "page.html").read_text()
    assert "once you set ARCHIVE" in cli("du", share / "hf", "--keep-last", 1).stdout
    assert "is inside" in cli("du", share, "--to", share / "cold", code=2).stderr


def test_a_saving_tells_of_what_its_command_will_refuse(share):
    (share / "rollback/checkpoints/checkpoint").unlink()
    (share / "rollback/checkpoints/checkpoint").write_text("nonsense {")
    (share / "checkpoints").symlink_to("/nowhere/checkpoints")
    saving = next(s for s in ckptctl.du(share).savings if s.kind == "prune")
    planned = cli_json(*shlex.split(saving.command)[1:], code=5)
    assert saving.refused == len(planned["failures"]) == 2


def test_a_run_with_the_same_names_and_sizes_is_no_copy(share):
    assert copies(share) == {"hf-backup": f"{share}/hf"}
    weights = steps(share / "hf-backup")[-1] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert not copies(share)


def copies(top):
    return {Path(r.path).name: r.duplicate_of for r in ckptctl.du(top).runs if r.duplicate_of}


def test_a_sweep_on_frozen_weights_has_no_copies(tmp_path):
    for name in "ab":
        save = tmp_path / name / "checkpoint-10"
        shutil.copytree(HF / save.name, save)
        (save / "model.safetensors").unlink()
        shards = [f"model-{n:05}-of-00013.safetensors" for n in range(1, 14)]
        for shard in shards:
            (save / shard).write_bytes(bytes(50_000))
        index = {"weight_map": {shard: shard for shard in shards}}
        (save / "model.safetensors.index.json").write_text(json.dumps(index))
    assert copies(tmp_path)
    with (save / "optimizer.pt").open("r+b") as file:
        file.seek(1000)
        file.write(b"other")
    assert not copies(tmp_path)


def test_no_run_is_a_copy_of_links_to_it(tmp_path):
    run = shutil.copytree(HF, tmp_path / "the-real-one")
    shutil.copytree(run, tmp_path / "a", copy_function=os.symlink)
    assert not copies(tmp_path)


def test_nor_is_another_format_s_run_in_a_copy_s_directory(tmp_path):
    for name in "ab":
        shutil.copytree(HF, tmp_path / name)
    shutil.copytree(FIXTURES / "torch-runs/verl-ppo", tmp_path / "b", dirs_exist_ok=True)
    assert len(ckptctl.du(tmp_path).runs) == 3 and not copies(tmp_path)


@pytest.mark.parametrize("name", ["hf ", " hf", "=hf", "-hf", "it's $x"])
def test_a_copy_s_command_as_printed_picks_the_copy(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shutil.copytree(HF, tmp_path / "hf"), tmp_path / name)
    [line] = [line for line in cli("du", ".").stdout.splitlines() if "run.path" in line]
    [run] = cli_json(*shlex.split(line)[1:])["runs"]
    assert run["path"] == str(tmp_path / name)


def test_no_saving_reaches_what_the_policy_leaves_out(share, tmp_path):
    age(share / "hf", 200)
    (policy := tmp_path / "policy.toml").write_text('exclude = ["team"]\nkeep-last = 3\n')
    saving = next(s for s in ckptctl.du(share, policy).savings if s.kind == "idle")
    planned = cli_json(*shlex.split(saving.command)[1:])["runs"]
    assert [run["path"] for run in planned] == [*saving.runs] == [f"{share}/hf"]


def test_a_run_that_has_lost_its_times_is_not_idle(tmp_path):
    run = shutil.copytree(HF, tmp_path / "run")
    for path in run.rglob("*"):
        os.utime(path, (0, 0))
    assert ckptctl.du(run).runs[0].idle_seconds is None
    (manifest := tmp_path / "launch.json").write_text('{"run": {"idle": 99999999}}')
    cli("lineage", "attach", run, manifest)
    for path in run.rglob("*"):
        os.utime(path, (0, 0))
    shown = cli("prune", run, "--keep-last", 1, "--where", "run.idle>90d")
    assert "lost their times" in shown.stderr and "selects none" in shown.stderr


def test_a_run_on_a_store_that_tells_no_times_is_not_recent(memory_store, monkeypatch):
    url = memory_store.upload(HF, "run")
    assert ckptctl.du(url, where=["run.idle<1d"]).runs
    monkeypatch.setattr("ckptctl.storage.generic_reading._seconds", lambda _: None)
    assert ckptctl.du(url).runs[0].idle_seconds is None
    shown = cli("prune", url, "--keep-last", 1, "--where", "run.idle<1d")
    assert "lost their times" in shown.stderr and "selects none" in shown.stderr


def test_a_path_that_is_to_be_spared_is_spared_however_it_is_named(share, tmp_path):
    def picked(path):
        return {Path(run.path).name for run in ckptctl.du(share, where=[f"run.path!={path}"]).runs}

    (tmp_path / "link").symlink_to(share)
    everything = picked(share / "data")
    assert everything - picked(tmp_path / "link/hf") == {"hf"}
    assert everything - picked(share / "team") == {"old"}
    with pytest.raises(InputError, match="does not exist"):
        picked(share / "fh")


def test_where_picks_runs_by_their_directories(share):
    def picked(*conditions, command="ls"):
        options = [word for one in conditions for word in ("--where", one)]
        options += ["--keep-last", 1, "--formats", "all"] * (command in ("prune", "strip"))
        return sorted(Path(run["path"]).name for run in cli_json(command, share, *options)["runs"])

    for command in ("ls", "audit", "du", "prune", "strip"):
        assert picked("run.idle>90d", command=command) == ["old"]
    ckptctl.pin(share / "hf", int(steps(share / "hf")[0].name.partition("-")[2]))  # wakes nothing
    assert picked("run.idle>1d", "run.format!=accelerate") == ["hf", "hf-backup"]
    size = on_disk(share / "hf-backup")
    assert picked(f"run.size>={size}", f"run.size<{size + 1}") == ["hf-backup"]
    me = sizes.user_name(os.getuid())
    assert picked(f"run.owner={me}", f"run.path={share}/hf/") == ["hf"]
    assert picked(f"run.owner!={me}") == picked(f"run.path={share}/HF") == []
    assert len(cli_json("ls", "--where", "run.format=accelerate")["runs"]) == 1
    assert cli_json("du", share, "--where", "run.idle>90d")["bytes"] == on_disk(share / "team")


@pytest.mark.parametrize(
    ("condition", "advice"),
    [
        ("run.idle>90", "such as 90m"),
        ("run.idle=90d", "takes < or >"),
        ("run.size>big", "such as 500GB"),
        ("run.owner>3", "takes ="),
        ("run.owner!=no-one-here", "no such user"),
        ("run.format!=hugging", "Choose from"),
        ("run.idel>3", "Did you mean run.idle"),
    ],
)
def test_a_bad_condition_is_refused(condition, advice):
    with pytest.raises(InputError, match=advice):
        ckptctl.du(HF, where=[condition])


def test_csv_and_metrics_add_up(share):
    (share / "hf").rename(share / runs.HOSTILE[6])
    for by in ("run", "owner", "kind", "age"):
        rows = csv.DictReader(io.StringIO(cli("du", share, "--by", by, "--format", "csv").stdout))
        assert sum(int(row["bytes"]) for row in rows) == on_disk(share)
    shown = cli("du", share, "--format", "prometheus").stdout
    sums = {f.name: sum(s.value for s in f.samples) for f in text_string_to_metric_families(shown)}
    assert sums["ckptctl_du_bytes"] == sums["ckptctl_du_owner_bytes"] == on_disk(share)
    assert "\x1b" not in shown + cli("du", share).stdout
    assert "must be run, owner" in cli("du", share, "--by", "user", code=2).stderr


def test_many_rows_fit_a_screen(tmp_path):
    for number in range(40):
        (tmp_path / f"top/{number}").mkdir(parents=True)
        (tmp_path / f"top/{number}/notes.txt").write_bytes(b"x" * (number + 1))
    shown = cli("du", tmp_path / "top").stdout
    assert len(shown.splitlines()) < 20 and "30 more" in shown and "top/39" in shown
    assert len(cli("du", tmp_path / "top", "--all").stdout.splitlines()) > 40


def test_a_very_large_run_is_counted_by_its_names_where_they_tell(tmp_path, monkeypatch):
    run = copy_run("electra-4rank", tmp_path)
    (run / "train.log").write_text("loss")
    monkeypatch.setattr(du_module, "_MANY_FILES", 100)
    quick, full = ckptctl.du(run), ckptctl.du(run, check="files")
    assert quick.kinds == full.kinds and full.savings and not quick.savings
    assert "no saving was planned" in cli("du", run).stderr
    (run / "foreign.pth").write_bytes(b"x" * 5000)
    assert ckptctl.du(run).kinds["unread"] == 5000
