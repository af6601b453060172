"""The gate on values alone: what the rules count, and what no policy can take."""

import ast
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ckptctl.analysis import resume
from ckptctl.changes import prune, repair, trash
from ckptctl.errors import NoUsableCheckpoint
from ckptctl.model import Checkpoint, Depth, File, Problem, Repair, Run, Save, Series
from ckptctl.retention import gate
from ckptctl.retention.facts import Claims, Facts, Permissions, Trashed
from tests.changing import values
from tests.support import ROOT

NOW = 1e9
UNFINISHED = Problem("no marker", unfinished=True, spares_weights=True)
KINDS = {
    "c": {},
    "w": {"weights_only": True},
    "o": {"problem": Problem("optimizer truncated", Depth.index, spares_weights=True)},
    "a": {"problem": Problem("optimizer absent", spares_weights=True)},
    "r": {"problem": Problem("one rank's file absent", ranks=(1,), spares_weights=True)},
    "e": {"problem": Problem("empty", spares_weights=True), "files": (File("/r/e", 0, 1, ""),)},
    "f": {"problem": UNFINISHED},
    "x": {"problem": Problem("weights truncated", Depth.index)},
    "u": {"unjudged": "DeepSpeed state"},
    "g": {"hold": "a guess", "hold_is_guess": True},
    "h": {"hold": "a fact"},
}


def facts(kinds, latest=None, **given):
    """Checkpoint n has step n, is an hour younger than the one before, and has the worse loss."""
    checkpoints = []
    for n, kind in enumerate(kinds):
        save = Save(f"/r/{n}", 0, None, n, (File(f"/r/{n}/f", 10, 1, ""),))._replace(**KINDS[kind])
        checkpoints.append(
            Checkpoint(n, (save,), ranks=(0, 1), time=3600.0 * n, metrics={"loss": n})
        )
    run = Run("/r", "any", (Series("/r"),), tuple(checkpoints))
    latest = resume.latest(run) if latest is None else latest
    return Facts(run, latest, NOW, **{"live": False, "claims": Claims(), **given})


def changed(known, n, **fields):
    checkpoints = [*known.run.checkpoints]
    own = {name: fields.pop(name) for name in [*fields] if name in Save._fields}
    checkpoints[n] = replace(
        checkpoints[n], saves=(checkpoints[n].saves[0]._replace(**own),), **fields
    )
    return replace(known, run=replace(known.run, checkpoints=tuple(checkpoints)))


def plan(known, allowed=None, **rules):
    return values.planned(known, allowed, **rules or {"keep_last": 1})


def marks(known, allowed=None, **rules):
    keep = plan(known, allowed, **rules).keep
    return "".join("K" if n in keep else "." for n in range(len(known.run.checkpoints)))


@pytest.mark.parametrize("rule", [{"keep_last": 2}, {"keep_hourly": 2}, {"keep_size": 20}])
@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("ccwwc", ".K.KK"),
        ("ccooc", ".K.KK"),
        ("ccxxc", ".K..K"),
        ("cccuc", "..KKK"),
        ("ucccc", "K..KK"),
        ("cccww", ".KKKK"),
    ],
)
def test_rules_count_resumable_checkpoints_and_whole_weights(kinds, expected, rule):
    assert marks(facts(kinds), **rule) == expected


def test_best_and_every_are_about_weights():
    assert marks(facts("xooccc"), keep_best=1, by="loss") == ".K.K.K"
    assert marks(facts("ccccxooccc"), keep_every=4) == "K...KK.KKK"
    assert marks(facts("uccc"), keep_best=1, by="loss") == "KK.K"


@pytest.mark.parametrize(
    "other_world", [{"barred": "for 2 ranks"}, {"complete": False, "smaller_world": True}]
)
def test_a_checkpoint_of_another_world_counts_as_weights_only(other_world):
    assert marks(changed(facts("cccc"), 2, **other_world), keep_last=2) == ".KKK"


def test_an_unjudged_resume_point_stands_in_for_nothing():
    kept = plan(facts("ccoou", latest=4), keep_step=[99]).keep
    assert kept.keys() == {1, 3, 4}
    assert kept[3] == ("the newest whole weights",)


def test_the_last_weights_of_an_earlier_phase_stay():
    known = facts("ccoxc")
    assert marks(changed(known, 4, phase="second")) == ".KKKK"


def test_only_a_guess_can_be_lifted_and_it_says_how():
    known = facts("ghuc")
    assert plan(known).keep[0] == ("a guess (see --include-doubtful)",)
    assert marks(known, Permissions(doubtful=True)) == ".KKK"


@pytest.mark.parametrize("which", ["files", "user_files"])
def test_an_unfinished_save_stays_for_the_grace_period(which):
    known = changed(facts("fc"), 0, **{which: (File("/r/0/part", 1, NOW - 60, ""),)})
    assert marks(known) == "KK"
    assert marks(known, Permissions(grace=60)) == ".K"


def test_an_unlisted_save_goes_only_with_a_step_and_an_age():
    known, allowed = changed(facts("cc"), 0, listed=False), Permissions(unlisted=True)
    assert (marks(known), marks(known, allowed)) == ("KK", ".K")
    assert marks(changed(known, 0, files=(File("/r/0/f", 1, NOW - 60, ""),)), allowed) == "KK"
    stepless = (replace(known.run.checkpoints[0], step=None), known.run.checkpoints[1])
    assert marks(replace(known, run=replace(known.run, checkpoints=stepless)), allowed) == "KK"


