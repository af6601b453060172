"""The guess at a full fine-tune's parent, and when there is none."""

import shutil

import pytest

from ckptctl import lineage
from tests.lineage.runs import edges, kept
from tests.lineage.toys import NAMES, export, found, new, noise, pretrain, run, train
from tests.support import FIXTURES, cli_json

TUNED = ("tune", "pretrain", (300,), "similar?")


def tune(top, model, saves=2, name="tune", rate=0.005, data="chat", **how):
    return run(top / name, train(model, saves, rate, data, name, every=30, **how))


def doubts(top):
    return {run.rpartition("/")[2]: why for run, why in lineage.scan(top).unknown}


@pytest.mark.parametrize("saves", [1, 3])
def test_a_gentle_fine_tune_is_a_guess_with_a_margin(tmp_path, saves):
    tune(tmp_path, pretrain(tmp_path)[300], saves)
    (edge,) = cli_json("lineage", "scan", tmp_path)["edges"]
    assert (edge["step"], edge["evidence"], edge["guess"]) == (300, "similar", True)
    assert edge["margin"] > 5


def test_a_prefix_and_a_new_head_do_not_hide_the_parent(tmp_path):
    model = {f"gpt2.{name}": values for name, values in pretrain(tmp_path)[300].items()}
    tune(tmp_path, model | {"gpt2.blocks.3.weight": noise("head"), "score.weight": noise(1)})
    assert found(tmp_path) == {TUNED}


def test_matrices_match_by_their_order_when_no_name_does(tmp_path):
    """As when Keras saves the weights under the optimizer in one run and not in the other."""
    model = pretrain(tmp_path)[300]
    tune(tmp_path, {f"other.{n}.kernel": model[name] for n, name in enumerate(sorted(model))})
    run(tmp_path / "stranger", train(new(1, [f"v.{n}.w" for n in range(5)]), 2, 0.05, "web"))
    assert found(tmp_path) == {TUNED}


def test_a_crowd_of_nearer_siblings_does_not_hide_the_parent(tmp_path):
    parent = pretrain(tmp_path)[300]
    for n in range(8):
        run(tmp_path / f"sweep-{n}", train(parent, 3, 0.002 * (1 + n / 10), "chat", every=30))
    assert found(tmp_path) == {(f"sweep-{n}", *TUNED[1:]) for n in range(8)}


def test_backups_do_not_hide_the_parent(tmp_path):
    tune(tmp_path / "runs", pretrain(tmp_path / "runs")[300])
    for n in range(5):
        shutil.copytree(tmp_path / "runs", tmp_path / f"backup-{n}")
    lineage.scan(tmp_path)
    assert f"{tmp_path}/runs/tune" in kept(tmp_path / "runs/pretrain")[300]


def test_a_base_model_that_is_there_twice_is_named_twice(tmp_path):
    for name in ("base", "again"):
        export(tmp_path / name, new())
    tune(tmp_path, new())
    assert found(tmp_path) == {("tune", name, (), "similar?") for name in ("base", "again")}


def test_a_second_generation_names_its_own_parent(tmp_path):
    first = tune(tmp_path, pretrain(tmp_path)[300], 3)
    tune(tmp_path, first[60], name="second", rate=0.001, data="code")
    assert found(tmp_path) == {TUNED, ("second", "tune", (60,), "similar?")}


@pytest.mark.parametrize("saves", [1, 2])
@pytest.mark.parametrize("gone", [{300}, {100, 200, 300}, {100, 200, 300, 400}, {300, 400, 500}])
def test_a_parent_that_was_deleted_unseen_gives_no_guess(tmp_path, gone, saves):
    tune(tmp_path, pretrain(tmp_path, without=gone)[300], saves)
    assert found(tmp_path) == set()
    assert "related to" in doubts(tmp_path)["tune"]


def test_the_doubt_says_where_the_parent_was(tmp_path):
    tune(tmp_path, pretrain(tmp_path, without={300})[300])
    assert "between step 200 and step 400" in doubts(tmp_path)["tune"]


