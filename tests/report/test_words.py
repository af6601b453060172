"""The terminal and the page use the same words, and they are those of docs/concepts.md."""

import json
import re
import time

import pytest

from ckptctl.views import speed_words, words
from ckptctl.views.terminal.screen import ago
from tests.formats import helpers
from tests.report import runs
from tests.report.test_report import words as page_text
from tests.support import ROOT, cli, cli_json, copy_run


def weights_only(top):
    run = helpers.copy("hf-1rank", top)
    (run / "checkpoint-10/optimizer.pt").unlink()
    return run


def unjudged(top):
    run = weights_only(top)
    (run / "checkpoint-10/global_step10").mkdir()
    (run / "checkpoint-10/global_step10/model_states.pt").write_bytes(b"state")
    return run


def incomplete(top):
    runs.write_series(top / "run/rank_0", runs.steady(3))
    return runs.write_series(top / "run/rank_1", runs.steady(2)).parent


def repaired(top):
    """Its abandoned checkpoints are the broken ones."""
    run = runs.damaged(top)
    cli("repair", run, "--apply")
    return run


STATES = {
    "weights-only": weights_only,
    "unjudged": unjudged,
    "incomplete": incomplete,
    "broken": runs.damaged,
    "abandoned": repaired,
}


@pytest.mark.parametrize("state", STATES)
def test_one_word_for_one_state(tmp_path, state):
    run, page = STATES[state](tmp_path), tmp_path / "report.html"
    rows = cli("ls", run).stdout.splitlines()[2:]
    assert {row.split()[2] for row in rows} == {"whole", state}
    assert all(
        row["reason"]
        for row in cli_json("ls", run)["runs"][0]["checkpoints"]
        if row["status"] == state
    )
    legend = next(
        line for line in cli("audit", run, code=None).stdout.split("\n") if " whole  " in line
    )
    assert legend.split()[1::2] == ["whole", state]
    cli("report", run, "-o", page)
    caption = page.read_text().partition("<figcaption>")[2].partition("</figcaption>")[0]
    assert re.sub("<[^>]*>", " ", caption).split() == ["whole", state]
    assert f'<pattern id="{state}"' in page.read_text() and f"url(#{state})" in page.read_text()


def test_the_concepts_page_has_every_word():
    page = (ROOT / "docs/concepts.md").read_text()
    table = page.partition("## Statuses")[2].partition("## ")[0]
    documented = re.findall(r"^\| ([a-z-]+) \| . \| `([a-z-]+)`", table, re.MULTILINE)
    assert {word for word, _ in documented} == {*words.CELLS.values(), "archived"}  # a map: removed
    assert all(words.status(value) == word for word, value in documented)
    for depth, shown in re.findall(
        r"^\| `(state|files|index|data)` \| (.*?) \|", page, re.MULTILINE
    ):
        assert words.checked(depth) == f"checked: {shown}"


def test_json_keeps_its_values(tmp_path):
    listed = cli_json("ls", copy_run("electra-4rank", tmp_path))["runs"][0]
    assert (listed["checked"], listed["checkpoints"][0]["status"]) == ("index", "consistent")


def test_a_removal_list_shows_its_holes(tmp_path):
    run, page = runs.write_series(tmp_path / "run", runs.steady(12)), tmp_path / "report.html"
    rules = ["--keep-last", 1, *(w for n in (2500, 3000, 3500) for w in ("--keep-step", n))]
    assert "  remove  500-2000, 4000-5500\n" in cli("prune", run, *rules).stdout
    assert "500, 1000, 1500, 2000, 4000, 4500," in cli("prune", run, *rules, "--all").stdout
    cli("report", run, "-o", page, *rules)
    assert "Would go: 500-2000, 4000-5500 " in page_text(page)


def test_a_list_of_what_a_rule_keeps_shows_its_holes(tmp_path):
    run = runs.write_series(tmp_path / "run", runs.steady(7))
    assert "1000, 2000, 3000\n" in cli("prune", run, "--keep-every", 1000).stdout


def test_checkpoints_with_no_step_are_counted():
    assert words.step_list([None, 5], []) == "5 and 1 checkpoint with no step"
    assert words.step_list([None, None], [5]) == "2 checkpoints with no step"


@pytest.mark.parametrize(
    ("seconds", "said"),
    [(86400, "1 day"), (9000, "2.5 h"), (600, "10 min"), (1.14159, "1.142 s"), (2e-5, "0.02 ms")],
)
def test_time_per_step_takes_a_fitting_unit(seconds, said):
    assert speed_words.per_step(seconds) == f"{said} per step"


def test_ages():
    assert ago(time.time(), estimated=True) == "just now"
    assert ago(time.time() - 7300, estimated=True) == "about 2 hours ago"
    assert ago(time.time() + 7300, estimated=True) == "in 2 hours"


@pytest.mark.parametrize("count", [1, 2])
def test_unread_files_beside_sound_runs_are_a_warning_in_every_view(tmp_path, count):
    top, page = tmp_path / "runs", tmp_path / "report.html"
    for number in range(count):
        runs.write_series(top / f"job{number}", runs.steady(3))
    (top / "other").mkdir()
    size = (top / "other/last.ckpt").write_bytes(
        (helpers.RUNS / "hf-1rank/checkpoint-10/optimizer.pt").read_bytes()
    )
    said = f"Not read in {top}: other/last.ckpt"
    for command in ("audit", "verify"):
        shown = cli(command, top)
        assert shown.stdout.startswith("! ") and shown.output.count(said) == 1
    written = cli("report", top, "-o", page, "--json")
    assert written.stderr.count(said) == 1
    assert json.loads(written.stdout)["unread"] == cli_json("audit", top)["unread"] != []
    assert said in page_text(page) and "No errors" in page_text(page)
    assert f"\nckptctl_unread_bytes {size}.0" in cli("audit", top, "--format", "prometheus").stdout
