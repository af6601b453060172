"""Loading formats, and settling which of them owns a directory."""

from __future__ import annotations

import fnmatch
import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from ckptctl.errors import StorageError
from ckptctl.formats import known
from ckptctl.formats.base import Format, Options, RunLocation
from ckptctl.formats.known import Trainer
from ckptctl.model import Run
from ckptctl.storage import Listing, Tree, is_denied

if TYPE_CHECKING:
    from ckptctl.formats.described.description import Description
    from ckptctl.formats.packages import Installed


@cache
def get(name: str) -> Format:
    if path := known.named(name).reader:
        reader: type[Format] = pkgutil.resolve_name(path)
        return reader()
    from ckptctl.formats.described.format import Described

    return Described(name)


def loads_highest(run: Run) -> bool:
    """Whether the trainer has no pointer, and loads the highest step that is there."""
    return get(run.format).loads_highest(run)


def layouts(options: Options) -> Sequence[Description]:
    """The user's, then those of packages. The first of a name is the one that counts."""
    found = [*options.layouts, *(_packages().layouts if options.packages else ())]
    return [*{layout.name: layout for layout in reversed(found)}.values()][::-1]


def names(options: Options) -> list[str]:
    """Of every format that is read."""
    return [t.name for t in _trainers(options) if t.reader] + [d.name for d in layouts(options)]


def has_packages() -> bool:
    return any(_packages())


def _packages() -> Installed:
    from ckptctl.formats import packages

    return packages.installed()


def _trainers(options: Options) -> Sequence[Trainer]:
    return (*_packages().trainers, *known.TRAINERS) if options.packages else known.TRAINERS


def detect(tree: Tree, path: str, options: Options) -> list[RunLocation]:
    """The runs whose top is this directory. The vaguer a format's names, the later its turn."""
    listing = tree.list(path)

    def ask(turn: str) -> list[RunLocation]:
        asked = (t for t in _trainers(options) if t.reader and t.turn == turn)
        asked = (t for t in asked if _is_asked(t, tree, listing, options))
        return [claim for t in asked if (claim := get(t.name).detect(tree, path, options))]

    claims = ask("first")
    shown = {name for claim in claims if claim.basis == "files" for name in claim.members}
    # Ranks and seeds are numbered too, and a run that is known already must not pay for a look.
    settled = any(c.basis == "files" and c.format in known.FIRST_READ for c in claims)
    if not settled and not shown.issuperset(listing.dirs):
        for claim in (claim for claim in ask("second") if shown.isdisjoint(claim.members)):
            claims.append(claim)
            shown.update(claim.members)
    for layout in layouts(options):
        own = get(layout.name).detect(tree, path, options)
        # A format that knows the files themselves knows more reasons to keep them.
        if own and own.basis == "files" and shown.isdisjoint(own.members):
            claims = [*(other for other in claims if other.basis != "pointer"), own]
            shown.update(own.members)
    claims = [
        claim
        for claim in claims
        if _stands(claim, listing) and (claim.basis == "files" or shown.isdisjoint(claim.members))
    ]
    # Loose files beside another format's saves are that run's unread files, and no second run.
    return claims or ask("last")


def detect_save(tree: Tree, path: str, options: Options) -> RunLocation | None:
    """The save that a file is, or is a part of, in the run of its directory."""
    for run in detect(tree, path.rpartition("/")[0] or "/", options):
        if not known.named(run.format).anywhere:
            claim = get(run.format).detect_named(tree, path, True, options)
            if claim and claim.part_of:
                return claim
    return None


def detect_named(tree: Tree, path: str, is_file: bool, options: Options) -> RunLocation | None:
    """The run for a path that the user named, if it is a state file or a part of a run."""
    for layout in layouts(options):
        claim = get(layout.name).detect_named(tree, path, is_file, options)
        if claim and any(c.format == layout.name for c in detect(tree, claim.top, options)):
            return claim
    for trainer in (t for t in _trainers(options) if t.reader and t.turn != "last"):
        if _may_be_part(trainer, tree, path, is_file, options):
            claim = get(trainer.name).detect_named(tree, path, is_file, options)
            if claim and (trainer.anywhere or _stands(claim, tree.list(claim.top))):
                return claim
    return None


def is_scratch(tree: Tree, parent: Listing, name: str) -> bool:
    """Whether a subdirectory holds a trainer's files and yet no run."""
    return any(get(t.name).is_scratch(tree, parent, name) for t in known.TRAINERS if t.anywhere)


def _is_asked(trainer: Trainer, tree: Tree, listing: Listing, options: Options) -> bool:
    """Asking imports the format, which a job that waits for `latest` would feel."""
    if trainer.anywhere or options.step_pattern or (trainer.fits and trainer.fits(listing)):
        return True
    if _has_saves(trainer, listing.dirs) or _has_pointer(trainer, listing):
        return True
    if trainer.folder not in listing.dirs:
        return False
    try:
        return _has_saves(trainer, tree.list(f"{listing.path.rstrip('/')}/{trainer.folder}").dirs)
    except StorageError as error:
        if is_denied(error):  # a search comes to it next, and another run here need not care
            return False
        raise


def _may_be_part(trainer: Trainer, tree: Tree, path: str, is_file: bool, options: Options) -> bool:
    """Whether a path is like one of the trainer's saves or pointers, or like their folder."""
    name = path.rpartition("/")[2]
    if trainer.anywhere or options.step_pattern or _has_saves(trainer, [name]):
        return True
    if trainer.turn == "first" and trainer.fits and trainer.fits(Listing("", {}, [name])):
        return True
    if is_file:
        return name in trainer.pointers
    listing = tree.list(path)
    return trainer.shows_in(listing) or (
        name == trainer.folder and _has_saves(trainer, listing.dirs)
    )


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
