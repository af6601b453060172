"""The bytes that a change frees. Every size that a command reports or records is counted here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckptctl.model import File
from ckptctl.storage import Storage


class Freed:
    """One for each command. Ask it before the files go."""

    def count(self, storage: Storage, going: Mapping[str, Sequence[File]]) -> dict[str, int]:
        """For each of the things that go, by its path."""
        return {path: sum(file.size for file in files) for path, files in going.items()}
