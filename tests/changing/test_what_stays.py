"""Each condition of each protection, at its edge."""

from dataclasses import replace

import pytest

from ckptctl.model import File, Leftover, Repair, Series
from ckptctl.retention import gate
from ckptctl.retention.facts import Claims, Permissions, Trashed
from ckptctl.retention.policy import Policy
from tests.changing.values import (
    BROKEN,
    HOUR,
    NO_OPTIMIZER,
    NOW,
    UNFINISHED,
    kept,
    known,
    planned,
    saved,
    with_rank,
)

ABANDONED = Permissions(abandoned=True)
LEFTOVERS = Permissions(leftovers=True)
UNJUDGED = {"unjudged": "DeepSpeed state"}


def test_the_resume_point_stays_whatever_else_is_whole():
    assert kept(known(saved(1), saved(2, barred="another world"), saved(3), latest=1)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({}, [2, 3]),
        ({"barred": "another world"}, [1, 2, 3]),
        ({"weights_only": True}, [1, 2, 3]),
        ({"problem": BROKEN}, [1, 3]),
        ({"abandoned": True}, [1, 3]),
    ],
)
def test_behind_an_unjudged_resume_point_a_sure_one_stays(second, expected):
    facts = known(saved(1), saved(2, **second), saved(3, **UNJUDGED))
    assert kept(facts, ABANDONED) == expected


def test_a_save_after_the_resume_point_stays_unless_a_repair_cut_it_off():
    cut = saved(3, cut=True, abandoned=True)
    facts = known(saved(1), saved(2, problem=BROKEN), cut, latest=0)
    assert (kept(facts), kept(facts, ABANDONED)) == ([1, 2, 3], [1, 2])


def test_a_checkpoint_stays_if_any_series_points_at_it():
    series = (Series("/r", pointer="/r/3"), Series("/r/rank", 0, pointer="/r/1-rank"))
    assert kept(known(with_rank(saved(1)), saved(2), saved(3), series=series)) == [1, 3]


@pytest.mark.parametrize(("step", "stays"), [(19, False), (20, False), (21, True), (None, True)])
def test_an_abandoned_save_stays_until_the_run_has_reached_its_step(step, stays):
    facts = known(saved(step, abandoned=True, path="/r/old"), saved(20))
    assert kept(facts) == [step] * stays + [20]
    assert kept(facts, ABANDONED) == [20]


@pytest.mark.parametrize(
    ("between", "after", "stays"),
    [
        ([saved(30, phase="a")], [], False),
        ([saved(10, phase="a")], [], True),
        ([saved(30, phase="a", problem=BROKEN)], [], True),
        ([saved(30, phase="a", abandoned=True)], [], True),
        ([], [saved(30, phase="a")], True),
        ([], [], True),
    ],
)
def test_only_a_resumable_save_of_its_own_phase_overtakes_an_abandoned_one(between, after, stays):
    old, latest = saved(20, phase="a", abandoned=True), saved(100, phase="b")
    assert (20 in kept(known(old, *between, latest, *after, latest=1 + len(between)))) == stays


@pytest.mark.parametrize(
    "steps",
    [
        [(20, "a"), (30, "a"), (10, "b")],
        [(0, "a"), (5, "b")],
        [(1, "a"), (0, "a"), (5, "b")],
        [(1, "a"), (5, "a"), (0, "b")],
    ],
)
def test_an_abandoned_save_stays_above_either_its_phase_or_the_latest_step(steps):
    first, *rest = (saved(step, phase=phase) for step, phase in steps)
    assert 0 in planned(known(replace(first, abandoned=True), *rest)).keep


def test_an_earlier_phase_keeps_its_last_save_its_last_whole_one_and_its_last_weights():
    first = [saved(1), saved(2), saved(3, problem=NO_OPTIMIZER), saved(4, problem=BROKEN)]
    second = [saved(5, phase="b"), saved(6, phase="b")]
    assert kept(known(*first, *second)) == [2, 3, 4, 6]


