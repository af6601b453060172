"""Under automatic naming, Accelerate takes every entry of `checkpoints/` for a save."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptctl import text
from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.formats import registry
from ckptctl.formats.accelerate import names
from ckptctl.formats.accelerate.series import Spelling
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.draft import Notes
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.layout import numbered
from ckptctl.model import Run, Save
from ckptctl.storage import Listing, Tree

_STATE = (*SAVE_SUFFIXES, ".index", ".distcp")
_LARGE = 1 << 20  # a file of any name may be a save from this size up
_HIGHEST = 10**18  # that a 64-bit column can hold


def with_strays(tree: Tree, run: Run, options: Options) -> Run:
    """`load_state()` sorts the entries by their first digits, and fails on one that has none."""
    assert isinstance(run.detail, Notes)
    [series] = run.series
    listing = tree.list(series.path)
    saves = numbered(listing, names.AUTOMATIC)
    if saves and names.are_steps([number for number, _ in saves]):
        return run
    others = {*listing.files, *listing.dirs, *listing.links}.difference(name for _, name in saves)
    strays = [_stray(tree, listing, name) for name in sorted(others)]
    if strays and any(s.format != run.format for s in registry.detect(tree, series.path, options)):
        strays = [stray._replace(unjudged="what may be another run's") for stray in strays]
    pick = max((s for s in strays if s.step is not None), key=lambda s: s.step or 0, default=None)
    if pick and saves and (pick.step or 0) >= saves[-1][0]:  # of two equals, either may be taken
        series = replace(series, pointer=pick.path)
    if odd := [text.printable(text.name(stray.path)) for stray in strays if stray.step is None]:
        fault = f"load_state() fails on a name with no digits: {text.some(odd, 3)}"
        series = replace(series, pointer_fault=fault)
    detail = run.detail._replace(strays=(*run.detail.strays, *strays))
    return replace(run, series=(series,), detail=detail)


def _stray(tree: Tree, listing: Listing, name: str) -> Save:
    """All of it is the user's, so it can move aside and is never deleted."""
    digits, path = re.search(r"[0-9]+", name), f"{listing.path}/{name}"
    step = min(int(digits[0][:30]), _HIGHEST) if digits else None
    if name in listing.links:  # a repair refuses to move it, so nothing behind it matters
        return Save(path, 0, None, step)
    if name in listing.dirs:
        save = Folder(tree, path, step, Spelling()).save()
    else:
        save = Save(path, 0, None, step, (listing.files[name],), user_files=(listing.files[name],))
    state = any(f.path.endswith(_STATE) or f.size >= _LARGE for f in save.user_files)
    return save._replace(unjudged="what may be a save") if state else save
