"""Lists of steps, and bytes as text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptctl import text

GRID = range(500, 6001, 500)


def test_a_list_of_steps_shows_its_holes():
    kept = [2500, 3000, 3500, 6000]
    gone = [step for step in GRID if step not in kept]
    assert text.spans(gone, kept) == "500-2000, 4000-5500"
    assert text.steps(gone) == "8 steps (500-2000, 4000-5500, every 500)"
    assert text.steps(GRID[::2]) == "6 steps (500-5500, every 1000)"
    assert text.steps([1, 2, 3, 5, 9]) == "5 steps (1-3, 5, 9)"


def test_a_long_list_counts_the_steps_that_it_leaves_out():
    assert text.spans(range(0, 40, 2), range(1, 40, 2), 4) == "0, 2, 4, 16 others, 38"


@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)))
def test_a_range_covers_the_chosen_steps_and_no_other(chosen, others):
    covered = set()
    for part in filter(None, text.spans(chosen, others, None).split(", ")):
        first, _, last = part.partition("-")
        span = set(range(int(first), int(last or first) + 1))
        assert not (last and span & others)
        covered |= span
    assert covered & (chosen | others) == chosen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_reads_alike_in_every_encoding(encoding):
    assert text.decode("step,modèle\n".encode(encoding)) == ("step,modèle\n", encoding)
