"""With no `dirpath`, each launch saves in a new `version_N/checkpoints/`, and is a run of its own.

The launches may be one job that was resumed, or unrelated experiments.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ckptctl import text
from ckptctl.analysis import resume
from ckptctl.formats.base import Choice, RunLocation
from ckptctl.formats.lightning import jobs, records
from ckptctl.formats.lightning.records import Record
from ckptctl.model import Run
from ckptctl.storage import Tree

_LAUNCH = re.compile(r"(.*)/(version_([0-9]{1,18}))/checkpoints")


def is_later(path: str, other: str) -> bool:
    one, later = _LAUNCH.fullmatch(path), _LAUNCH.fullmatch(other)
    return bool(one and later and one[1] == later[1] and int(one[3]) < int(later[3]))


def model(tree: Tree, run: Run) -> int | None:
    """As `Record.model`, of the last save that can be read."""
    for save in (checkpoint.saves[0] for checkpoint in reversed(run.checkpoints)):
        if save.whole and not save.unjudged:
            record = records.read(tree, save.files[0], "").record
            return record.model if record else None
    return None


def choose(tree: Tree, sites: Sequence[RunLocation], load: Callable[[RunLocation], Run]) -> Choice:
    """The newest that has a whole save, if it has taken the same model past the one before."""
    found = {site: match for site in sites if (match := _LAUNCH.fullmatch(site.path))}
    if len(found) < len(sites) or len({match[1] for match in found.values()}) > 1:
        return Choice(None)
    newest_first = sorted(sites, key=lambda site: int(found[site][3]), reverse=True)
    ask = f"For the newest: ckptctl latest {text.quote(newest_first[0].path)}"
    ends: list[tuple[RunLocation, Record]] = []
    skipped = ""
    for site in newest_first:
        if site.basis == "records" and not ends:  # it is archived, and no older one stands in
            return Choice(site)
        run = load(site)
        if (position := resume.latest(run)) is None:
            if not ends and any(c.weights_only or c.unjudged for c in run.checkpoints):
                return Choice(None, ask)
            for _, why in resume.skipped(run, None)[:1] if not ends else ():
                skipped += f" Skipped {found[site][2]}: {why}."
            continue
        save = run.checkpoints[position].saves[0]
        record = None if save.unjudged else records.read(tree, save.files[0], "").record
        if not record:
            return Choice(None, ask)
        ends.append((site, record))
        if ends[1:]:
            break
    if not ends:
        return Choice(newest_first[0])
    (site, record), name = ends[0], found[ends[0][0]][2]
    for before, old in ends[1:]:
        if jobs.differ(old, record):
            return Choice(None, f"{name} has other settings than {found[before][2]}. {ask}")
        if (record.step or 0) <= (old.step or 0):
            reached = f"{found[before][2]} got to {text.steps([old.step])}"
            return Choice(None, f"{name} is at {text.steps([record.step])}, and {reached}. {ask}")
    return Choice(
        site,
        f"Of {len(sites)} launches, {name} is the newest with a whole save.{skipped} "
        'Pass this path as ckpt_path: "last" looks only in the new launch\'s own directory.',
    )
