"""One run's attempts, and the forms of output."""

import re

from ckptctl.api import lineage
from ckptctl.session import Session
from ckptctl.survey.survey import surveys
from tests.lineage.runs import kept, run
from tests.support import FIXTURES, cli, cli_json, copy_run

HOSTILE = 'a"]; n9 -> n0 [x=\\N <b>&amp;`%%{init}|\x1b[31m\nend'


def shown(path):
    content = cli_json("lineage", "show", path)
    return content, [(a["first_step"], a["last_step"], a["began"]) for a in content["attempts"]]


def test_a_rollback_and_its_cost_outlive_a_prune(tmp_path):
    path = copy_run("rollback", tmp_path)
    content, attempts = shown(path)
    assert attempts == [(500, 4000, "start"), (2500, 3000, "rollback")]
    (rollback,) = content["rollbacks"]
    assert rollback["abandoned"] == [3500, 4000]
    assert (rollback["to_step"], rollback["lost_steps"]) == (2000, 2000)
    assert round(rollback["lost_seconds"]) == 2277
    assert "abandoned steps 3500, 4000" in cli("lineage", "show", path).stdout
    kept(path, "--apply", "--include-abandoned")
    assert cli_json("lineage", "show", path, "--db", tmp_path / "new.db")["rollbacks"] == [rollback]


def test_what_a_repair_cut_off_is_abandoned(tmp_path):
    cli("repair", run(tmp_path / "job"), "--to", 200, "--apply")
    (rollback,) = shown(tmp_path / "job")[0]["rollbacks"]
    assert (rollback["to_step"], rollback["abandoned"]) == (200, [300, 400])


def test_phases_abandon_nothing():
    content, attempts = shown(FIXTURES / "tf-runs/electra-two-phase")
    assert attempts == [(500, 3000, "start"), (0, 1000, "phase")]
    assert [phase["name"] for phase in content["phases"]] == ["ckpt", "ckpt-p2"]
    assert content["rollbacks"] == []


def test_a_restart_is_a_guess():
    content, attempts = shown(FIXTURES / "tf-runs/electra-4rank")
    assert attempts == [(500, 3450, "start"), (3500, 6000, "restart")]
    assert content["attempts"][1]["guess"]


def test_a_step_that_never_was_and_a_folder_with_nothing(tmp_path):
    assert cli_json("lineage", "show", tmp_path, code=3)["ancestors"] == []
    assert "step 7" in cli("lineage", "show", f"{run(tmp_path / 'job')}@7", code=2).stderr


def test_an_index_that_cannot_be_used_leaves_the_records(tmp_path):
    cli("lineage", "link", run(tmp_path / "b"), f"{run(tmp_path / 'a')}@100")
    (tmp_path / "bad.db").write_text("not a database " * 100)
    result = cli("lineage", "show", tmp_path / "b", "--db", tmp_path / "bad.db")
    assert "at step 100" in result.stdout and result.stderr.count("bad.db") == 1


def test_hostile_names_stay_text(tmp_path):
    child = run(tmp_path / "child")
    cli("lineage", "link", child, f"{run(tmp_path / HOSTILE)}@100")
    forms = ("tree", "dot", "mermaid")
    tree, dot, mermaid = (cli("lineage", "show", child, "--format", f).stdout for f in forms)
    assert "\x1b" not in tree + dot + mermaid
    bare = re.sub(r'"(?:[^"\\\n]|\\[\\"n])*"', "T", dot).splitlines()[3:]
    assert bare == ["  n0 [label=T, style=bold];", "  n1 [label=T];", "  n1 -> n0 [label=T];", "}"]
    bare = re.sub(r'"(?:[\w /.,()-]|#\d+;|<br/>)*"', "T", mermaid).splitlines()[1:-1]
    assert bare == ["  n0[T]", "  n1[T]", "  n1 -->|T| n0"]


def test_a_report_can_draw_the_chain(tmp_path):
    a, b, c = (str(run(tmp_path / name)) for name in "abc")
    lineage.link(b, a, 100)
    lineage.link(c, f"{b}@300")
    with Session({}) as session:
        found = [lineage.of_survey(session, s).to_json() for s in surveys(session, tmp_path)]
    chain = [(a, b, 100, False, False), (b, c, 300, False, False)]
    keys = ("parent", "child", "step", "pruned", "guess")
    assert [tuple(map(edge.get, keys)) for edge in found[0]["descendants"]] == chain
    assert [tuple(map(edge.get, keys)) for edge in found[2]["ancestors"]] == chain[::-1]
