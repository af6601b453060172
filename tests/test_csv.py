"""Metrics files and trial tables share one reader, and so read a file alike."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptctl import text
from ckptctl.errors import InputError
from ckptctl.lineage import tables
from ckptctl.retention import metrics


def as_metrics(content):
    return metrics.parse(content, "loss", "m.csv")


def cells(content, column):
    return [row.cells[column] for row in tables.parse(content, "t.csv").rows]


def as_trials(content):
    pairs = zip(cells(content, "step"), cells(content, "loss"), strict=True)
    return {int(step): float(loss) for step, loss in pairs}


@given(
    st.lists(st.integers(-(10**7), 10**7), max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([".", ",", ".,", ",.", ", ", ".'"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.sampled_from(["", "Sweep 7\n\n", "# made by a script\n", "sep=;\n"]),
)
def test_both_read_a_file_as_people_save_it(numbers, separator, marks, newline, encoding, title):
    losses = dict(enumerate([0.5, *(n / 100 for n in numbers)], 1))
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerow(["step", "note", "loss"])
    for step, loss in losses.items():
        spelled = f"{loss:,}".translate({ord("."): marks[0], ord(","): marks[1:]})
        writer.writerow([step, "a; b, c", spelled])
    content, _ = text.decode((title + out.getvalue()).replace("\n", newline).encode(encoding))
    assert as_metrics(content) == as_trials(content) == losses


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('step,loss\n1,"0,5"\n2,0.25\n', {1: 0.5, 2: 0.25}),
        ("step;loss\n1;1,234\n2;0,5\n", {1: 1.234, 2: 0.5}),
        ("step;loss\n1;1,234\n2;0.5\n", {1: 1234, 2: 0.5}),
        ("step;loss\n1;1.234\n2;2.000,5\n", {1: 1234, 2: 2000.5}),
        ("step;loss\n1.000;0,5\n2.000;1\n", {1000: 0.5, 2000: 1}),
        ('step,loss\n"1,000",0.5\n"1,000,000",1\n', {1000: 0.5, 10**6: 1}),
        ("step,loss\n500,0.5\n1.000,1\n", {500: 0.5, 1000: 1}),
        ("step,loss\n500.000,0.5\n1000.000,1\n", {500: 0.5, 1000: 1}),
        ("step,loss\n1,85 %\n2,9%\n3,\n", {1: 85, 2: 9}),
        ("step,loss\n1,inf\n2,NaN\n3,\u22121e-3\n1e3,.5\n", {1: 1e999, 3: -0.001, 1000: 0.5}),
        ("step,loss\n1,2\n# resumed, twice, by hand\nstep,loss\n2,1\nTotal,3\n", {1: 2, 2: 1}),
        ('step,loss,note\n1,2,"two\nlines\n"\n2,1,"still writ', {1: 2, 2: 1}),
    ],
)
def test_numbers_that_their_column_explains(content, values):
    assert as_metrics(content) == values


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("1;1,234\n2;999", "line 2: the comma"),
        ("1;1,234\n2;1.100", "line 2: the comma"),
        ("1;0,5\n2;1.234", "line 3: the point"),
        ("1;0,5\n2;0.4\n3;1,234", "line 4: the comma"),
        ("100.000;0.5\n200.000;0.4", "line 2: the point"),
        ("1;1.5,2", "not a number"),
        ("1;1 2", "not a number"),
        ("1;85%\n2;0.9", "percentage on line 2"),
        ("1.5;1", "not a whole number"),
        ('1;"2\n2;1\n3;0', "never closes"),
    ],
)
def test_a_metric_in_doubt_is_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        as_metrics(f"step;loss\n{rows}\n")


@pytest.mark.parametrize(
    ("column", "given"),
    [
        ("visible", ["0,1", "2,3"]),
        ("gpu_ids", ["0,2", "1,3"]),
        ("hidden", ["64,32", "128,64"]),
        ("hidden", ["128,256,512", "64"]),
        ("peak", ["1,234", "999"]),
    ],
)
def test_a_trials_list_stays_text(column, given):
    content = f'name,{column}\na,"{given[0]}"\nb,"{given[1]}"\n'
    assert cells(content, column) == given


def test_one_columns_decimal_commas_explain_anothers_points():
    content = "step;lr;loss\n1;0,5;1.200\n2;0,25;900\n"
    assert cells(content, "loss") == ["1200", "900"]
    with pytest.raises(InputError, match="the point"):
        as_metrics(content)
    content = "step;gpus;loss\n1;0,1;1.200\n2;2,3;900\n"
    assert as_metrics(content) == as_trials(content) == {1: 1.2, 2: 900}
