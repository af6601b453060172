"""State in a save under names that are not the trainer's: EMA weights, a job's own optimizer.

What several saves hold, the job writes. What one alone holds, someone put there afterwards.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from ckptctl import text
from ckptctl.formats.stepdirs import distributed
from ckptctl.formats.stepdirs.folder import Folder, Piece

_FOR_RESUME = re.compile(r"optim|scheduler|rng", re.IGNORECASE)


def kinds(folder: Folder) -> dict[str, str]:
    """Each such file, with its name less any step or rank."""
    return {name: re.sub(r"[0-9]+", "N", name) for name in folder.other_state}


def compare(folders: Sequence[Folder]) -> None:
    """Have the job's own state checked, and miss it where a resume would."""
    found = {f: kinds(f) for f in folders if f.finished and not f.unjudged}
    count = Counter(kind for own in found.values() for kind in {*own.values()})
    if not count:
        return
    parts = {}
    for folder, own in found.items():
        written = {name: kind for name, kind in own.items() if count[kind] > 1}
        folder.check_too(written)
        parts[folder] = {part for kind in written.values() if (part := _resume_part(kind))}
    finished, links = list(parts), {folder: set(folder.links) for folder in parts}
    for part in sorted({part for folder in finished[-2:] for part in parts[folder]}):
        having = [folder for folder in finished if part in parts[folder]]
        label = text.printable(part)
        for folder in finished:
            linked = not links[folder].isdisjoint(text.ancestry(part.rpartition("/")[0]))
            if part in parts[folder] or folder.problem or linked:
                continue
            if folder is finished[-1]:
                folder.lack(Piece("", label, optimizer=True), f"which {having[-1].name} has")
                having[-2].keep(f"it shows that {folder.name} lacks {label}", guess=True)
            else:
                folder.barred = folder.barred or f"has no {label}, which later saves have"


def _resume_part(kind: str) -> str | None:
    if kind.endswith(".distcp"):
        return distributed.split(kind)[0] or None
    return kind if _FOR_RESUME.search(kind) else None
