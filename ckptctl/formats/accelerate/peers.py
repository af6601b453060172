"""Nothing in a save lists what the job saves, so the other saves of the run must tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.formats.accelerate import contents, names
from ckptctl.formats.accelerate.contents import RANKS
from ckptctl.formats.stepdirs import neighbours
from ckptctl.formats.stepdirs.draft import Draft
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.model import Finding

_ADDED = 3600.0  # seconds after its save. A copy that loses times can take minutes for one save


def compare(folders: Sequence[Folder], world: int | None) -> list[Finding]:
    """`folders` are in the order in which they were saved."""

    def meant(folder: Folder, piece: Piece) -> bool | None:
        have = len(names.ranks(folder.own))
        return None if world is None or piece.scope != RANKS else world > have

    findings = neighbours.compare(folders, meant)
    witness = next((folder for folder in folders if folder.finished and not folder.problem), None)
    for folder in folders:
        if witness and folder.problem and folder.names:
            _complete_problem(folder, witness)
        elif folder.finished and not folder.problem:
            witness = folder
    return findings


def _complete_problem(folder: Folder, witness: Folder) -> None:
    """Only the first fault was looked for. What else is missing decides what is left of it."""
    assert folder.problem
    problem = folder.problem
    lacking = {piece.label for piece in witness.pieces - folder.pieces if piece.scope != RANKS}
    only_random = problem.loads_anyway or " has no random_states_" in problem.message
    folder.problem = replace(problem, loads_anyway=only_random and not lacking)
    if lost := [file for part, file in _models(witness).items() if part in lacking]:
        folder.weights_harmed = True
        if folder.has_model and not (folder.finished or folder.optimizer):
            folder.keep("it has weights alone, which may be your own", guess=True)
        if not problem.unreachable:
            message = f"{folder.name}/{text.printable(lost[0])} is missing"
            folder.problem = replace(folder.problem, message=message)


def _models(folder: Folder) -> dict[str, str]:
    """A file of each."""
    return {contents.part(name): name for name in reversed(folder.own) if contents.is_model(name)}


def disown_additions(draft: Draft) -> None:
    """Weights under a hook's names are the user's, unless the job's other saves have them too."""
    models = {folder: _models(folder) for folder in draft.folders if folder.finished}
    count = Counter(part for own in models.values() for part in own)
    on_time = {
        part
        for folder, own in models.items()
        for part, name in own.items()
        if folder.file(name).mtime <= folder.file(names.MARKER).mtime + _ADDED
    }
    usual = max(count.values(), default=0)

    def is_jobs(part: str) -> bool:
        if part not in on_time:  # if every model came late, the times say nothing
            return not on_time and count[part] == usual
        return count[part] > 1 or usual < 3  # of two saves, one may as well have lost it

    for folder in draft.folders:
        added = {part for part in _models(folder) if not is_jobs(part)}
        theirs = {n for n in folder.own if contents.is_hooks(n) and contents.part(n) in added}
        if not on_time.isdisjoint(map(contents.part, theirs)):
            # With fewer of these, they would seem to have lost it, or it would pass for the job's.
            for other in [other for other in models if other is not folder and models[other]][-2:]:
                other.keep(f"it shows that you added a model to {folder.name}", guess=True)
        if theirs and not folder.dangling:
            folder.own = [name for name in folder.own if name not in theirs]
            folder.problem, folder.weights_harmed = None, False
            folder.needed, folder.pieces = [], set()
            contents.need_all(folder)
    # What a prune has left of a save is none.
    left = [folder for folder in draft.folders if folder.foreign and folder.path != draft.pointer]
    draft.folders = [folder for folder in draft.folders if folder not in left]
    draft.strays += tuple(folder.save() for folder in left)
