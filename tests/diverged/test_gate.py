"""Each reason that a divergence gives to keep or to sample, on runs built from values."""

from dataclasses import replace

from ckptctl.analysis import divergence
from ckptctl.model import Divergence, File, Repair
from ckptctl.retention import gate, stripping
from ckptctl.retention.facts import Permissions, Trashed
from ckptctl.retention.policy import Policy
from tests.changing.values import BROKEN, kept, known, saved

ANYTHING = Permissions(abandoned=True, diverged=True)


def finite(*steps, **fields):
    return [saved(step, sampled=True, **fields) for step in steps]


def nan(*steps, **fields):
    return finite(*steps, diverged=True, **fields)


def stretches(*checkpoints):
    return [one[1:] for one in divergence.unresolved(known(*checkpoints).run)]


def test_the_job_is_past_only_with_a_sampled_save_of_its_branch():
    def stays(*later):
        recorded = [Divergence("", 5, 5, (1,))]
        return 1 in kept(known(*finite(1, 2, 3, 4), *later, latest=3, recorded=recorded), ANYTHING)

    assert not stays(*finite(6))
    assert stays(*finite(5))
    assert stays(saved(6))
    assert stays(*finite(6, abandoned=True))
    assert stays(*finite(6, phase="other"))


def test_an_abandoned_branch_is_not_what_the_nan_descends_from():
    old = finite(25, abandoned=True)
    assert stretches(*finite(10, 20), *old, *finite(30), *nan(40)) == [(40, 40, (10, 20, 30))]


def test_a_second_divergence_below_the_first_has_its_own_saves():
    both = [*finite(1, 2, 3, 4), *nan(5, 6, abandoned=True), *nan(3, abandoned=True)]
    assert stretches(*both) == [(5, 6, (2, 3, 4)), (3, 3, (1, 2))]


def test_the_end_of_each_abandoned_branch_is_sampled():
    run = known(*finite(1), *finite(2, 9, 2, 3, abandoned=True), *finite(2)).run
    assert divergence.ends(run) == [2, 4, 5]


def test_saves_whose_history_differs_from_the_nan_saves_stay_too():
    facts = known(*finite(1, job=0), *finite(2, 3, 4, 5, job=1), *nan(6, job=0), latest=4)
    assert kept(facts, ANYTHING) == [1, 3, 4, 5]


def test_nan_is_neither_the_newest_weights_nor_the_end_of_a_phase():
    first = [*finite(1, phase="a"), *nan(2, phase="a")]
    assert kept(known(*first, *finite(3), *nan(4), latest=2), ANYTHING) == [1, 3]


def test_the_newest_optimizer_is_sampled_and_must_be_finite():
    facts = known(*finite(1), saved(2), *finite(3, no_optimizer=True))
    assert gate.relied_on(gate.Grounds(facts, [], Permissions())) == {1, 2}
    facts = known(*finite(1), *nan(2), *finite(3, no_optimizer=True))
    assert [one.subject for one in stripping.last_optimizers(facts)] == [0]


def test_a_stand_in_for_a_corrupt_save_is_sampled():
    facts = known(saved(1), saved(2), saved(3))
    verified = known(saved(1), saved(2), saved(3, problem=BROKEN), latest=1)
    grounds = gate.Grounds(facts, [(Policy(keep_last=1), None)], Permissions(), verified)
    assert gate.relied_on(grounds) == {1, 2}
    assert gate.relied_on(grounds._replace(verified=None)) == {2}


def test_another_jobs_nan_is_not_left_in_the_trash_for_good():
    (target,), (last,), (dead,) = finite(1, job=0), finite(2, job=1), nan(3, job=1)
    facts = replace(known(target, last, dead), latest=0)
    plan = gate.repair(facts, target, Repair(aside=(*last.saves, *dead.saves)), True, True)
    assert plan.never_emptied == (last.saves[0].path,)


def test_an_unsampleable_save_does_not_end_a_stretch():
    unknown = saved(3, unsampleable="it is encrypted")
    assert stretches(*finite(1), *nan(2), unknown, *nan(4)) == [(2, 4, (1,))]


def test_a_new_branch_that_is_nan_at_once_has_its_own_saves():
    old = [*finite(4, 5, 6, abandoned=True), *nan(7, abandoned=True)]
    assert stretches(*finite(1, 2, 3), *old, *nan(8)) == [(7, 7, (4, 5, 6)), (8, 8, (1, 2, 3))]


def test_a_barred_or_unnumbered_save_hides_no_end():
    assert divergence.ends(known(saved(1), saved(2), saved(3, barred="is newer")).run) == [1, 2]
    assert divergence.ends(known(replace(saved(1), step=None), saved(2)).run) == [0, 1]


def test_a_recorded_nan_with_no_step_lapses_with_its_save():
    recorded = [Divergence("", None, None, (1,))]
    assert kept(known(*finite(1, 2), recorded=recorded), ANYTHING) == [2]


def test_a_nan_save_is_not_the_whole_one_that_lets_the_trash_go():
    trashed = Trashed("/run/trash/1", (File("/run/trash/1/9", 1, 0.0, ""),), (), steps=(9,))
    assert not gate.empty_trash(replace(known(*nan(1)), latest=None, trash=[trashed])).files
    assert gate.empty_trash(replace(known(*finite(1)), trash=[trashed])).files