def test_an_empty_save_stays_while_the_job_is_live():
    known = changed(facts("fc"), 0, files=(), directories=("/r/0",))
    assert (marks(known), marks(replace(known, live=True))) == (".K", "KK")


def move_last(known, named=False, stopped=False):
    first, last = known.run.checkpoints
    return gate.repair(known, first, Repair(aside=last.saves), named, stopped)


@pytest.mark.parametrize("kind", "cwua")
def test_whole_weights_move_only_when_the_step_is_named(kind):
    known = facts(f"c{kind}", latest=0)
    with pytest.raises(NoUsableCheckpoint, match="--to 0"):
        move_last(known, stopped=True)
    assert move_last(known, named=True).repair.aside


@pytest.mark.parametrize("kind", "oref")
def test_what_a_crash_tore_moves_with_a_word_on_its_weights(kind):
    assert "weights are whole" in move_last(facts(f"c{kind}")).warnings[0]
    assert not move_last(facts("cx")).warnings


def test_a_save_in_progress_moves_only_once_the_job_has_stopped():
    known = changed(facts("cf"), 1, files=(File("/r/1/part", 1, NOW - 1800, ""),))
    assert move_last(known, named=True).needs_stop
    assert not move_last(known, stopped=True).needs_stop
    stray = known.run.checkpoints[1].saves[0]._replace(path="/r/stray")
    wanted = Repair(aside=(stray,))
    assert gate.repair(known, known.run.checkpoints[0], wanted, False, False).needs_stop


TRASHED = Trashed("/t", (File("/t/9/f", 1, 1, ""),), ("/t/9", "/t"), "any", (9,), ("/r/9",))


@pytest.mark.parametrize("kinds", ["x", "w", "u", ""])
def test_the_trash_stays_until_a_checkpoint_is_known_to_be_whole(kinds):
    assert not gate.empty_trash(facts(kinds, trash=[TRASHED])).files
    known = facts(f"c{kinds}", trash=[TRASHED])
    assert gate.empty_trash(known).files
    assert not gate.empty_trash(changed(known, 0, abandoned=True)).files


def test_the_trash_of_another_format_stays():
    assert not gate.empty_trash(facts("c", trash=[replace(TRASHED, format="other")])).files


def test_the_trash_stays_while_the_pointer_names_a_save_that_is_only_there():
    def emptied(pointer):
        known = facts("c", trash=[replace(TRASHED, origins=("/r/0", "/r/9"))])
        run = replace(known.run, series=(Series("/r", pointer=pointer),))
        return bool(gate.empty_trash(replace(known, run=run)).files)

    assert (emptied("/r/0"), emptied("/r/9")) == (True, False)


@pytest.mark.parametrize(("unjudged", "spared"), [("DeepSpeed state", 1), (None, 0)])
def test_a_fresh_start_never_gives_up_what_cannot_be_judged(unjudged, spared):
    first = values.saved(10, unjudged=unjudged, problem=values.UNFINISHED)
    known = replace(values.known(first), latest=None)
    assert len(gate.fresh_start(known, Repair(aside=first.saves), True).never_emptied) == spared


@pytest.mark.parametrize(
    ("minutes", "stopped", "waits"), [(30, False, True), (30, True, False), (90, False, False)]
)
def test_a_fresh_start_waits_for_a_slow_first_save(minutes, stopped, waits):
    first = values.saved(10, written=values.NOW - 60 * minutes, problem=values.UNFINISHED)
    known = replace(values.known(first), latest=None)
    assert gate.fresh_start(known, Repair(aside=first.saves), stopped).needs_stop == waits


def test_a_fresh_start_never_gives_up_the_users_files():
    notes = File("/r/10/notes.txt", 5, 1, "")
    first = values.saved(10, user_files=(notes,), problem=values.UNFINISHED)
    known = replace(values.known(first), latest=None)
    assert gate.fresh_start(known, Repair(aside=first.saves), True).never_emptied == (notes.path,)


def test_only_the_gate_makes_a_plan():
    made = plan(facts("cc"))
    with pytest.raises(TypeError):
        gate.PrunePlan(object(), made.run, {}, (0, 1), ())
    with pytest.raises((TypeError, ValueError)):
        replace(made, remove=(0, 1))


@pytest.mark.parametrize(
    "carry_out", [lambda *a: prune.carry_out(*a, False, False), repair.carry_out, trash.carry_out]
)
def test_nothing_else_is_carried_out(carry_out):
    made = plan(facts("cc"))
    for run, given in ((made.run, SimpleNamespace(**vars(made))), (facts("cc").run, made)):
        with pytest.raises(TypeError, match="the gate"):
            carry_out(SimpleNamespace(scan=SimpleNamespace(run=run)), given)


def test_no_other_package_deletes_or_moves():
    callers = {
        path.relative_to(ROOT / "ckptctl").parts[0]
        for path in (ROOT / "ckptctl").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr in ("delete", "move", "remove_directory")
        and "storage" in ast.unparse(node.value)
    }
    assert callers - {"storage"} == {"changes", "records"}
