"""What a strip takes and leaves, and how the other commands then see it."""

import json
import os
import shutil
import time
import zipfile
from itertools import accumulate, pairwise, product
from math import prod

import fsspec
import pytest

import ckptctl
from ckptctl.changes import strip as stripping
from ckptctl.containers import torch_files
from ckptctl.formats.huggingface import trained
from ckptctl.retention import gate
from ckptctl.retention.facts import Permissions
from ckptctl.retention.protections import Stops
from tests.changing.values import known as facts_of
from tests.changing.values import saved
from tests.formats import helpers as h
from tests.strip import helpers as s
from tests.support import cli, cli_json, tree


@pytest.fixture
def run(tmp_path):
    return s.copy("trainer", tmp_path / "run")


@pytest.mark.parametrize("name", s.EVERY_RUN)
def test_older_saves_become_weights_only_wherever_they_go(name, tmp_path):
    run = s.copy(name, tmp_path / "run")
    before, older = tree(run), len(s.statuses(run)) - 1
    [done] = ckptctl.strip(run, ckptctl.Policy(keep_last=1), apply=True).runs
    after = tree(run)
    assert len(done.remove) == older
    assert done.bytes == sum(map(len, before.values())) - s.size(run)
    assert all(before.get(path, b"") == content for path, content in after.items())
    assert not [path for path in before.keys() - after.keys() if "safetensors" in path]
    assert s.statuses(run) == ["weights-only"] * older + ["consistent"]
    assert not s.complaints(run)
    refusal = cli("repair", run, "--to", done.remove[0].step, code=4)
    assert "no optimizer state" in refusal.stderr

    marks = sorted(run.rglob(".ckptctl-stripped-*"))
    assert len(marks) == (0 if name == "files" else older)
    for save in (mark.parent for mark in marks[:1]):
        shutil.copytree(save, tmp_path / "alone" / save.relative_to(run))
        shutil.copytree(save, tmp_path / "renamed")
        for copy in ("alone", "renamed"):  # in the index, a copy would keep its original
            assert s.statuses(tmp_path / copy, db=tmp_path / "other.db") == ["weights-only"]

    assert not cli_json("prune", run, "--keep-last", older + 1)["runs"][0]["remove"]
    cli("prune", run, *s.STRIP)
    assert s.statuses(run) == ["consistent"]
    assert not [*run.rglob(".ckptctl-stripped-*")]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("tf-runs/multi-shard", "share files"),
        ("torch-runs/dcp-2rank", "share files"),
        ("megatron-runs/torch-dist", "share files"),
        ("lightning-runs/every", "share files"),
        ("deepspeed-runs/zero0", "share files"),
        ("orbax-runs/handlers", "share files"),
        ("deepspeed-runs/zero3", "the only weights"),
        ("deepspeed-runs/trainer-zero3", "the only weights"),
        ("accelerate-runs/deepspeed", "the only weights"),
    ],
)
def test_a_save_that_cannot_be_split_by_files_stays_and_says_why(name, why, tmp_path):
    run = s.copy(name, tmp_path / "run")
    before = tree(run)
    assert f"{why} (see ckptctl archive)" in " ".join(cli("strip", run, *s.STRIP).stdout.split())
    assert tree(run) == before
    assert not (run / ".ckptctl/changes").exists()


def test_a_folder_needs_consent_and_tells_of_the_saves_that_stay_whole(tmp_path):
    for name in ("trainer", "deepspeed", "torch-runs/dcp-2rank", "trainer-zero2"):
        s.copy(name, tmp_path / name)
    result = cli("strip", tmp_path, *s.STRIP)
    assert "1 deepspeed run" in result.stderr and "A save stays whole" in result.stdout
    assert {p.parts[-3] for p in tmp_path.rglob(".ckptctl-stripped-*")} == {"trainer"}
    cli("strip", tmp_path, *s.STRIP, "--formats", "all")
    assert len({p.parts[-3] for p in tmp_path.rglob(".ckptctl-stripped-*")}) == 3


def test_the_parts_of_a_described_layout_go_together(tmp_path):
    layout = tmp_path / "layout.toml"
    layout.write_text(
        'name = "mine"\nparts = ["actor", "critic"]\nsave = "it{step}"\nmarker = "done"\n'
        '[needed]\nweights = ["w.dat"]\nresume = ["moments.dat"]'
    )
    for part, step, name in product(
        ("actor", "critic"), (1, 2, 3), ("done", "w.dat", "moments.dat")
    ):
        (save := tmp_path / f"run/{part}/it{step}").mkdir(parents=True, exist_ok=True)
        (save / name).write_text("x")
    (tmp_path / "run/actor/it1/moments.dat").unlink()
    assert s.strip(tmp_path / "run", "--layout", layout)[0] == [1, 2]
    assert {path.parent.name for path in tmp_path.rglob("moments.dat")} == {"it3"}
    shutil.rmtree(tmp_path / "run/.ckptctl")
    assert s.statuses(tmp_path / "run", layout=layout) == [*["weights-only"] * 2, "consistent"]
    assert len([*tmp_path.rglob(".ckptctl-stripped-mine")]) == 3