@pytest.mark.parametrize(
    "other",
    [
        saved(2, abandoned=True),
        saved(2, presence="swept"),
        saved(None),
        saved(2, rank=0),
        with_rank(saved(2), presence="pruned"),
    ],
)
@pytest.mark.parametrize("problem", [None, BROKEN])
def test_what_does_not_end_a_phase(other, problem):
    series = (Series("/r"), Series("/r/rank", 0))
    last, latest = saved(1, problem=problem), saved(9, phase="b")
    assert kept(known(other, last, other, latest, series=series), ABANDONED)[-2:] == [1, 9]


def test_a_phases_shared_save_is_whole_without_its_ranks():
    first = [saved(1), with_rank(saved(2), problem=BROKEN), saved(3, problem=BROKEN)]
    assert kept(known(*first, saved(9, phase="b"))) == [1, 2, 3, 9]


def test_a_run_of_ranks_alone_keeps_the_ends_of_its_phases_too():
    first = [saved(n, rank=0, problem=p) for n, p in enumerate([None, None, NO_OPTIMIZER, BROKEN])]
    facts = known(*first, saved(9, rank=0, phase="b"), series=(Series("/r", 0),))
    assert kept(facts) == [1, 2, 3, 9]


def test_another_directorys_save_stays():
    assert kept(known(saved(1, outside=True), saved(2))) == [1, 2]


@pytest.mark.parametrize("path", ["/r/sub", "/r/sub/1", "/r/sub/1/f", "/r/sub/1/empty"])
def test_a_save_is_claimed_by_its_folder_its_name_a_file_or_a_directory(path):
    first = saved(1, path="/r/sub/1", directories=("/r/sub/1/empty",))
    assert kept(known(first, saved(2), saved(3), claims=Claims(paths={path: ["why"]}))) == [1, 3]


def test_a_claim_on_a_step_holds_against_prune_and_empty_trash_and_is_told_by_repair():
    trashed = Trashed("/t", (File("/t/1/f", 1, 1, ""),), (), "any", (1,))
    facts = known(saved(0), saved(1), saved(2), claims=Claims({1: ["pinned"]}), trash=[trashed])
    assert kept(facts) == [1, 2]
    assert gate.empty_trash(facts).files == ()
    first, second, _ = facts.run.checkpoints
    assert "pinned" in gate.repair(facts, first, Repair(aside=second.saves), True, True).warnings[0]


def test_leftovers_covers_an_unlisted_save_only_if_it_is_unfinished():
    problems = {1: None, 2: BROKEN, 3: UNFINISHED, None: UNFINISHED}
    facts = known(*(saved(s, listed=False, problem=p) for s, p in problems.items()), saved(9))
    assert (kept(facts), kept(facts, LEFTOVERS)) == ([1, 2, 3, None, 9], [1, 2, 9])


@pytest.mark.parametrize(("age", "stays"), [(HOUR - 1, True), (HOUR, False)])
def test_the_grace_period_is_an_hour_from_the_last_write(age, stays):
    leftover = Leftover("/r/t", (File("/r/t/a", 1, 1, ""), File("/r/t/b", 1, NOW - age, "")))
    facts = known(saved(1, NOW - age, listed=False), saved(2), leftovers=(leftover,))
    plan = planned(facts, Permissions(unlisted=True, leftovers=True))
    assert (not plan.remove, not plan.leftovers) == (stays, stays)


def test_an_unlisted_save_of_unknown_age_stays():
    facts = known(saved(1, listed=False, files=()), saved(2))
    assert kept(facts, Permissions(unlisted=True)) == [1, 2]


