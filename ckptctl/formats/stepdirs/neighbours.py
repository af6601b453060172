"""Saves that lack what others of their run have: damage, or a change of settings?

One such save is damaged. Two or more in a row were saved that way. A prune must not turn the
second case into the first, so both ends of such a stretch are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.model import Finding

# Whether a save was meant to have a piece, where the save itself records that.
Meant = Callable[[Folder, Piece], bool | None]


def compare(folders: Sequence[Folder], meant: Meant) -> list[Finding]:
    """Set problems, holds and bars on `folders`, which are in step order."""
    findings = []
    for piece in sorted({piece for folder in folders for piece in folder.pieces}):
        peers = [folder for folder in folders if _is_peer(folder, piece)]
        if not any(piece in folder.pieces for folder in peers):
            continue
        having = {folder: piece in folder.pieces for folder in peers}
        groups = [list(group) for _, group in groupby(peers, having.get)]
        for at, group in enumerate(groups):
            if piece not in group[0].pieces:
                before = groups[at - 1][-1] if at else None
                after = groups[at + 1][0] if at + 1 < len(groups) else None
                findings += _judge(piece, group, before, after, meant)
    return findings[:1]


def _is_peer(folder: Folder, piece: Piece) -> bool:
    if piece in folder.pieces:
        # An unfinished save may be a larger world's, but it does show that optimizers are saved.
        return folder.finished or piece.optimizer
    if folder.stripped and not piece.weights:
        return False  # it shows nothing of what the job saved
    return folder.finished and piece.scope in folder.scopes and not folder.problem


def mark_weights_only(folders: Sequence[Folder], pointer: str | None) -> None:
    """People delete the optimizer state of older saves to free space. That is no damage."""
    later = None  # the last write to any later save
    for at, folder in enumerate(reversed(folders)):
        lacking = folder.optimizer is False and (folder.problem or folder.optimizer_expected)
        if at and lacking and folder.weights_whole and not (folder.unjudged or folder.dangling):
            # With no marker and the newest files, it may be a restarted job's save in progress.
            settled = folder.finished or (later is not None and (folder.time or 0) <= later)
            if settled and folder.path != pointer:
                folder.problem, folder.weights_only = None, True
        later = max(later or 0, folder.time or 0)


def _judge(
    piece: Piece, stretch: list[Folder], before: Folder | None, after: Folder | None, meant: Meant
) -> list[Finding]:
    witness = before or after
    assert witness
    lack = f"has no {piece.label}, which {witness.name} has"
    unexplained = []
    for folder in stretch:
        answer = meant(folder, piece)
        if answer or (answer is None and len(stretch) == 1):
            folder.lack(piece, f"which {witness.name} has")
        elif answer is None:
            unexplained.append(folder)
    if unexplained:
        for end in stretch[0], stretch[-1]:
            end.keep(f"it shows where the job saved no {piece.label}", guess=True)
    if after:
        for folder in unexplained:
            folder.barred = folder.barred or f"has no {piece.label}, which later saves have"
            folder.optimizer_expected |= piece.optimizer
        return []
    accepted = [folder for folder in stretch if not folder.problem]
    if not accepted or (piece.scope and not unexplained):  # such as a recorded change of world
        return []
    witness.keep(f"it is the newest save with {piece.label}", guess=True)
    return [
        Finding(
            "less-saved",
            "warning",
            f"{accepted[-1].name} {lack}. This looks like a change of settings.",
            f"If a resume needs it, run `ckptctl repair` with `--to {witness.step}`.",
            steps=tuple(folder.step for folder in accepted if folder.step is not None),
        )
    ]
