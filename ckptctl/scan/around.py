"""Search a run's directory for what belongs to none of its saves."""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptctl.errors import StorageError
from ckptctl.formats import known, registry
from ckptctl.formats.base import Format, Options, RunLocation
from ckptctl.model import Depth, File, Run, Save
from ckptctl.scan import suspects
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.suspects import Owner
from ckptctl.scan.unread import PassedOver, Search
from ckptctl.storage import Tree

_QUICK_DIRECTORIES = 100
_SETTLE_SECONDS = 1.0  # renaming a state file into place changes its directory a moment later


class _Place(NamedTuple):
    """Searched in this order, so that 500 `eval_N` do not hide one `new`."""

    turn: int  # how many directories with such a name come before it
    unlike_saves: bool
    path: str
    owner: Owner
    may_be_run: bool  # the search for runs goes here, so a run found here is reported by itself


def in_run(
    tree: Tree,
    site: RunLocation,
    run: Run,
    options: Options,
    exclusion: Exclusion,
    quick: bool = False,
    partial: bool = False,
) -> PassedOver:
    """A `quick` search, for a job that waits to start, is bounded. It takes runs inside for unread.

    With `partial`, the run shows only its newest saves, and the others are not listed.
    """
    storage = tree.storage
    saves = [save for checkpoint in run.checkpoints for save in checkpoint.saves]
    taken = {save.path for save in saves} | {leftover.path for leftover in run.leftovers}
    if site.path in taken:  # one save was named
        return PassedOver()
    taken.update(run.state_files)
    others = [o for o in registry.detect(tree, site.path, options) if o.format != site.format]
    taken |= {f"{site.path}/{name}" for other in others for name in other.members}
    taken |= {f"{site.path}/{name}" for name in site.reported}
    for other in (o for o in others if known.named(o.format).loose and not quick):
        beside = registry.get(other.format).load(tree, other, options, {})
        taken |= {f.path for c in beside.checkpoints for save in c.saves for f in save.files}
    formats = [registry.get(own.format) for own in (site, *others)]
    members = {f"{site.path}/{name}" for name in site.members}
    if partial:
        taken.update(_unlisted(tree, site, taken))
    search, seen = Search(storage, site.path, exclusion, in_run=True), set[str]()

    places, room = [_Place(0, False, site.path, "user", True)], _QUICK_DIRECTORIES
    possible_runs = []
    while places:
        turn, _, path, owner, may_be_run = heapq.heappop(places)
        own = path == site.path or path in members
        if quick and not own and (room := room - 1) < 0:
            continue
        try:
            listing = tree.list(path)
            owner = suspects.owner_within(owner, listing.files)
            if may_be_run and not own:
                if quick:
                    possible_runs.append(path)
                elif registry.detect(tree, path, options):
                    continue
            names: Iterable[str] = listing.files
            links: Iterable[str] = listing.dangling
            shallow = options.depth is Depth.state  # which asks nothing of the saves' own files
            for fmt in formats if own else ():
                names, links = fmt.not_own(names), fmt.not_own(links) if shallow else links
            search.files(listing, (n for n in names if f"{path}/{n}" not in taken), owner)
            links = [n for n in links if not (shallow and f"{path}/{n}" in taken)]
            search.dangling(listing, links, owner)
        except StorageError as error:
            search.closed(path, owner, error)
            continue
        alike = Counter[str]()
        for name in sorted(search.below(listing), key=len)[::-1]:  # the highest number first
            inner, target = f"{path}/{name}", listing.links.get(name)
            if inner in taken or (quick and _is_still_dataset(tree, inner, saves)):
                continue
            if target and inner not in members:
                above = f"{search.real_top}/".startswith(f"{target.rstrip('/')}/")
                if above or target in seen or search.is_met(target):
                    continue
                seen.add(target)
            nested = may_be_run and inner not in members
            nested = nested and (quick or not registry.is_scratch(tree, listing, name))
            alike[shape := _shape(name)] += 1
            order = turn + alike[shape], not suspects.holds_saves(name)
            heapq.heappush(places, _Place(*order, inner, suspects.owner_below(owner, name), nested))

    if search.unread:  # a save that is no bundle may have files under any name
        for file in (file for save in saves for file in save.files):
            search.unread.pop(file.path, None)
    for save in () if quick else (save for save in saves if save.user_files):
        inside = (f for f in _runs_in(tree, save, options) if not exclusion.covers(f.path))
        search.unread.update((file.path, file) for file in inside)
    models = search.models()
    ends = _final(formats[0], site.path, search.unread) if any(s.whole for s in saves) else []
    final = [search.unread.pop(path) for path in ends]
    bundles = {f"{model.path}/variables" for model in models if model.kind == "SavedModel"}
    runs = [
        path
        for path in possible_runs
        if path not in bundles
        and any(file.startswith(f"{path}/") for file in search.unread)
        and _detect(tree, path, options)
    ]
    return search.result()._replace(
        final_model=tuple(final), runs=tuple(runs), unsearched=max(0, -room), models=models
    )


def _final(format: Format, top: str, paths: Iterable[str]) -> list[str]:
    """A job ends once, so directories that differ only in a number are another's saves."""
    names = [name for path in paths if format.is_final_model(name := path[len(top) + 1 :])]
    folders = {name.partition("/")[0] for name in names if "/" in name}
    shapes = Counter(_shape(folder) for folder in folders)
    return [f"{top}/{name}" for name in names if shapes[_shape(name.partition("/")[0])] < 2]


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _detect(tree: Tree, path: str, options: Options) -> list[RunLocation]:
    """For a remark alone, which is not worth a failure."""
    with suppress(StorageError):
        return registry.detect(tree, path, options)
    return []


def _unlisted(tree: Tree, site: RunLocation, shown: set[str]) -> Iterator[str]:
    """The older saves, or the ranks' directories where nothing shows a change since their save."""
    paths = [f"{site.path}/{name}" for name in site.members]
    if not shown.isdisjoint(paths):
        yield from paths[: min(at for at, path in enumerate(paths) if path in shown)]
        return
    for path in paths:
        changed = tree.storage.directory_time(path)
        state = changed and tree.stat(f"{path}/{known.named(site.format).pointers[0]}")
        if not (changed and state and changed > state.mtime + _SETTLE_SECONDS):
            yield path


def _is_still_dataset(tree: Tree, path: str, saves: list[Save]) -> bool:
    """It may hold a million files, so it is listed only if it changed after the last save."""
    if not suspects.is_dataset(path.rpartition("/")[2]):
        return False
    saved = saves[-1].mtime or saves[-1].timestamp
    return not saved or (tree.storage.directory_time(path) or 0) <= saved


def _runs_in(tree: Tree, save: Save, options: Options) -> Iterator[File]:
    """The files of a run that was started inside a save, where no search for runs goes."""
    tops = {file.path.rsplit("/", 2)[0] for file in save.user_files}
    for top in tops:
        inside = f"{top}/".startswith(f"{save.path}/") and not save.unjudged
        for site in _detect(tree, top, options) if inside else ():
            members = tuple(f"{top}/{name}/" for name in site.members)
            yield from (file for file in save.user_files if file.path.startswith(members))