def test_a_preview_changes_nothing(run):
    before = sorted(run.rglob("*"))
    assert "Would strip 3 checkpoints" in cli("strip", run, "--keep-last", 1).stdout
    assert "nearly everything" in cli("strip", run, "--apply", code=2).stderr
    cli("strip", run, *s.STRIP, "--check", "state", code=2)
    assert sorted(run.rglob("*")) == before


def test_what_always_stays_in_a_prune_stays_resumable(tmp_path):
    run = s.copy("torch-runs/hf-best", tmp_path / "run")
    cli("pin", run, 10)
    (run / "checkpoint-30/notes.pt").write_text("mine")
    assert s.strip(run)[0] == [30]
    assert (run / "checkpoint-30/notes.pt").exists()


def test_the_save_that_the_trainer_would_pick_stays_resumable(tmp_path):
    stripped, reasons = s.strip(s.copy("accelerate-runs/resumed", tmp_path / "run"))
    assert (stripped, reasons[3]) == ([2, 0], "the trainer would load it")


def test_the_last_optimizer_stays_though_the_job_now_saves_none(tmp_path):
    run = s.copy("verl", tmp_path / "run")
    for file in run.glob("global_step_[45]0/*/optim_*"):
        file.unlink()
    stripped, reasons = s.strip(run, "--include-doubtful")
    assert (stripped, reasons[30]) == ([20], "the newest with optimizer state")


@pytest.mark.parametrize("check", ["files", "index"])
def test_weights_are_checked_before_the_state_goes(run, check):
    h.cut(run / "checkpoint-10/model.safetensors")
    stripped, reasons = s.strip(run, "--check", check)
    assert stripped == [20, 30] and "weights are not whole" in reasons[10]


def test_a_changed_byte_keeps_the_optimizers_copy_of_the_weights(tmp_path):
    run = s.copy("deepspeed", tmp_path / "run")
    model = run / "global_step2/mp_rank_00_model_states.pt"
    with zipfile.ZipFile(model) as archive:
        numbers = archive.read(next(n for n in archive.namelist() if n.endswith("/data/0")))
    h.flip(model, model.read_bytes().index(numbers))
    assert len(cli_json("strip", run, "--keep-last", 1)["runs"][0]["remove"]) == 2
    assert s.strip(run, "--check", "data")[0] == [4]
    cli("verify", run, code=1)
    shutil.rmtree(run / ".ckptctl")  # so that only the index knows
    assert s.strip(run)[0] == []


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"other")])
def test_weights_that_change_after_the_plan_keep_their_state(run, harm, monkeypatch):
    real = stripping.carry_out

    def late(*args):
        harm(run / "checkpoint-20/model.safetensors")
        return real(*args)

    monkeypatch.setattr(stripping, "carry_out", late)
    assert s.strip(run)[0] == [10, 30]
    assert (run / "checkpoint-20/optimizer.pt").exists()
    assert cli_json("log", run)["changes"][0]["steps"] == [10, 30]


def test_registered_state_may_be_weights_and_stays(tmp_path):
    run = s.copy("accelerate-runs/steps", tmp_path / "run")
    assert s.strip(run)[0] == [10, 20, 30]
    assert (run / "step_10/custom_checkpoint_0.pkl").exists()
    assert s.strip(run)[0] == [] and not s.complaints(run)


def test_a_loose_file_that_holds_a_model_stays_whatever_its_name(tmp_path):
    run = s.copy("files", tmp_path / "run")
    shutil.copy2(run / "model_2.pt", run / "optim_2.pt")
    assert s.strip(run)[0] == [1]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("deepspeed", True),
        ("trainer-zero3-gather", True),
        ("deepspeed-runs/pipeline", False),  # in fp32 throughout
        ("trainer", False),
    ],
)
def test_it_says_when_the_only_fp32_weights_would_go(name, said, tmp_path):
    run = s.copy(name, tmp_path / "run")
    assert ("only fp32 weights" in cli("strip", run, "--keep-last", 1).stdout) == said


