"""Loading formats, and settling which of them owns a directory."""

from __future__ import annotations

import fnmatch
import pkgutil
from collections.abc import Iterable
from functools import cache

from ckptctl.formats import known
from ckptctl.formats.base import Format, Options, RunLocation
from ckptctl.formats.known import Trainer
from ckptctl.storage import Listing, Tree


@cache
def get(name: str) -> Format:
    reader: type[Format] = pkgutil.resolve_name(known.named(name).reader or "")
    return reader()


def detect(tree: Tree, path: str, options: Options) -> list[RunLocation]:
    """The runs whose top is this directory."""
    listing = tree.list(path)
    claims = [
        claim
        for trainer in known.TRAINERS
        if trainer.reader
        and (_is_asked(trainer, listing.dirs, options) or _has_pointer(trainer, listing))
        and (claim := get(trainer.name).detect(tree, path, options))
    ]
    shown = {name for claim in claims if claim.basis == "files" for name in claim.members}
    return [
        claim
        for claim in claims
        if _stands(claim, listing) and (claim.basis == "files" or shown.isdisjoint(claim.members))
    ]


def detect_named(tree: Tree, path: str, is_file: bool, options: Options) -> RunLocation | None:
    """The run for a path that the user named, if it is a state file or a part of a run."""
    name = path.rpartition("/")[2]
    for trainer in known.TRAINERS:
        fits = name in trainer.pointers if is_file else trainer.shows_in(tree.list(path))
        if trainer.reader and (fits or _is_asked(trainer, [name], options)):
            claim = get(trainer.name).detect_named(tree, path, is_file, options)
            if claim and (trainer.anywhere or _stands(claim, tree.list(claim.top))):
                return claim
    return None


def is_scratch(tree: Tree, parent: Listing, name: str) -> bool:
    """Whether a subdirectory holds a trainer's files and yet no run."""
    return any(get(t.name).is_scratch(tree, parent, name) for t in known.TRAINERS if t.anywhere)


def _is_asked(trainer: Trainer, directories: Iterable[str], options: Options) -> bool:
    return trainer.anywhere or bool(options.step_pattern) or _has_saves(trainer, directories)


def _has_saves(trainer: Trainer, directories: Iterable[str]) -> bool:
    return any(
        name.startswith(trainer.prefixes)
        and name.rstrip("0123456789").rstrip("-_=") in {p.rstrip("-_") for p in trainer.prefixes}
        for name in directories
    )


def _has_pointer(trainer: Trainer, listing: Listing) -> bool:
    return any(
        fnmatch.filter(listing.files, pattern) if "*" in pattern else pattern in listing.files
        for pattern in trainer.pointers
    )


def _stands(claim: RunLocation, listing: Listing) -> bool:
    """The less that a claim rests on, the less it takes to show that the run is another's."""
    own = known.named(claim.format)
    if claim.basis == "pointer":
        return not any(t.pointers and _has_saves(t, listing.dirs) for t in known.TRAINERS)
    return not any(
        _has_pointer(other, listing)
        for other in known.TRAINERS
        if other.name in own.yields_to
        or (claim.basis == "names" and other.pointers != own.pointers)
    )
