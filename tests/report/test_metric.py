"""The report's chart of a metric."""

import math
import random
import re
import shutil

import pytest

from ckptctl.api.report import report
from ckptctl.model import Checkpoint, Run, Save
from ckptctl.retention.policy import Policy
from ckptctl.scores import Scores
from ckptctl.views.html import metric
from tests.reading.logged_jobs import LoggedJob, write_events
from tests.support import FIXTURES, cli

NAN = FIXTURES / "nan-runs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def marks(page):
    found = re.findall(r'href="#m-(\w+)"[^>]*><title>step (\d+)', page.read_text())
    return {int(step): kind for kind, step in found if kind not in ("above", "below")}


def chart(curves, saves=(), higher=False):
    values = dict(curves[-1])
    saved = tuple(Checkpoint(step, (Save(str(step), 0, None, step),)) for step in saves)
    scores = Scores("loss", "", {str(step): values[step] for step in saves}, curves=curves)
    return metric.draw(Run("run", "files", (), saved), scores, higher, [0] if saves else [], ())


def scored_run(path, **state):
    """Only its last two saves are left, and its history has every evaluation."""
    rows = [(10, 0.9, 0.1), (20, 0.7, 0.3), (30, 0.4, 0.6), (40, 0.5, 0.8)]
    history = [{"step": n, "eval_loss": loss, "eval_accuracy": right} for n, loss, right in rows]
    return LoggedJob(path).saves(30, 40, log_history=history, **state)


def test_kept_best_and_diverged_are_marked(out):
    report(NAN / "tf-nan", out, Policy(keep_last=1))
    found = marks(out)
    assert [found[step] for step in (10, 40, 50, 60, 80)] == [
        *("goes", "kept", "kept", "diverged", "diverged")
    ]
    assert [*found.values()].count("best") == 1
    assert "The weights are NaN at steps 60, 70, 80." in out.read_text()


@pytest.mark.parametrize(
    ("state", "options", "name", "best"),
    [
        ({}, [], "eval_loss", 30),
        ({"best_metric": 0.8}, [], "eval_accuracy", 40),
        ({"best_metric": 0.8}, ["--keep-best", 1, "--by", "eval_loss"], "eval_loss", 30),
        ({}, ["--by", "eval_accuracy:max"], "eval_accuracy", 40),
        ({}, ["--by", "eval_accuracy", "--keep-last", 1], "eval_accuracy", 30),
    ],
)
def test_which_metric_is_drawn(tmp_path, out, state, options, name, best):
    cli("report", scored_run(tmp_path / "run", **state), "-o", out, *options)
    assert f'<span class="name">{name}</span>' in out.read_text()
    assert marks(out)[best] == "best"
    assert re.search(r'class="line" d="M0 [^"]* 333 ', out.read_text())  # from step 10


def test_a_file_of_metrics(tmp_path, out):
    (tmp_path / "scores.csv").write_text("step,bleu\n30,21\n40,19\n")
    options = ["--by", "bleu:max", "--metrics", tmp_path / "scores.csv"]
    cli("report", scored_run(tmp_path / "run"), "-o", out, *options)
    assert marks(out) == {30: "best", 40: "kept"}


def test_a_name_that_no_run_or_only_some_have(tmp_path, out):
    scored_run(tmp_path / "runs/a")
    shutil.copytree(NAN / "tf-nan", tmp_path / "runs/b")
    said = cli("report", tmp_path / "runs", "-o", out, "--by", "acuracy", code=2).stderr
    assert "eval_accuracy" in said and not out.exists()
    cli("report", tmp_path / "runs", "-o", out, "--by", "eval_accuracy")
    assert out.read_text().count('class="metric"') == 1
    assert "records no metric" in out.read_text()


@pytest.mark.parametrize("ruined", [1, 60, 900])
def test_a_ruined_stretch_does_not_flatten_the_rest(ruined):
    curve = [(n, 3 - n / 100) for n in range(100)] + [(100 + n, 1e7) for n in range(ruined)]
    drawn = chart([curve], saves=[0, 99])
    assert abs(drawn.marks[0].y - drawn.marks[1].y) > 0.8 * metric.HEIGHT
    assert drawn.beyond and drawn.extreme == "1e+07"


