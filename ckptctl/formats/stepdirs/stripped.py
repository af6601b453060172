"""The mark that `strip` leaves in a save's directory, so that it needs no neighbour and no record.

It is an empty file, which a full disk has room for. A trainer that saves the step again does not
remove it, so beside optimizer state it says nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.storage import Listing


def adopt(folder: Folder, mark: str, listing: Listing) -> None:
    """Make the mark one of the files of a described folder, so that it goes where they go."""
    folder.names[mark], folder.roles[mark] = listing, "side"
    lacking = folder.optimizer is False or (folder.optimizer is None and bool(folder.problem))
    folder.stripped = lacking and not folder.unjudged
    # First, so that what a killed prune leaves is not vouched for.
    folder.own.insert(0 if folder.stripped else len(folder.own), mark)


def accept(folders: Sequence[Folder]) -> None:
    """`folders` are oldest first, and have been compared."""
    for folder in folders:
        if folder.stripped and folder.weights_whole and not folder.dangling:
            folder.problem, folder.weights_only = None, True
    # They are all that is left to show that the job saves an optimizer.
    if folders[1:] and folders[-2].stripped and not any(folder.optimizer for folder in folders):
        newest = folders[-1]
        if newest.optimizer is False and newest.usable and not newest.unjudged:
            lost = Piece("", "optimizer state", optimizer=True)
            newest.lack(lost, f"which {folders[-2].name} had until it was stripped")
