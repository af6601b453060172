"""What the first release stored opens whole, and what a later one stores is refused."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

import ckptctl
from ckptctl import lineage
from tests.compatibility.release import FORMATS, recorded, unpack
from tests.jobs import steps_on_disk
from tests.support import tree

NEWER = 99
APPLY = {"apply": True, "stopped": True}


@pytest.fixture
def share(tmp_path, monkeypatch):
    """Unpacks the named folders, and makes the release's index the one in use."""
    monkeypatch.setenv("CKPTCTL_DB", str(tmp_path / "index.db"))
    return lambda *folders: unpack(tmp_path, *folders)


def prune(run, **options):
    return ckptctl.prune(run, ckptctl.Policy(keep_last=1), **APPLY, **options)


def codes(run):
    return {finding.code for finding in ckptctl.audit(run).runs[0].findings}


def everything(home):
    return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


def test_a_pin_and_a_link_hold_with_no_index_until_they_are_taken_back(share):
    home = share("runs")
    (home / "index.db").unlink()
    run = home / "runs/pretrain"
    (plan,) = prune(run).runs
    assert steps_on_disk(run) == [200, 400, 1200]
    assert "the paper" in " ".join(plan.keep[0].reasons)
    assert ckptctl.unpin(run, 200)
    lineage.unlink(home / "runs/finetune", run)
    prune(run)
    assert steps_on_disk(run) == [1200]


def test_links_and_the_manifest_show_with_no_index(share):
    home = share("runs")
    (home / "index.db").unlink()
    parent, child = home / "runs/pretrain", home / "runs/finetune"
    above, below = lineage.show(parent), lineage.show(child)
    for edges in above.descendants, below.ancestors:
        found = [(edge.parent, edge.step, edge.child, edge.evidence) for edge in edges]
        assert found == [(str(parent), 400, str(child), "declared")]
    assert above.provenance == {"gpu": "4x V100", "commands": ["python train.py"]}


def test_the_prune_record_explains_the_missing_steps_with_no_index(share):
    home = share("runs")
    (home / "index.db").unlink()
    (run,) = ckptctl.drift(home / "runs/pretrain").to_json()["runs"]
    assert (run["saves"], run["gaps"], run["step_interval"]) == (12, [], 100)


def test_the_index_remembers_saves_that_the_trainer_rotated_away(share):
    home = share("runs")
    run = home / "runs/rotated"
    assert steps_on_disk(run) == [400, 500, 600, 700, 800]
    for _ in range(2):  # also once today's code has written to it
        assert ckptctl.drift(run).to_json()["runs"][0]["saves"] == 8
    assert ckptctl.drift(run, db=home / "new.db").to_json()["runs"][0]["saves"] == 5


def test_the_index_identifies_a_copy_of_a_pruned_save(share):
    home = share("runs", "exported")
    ckptctl.index(home / "runs")
    (match,) = lineage.identify(home / "exported/model").matches
    assert (match.run, match.step, match.status) == (str(home / "runs/pretrain"), 700, "pruned")


def test_imported_trials_show_and_select(share):
    home = share("runs")
    (home / "trials.csv").unlink()
    rows = [(row.name, row.values["rate"], [*row.runs]) for row in lineage.trials().trials]
    assert rows == [
        ("pretrain", "0.1", [str(home / "runs/pretrain")]),
        ("finetune", "0.01", [str(home / "runs/finetune")]),
    ]
    selected = ckptctl.ls(home / "runs", where=["outcome=oom"]).runs
    assert [run.path for run in selected] == [str(home / "runs/finetune")]


@pytest.mark.parametrize("format", FORMATS)
def test_damage_that_verify_found_is_still_known(format, share):
    home = share("corrupt")
    run = home / "corrupt" / format
    (unaware,) = ckptctl.audit(run, db=home / "new.db").runs
    damaged = unaware.latest.step
    assert "broken-save" in codes(run)
    prune(run)
    assert ckptctl.latest(run, check="data").step == damaged - 10


@pytest.mark.parametrize("state", ["trashed", "repaired"])
@pytest.mark.parametrize("format", FORMATS)
def test_undo_brings_back_the_original(state, format, share):
    home = share("original", state)
    run, original = home / state / format, home / "original" / format
    assert tree(run) != tree(original)
    ckptctl.undo(run, **APPLY)
    assert tree(run) == tree(original)
    assert ckptctl.latest(run).step == ckptctl.latest(original).step


