"""Each keep rule, at its edges."""

import pytest

from tests.changing.values import BROKEN, DAY, HOUR, NOW, kept, known, saved, with_rank

MIDNIGHT = NOW - 12 * HOUR


def at(*times, **fields):
    """Steps from 0, saved at these times."""
    return known(*(saved(n, time=time) for n, time in enumerate(times)), **fields)


@pytest.mark.parametrize(
    "other",
    [
        saved(2, abandoned=True),
        saved(2, outside=True),
        saved(2, unjudged="DeepSpeed state"),
        saved(2, barred="another world"),
        saved(2, rank=0, complete=False),
        with_rank(saved(2), presence="pruned"),
    ],
)
def test_what_does_not_use_up_a_count(other):
    assert kept(known(saved(0), saved(1), other, saved(3)), keep_last=2)[0] == 1


def test_saves_after_the_resume_point_do_not_use_up_a_count():
    assert kept(known(*map(saved, range(5)), latest=2), keep_last=2) == [1, 2, 3, 4]


@pytest.mark.parametrize("other", [{"barred": "another world"}, {"rank": 0}, {"problem": BROKEN}])
def test_whole_shared_saves_are_counted_apart_from_their_ranks(other):
    shared = [with_rank(saved(step), problem=BROKEN) for step in (1, 2)]
    assert kept(known(*shared, saved(3, **other), saved(4)), keep_last=2)[0] == 2


def test_the_remains_of_a_killed_prune_are_not_kept_for_lacking_a_time():
    remains = with_rank(saved(1), presence="pruned")
    assert kept(known(remains, saved(2, time=NOW)), keep_within="1h") == [2]


def test_every_keeps_multiples_and_the_first_of_each_later_block_of_each_phase():
    first = [saved(step) for step in (1, 3, 11, 12, 13)]
    second = [saved(step, phase="b") for step in (14, 15, 21, 22, 23)]
    assert kept(known(*first, *second), keep_every=10) == [11, 13, 14, 21, 23]
    assert kept(known(saved(10, problem=BROKEN), saved(11), saved(12)), keep_every=10)[0] == 10


@pytest.mark.parametrize(
    "rule",
    [
        {"keep_every": 10},
        {"keep_step": [7]},
        {"keep_daily": 1},
        {"keep_within": "1s"},
        {"keep_best": 1, "by": "loss"},
    ],
)
def test_a_rule_keeps_a_save_that_lacks_what_it_goes_by(rule):
    judged = [saved(step, time=step * DAY, metrics={"loss": -step}) for step in (1, 2)]
    assert kept(known(saved(None), *judged), **rule) == [None, 2]


@pytest.mark.parametrize(
    ("rule", "period"), [("keep_hourly", HOUR), ("keep_daily", DAY), ("keep_weekly", 7 * DAY)]
)
def test_periods_start_on_the_hour_at_midnight_and_on_monday(rule, period):
    offsets = (-period - 1, -period, -2, -1, 0, 1)
    facts = at(*(MIDNIGHT + offset for offset in offsets))
    assert (kept(facts, **{rule: 2}), kept(facts, **{rule: 3})) == ([3, 5], [0, 3, 5])


def test_a_period_in_the_future_stays_and_is_not_counted():
    facts = at(NOW - 2 * DAY, NOW - DAY, NOW + DAY, NOW + 2 * DAY, NOW)
    assert kept(facts, keep_daily=2) == [1, 2, 3, 4]


@pytest.mark.parametrize("rule", [{"keep_hourly": 2}, {"keep_within": "1h"}])
@pytest.mark.parametrize("guess", [{}, {"time": 5.0, "estimated": True}])
def test_file_times_count_only_when_asked_for(rule, guess):
    facts = known(*(saved(n, (n + 1) * HOUR, **guess) for n in range(3)))
    assert kept(facts, **rule) == [0, 1, 2]
    assert kept(facts, **rule, file_times=True) == [1, 2]


def test_within_counts_back_from_the_resume_point_and_includes_its_edge():
    assert kept(at(99, 100, 160, 5000, latest=2), keep_within="1m") == [1, 2, 3]


def test_within_keeps_all_if_the_resume_point_has_no_time():
    assert kept(at(1, 5000, None), keep_within="1m") == [0, 1, 2]


def test_within_counts_from_the_last_real_time_before_a_future_one():
    facts = at(99, 100, None, 160, NOW + 1, NOW + DAY, 5000, latest=5)
    assert kept(facts, keep_within="1m") == [1, 2, 3, 4, 5, 6]
    assert kept(at(NOW + 1, NOW + DAY), keep_within="1m") == [0, 1]


def test_size_keeps_what_fits_exactly_and_all_if_sizes_are_unknown():
    checkpoints = [*map(saved, range(4))]
    assert kept(known(*checkpoints), keep_size=30) == [1, 2, 3]
    assert kept(known(*checkpoints), keep_size=29) == [2, 3]
    assert kept(known(*checkpoints, sizes_known=False), keep_size=1) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("by", "best"), [("loss", 1), ("loss:min", 1), ("loss:max", 2), ("loss:MAX", 2)]
)
@pytest.mark.parametrize("in_file", [False, True])
def test_best_is_the_lowest_unless_told_and_nan_is_no_value(by, best, in_file):
    values = {0: 5, 1: 1, 2: 9, 3: float("nan"), 4: 5}
    facts = known(*(saved(s, metrics={"loss": 0 if in_file else v}) for s, v in values.items()))
    assert kept(facts, metrics=values if in_file else None, keep_best=1, by=by) == [best, 3, 4]


def test_each_phase_keeps_its_own_best():
    losses = [("a", 1), ("a", 2), ("a", 3), ("b", 4), ("b", 5), ("b", 6)]
    facts = known(*(saved(n, phase=p, metrics={"loss": n}) for p, n in losses))
    assert kept(facts, keep_best=1, by="loss") == [1, 3, 4, 6]


def test_a_barred_save_does_not_use_up_the_count_in_a_run_of_ranks_alone():
    facts = known(*(saved(n, rank=0, barred="another world" * (n == 2)) for n in range(4)))
    assert kept(facts, keep_last=2) == [1, 2, 3]