@pytest.mark.parametrize(
    "no_witness",
    [
        saved(5, phase="b"),
        saved(5, abandoned=True),
        saved(5, presence="swept", files=()),
        saved(None),
        saved(25),
    ],
)
def test_an_abandoned_save_that_stays_keeps_the_first_save_that_shows_it(no_witness):
    before, old = saved(1, hold="held"), saved(20, abandoned=True, hold="held", path="/r/old")
    plan = planned(known(before, old, no_witness, saved(10), saved(20), saved(30)))
    assert (3 in plan.keep, 4 in plan.keep) == (True, False)


def test_a_save_of_the_same_step_is_a_witness_and_one_witness_is_enough():
    old = [saved(step, abandoned=True, hold="held", path=f"/r/old{step}") for step in (20, 10)]
    assert kept(known(*old, saved(15), saved(10), saved(30))) == [20, 10, 10, 30]
    assert kept(known(old[0], saved(10), saved(15, hold="held"), saved(30))) == [20, 15, 30]


def test_what_a_repair_cut_off_needs_no_witness():
    assert kept(known(saved(20, abandoned=True, cut=True), saved(10), saved(30))) == [20, 30]


def test_a_checkpoint_that_shares_a_file_with_a_witness_stays():
    old, witness = saved(20, abandoned=True, hold="held"), saved(10)
    twin = saved(25, files=witness.saves[0].files)
    assert kept(known(old, witness, twin, saved(26), saved(30))) == [20, 10, 25, 30]


def test_what_verify_found_only_adds_to_what_stays():
    facts = known(saved(1), saved(2), saved(3))
    verified = known(saved(1), saved(2, problem=BROKEN), saved(3))
    plan = gate.prune(facts, [(Policy(keep_last=2), None)], Permissions(), verified)
    assert [*plan.keep] == [0, 1, 2]


def test_each_of_several_policies_keeps():
    policies = [(Policy(keep_step=[step]), None) for step in (1, 3)]
    assert gate.prune(known(*map(saved, range(5))), policies, Permissions()).remove == (0, 2)


@pytest.mark.parametrize("remains", [{}, {"files": (), "directories": ("/r/1",)}])
def test_the_remains_of_a_pruned_save_go_and_a_bare_name_is_left_alone(remains):
    first, name = saved(1, presence="pruned", **remains), saved(2, presence="pruned", files=())
    assert planned(known(first, name, saved(3))).remove == (0,)


def test_a_live_job_stops_any_repair():
    facts = known(saved(1), live=True)
    assert gate.repair(facts, facts.run.checkpoints[0], Repair(), True, False).needs_stop


def test_a_repair_says_that_it_moves_the_users_files():
    facts = known(saved(1), saved(2, problem=BROKEN, user_files=(File("/r/2/x", 1, 1, ""),)))
    first, last = facts.run.checkpoints
    (warning,) = gate.repair(facts, first, Repair(aside=last.saves), False, False).warnings
    assert "/r/2" in warning and "yours" in warning


def test_a_spared_change_keeps_its_files_its_directories_and_its_record():
    trash = [
        Trashed(path, (File(f"{path}/f", 1, 1, ""),), (f"{path}/empty", path))
        for path in ("/t/1", "/t/2")
    ]
    for claimed in "/t/1/f", "/t/1/empty":
        plan = gate.empty_trash(known(saved(9), trash=trash, claims=Claims({}, {claimed: ["why"]})))
        assert (plan.files, plan.directories) == (trash[1].files, trash[1].directories)
        assert plan.spared == {"/t/1"}


def test_the_trash_stays_while_the_pointers_save_is_only_a_name():
    trashed = Trashed("/t", (File("/t/2/f", 1, 1, ""),), (), origins=("/r/2",))
    series = (Series("/r", pointer="/r/2"),)
    facts = known(saved(1), saved(2, presence="pruned", files=()), series=series, trash=[trashed])
    assert not gate.empty_trash(facts).files
    assert gate.empty_trash(replace(facts, trash=[replace(trashed, origins=("/r/0",))])).files


def test_an_abandoned_save_that_goes_needs_no_witness():
    assert kept(known(saved(20, abandoned=True), saved(10), saved(30))) == [30]
