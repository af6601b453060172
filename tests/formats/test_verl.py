import shutil

import pytest

from ckptctl.model import Cut, Depth, Repair
from tests.formats import helpers as h

VERL = h.FORMATS["verl"]


@pytest.fixture
def path(tmp_path):
    return h.copy("verl-ppo", tmp_path)


def test_a_changed_world_is_normal_and_a_husk_is_a_leftover(path):
    run = h.scan(path)
    assert [(c.step, len(c.ranks)) for c in run.checkpoints] == [(20, 4), (30, 2), (40, 2), (50, 2)]
    assert [left.path for left in run.leftovers] == [str(path / "global_step_10")]
    assert (run.ranks, h.codes(run), h.holds(run)) == ((0, 1), [], {})
    assert h.latest(h.scan(path, world_size=4)) == 20


def test_the_pointer_file_names_the_run(path):
    [site] = h.sites(path / h.POINTER)
    assert (site.path, site.part_of) == (str(path), None)


def test_nothing_after_the_pointer_is_chosen(path):
    (path / h.POINTER).write_text("30\n")
    h.remove(path, "global_step_50/critic/optim*_1.pt")
    run = h.scan(path)
    assert h.latest(run) == 30
    assert h.at(run, 50).saves[0].problem.unfinished
    assert VERL.repair(run, h.at(run, 30)) == Repair()


def test_damage_to_the_pointers_save_is_never_a_save_in_progress(path):
    h.remove(path, "global_step_50/data.pt")
    assert not h.at(h.scan(path), 50).saves[0].problem.unfinished


def test_a_missing_file_names_its_ranks(path):
    h.remove(path, "global_step_20/critic/*_rank_[13].pt")
    assert h.at(h.scan(path), 20).saves[0].problem.ranks == (1, 3)


@pytest.mark.parametrize("content", [None, b"", b"\xef\xbb\xbf50", b"release", b"-1", b"9" * 5000])
def test_a_bad_pointer_needs_a_repair(content, path):
    (path / h.POINTER).unlink()
    if content is not None:
        (path / h.POINTER).write_bytes(content)
    run = h.scan(path)
    assert (h.codes(run), h.latest(run)) == (["bad-state"], 50)
    assert run.needs_repair and run.series[0].pointer_fault
    [edit] = VERL.repair(run, h.at(run, 50)).edits
    assert (edit.before, edit.after) == (content, b"50")


def test_no_pointer_is_due_during_the_first_save(path):
    h.remove(path, h.POINTER, "global_step_[1345]0", "global_step_20/data.pt")
    run = h.scan(path)
    assert h.codes(run) == [] and run.checkpoints[0].saves[0].problem.unfinished


@pytest.mark.parametrize("gone", ["global_step_50", "global_step_50/*r*", "global_step_50/*"])
def test_a_pointer_to_nothing_falls_back(gone, path):
    h.remove(path, gone)
    run = h.scan(path)
    assert (h.latest(run), list(h.problems(run))) == (40, [50])


def test_a_pointer_with_no_saves_is_not_nothing_saved(path):
    h.remove(path, "global_step_*")
    assert h.problems(h.scan(path)) == {50: "global_step_50 is missing"}


@pytest.mark.parametrize("step", [40, 50])
@pytest.mark.parametrize("gone", ["actor", "critic", "actor/optim*", "critic/extra*", "actor/*.pt"])
def test_one_save_that_lacks_a_role_or_a_kind(gone, step, path):
    h.remove(path / f"global_step_{step}", gone)
    assert list(h.problems(h.scan(path))) == [step]


def test_a_role_that_rotation_took_early_is_no_damage_and_no_resume_point(path):
    h.remove(path, "global_step_[23]0/critic")
    run = h.scan(path)
    assert (h.problems(run), h.holds(run)) == ({}, {})
    assert [c.step for c in run.checkpoints if c.barred] == [20, 30]


def test_a_change_of_settings_still_looks_like_one_after_any_prune(path):
    h.remove(path, "global_step_[345]0/*/optim*")
    run = h.scan(path)
    assert (h.latest(run), h.codes(run), list(h.holds(run))) == (50, ["less-saved"], [20, 30, 50])
    h.remove(path, "global_step_40")
    assert h.problems(h.scan(path)) == {}


def test_a_step_saved_again_by_another_world(path):
    old = path / "global_step_20/actor/model_world_size_4_rank_0.pt"
    h.cut(shutil.copy2(old, path / "global_step_50/actor" / old.name))
    run = h.scan(path, Depth.data)
    assert (h.latest(run), run.ranks) == (50, (0, 1))


def test_cut_saves_are_abandoned_and_suggest_no_rollback(path):
    run = h.scan(path)
    repair = VERL.repair(run, h.at(run, 30))
    cuts = {save.path: Cut(None, "") for save in repair.cut}
    (path / h.POINTER).write_bytes(repair.edits[0].after)
    assert [c.step for c in h.scan(path, cuts=cuts).checkpoints if c.cut] == [40, 50]
    h.date(path / "global_step_40", h.START + 86400)
    del cuts[str(path / "global_step_40")]
    run = h.scan(path, cuts=cuts)
    assert [c.step for c in run.checkpoints if c.abandoned] == [50] and h.codes(run) == []


def test_a_copy_of_a_role_is_the_users(path):
    shutil.copytree(path / "global_step_30/actor", path / "global_step_30/actor_backup")
    run = h.scan(path)
    assert h.problems(run) == {} and len(h.at(run, 30).saves[0].user_files) == 8


def test_megatron_fsdp_is_kept_and_not_judged(path):
    for role in path.glob("global_step_*/*r*"):
        shutil.rmtree(role)
        shutil.copytree(h.RUNS / "dcp-2rank/step-10", role / "model/dist_ckpt")
    run = h.scan(path, Depth.data)
    assert (h.latest(run), h.problems(run), [c.step for c in run.checkpoints if c.unjudged]) == (
        50,
        {},
        [20, 30, 40, 50],
    )
    assert "other than FSDP" in VERL.unchecked(h.at(run, 50).saves[0], Depth.index)


def test_the_supervised_trainer_has_no_roles(path):
    h.remove(path, "global_step_[12]0", "*/critic")
    for save in h.saves(path):
        for item in (save / "actor").iterdir():
            item.rename(save / item.name)
        (save / "actor").rmdir()
        shutil.copy2((save / "data.pt").rename(save / "data_0.pt"), save / "data_1.pt")
    run = h.scan(path, Depth.data)
    assert h.latest(run) == 50 and h.at(run, 50).saves[0].files[0].path.endswith("/data_0.pt")
    h.remove(path, "global_step_50/data_1.pt")
    assert h.latest(h.scan(path)) == 40
