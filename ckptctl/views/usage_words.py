"""What the terminal and the page both say of space."""

from __future__ import annotations

from ckptctl import text
from ckptctl.analysis.usage import IDLE_DAYS, NO_ARCHIVE, Saving, Space

KINDS = {
    "weights": "weights",
    "resume": "resume state",
    "mixed": "weights with state",
    "side": "config and notes",
    "trash": "trash",
    "leftover": "leftovers",
    "unread": "unread saves",
    "other": "other files",
}
MEANINGS = {
    "weights": "the models",
    "resume": "optimizer and the like, needed only to train on",
    "mixed": "both in the same files, which a strip cannot part",
    "side": "the trainers' small files",
    "trash": "set aside by ckptctl, and still taking space",
    "leftover": "temporary files of interrupted saves",
    "unread": "may be saves, in no format that is read; never deleted",
    "other": "logs, data and everything else; never deleted",
}


def percent(part: int, whole: int) -> str:
    share = 100 * part / whole if whole else 0
    return "<1%" if 0 < share < 1 else f"{share:.0f}%"


def idle(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    if seconds < 86400:
        return "<1 h" if seconds < 3600 else f"{seconds // 3600:.0f} h"
    return text.count(int(seconds // 86400), "day")


def saving(one: Saving, space: Space, folder: str = "") -> str:
    """`folder` is left off the paths."""
    runs = text.count(len(one.runs), "run")
    if one.kind == "duplicate":
        original = next(r.duplicate_of or "" for r in space.runs if r.path == one.runs[0])
        copy, original = (path.removeprefix(folder) for path in (one.runs[0], original))
        return f"Keep only the last checkpoint of {copy}, a copy of {original}"
    if not one.runs:
        what = f"These rules leave nothing to {one.kind}"
    elif one.kind == "idle":
        what = f"Keep only the last checkpoint of {runs} idle for over {IDLE_DAYS} days"
    else:
        what = {
            "prune": f"Delete older checkpoints of {runs}",
            "strip": f"Drop older resume state of {runs}, and keep the weights",
            "archive": f"Move older checkpoints of {runs} to other storage",
            "retire": f"Move {runs} idle for over {IDLE_DAYS} days to other storage",
            "trash": f"Empty the trash of {runs}",
        }[one.kind]
    what += ", once you set ARCHIVE to its URL" * (bool(one.runs) and NO_ARCHIVE in one.command)
    return what + (
        f" (it will refuse {text.count(one.refused, 'other path')})" if one.refused else ""
    )


def caveats(space: Space) -> list[str]:
    if not space.linked_outside_bytes:
        return []
    size = text.size(space.linked_outside_bytes)
    return [f"{size} also has hard links elsewhere, so removing it here frees nothing."]
