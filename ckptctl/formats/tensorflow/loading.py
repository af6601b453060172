"""A site to its run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from posixpath import basename

from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.tensorflow import (
    contents,
    discovery,
    matching,
    names,
    notes,
    ownership,
    reading,
    twins,
    worlds,
)
from ckptctl.formats.tensorflow.drafts import SeriesDraft, StateFile
from ckptctl.formats.tensorflow.entries import on_same_storage
from ckptctl.model import Cut, Depth, Finding, Leftover, Moment, Run, Series
from ckptctl.storage import Listing, Tree

_TAIL = 6
_CLOSE_SECONDS = 10.0


def ranked(site: RunLocation, options: Options) -> list[tuple[int, str]]:
    named = ((names.rank_of(name, options.rank_pattern), name) for name in site.members)
    return sorted((rank[1], f"{site.path}/{name}") for rank, name in named if rank)


def _directories(tree: Tree, site: RunLocation, options: Options) -> list[tuple[str, int | None]]:
    top = tree.list(site.path)
    # Temporary files alone show a shared series that was killed in its first save.
    shared = (
        site.state_file
        or not site.members
        or ownership.is_series(tree.storage, top)
        or contents.leftovers(tree, top)
    )
    return [*([(site.path, None)] if shared else []), *((p, r) for r, p in ranked(site, options))]


def _pointer_name(ledger: StateFile) -> str:
    content = ledger.parsed.state if ledger.parsed else None
    return basename(content.pointer.replace("\\", "/")) if content else ""


def _last_entries(ledger: StateFile, count: int) -> StateFile:
    if (
        not ledger.parsed
        or not (old := ledger.parsed.state)
        or len(old.paths) != len(old.timestamps)
    ):
        return ledger
    new = replace(old, paths=old.paths[-count:], timestamps=old.timestamps[-count:])
    return replace(ledger, parsed=ledger.parsed._replace(state=new))


def load(
    tree: Tree,
    site: RunLocation,
    options: Options,
    cut: Mapping[str, Cut],
    past: Sequence[Moment],
    tail: int | None = None,
) -> Run:
    """With `tail`, the ranks' lists are cut to that many, and only their pointers have files."""

    def look(directory: str) -> tuple[StateFile, Listing]:
        named = site.state_file if directory == site.path else None
        ledger = reading.read_state(tree, named or f"{directory}/{names.STATE}")
        pointer = _pointer_name(ledger)
        if tail and pointer and directory != site.path:
            return _last_entries(ledger, tail), tree.storage.list(directory, prefix=pointer)
        listing = tree.list(directory)
        # A live job may have saved between the listing and the state file.
        if pointer and f"{pointer}.index" not in listing.files and options.depth > Depth.state:
            listing = tree.refresh(directory)
        reading.require(listing, ledger)
        return ledger, listing

    twin_ranks = {twin.rank for twin in options.twins}
    directories = [own for own in _directories(tree, site, options) if own[1] not in twin_ranks]
    seen = tree.storage.each(look, [directory for directory, _ in directories])
    vacant = {
        rank
        for (_, rank), (ledger, listing) in zip(directories, seen, strict=True)
        if rank is not None
        and ledger.parsed is None
        and not ownership.is_series(tree.storage, listing)
    }

    def read(left_out: Collection[int]) -> list[SeriesDraft]:
        tracks: list[SeriesDraft] = []
        for (_, rank), (ledger, listing) in zip(directories, seen, strict=True):
            if rank not in vacant and rank not in left_out:
                own = reading.read_tracks(tree, listing, ledger, rank, len(tracks), options, cut)
                tracks += [track for track in own if track.rank not in left_out]
        return tracks

    def leftovers(wanted: Callable[[int | None], bool]) -> Iterator[tuple[int | None, Leftover]]:
        for (_, rank), (_, listing) in zip(directories, seen, strict=True):
            if wanted(rank):
                yield from ((rank, item) for item in contents.leftovers(tree, listing))

    tracks, size = read(()), options.world_size or sys.maxsize
    beyond = {rank for rank in (*vacant, *(t.rank for t in tracks)) if rank and rank >= size}
    joined, remarks = set[int](), list[Finding]()
    if beyond:
        # Matching marks the drafts, so they are read again for the ranks that count.
        everyone = matching.match(tracks, (), False, past)
        joined, remarks = worlds.beyond(everyone, size, beyond, leftovers(beyond.__contains__))
        tracks = read(beyond - joined)
        vacant -= beyond - joined

    alone = not site.members and len(tracks) == 1 and tracks[0].rank is None
    if alone:
        _label(tracks[0], options)
    ranks = tuple(sorted({track.rank for track in tracks if track.rank is not None} | twin_ranks))
    world = 0 if alone else max([*ranks, *vacant], default=-1) + 1
    if options.world_size and not site.part_of:
        world = options.world_size
    absent = tuple(sorted(vacant | set(range(world)).difference(ranks)))
    checkpoints = matching.match(tracks, ranks, bool(absent), past)
    if options.twins:
        twins.require_alike(options.twins, tracks, checkpoints, past)
    series = tuple(map(_series, tracks))
    checkpoints = worlds.mark_smaller(checkpoints, series, past)
    if joined:
        checkpoints = worlds.mark_extra(checkpoints, joined)
    ledgers = list({track.ledger.path: track.ledger for track in tracks}.values())
    refused = next((ledger for ledger in ledgers if ledger.over_limit), None)
    unseen = options.depth is Depth.state or options.resume_only
    return Run(
        path=site.path,
        format=discovery.NAME,
        series=series,
        checkpoints=tuple(checkpoints),
        ranks=ranks,
        absent_ranks=absent,
        leftovers=() if unseen else tuple(x for _, x in leftovers(lambda r: r not in beyond)),
        findings=(*notes.findings(site.path, tracks, options.depth), *remarks),
        needs_repair=notes.needs_repair(ledgers),
        over_limit=notes.describe(refused) if refused else None,
        origin=tracks[0].origin if tracks else None,
        detail=tuple(track.ledger for track in tracks),
    )


