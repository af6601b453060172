"""The directory of Keras's BackupAndRestore: one save, and perhaps a copy of the one before."""

from __future__ import annotations

from contextlib import suppress

from ckptctl import text
from ckptctl.containers import hdf5
from ckptctl.containers.reading import Damage, TooLarge, json_object, read_whole
from ckptctl.errors import NoUsableCheckpoint
from ckptctl.formats.files import sizes
from ckptctl.formats.singles.draft import Draft, FileSave
from ckptctl.model import Checkpoint, Edit, Repair, Run
from ckptctl.storage import Listing, Tree

WEIGHTS, STATE, COPY = "latest.weights.h5", "training_metadata.json", ".bkp"
_NAMES = {WEIGHTS, STATE, WEIGHTS + COPY, STATE + COPY}
_STATE_LIMIT = 4096


def _epoch(tree: Tree, listing: Listing, name: str) -> int:
    state = json_object(read_whole(tree.storage, listing.files[name], _STATE_LIMIT))
    match state:
        case {"epoch": int(epoch), "batch": int()} if 0 <= epoch < 1 << 62:
            return epoch
    raise Damage("is corrupt: it gives no epoch")


def shows_in(tree: Tree, listing: Listing) -> bool:
    """Other jobs use either name, but then they write something else as well."""
    found = _NAMES.intersection(listing.files) if len(listing.files) < 1000 else set()
    if len(found) == 1 and len(listing.files) == 1 and STATE in found:
        with suppress(Damage):
            return _epoch(tree, listing, STATE) >= 0
        return False
    return len(found) > 1 or (bool(found) and len(listing.files) == 1)


def gather(draft: Draft) -> None:
    listing = draft.listing
    for end in (COPY, "") if {WEIGHTS + COPY, STATE + COPY} & listing.files.keys() else ("",):
        save = FileSave(f"{draft.path}/{WEIGHTS}{end}", None)
        save.add(listing, WEIGHTS + end)
        save.add(listing, STATE + end, "resume")
        try:
            if STATE + end in listing.files:
                save.step = _epoch(draft.tree, listing, STATE + end)
        except Damage as damage:
            save.fail(f"{STATE}{end} {damage}", weights=False)
        save.keep("Keras overwrites its backup, and removes it when training ends")
        draft.saves.append(save)
    copied, current = draft.saves[0], draft.saves[-1]
    falls_back = copied is not current and _cannot_be_opened(draft)
    if not falls_back:
        sizes.compare([save for save in draft.saves if save.files])
    draft.pointer = (copied if falls_back else current).path


def _cannot_be_opened(draft: Draft) -> bool:
    """Then, and only then, Keras takes the copy by itself."""
    file = draft.listing.files.get(WEIGHTS)
    try:
        if file and WEIGHTS not in draft.listing.archived:
            hdf5.check(draft.tree.storage, file)
    except Damage as damage:
        return not isinstance(damage, TooLarge)
    return False


def repair(run: Run, target: Checkpoint) -> Repair:
    weights, state = f"{run.path}/{WEIGHTS}", f"{run.path}/{STATE}"
    if target.saves[0].path == run.series[0].pointer:
        return Repair()
    if all(file.path != weights for file in run.checkpoints[-1].saves[0].files):
        # With no weights Keras goes on from the recorded epoch, untrained.
        return Repair(edits=(Edit(weights, None, b"", "empty, so that Keras takes its copy"),))
    copies = (f"cp {text.quote(path + COPY)} {text.quote(path)}" for path in (weights, state))
    raise NoUsableCheckpoint(
        f"Keras takes {WEIGHTS}{COPY} only if it cannot open {WEIGHTS}, and ckptctl overwrites no "
        f"weights. Nothing was changed. To resume from the copy: {' && '.join(copies)}"
    )