def test_a_strip_does_not_make_saves_look_new(tmp_path):
    run = h.copy("hf-2rank", tmp_path)
    s.strip(run)
    assert not cli_json("audit", run)["runs"][0]["live"]
    assert cli_json("du", run)["runs"][0]["idle_seconds"] > 86400
    assert cli_json("ls", tmp_path, "--where", "run.idle>1d")["runs"]
    [planned] = cli_json("prune", run, "--keep-within", "15m", "--file-times")["runs"]
    assert [item["step"] for item in planned["remove"]] == [10, 20]


def test_stripped_saves_are_not_kept_as_signs_of_a_change_of_settings(run):
    h.remove(run, "*/training_args.bin")
    s.strip(run)
    cli("prune", run, *s.STRIP)
    assert s.statuses(run) == ["consistent"]


def test_a_torn_save_over_a_stripped_one_is_damage(tmp_path):
    run, fresh = s.copy("deepspeed", tmp_path / "run"), s.copy("deepspeed", tmp_path / "fresh")
    s.strip(run)
    h.remove(fresh, "global_step2/*zero_pp_rank_0_*")
    h.date(fresh, h.START + 30)
    shutil.copytree(fresh / "global_step2", run / "global_step2", dirs_exist_ok=True)
    assert s.statuses(run)[0] == "broken"


def test_stripped_saves_show_that_the_newest_has_lost_its_optimizer(tmp_path):
    run = s.copy("verl", tmp_path / "run")
    s.strip(run)
    for file in run.glob("global_step_50/*/optim_*"):
        file.unlink()
    assert s.statuses(run)[-1] == "broken"
    cli("latest", run, code=4)


def test_verls_rotation_of_a_stripped_save_is_no_damage(tmp_path):
    run = s.copy("verl", tmp_path / "run")
    s.strip(run)
    h.remove(run, "global_step_20/actor", "global_step_20/critic")
    assert "broken-save" not in s.complaints(run)


def test_neither_mark_nor_record_hides_damage_or_a_new_save(run, tmp_path):
    s.strip(run)
    h.cut(run / "checkpoint-10/model.safetensors")
    (run / "checkpoint-20/model.safetensors").unlink()
    fresh = s.copy("trainer", tmp_path / "fresh")
    shutil.copytree(fresh / "checkpoint-30", run / "checkpoint-30", dirs_exist_ok=True)
    assert s.statuses(run) == ["broken", "broken", "consistent", "consistent"]
    assert s.strip(run)[0] == [30]


@pytest.mark.parametrize("name", ["trainer-zero2", "verl", "orbax", "files"])
def test_trash_undo_and_the_log(name, tmp_path):
    run = s.copy(name, tmp_path / "run")
    before = s.shape(run)
    steps = s.strip(run, "--trash")[0]
    freed = sum(map(len, before[0].values())) - s.size(run)
    cli("undo", run, "--apply")
    assert s.shape(run) == before and {*s.statuses(run)} == {"consistent"}
    s.strip(run, "--trash")
    assert cli_json("empty-trash", run)["bytes"] == freed
    cli("undo", run, "--apply", code=2)
    told = [
        (c["kind"], c["status"], c["steps"], c["bytes"]) for c in cli_json("log", run)["changes"]
    ]
    assert told[::2] == [("strip", status, steps, freed) for status in ("undone", "emptied")]
    assert not s.complaints(run)


def test_state_goes_back_only_to_the_weights_that_it_came_from(run):
    s.strip(run, "--trash")
    shutil.rmtree(run / "checkpoint-10")
    assert "has left the run" in cli("undo", run, "--apply", code=5).stderr
    h.date(run / "checkpoint-20/model.safetensors", time.time())
    cli("undo", run, "--apply", "--partial")
    assert [p.parent.name for p in sorted(run.glob("*/optimizer.pt"))] == [
        "checkpoint-30",
        "checkpoint-40",
    ]


def test_no_undo_of_a_repair_points_the_trainer_at_a_stripped_save(tmp_path):
    run = s.copy("verl", tmp_path / "run")
    cli("repair", run, "--to", 30, "--apply", "--stopped")
    assert 50 in s.strip(run, "--include-abandoned")[0]
    assert "stripped since" in cli("undo", run, "--apply", "--stopped", code=5).stderr


def test_the_gate_gives_a_strip_no_weights_and_a_prune_no_plan_of_a_strip():
    known = facts_of(saved(1), saved(2))
    chosen = gate.decide(gate.Grounds(known, [], Permissions()), Stops.STRIP)
    save = known.run.checkpoints[0].saves[0]
    with pytest.raises(TypeError, match="only resume state"):
        gate.strip(chosen, {save.path: save.files}, [])
    with pytest.raises(TypeError, match="another fate"):
        gate.require(chosen, known.run, Stops.PRUNE)