def test_a_sibling_does_not_stand_in_for_a_deleted_parent(tmp_path):
    parent = train(new(), 3, 0.05, "web")[300]
    tune(tmp_path, parent, 3, "slow", 0.001)
    tune(tmp_path, parent, 1, "short", 0.001)
    tune(tmp_path, parent, 2, "fast", 0.02)
    assert found(tmp_path) == set()


@pytest.mark.parametrize(("step", "parents"), [(20, set()), (2000, {"lone"})])
def test_a_lone_save_is_a_parent_only_if_its_job_had_come_far(tmp_path, step, parents):
    run(tmp_path / "lone", {step: new()})
    tune(tmp_path, new())
    assert {edge[1] for edge in found(tmp_path)} == parents


def test_a_child_that_leans_past_the_last_save_gives_no_guess(tmp_path):
    saves = pretrain(tmp_path, 3)
    ahead = {n: [1.2 * v - 0.2 * u for u, v in zip(saves[200][n], saves[300][n], strict=True)]
             for n in NAMES}  # fmt: skip
    tune(tmp_path, ahead, rate=0.04)
    assert "lies beyond step 300" in doubts(tmp_path)["tune"]


def test_a_recorded_parent_leaves_no_doubt(tmp_path):
    for name in ("pretrain", "branch"):
        shutil.copytree(FIXTURES / "lineage-runs" / name, tmp_path / name)
    assert "branch" not in doubts(tmp_path)


@pytest.mark.parametrize("saves", [1, 3])
@pytest.mark.parametrize("order", ["web", "another"])
def test_one_seed_trained_twice_gives_no_guess(tmp_path, saves, order):
    pretrain(tmp_path)
    run(tmp_path / "twin", train(new(), saves, 0.0505, "web", order))
    assert found(tmp_path) == set()


def test_a_base_model_is_a_parent_and_not_a_child(tmp_path):
    base = new()
    export(tmp_path / "base", base)
    tune(tmp_path, base)
    tune(tmp_path, base, name="frozen", frozen=NAMES[:2], data="code")
    assert found(tmp_path) == {(name, "base", (), "similar?") for name in ("tune", "frozen")}


def test_layers_frozen_from_a_first_save_are_a_guess(tmp_path):
    tune(tmp_path, pretrain(tmp_path)[100], 1, rate=0.5, frozen=NAMES[:1])
    assert found(tmp_path) == {("tune", "pretrain", (100,), "similar?")}


def test_a_thin_margin_gives_a_range_and_keeps_all_of_it(tmp_path):
    saves = train(new(), 3, 0.05, "web")
    saves[400] = train(saves[300], 1, 0.0005, "late")[100]
    saves[500] = train(saves[400], 1, 0.05, "web", "last")[100]
    tune(tmp_path, run(tmp_path / "pretrain", saves)[300])
    (edge,) = lineage.scan(tmp_path).edges
    assert edge.steps == (300, 400) and edge.margin < 1.1
    assert [*kept(tmp_path / "pretrain")] == [300, 400, 500]


def test_a_guess_keeps_a_checkpoint_until_a_link_corrects_it(tmp_path):
    for name in ("pretrain", "tune-a"):
        shutil.copytree(FIXTURES / "lineage-runs" / name, tmp_path / name)
    parent, child = tmp_path / "pretrain", tmp_path / "tune-a"
    assert [*kept(parent)] == [400]
    lineage.scan(tmp_path)
    reason = kept(parent)[150]
    assert "tune-a" in reason and "a guess" in reason and "lineage link" in reason
    lineage.link(child, parent, 100)
    assert [*kept(parent)] == [100, 400]
    assert edges(child, "ancestors") == [("pretrain", 100, "declared")]
    assert found(tmp_path) == set()


@pytest.mark.parametrize(("end", "steps"), [(0.1, [500]), (0.7, [])])
def test_a_thin_margin_names_the_last_save_only_of_a_run_that_came_to_rest(tmp_path, end, steps):
    saves = train(new(), 4, 0.05, "web")
    saves[500] = train(saves[400], 1, 0.05 * end, "late")[100]
    tune(tmp_path, run(tmp_path / "pretrain", saves)[500], rate=0.04)
    assert [edge.possible_steps[-1] for edge in lineage.scan(tmp_path).edges] == steps