@pytest.mark.parametrize("format", FORMATS)
def test_a_repair_still_holds_and_what_it_cut_off_stays(format, share):
    run = share("repaired") / "repaired" / format
    assert ckptctl.latest(run).step == 20
    later = {path for path in everything(run) if re.search("[-_][345]0", path.parent.name)}
    later |= {*run.glob("ckpt-[34]0.*")}
    prune(run)
    assert later and later <= everything(run).keys()


@pytest.mark.parametrize("state", ["trashed", "repaired"])
def test_emptying_the_trash_spares_only_the_users_files(state, share):
    run = share(state) / state / "huggingface"
    assert ckptctl.empty_trash(run).files
    left = [path.name for path in everything(run / ".ckptctl/trash")]
    assert left == (["notes.txt"] if state == "repaired" else [])


FINISH = {
    "pruned": prune,
    "trashed": lambda run: prune(run, trash=True),
    "repaired": lambda run: ckptctl.repair(run, to=20, **APPLY),
    "undone": lambda run: ckptctl.undo(run, **APPLY),
}


@pytest.mark.parametrize(
    ("state", "format"),
    [(s, f) for s in FINISH for f in FORMATS if (s, f) != ("repaired", "verl")],  # one write
)
def test_an_unfinished_change_finishes_as_the_release_would_have(state, format, share):
    finished = "original" if state == "undone" else state
    home = share("original", finished, f"unfinished-{state}")
    run = home / f"unfinished-{state}" / format
    assert "unfinished" in codes(run)
    FINISH[state](run)
    assert tree(run) == tree(home / finished / format)
    assert "unfinished" not in codes(run)
    if state in ("trashed", "repaired"):
        ckptctl.undo(run, **APPLY)
        assert tree(run) == tree(home / "original" / format)


def test_a_policy_with_every_key_keeps_at_least_what_it_kept(share):
    home = share("policy")
    then = recorded("answers.json")["prune policy --policy policy.toml"]["json"]["runs"]
    ckptctl.prune(home / "policy", home / "policy.toml", **APPLY)
    for name, plan in zip(["long", "short-1"], then, strict=True):
        left = steps_on_disk(home / "policy" / name)
        assert {kept["step"] for kept in plan["keep"]} <= {*left}
        assert len(left) < len(plan["keep"]) + len(plan["remove"])


def assert_asks_for_an_upgrade(error, file):
    assert file.name in str(error) and f"version {NEWER}" in str(error)
    assert "upgrade" in str(error).lower()


@pytest.mark.parametrize("folder", ["pins", "lineage", "changes", "provenance"])
def test_a_newer_record_stops_every_deletion_and_no_resume(folder, share):
    run = share("runs") / "runs/pretrain"
    (record,) = (run / ".ckptctl" / folder).iterdir()
    record.write_text(json.dumps({**json.loads(record.read_text()), "version": NEWER}))
    before = everything(run)
    for change in prune, ckptctl.empty_trash, FINISH["undone"]:
        with pytest.raises(ckptctl.StorageError) as refusal:
            change(run)
        assert_asks_for_an_upgrade(refusal.value, record)
    assert everything(run) == before
    assert ckptctl.latest(run).step == 1200


def test_a_newer_index_is_refused_and_left_as_it_is(share):
    home = share("runs")
    index = home / "index.db"
    with closing(sqlite3.connect(index)) as db:
        db.execute(f"PRAGMA user_version = {NEWER}")
    before = index.read_bytes()
    for command in lambda: ckptctl.index(home / "runs"), lineage.trials:
        with pytest.raises(ckptctl.StorageError) as refusal:
            command()
        assert_asks_for_an_upgrade(refusal.value, index)
    assert ckptctl.audit(home / "runs/pretrain").ok
    assert index.read_bytes() == before


def test_a_newer_policy_is_refused(share):
    home = share("policy")
    policy = home / "policy.toml"
    policy.write_text(policy.read_text().replace("version = 1", f"version = {NEWER}"))
    before = tree(home / "policy")
    with pytest.raises(ckptctl.InputError) as refusal:
        ckptctl.prune(home / "policy", policy, **APPLY)
    assert_asks_for_an_upgrade(refusal.value, policy)
    assert tree(home / "policy") == before
