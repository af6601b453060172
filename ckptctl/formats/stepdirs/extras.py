"""State in a save under names that are not the trainer's: EMA weights, a job's own optimizer.

The job's own is checked, and missed. What someone put there afterwards changes no verdict.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ckptctl import text
from ckptctl.formats.stepdirs import distributed
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.times import LONG
from ckptctl.model import Finding

_FOR_RESUME = re.compile(r"(?<![a-z])(optim(izers?)?|scheduler|rng)(?![a-z])", re.IGNORECASE)


def kinds(folder: Folder) -> dict[str, str]:
    """Each such file, with its name less any step or rank."""
    return {name: re.sub(r"[0-9]+", "N", name) for name in folder.other_state}


def compare(folders: Sequence[Folder]) -> list[Finding]:
    found = {f: kinds(f) for f in folders if f.finished and not f.unjudged}
    count = Counter(kind for own in found.values() for kind in {*own.values()})
    filled = {kind for f, own in found.items() for name, kind in own.items() if f.file(name).size}
    for folder, own in found.items():
        folder.check_too(
            name
            for name, kind in own.items()
            if count[kind] > 1
            and kind in filled
            and (count[kind] == len(found) or _written_with(folder, name))
        )
    parts = {folder: _resume_parts(folder, own) for folder, own in found.items()}
    return [*_miss(parts)][:1] if len(parts) > 1 else []


def _written_with(folder: Folder, name: str) -> bool:
    return folder.was_written_until(folder.file(name).mtime - LONG)


def _resume_parts(folder: Folder, own: dict[str, str]) -> set[str]:
    """Beside the trainer's own optimizer, one that came later is a copy or a conversion."""
    parts = set()
    for name, kind in own.items():
        if not folder.optimizer or _written_with(folder, name):
            if kind.endswith(".distcp"):
                parts.add(distributed.split(kind)[0])
            elif _FOR_RESUME.search(kind):
                parts.add(kind)
    return parts - {""}


def _miss(parts: dict[Folder, set[str]]) -> Iterator[Finding]:
    *earlier, newest = parts
    links = {folder: set(folder.links) for folder in parts}
    for part in sorted(parts[newest] | parts[earlier[-1]]):
        label, witness = text.printable(part), earlier[-1]
        lacking = [
            folder
            for folder, own in parts.items()
            if part not in own and links[folder].isdisjoint(text.ancestry(part.rpartition("/")[0]))
        ]
        for folder in lacking:
            if folder is not newest and not folder.optimizer:
                folder.barred = folder.barred or f"has no {label}, which later saves have"
        if newest not in lacking or newest.problem:
            continue
        # One file may be a backup, in a copy that lost its times. A job writes a DCP directory.
        always = part.endswith("/") and earlier[1:] and lacking == [newest]
        if always or not newest.optimizer:
            newest.lack(Piece("", label, optimizer=True), f"which {witness.name} has")
            for folder in earlier[-2:]:
                folder.keep(f"it shows that {newest.name} lacks {label}", guess=True)
        else:
            witness.keep(f"it is the newest save with {label}", guess=True)
            message = f"{newest.name} has no {label}, which {witness.name} has."
            hint = f"If a resume needs it, run `ckptctl repair` with `--to {witness.step}`."
            yield Finding("less-saved", "warning", message, hint)
