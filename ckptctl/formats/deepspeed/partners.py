"""OpenRLHF's actor and critic: two runs side by side, which must resume from one step."""

from __future__ import annotations

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.formats.deepspeed import tags
from ckptctl.formats.stepdirs.draft import Draft
from ckptctl.formats.stepdirs.engine.names import POINTER
from ckptctl.model import Finding
from ckptctl.storage import Archived, is_denied

_PARTNERS = {"_actor": "_critic", "_critic": "_actor"}
_LONGEST_TAG = 255


def annotate(draft: Draft) -> None:
    """The partner's saves are not checked, so any of them may be the last that it can load."""
    parent, _, name = draft.path.rpartition("/")
    other, tree = _PARTNERS.get(name), draft.tree
    if other is None or not parent:
        return
    try:
        if other not in tree.list(parent).dirs:
            return
        listing = tree.list(f"{parent}/{other}")
        file = listing.files.get(POINTER)
        raw = tree.storage.read(file.path, 0, _LONGEST_TAG) if file and file.size else b""
    except StorageError as error:
        if not (is_denied(error) or isinstance(error, Archived)):
            raise
        for folder in draft.folders:
            folder.keep(f"{other} cannot be read, and may need this step", guess=True)
        return
    shared = {tag for _, tag in tags.default(listing)}
    for folder in draft.folders:
        if folder.name in shared:
            folder.keep(f"{other} has this step too, and only --layout judges both", guess=True)
    theirs = raw.decode(errors="replace").strip()
    if draft.pointer and theirs and theirs != (own := text.name(draft.pointer)):
        message = f"A restart would load {name} from {own}, and {other} from {theirs}."
        hint = (
            "Unless the job is saving now, run `ckptctl repair` on both with `--to` a step that"
            " both have. With `--layout` they are one run."
        )
        draft.findings.append(Finding("unsafe-resume", "warning", text.printable(message), hint))
