"""`prune`, `repair`, `undo` and `empty-trash`: what will change, or what did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import overview
from ckptctl.api.prune import Prune, RunPrune
from ckptctl.api.repair import EmptyTrash, Repair, Undo
from ckptctl.views import words
from ckptctl.views.terminal.screen import Piece, Screen, ago

_PREVIEW = "Nothing was changed. Add --apply to carry this out."
_RUNS = 20
_NOTES = 5
_REASONS = 10


class Verbs(NamedTuple):
    """How a fate is spoken of."""

    label: str  # beside the steps, in seven letters at most: "remove"
    would: str  # after "Would"
    did: str
    kept: str = ""  # after the number that is kept: " unchanged"


REMOVING = Verbs("remove", "remove", "Removed")
TRASHING = Verbs("remove", "trash", "Trashed")


def _headline(runs: Sequence[RunPrune], applied: bool, verbs: Verbs) -> list[Piece]:
    removed, kept = sum(len(run.remove) for run in runs), sum(len(run.keep) for run in runs)
    leftovers = sum(len(run.leftovers) for run in runs)
    touched = sum(bool(run.remove or run.leftovers) for run in runs)
    some = f"{touched:,} of " if 0 < touched < len(runs) else ""
    where = f" in {some}{text.count(len(runs), 'run')}" if len(runs) != 1 else ""
    if not removed and not leftovers:
        return [
            (f"Nothing to {verbs.label}", "bold"),
            f"{where}: {text.count(kept, 'checkpoint')} kept.",
        ]
    what = text.count(removed, "checkpoint")
    what += f" and {text.count(leftovers, 'leftover')}" if leftovers else ""
    size = "" if runs[0].checked == "state" else f" ({text.size(sum(run.bytes for run in runs))})"
    verb = verbs.did if applied else f"Would {verbs.would}"
    return [
        (f"{verb} {what}{size}", "bold"),
        f"{where} and {'kept' if applied else 'keep'} {kept:,}{verbs.kept}.",
    ]


def _detail(screen: Screen, run: RunPrune, verbs: Verbs, show_all: bool) -> None:
    screen.line(f"  {run.path}", (f"  {words.checked(run.checked)}", "dim"))
    screen.line()
    if run.remove:
        spans = overview.columns(len(run._fates), min(screen.width - 24, 64))
        cells = ("k" in run._fates[span] for span in spans)
        pieces: list[Piece] = [
            ("■" * len([*group]), "green") if kept else ("·" * len([*group]), "red")
            for kept, group in groupby(cells)
        ]
        screen.line(("  oldest  ", "dim"), *pieces, ("  newest", "dim"))
        screen.line()
    by_reason: dict[str, list[int | None]] = {"latest": []}  # it comes first
    for kept in reversed(run.keep):
        for reason in kept.reasons:
            by_reason.setdefault(reason, []).insert(0, kept.step)
    by_reason = {reason: steps for reason, steps in by_reason.items() if steps}
    shown = [*by_reason.items()][: None if show_all else _REASONS]
    staying, going = [kept.step for kept in run.keep], [item.step for item in run.remove]
    for reason, steps in shown:
        listed = words.step_list(steps, {*staying}.difference(steps).union(going), show_all)
        screen.item([("  keep    ", "green")], (f"{reason}: ", "bold"), listed)
    if len(shown) < len(by_reason):
        screen.line((f"          {len(by_reason) - len(shown):,} more reasons: --all", "dim"))
    if run.remove:
        screen.item([(f"  {verbs.label:8}", "red")], words.step_list(going, staying, show_all))
    if run.leftovers:
        names = [path.removeprefix(f"{run.path}/") for path in run.leftovers]
        screen.item([("  remove  ", "red")], text.some(names, len(names) if show_all else 3))
    for note in run.notes:
        screen.line(("  note    ", "yellow"), note)


def show_fate(result: Prune, verbs: Verbs, show_all: bool) -> None:
    screen, runs = Screen(), result.runs
    fates = Counter("refused" if one.refused else "did not finish" for one in result.failures)
    failed = "".join(f" {text.count(number, 'run')} {fate}." for fate, number in fates.items())
    screen.line(*_headline(runs, result.applied, verbs), (failed, "bold red"))
    if len(runs) == 1 or show_all:
        for run in runs:
            _detail(screen, run, verbs, show_all)
    elif runs:
        largest = sorted(runs, key=lambda run: -run.bytes)[:_RUNS]
        rows = [
            (r.path, f"{len(r.keep):,}", f"{len(r.remove):,}", text.size(r.bytes)) for r in largest
        ]
        screen.line()
        screen.table([("run", "keep", verbs.label, "size"), *rows], right=(1, 2, 3))
        more = f"{len(runs) - _RUNS:,} more runs, and the" if len(runs) > _RUNS else "The"
        screen.line((f"  {more} reasons: --all", "dim"))
        notes = [*dict.fromkeys(note for run in runs for note in run.notes)]
        for note in notes[:_NOTES]:
            screen.line(("  note  ", "yellow"), note)
        if hidden := notes[_NOTES:]:
            screen.line((f"  {text.count(len(hidden), 'more note')}: --all", "dim"))
    if not result.applied and any(run.remove or run.leftovers for run in runs):
        screen.line()
        state = runs[0].checked == "state"
        screen.line("Nothing was changed: --check state only previews." if state else _PREVIEW)


def show_repair(result: Repair) -> None:
    screen, target = Screen(), text.steps([result.step])
    written = result.rewrite or result.create
    if not (written or result.move_aside or result.abandon or result.in_order):
        return screen.line(("✓ Nothing to repair", "bold"), f": the trainer will load {target}.")
    verb = "Repaired: the trainer will" if result.applied else "After a repair the trainer would"
    screen.line((f"{verb} load {target}.", "bold"))
    screen.line(f"  {result.path}", (f"  {words.checked(result.checked)}", "dim"))
    screen.line()
    alike: dict[str, list[str]] = {}
    for rewrite in result.rewrite:
        alike.setdefault(rewrite.summary, []).append(rewrite.path.removeprefix(f"{result.path}/"))
    for summary, paths in alike.items():
        which = text.some(paths) if len(paths) < 3 else text.count(len(paths), "state file")
        screen.item([("  rewrite     ", "yellow")], (f"{which}: ", "bold"), summary)
    for new in result.create:
        screen.item(
            [("  create      ", "yellow")], (f"{text.name(new.path)}: ", "bold"), new.summary
        )
    if result.move_aside:
        names = text.some([text.name(path) for path in result.move_aside])
        screen.item([("  move aside  ", "yellow")], f"{names}, into .ckptctl/trash")
    if result.abandon:
        screen.item(
            [("  abandon     ", "magenta")], f"{text.steps(result.abandon)}; the files stay"
        )
    if result.in_order:
        steps = text.steps(result.in_order)
        screen.item([("  accept      ", "green")], f"{steps} as one branch, whatever their times")
    screen.line()
    if result.applied:
        screen.line(f"To take it back: ckptctl undo {text.quote(result.path)} --apply")
    else:
        screen.line(
            _PREVIEW, " The job may be live: stop it and add --stopped." if result.live else ""
        )


def show_empty_trash(result: EmptyTrash) -> None:
    screen = Screen()
    amount = f"{text.count(result.files, 'file')} ({text.size(result.bytes)})"
    if result.applied:
        return screen.line(f"Deleted {amount} from the trash.")
    screen.line(f"The trash holds {amount} that can go.")
    rows = [
        (one.run, one.id, text.size(one.bytes), text.steps(one.steps) if one.steps else "")
        for one in result.changes
    ]
    if rows:
        screen.line()
        screen.table([("run", "id", "size", "holds"), *rows], right=(2,))


def show_undo(result: Undo) -> None:
    screen = Screen()
    if result.gave_up:
        what = f"{'Gave' if result.applied else 'Would give'} up the unfinished {result.gave_up}"
    else:
        what = f"{'Took' if result.applied else 'Would take'} back the {result.change}"
    screen.line((what, "bold"), f" made {ago(result.time)} in {result.path} ({result.id})")
    if result.gave_up:
        audit = f"ckptctl audit {text.quote(result.path)}"
        screen.item([("  note       ", "yellow")], f"No file moves. For what it left: {audit}")
    if result.files:
        amount = f"{text.count(result.files, 'file')} ({text.size(result.bytes)})"
        screen.item([("  move back  ", "green")], f"{amount} of {text.steps(result.steps)}")
    if result.rewrite:
        screen.item([("  restore    ", "green")], text.count(len(result.rewrite), "state file"))
    for note in result.notes:
        screen.item([("  note       ", "yellow")], note)
    if not result.applied:
        screen.line(_PREVIEW)