def _label(track: SeriesDraft, options: Options) -> None:
    """A run of one series may still be a rank, by its directory's name or its saves'."""
    stems = {item.stem for item in track.items}
    labels = [basename(track.directory), *(stems if len(stems) == 1 else ())]
    for label in labels:
        if named := names.rank_of(label, options.rank_pattern):
            track.rank = named[1]
            for item in track.items:
                item.save = item.save._replace(rank=track.rank)
            return


def _series(track: SeriesDraft) -> Series:
    ledger, fault, elsewhere = track.ledger, None, None
    if ledger.parsed is None:
        fault = "there is no state file"
    elif ledger.parsed.fault:
        fault = "TensorFlow rejects the state file"
    elif track.pointer and ledger.places[-1].moved:
        fault = "the path is not where the saves are now"
        spelled = ledger.parsed.state.pointer if ledger.parsed.state else None
        elsewhere = spelled if spelled and on_same_storage(track.directory, spelled) else None
    pointer = track.pointer.save.path if track.pointer else None
    return Series(
        track.directory, track.rank, pointer, fault, track.offset, elsewhere, track.other_pointers
    )


def peek(tree: Tree, site: RunLocation, options: Options) -> Run | None:
    """The run as far as its pointers go, if they all name one checkpoint beyond doubt."""
    if any(rank >= (options.world_size or sys.maxsize) for rank, _ in ranked(site, options)):
        return None  # whether those ranks were still saving shows only in their whole listings
    for tail in (_TAIL, sys.maxsize) if site.members else ():
        run = load(tree, site, options, {}, (), tail)
        last = run.checkpoints[-1].saves if run.checkpoints else ()
        pointers = [series.pointer for series in run.series]
        if [save.path for save in last] != pointers or any(s.timestamp is None for s in last):
            return None
        # Telling a wrong clock from an old attempt, or the step in an odd name, takes whole lists.
        agree = all(abs(series.clock_offset) < _CLOSE_SECONDS for series in run.series)
        if tail > _TAIL or (agree and all(s.path.endswith(f"-{s.step}") for s in last)):
            return run
    return None
