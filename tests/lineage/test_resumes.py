"""A Trainer job that was resumed into another directory, and jobs that only look like it."""

import json
import shutil
import zipfile

import pytest

from ckptctl.formats.trail import Mark, Trail
from ckptctl.lineage import resumes
from tests.lineage.family import FAMILY, copy, kept, pretrain
from tests.support import cli, cli_json

EARLY = (50, 100, 150)


def edges(folder):
    found = cli_json("lineage", "show", folder)["edges"]
    ends = ((e["parent"], e["step"], e["child"]) for e in found if e["evidence"] == "recorded")
    return [
        (parent.rpartition("/")[2], step, child.rpartition("/")[2]) for parent, step, child in ends
    ]


def limit_saves(save):
    """As with save_total_limit=1."""
    path = save / "training_args.bin"
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            head, key, tail = data.partition(b"save_total_limit")
            new.writestr(name, head + key + tail.replace(b"N", b"K\x01", bool(key)))


def evaluate(folder):
    for state in folder.glob("*/*/trainer_state.json"):
        content = json.loads(state.read_text())
        content["log_history"].insert(1, {"step": 50, "eval_steps_per_second": 41.3})
        state.write_text(json.dumps(content))


@pytest.fixture
def share(tmp_path):
    pretrain(tmp_path / "pretrain", EARLY)
    return copy(tmp_path, "branch")


def test_the_branch_point_is_found_and_kept_and_outlives_a_prune(share):
    shutil.copytree(share / "branch", share / "sibling")
    shutil.copytree(share / "pretrain", share / "a-backup")
    expected = [("pretrain", 100, "branch"), ("pretrain", 100, "sibling")]
    assert edges(share) == expected
    assert f"parent of {share}/branch (recorded)" in kept(share, "--apply")["pretrain@100"]
    assert edges(share) == expected


def test_the_branch_point_is_kept_after_the_folder_has_moved(tmp_path):
    old = copy(pretrain(tmp_path / "old/pretrain", EARLY).parent, "branch")
    cli("audit", old)
    new = old.rename(tmp_path / "new")
    assert f"perhaps the parent of {new}/branch" in kept(new / "pretrain")["pretrain@100"]
    assert kept(pretrain(tmp_path / "other/pretrain", EARLY)) == {}


def test_new_runs_with_the_names_of_deleted_ones_do_not_take_their_edge(tmp_path):
    cli("audit", copy(pretrain(tmp_path / "old/pretrain", EARLY).parent, "branch"))
    shutil.rmtree(tmp_path / "old")
    new = pretrain(tmp_path / "new/pretrain", (100, 150)).parent
    shutil.copytree(FAMILY / "unrelated", new / "branch")
    assert (edges(new), kept(new / "pretrain")) == ([], {})


def test_a_longer_twin_that_rotates_its_saves_is_no_child(tmp_path):
    pretrain(tmp_path / "short", (50, 100))
    limit_saves(pretrain(tmp_path / "long", (200,)) / "checkpoint-200")
    assert edges(tmp_path) == []


def test_a_save_that_was_copied_out_before_it_rotated_is_no_parent(tmp_path):
    pretrain(tmp_path / "keep", (50,))
    limit_saves(pretrain(tmp_path / "pretrain", (200,)) / "checkpoint-200")
    evaluate(tmp_path)
    assert edges(tmp_path) == []


def test_a_twin_that_was_pruned_is_no_child(tmp_path):
    pretrain(tmp_path / "short", (50, 100))
    cli("prune", pretrain(tmp_path / "long", EARLY), "--keep-last", 1, "--apply")
    cli("index", "--forget", tmp_path)
    assert edges(tmp_path) == []


def test_a_twin_whose_early_saves_were_deleted_by_hand_is_no_child(tmp_path):
    pretrain(tmp_path / "one", EARLY), pretrain(tmp_path / "two", (150, 200))
    assert edges(tmp_path) == []