def test_a_score_that_grows_stays_on_the_scale():
    assert not chart([[(n, 1e-4 + n * n) for n in range(100)]], higher=True).beyond


def test_nan_breaks_the_line_and_a_restart_dashes_it():
    first = [(n, math.nan if 40 <= n < 60 else 2.0) for n in range(91)]
    drawn = chart([first, [(n, 1.0) for n in range(81, 101)]])
    assert (drawn.line.count("M"), drawn.nan) == (2, [pytest.approx((39.5, 20))])
    assert drawn.undone.startswith("M800 ")


def test_two_files_of_one_step_are_no_crowd():
    assert not chart([[(4, 0.3), (6, 0.5)]], saves=[4, 6, 6]).crowded


def test_the_drawing_is_bounded():
    rng = random.Random(0)
    curve = [(n, math.nan if n % 7 == 3 else rng.random() + 1) for n in range(70_000)]
    drawn = chart([curve[:50_000]] * 3 + [curve], saves=range(0, 70_000, 70))
    assert len(drawn.line + drawn.undone) < 6000 and len(drawn.marks) <= 41 and len(drawn.nan) == 1
    assert drawn.marks[-1].kind == "best"


def test_any_values_can_be_drawn():
    rng = random.Random(0)
    odd = [0.0, 5e-324, 1e-40, 1.0, 1 + 2e-16, -1.0, 1e7, 1.7e308, -1.7e308, math.inf, math.nan]
    for _ in range(2000):
        drawn = chart(
            [[*enumerate(rng.choices(odd, k=rng.randint(1, 4)))]], [0], rng.random() < 0.5
        )
        assert len(drawn.values) <= 8 and all(0 <= mark.y < 170 for mark in drawn.marks)


def test_the_chart_in_a_browser(visit, out, tmp_path):
    for name in ("hf-nan", "tf-nan"):
        shutil.copytree(NAN / name, tmp_path / "runs" / name)
    long = LoggedJob(tmp_path / "runs/long").saves(2_000_000, log_history=[])
    points = [("train/loss", n * 10_000, n * 100.0, 9e-5 + 1e-7 / n) for n in range(1, 201)]
    write_events(long / "runs", points)
    report(tmp_path / "runs", out, Policy(keep_last=1))
    for width in (1100, 360):
        check_layout(visit(out, width), width)


def check_layout(page, width):
    page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    script = """(plot, selector) => [...plot.querySelectorAll(selector)]
        .map(own => own.getBoundingClientRect()).filter(box => box.width)
        .map(box => [box.left, box.right, box.top, box.bottom])"""
    plots = page.locator(".metric .plot").all()
    assert len(plots) == 3
    for plot in plots:
        labels = plot.evaluate(script, "text")
        assert all(box[0] >= 0 and box[1] <= width for box in labels)
        for n, a in enumerate(labels):
            assert all(
                a[1] <= b[0] or b[1] <= a[0] or a[3] <= b[2] or b[3] <= a[2] for b in labels[:n]
            )
        ((_, _, top, bottom),) = plot.evaluate(script, ".line")
        assert bottom - top > 100
    # Each diverged save lies under the hatching, whatever the width.
    ((left, right, _, _),) = plots[0].evaluate(script, ".nan")
    crosses = plots[0].evaluate(script, "[href='#m-diverged']")
    assert crosses and all(left < (box[0] + box[1]) / 2 < right + 1 for box in crosses)
    fill = "name => getComputedStyle(document.getElementById(name)).fill"
    assert page.evaluate(fill, "m-goes") == "rgb(255, 255, 255)" != page.evaluate(fill, "m-kept")


def test_a_tag_stays_text(tmp_path, out):
    run, tag = LoggedJob(tmp_path / "run").saves(20), '<img src=x>"\x1b'
    write_events(run / "runs", [(tag, step, step, 1 / step) for step in (10, 20)])
    report(run, out, by=tag)
    assert marks(out) == {20: "best"} and "<img" not in out.read_text()
    assert "\x1b" not in out.read_text()
