"""`restore`: what will come back, or what did."""

from __future__ import annotations

from ckptctl import text
from ckptctl.api.archive import Restore
from ckptctl.views.terminal.changes import Verbs
from ckptctl.views.terminal.screen import Screen

ARCHIVING = Verbs("archive", "archive", "Archived")


def show_restore(result: Restore) -> None:
    screen, steps = Screen(), [one.step for one in result.restore]
    amounts = [text.count(len(steps), "checkpoint")] if steps else []
    amounts += [text.count(result.other_files, "other file")] if result.other_files else []
    if amounts:
        verb = "Restored" if result.applied else "Would restore"
        screen.line((f"{verb} {' and '.join(amounts)} ({text.size(result.bytes)}).", "bold"))
    else:
        screen.line(("Nothing was restored." if result.failures else "Nothing to restore.", "bold"))
    screen.line(f"  {result.path}")
    screen.line()
    if steps:
        screen.item([("  restore  ", "green")], text.steps(steps))
    for place in dict.fromkeys(one.source for one in result.restore):
        screen.line(("  from     ", "dim"), place)
    if result.present:
        screen.item([("  here     ", "dim")], f"{text.steps(result.present)}, already")
    for note in result.notes:
        screen.line(("  note     ", "yellow"), note)
    if amounts:
        screen.line()
        screen.line(
            "The archive keeps its copy. To keep a step here through the next prune, pin it."
            if result.applied
            else "Nothing was changed. Add --apply to carry this out."
        )