def rewrite_copy(save, change):
    """Make the gathered copy hold the tensors whose sizes `change` gives."""
    raw = (file := save / "model.safetensors").read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    sizes = change([prod(entry["shape"]) for entry in header.values() if "shape" in entry])
    spans = pairwise([0, *accumulate(sizes)])
    entries = ({"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for a, b in spans)
    raw = json.dumps({f"t{n}": entry for n, entry in enumerate(entries)}).encode()
    h.rewrite(file, len(raw).to_bytes(8, "little") + raw + bytes(sum(sizes)))


@pytest.mark.parametrize(
    ("change", "complete"),
    [
        (lambda sizes: sizes[1:], False),
        (lambda sizes: [*sizes[1:], 99_999], False),  # frozen weights make up for none
        (lambda sizes: [*sizes, 99_999], True),
        (lambda sizes: [*sizes[2:], sizes[0] + sizes[1]], True),  # as experts are fused
    ],
)
def test_the_engines_weights_stay_if_the_copy_lacks_some(change, complete, tmp_path):
    for name in ("trainer-zero2", "trainer-zero3-gather"):
        save = s.copy(name, tmp_path / name) / "checkpoint-2"
        rewrite_copy(save, change)
        stripped, reasons = s.strip(save.parent)
        assert any(save.glob("*/*model_states.pt")) != complete
        if name == "trainer-zero2" or complete:
            assert stripped == [2] and s.statuses(save.parent) == ["weights-only", "consistent"]
            assert not any(save.glob("*/*optim_states.pt")) and not s.strip(save.parent)[0]
        else:
            assert "only weights" in reasons[2] and (save / "scheduler.pt").exists()


def test_a_frozen_layer_does_not_stand_in_for_a_trained_one_of_its_size(tmp_path, monkeypatch):
    def with_frozen(storage, file, real=torch_files.read):
        found = real(storage, file)
        if file.path.endswith("model_states.pt"):
            record = trained._table(found.value)
            record["frozen_param_shapes"] = {"backbone": trained._trained(record)[0]}
        return found

    monkeypatch.setattr(torch_files, "read", with_frozen)
    assert "only weights" in s.strip(s.copy("trainer-zero3-gather", tmp_path / "run"))[1][2]


def test_the_order_in_which_the_trainer_rotates_stays(run, monkeypatch):
    for n, save in enumerate(saves := h.saves(run)):
        os.utime(save, (n, n))
    s.strip(run, "--trash")
    assert [*map(os.path.getmtime, saves)] == [0, 1, 2, 3]
    cli("undo", run, "--apply")
    assert [*map(os.path.getmtime, saves)] == [0, 1, 2, 3]

    def utime(path, *, ns=None, real=os.utime, **more):
        if ns:
            raise PermissionError
        real(path, **more)

    monkeypatch.setattr(os, "utime", utime)
    assert "save_total_limit" in cli("strip", run, *s.STRIP).stdout


def test_a_stripped_step_that_is_being_saved_again_has_its_grace(tmp_path):
    run = s.copy("verl", tmp_path / "run")
    save, doubtful = run / "global_step_20", (*s.STRIP, "--include-doubtful")
    s.strip(run)
    h.date(save / ".ckptctl-stripped-verl", time.time() - 60)
    next(save.glob("actor/model_*")).touch()
    cli("prune", run, *doubtful)
    assert save.exists() and not (run / "global_step_30").exists()
    cli("prune", run, *doubtful, "--grace", 0)
    assert not save.exists()


def test_a_second_strip_of_a_step_renews_its_mark(run, tmp_path):
    s.strip(run)
    h.date(run, h.START)
    fresh = s.copy("trainer", tmp_path / "fresh") / "checkpoint-20"
    shutil.copytree(fresh, run / fresh.name, dirs_exist_ok=True, copy_function=shutil.copy)
    h.date(run / "checkpoint-40", time.time())
    assert s.strip(run, "--include-doubtful")[0] == [20]
    cli("prune", run, *s.STRIP, "--include-doubtful")
    assert s.statuses(run) == ["consistent"]


@pytest.mark.parametrize("then", [("repair", "--to", 10), ("prune", "--keep-last", 1, "--trash")])
def test_on_a_store_a_strip_is_undone_after_a_later_change_is(run, then, tmp_path):
    url, memory = f"memory://{tmp_path.name}/run", fsspec.filesystem("memory")
    memory.pipe({f"{url}/{file.relative_to(run)}": file.read_bytes() for file in h.files(run)})
    cli("pin", url, 10)
    s.strip(url, "--trash")
    cli(then[0], url, *then[1:], "--apply", "--stopped")
    for _ in range(2):
        cli("undo", url, "--apply", "--stopped")
    assert s.statuses(url) == ["consistent"] * 4
    memory.rm(url, recursive=True)
