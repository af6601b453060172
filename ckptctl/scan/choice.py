"""Which run a PATH stands for, where it holds several.

A newly read format changes nothing for a PATH that holds a run which the first release read.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckptctl import text
from ckptctl.errors import InputError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.storage import Tree

Runs = Sequence[RunLocation]


def was_read(site: RunLocation) -> bool:
    return site.format in known.FIRST_READ and not site.newly_found


def is_sure(site: RunLocation, options: Options) -> bool:
    """Whether a run at the top is what the PATH stands for, whatever is inside."""
    return was_read(site) or any(site.format == layout.name for layout in options.layouts)


def named(at_top: Runs, inside: Runs, options: Options) -> Runs:
    """The runs that the PATH itself is. None where it is a folder of runs."""
    if sure := [site for site in at_top if is_sure(site, options)]:
        return sure
    if any(map(was_read, inside)):
        return []
    return [site for site in at_top if not (known.named(site.format).loose and inside)]


def one(
    tree: Tree, path: str, at_top: Runs, inside: Runs, options: Options, for_all: str
) -> tuple[RunLocation, str]:
    """The only run that the PATH can mean, and a note on any that it was preferred to."""
    runs, note = named(at_top, inside, options), ""
    if not (runs or any(map(was_read, inside))):
        runs = [site for site in at_top if site.basis == "records" or _has_series(tree, site)]
    runs = runs or [*at_top, *inside]
    if not options.formats and len(old := [*filter(was_read, runs)]) == 1:
        runs = old
    others = [site for site in (*at_top, *inside) if site.format != runs[0].format]
    if others and not runs[1:] and is_sure(runs[0], options):
        note = (
            f"This is the {runs[0].format} run {runs[0].path}. There is also {_list(others, 3)}: "
            f"to choose that, add --formats {others[0].format}."
        )
    if runs[1:] and options.resume_only and len({site.format for site in runs}) == 1:
        launch, note = registry.get(runs[0].format).newest_launch(tree, runs, options)
        runs = [launch] if launch else runs
    if runs[1:]:
        hints = [f"For all of them, add {for_all}." if for_all else "", note]
        if at_top:
            hints.append(f"To choose one at the top, add --formats {at_top[0].format}.")
        message = f"{path} holds {len(runs)} runs; name one of them: {_list(runs, 10)}."
        raise InputError(" ".join(filter(None, [message, *hints])))
    return runs[0], note


def _has_series(tree: Tree, site: RunLocation) -> bool:
    """A `pretrained.ckpt` at the top of a project must not hide the run below it."""
    names = (*tree.list(site.path).files, *site.members)
    return any(re.search(rf"(?i){known.NUMBERED_SAVE}|^last\b", name) for name in names)


def _list(runs: Runs, most: int) -> str:
    return text.some([f"{site.path} ({site.format})" for site in runs], most)
