"""`last_checkpoint`, in which Detectron2 and MMEngine name the file to resume from."""

from __future__ import annotations

from typing import NamedTuple

from ckptctl import text
from ckptctl.formats.singles.draft import Draft
from ckptctl.model import Edit

NAME = "last_checkpoint"
_LIMIT = 4096


class Pointer(NamedTuple):
    path: str
    content: bytes

    @property
    def names(self) -> str:
        """It holds a name, or a path as it was when the job ran."""
        return text.name(self.content.decode(errors="surrogateescape").strip())

    def moved_to(self, path: str) -> Edit:
        old, new = (name.encode(errors="surrogateescape") for name in (self.names, text.name(path)))
        before, _, after = self.content.rpartition(old)
        summary = text.printable(f"pointer {self.names} -> {text.name(path)}")
        return Edit(self.path, self.content, before + new + after, summary)


def read(draft: Draft) -> Pointer | None:
    """None too if it names no file like the saves, since then it is someone else's."""
    file = draft.listing.files.get(NAME)
    if file is None or not 0 < file.size <= _LIMIT or NAME in draft.listing.archived:
        return None
    found = Pointer(file.path, draft.tree.storage.read(file.path, 0, _LIMIT))
    suffixes = {save.path.rpartition(".")[2] for save in draft.saves}
    return found if "." in found.names and found.names.rpartition(".")[2] in suffixes else None