def test_a_job_that_rotates_its_saves_needs_more_proof(share):
    limit_saves(share / "branch/checkpoint-150")
    assert edges(share) == []
    reason = kept(share)["pretrain@100"]
    assert "one seed run twice" in reason and "--include-doubtful" in reason
    assert "recorded" not in reason and kept(share, "--include-doubtful") == {}
    cli("lineage", "link", share / "branch", f"{share}/pretrain@50")
    assert [*kept(share)] == ["pretrain@50"]
    cli("lineage", "unlink", share / "branch", share / "pretrain")
    cli("lineage", "link", share / "pretrain", f"{share}/branch@150")  # a guess makes no cycle
    assert kept(share) == {}
    cli("lineage", "unlink", share / "pretrain", share / "branch")
    evaluate(share)
    assert edges(share) == [("pretrain", 100, "branch")]


def test_a_job_with_no_recorded_arguments_is_shown_as_a_guess(share):
    for path in share.glob("*/*/training_args.bin"):
        path.unlink()
    (edge,) = cli_json("lineage", "show", share)["edges"]
    assert (edge["step"], edge["evidence"], edge["guess"]) == (100, "recorded", True)
    assert [*kept(share)] == ["pretrain@100"] and kept(share, "--include-doubtful") == {}
    cli("lineage", "link", share / "branch", f"{share}/pretrain@50")
    found = cli_json("lineage", "show", share)["edges"]
    assert [(e["step"], e["evidence"]) for e in found] == [(50, "declared")]
    cli("lineage", "unlink", share / "branch", share / "pretrain")
    cli("lineage", "link", share / "pretrain", f"{share}/branch@150")  # a guess makes no cycle


def test_a_job_with_no_recorded_arguments_that_has_lost_saves_is_not_shown():
    child = CHILD._replace(first=200, rotated=True, output=None, saves=((200, "w"), (250, "v")))
    (edge,) = resumes.edges({"/a": PARENT, "/b": child})
    assert edge.guess and not edge.likely_resume


PARENT = Trail(50, 50, False, "a", None, ((50, "x"), (100, "y"), (150, "z")), ())
CHILD = Trail(150, 50, False, "b", None, ((150, "w"),), (Mark("y", 100, 149, False),))


@pytest.mark.parametrize(
    ("parent", "child", "steps"),
    [
        (PARENT, CHILD, [(100,)]),
        (PARENT, CHILD._replace(first=200), []),  # it has lost saves, and so perhaps all
        (PARENT, CHILD._replace(interval=150), []),  # its first save comes now in any case
        (PARENT, CHILD._replace(interval=None), []),
        (PARENT, CHILD._replace(rotated=True, resumed="/x/a/checkpoint-100"), [(100,)]),
        (PARENT, CHILD._replace(rotated=True, resumed="/x/c/checkpoint-100"), []),
        (PARENT._replace(first=100), CHILD, []),  # either may have begun with a copy
        (PARENT._replace(first=100, saves=((100, "y"),)), CHILD, [(100,)]),
        (PARENT._replace(saves=PARENT.saves[:2]), CHILD._replace(output="a"), []),  # a backup
        (PARENT, CHILD._replace(output="a"), [(100,)]),  # both went on, so one is no mere copy
        (PARENT._replace(saves=((100, "y"), (125, "y"))), CHILD, [(100, 125)]),
    ],
)
def test_what_proves_a_resume(parent, child, steps):
    found = resumes.edges({"/a": parent, "/b": child})
    assert [edge.possible_steps for edge in found if not edge.guess] == steps


@pytest.mark.parametrize(
    ("child", "guesses"),
    [
        (CHILD._replace(first=300, rotated=True), 1),
        (CHILD._replace(first=300), 0),
        (CHILD._replace(rotated=True, saves=((150, "z"),)), 0),
    ],
)
def test_only_rotation_makes_a_guess_of_a_history_that_parts(child, guesses):
    assert [edge.guess for edge in resumes.edges({"/a": PARENT, "/b": child})] == [True] * guesses


def test_of_two_twins_neither_is_named_as_the_parent():
    found = resumes.edges({"/a": PARENT, "/b": CHILD, "/c": PARENT._replace(output="c")})
    assert [(e.parent, e.step, e.guess) for e in found] == [("/a", 100, True), ("/c", 100, True)]


def test_a_resumed_job_is_resumed_from_its_first_save():
    child = CHILD._replace(saves=((150, "w"), (200, "v")))
    last = Trail(200, 50, False, "c", None, ((200, "u"),), (Mark("w", 150, 199, False),))
    found = resumes.edges({"/c": last, "/b": child, "/a": PARENT})
    assert [(edge.parent, edge.step) for edge in found] == [("/a", 100), ("/b", 150)]
