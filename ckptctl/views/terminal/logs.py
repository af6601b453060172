"""`log`: one paragraph for each change, oldest first."""

from __future__ import annotations

from datetime import UTC, datetime

from ckptctl import text
from ckptctl.api.log import Log
from ckptctl.records import journal
from ckptctl.records.log import LogEntry
from ckptctl.views.terminal.screen import Screen

_SHOWN = 50
_STATUS = {
    "unfinished": ("did not finish, or is under way", "bold red"),
    "undone": ("since undone", "dim"),
    "emptied": ("its trash has been emptied", "dim"),
}


def _when(time: float) -> str:
    try:
        return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except (ValueError, OverflowError, OSError):
        return "at an unknown time"


def _what(entry: LogEntry, show_all: bool) -> str:
    steps = text.steps(entry.steps) if entry.steps else ""
    if show_all and len(entry.steps) > 1:
        steps = f"steps {', '.join('(none)' if s is None else str(s) for s in entry.steps)}"
    size = f" ({text.size(entry.bytes)})" if entry.bytes else ""
    of = text.some(entry.of, len(entry.of) if show_all else 3)
    match entry.kind:
        case "prune":
            what = steps or ("leftovers" if entry.bytes else "no checkpoint")
            return f"{'trashed' if entry.trash else 'removed'} {what}{size}"
        case "strip":
            return f"stripped {steps or 'no checkpoint'}{size}{' into the trash' * entry.trash}"
        case "repair" if entry.id.endswith(journal.FRESH_START.name):
            return f"started afresh, setting aside {steps or 'an unfinished save'}{size}"
        case "repair":
            target = "" if entry.resume_step is None else f" to resume at step {entry.resume_step}"
            return f"repaired{target}{steps and f', giving up {steps}'}{size}"
        case "archive":
            return f"archived {steps or 'no checkpoint'}{size} to {entry.to}"
        case "restore":
            return f"restored {steps or 'no checkpoint'}{size}"
        case "undo":
            return f"took back {of}{steps and f': {steps}'}{size}"
        case "give-up":
            return f"gave up {of}, and left the files as they were"
        case "empty-trash":
            return f"emptied the trash of {of}{steps and f': {steps}'}{size}"
        case "pin" | "unpin":
            return f"{entry.kind}ned {steps}{entry.why and f' ({entry.why})'}"
    return f"{entry.kind} {steps}{size}"


def show(result: Log, since: str | None, show_all: bool) -> None:
    screen, entries = Screen(), result.changes
    if not entries:
        which = "that can be read " if result.failures else ""
        return screen.line(f"No change {which}is on record{f' since {since}' if since else ''}.")
    shown = entries if show_all or since else entries[-_SHOWN:]
    for number, entry in enumerate(shown):
        if number:
            screen.line()
        screen.line((_when(entry.time), "bold"), f"  {entry.run}  ", (entry.id, "cyan"))
        status, style = _STATUS.get(entry.status, ("", ""))
        screen.item(["  "], _what(entry, show_all), (status and f"; {status}", style))
        if entry.user is None:
            screen.line(("  by       not recorded", "dim"))
        lines = [] if entry.user is None else [("by", f"{entry.user} on {entry.host}")]
        lines += [("command", entry.command or ""), ("rules", ", ".join(entry.rules))]
        for one in entry.continued:
            lines.append(("then", f"{_when(one.time)}, {one.user} on {one.host}: {one.command}"))
            lines.append(("rules", "" if one.rules == entry.rules else ", ".join(one.rules)))
        for label, words in lines:
            if words:
                screen.item([(f"  {label:9}", "dim")], words)
    if hidden := len(entries) - len(shown):
        screen.line()
        screen.line((f"{text.count(hidden, 'earlier change')}: --all, or --since", "dim"))
