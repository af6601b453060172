"""Look at paths that a file names, as opposed to the user: each once, and on no other store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import CkptctlError, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.lineage import spelling
from ckptctl.model import Depth
from ckptctl.records import journal, links
from ckptctl.records.journal import Change
from ckptctl.scan import models
from ckptctl.storage import Storage, Tree
from ckptctl.storage.local import LocalStorage

_WEIGHTS = (".safetensors", ".gguf", ".distcp")


class Spot(NamedTuple):
    """A directory, as lineage names it."""

    node: str  # the run or the model
    step: int | None = None
    save: str | None = None
    final_model: bool = False


class Places:
    def __init__(
        self, stores: Sequence[tuple[Storage, str]], known: Mapping[str, Iterable[str] | None]
    ) -> None:
        """`stores` have the user's paths. `known`: runs with their members, and models (None)."""
        self._stores = stores
        self._runs: set[str] = set()
        self._by_name: dict[str, dict[str, None]] = {}
        self.members: dict[str, list[str]] = {}  # by name
        self.real, self.exists = cache(self._real), cache(self._exists)
        self.is_run = cache(self._is_run)
        self.holds_model, self._journal = cache(self._holds_model), cache(self._read_journal)
        self.endings = cache(self._endings)
        for path, members in known.items():
            for spelled in (path, self.real(path)):
                self._by_name.setdefault(text.name(spelled), {})[spelled] = None
            if members is not None:
                self._runs.add(self.real(path))
            for name in members or ():
                self.members.setdefault(text.name(name), []).append(f"{path}/{name}")

    def storage(self, path: str) -> Storage | None:
        if path.startswith("/"):
            return LocalStorage()
        return next((own for own, top in self._stores if links.same_store(top, path)), None)

    def _real(self, path: str) -> str:
        return LocalStorage().real(path) if path.startswith("/") else path

    def _exists(self, path: str) -> bool | None:
        """None where that cannot be told, as in `holds_model`."""
        with suppress(StorageError):
            if storage := self.storage(path):
                return storage.kind(path) == "dir"
        return None

    def _is_run(self, path: str) -> bool:
        if path in self._runs:
            return True
        with suppress(CkptctlError):
            if (storage := self.storage(path)) and self.exists(path):
                options = Options(Depth.state, resume_only=True)
                return bool(registry.detect(Tree(storage), path, options) or self._journal(path))
        return False

    def _holds_model(self, path: str) -> bool | None:
        if not (storage := self.storage(path)) or not self.exists(path):
            return self.exists(path)
        try:
            listing = storage.list(path)
        except StorageError:
            return None
        if models.at(storage, listing) or any(name.endswith(_WEIGHTS) for name in listing.files):
            return True
        # A save of another layout, unless its weights were taken or a prune left the user's files.
        is_save = self.spot(path).save is not None and bool(listing.files)
        return is_save and "config.json" not in listing.files and not self.removal(path)

    def linked_from(self, path: str) -> list[str]:
        """The directories that a model's files are symbolic links into."""
        with suppress(StorageError):
            if (storage := self.storage(path)) and self.exists(path):
                listing = storage.list(path)
                targets = (to for name, to in listing.links.items() if name in listing.files)
                return sorted({target.rpartition("/")[0] for target in targets} - {path})
        return []

    def _endings(self, names: tuple[str, ...]) -> list[str]:
        """The paths through a known run or model that end with the most of these names.

        They go down to the first that holds a model: a thousand runs may be called `output`.
        """
        by_tail: dict[int, list[str]] = {}
        for n, name in enumerate(names):
            for start in self._by_name.get(name, ()):
                path = "/".join([start, *names[n + 1 :]])
                by_tail.setdefault(spelling.tail(path, names), []).append(path)
        found: list[str] = []
        for tail in sorted(by_tail, reverse=True):
            found += by_tail[tail]
            if any(self.holds_model(self.real(path)) for path in by_tail[tail]):
                break
        return found

    def _read_journal(self, run: str) -> Sequence[Change]:
        with suppress(StorageError):  # the run's own audit reports that
            if storage := self.storage(run):
                return journal.read(storage, run)
        return ()

    def spot(self, path: str) -> Spot:
        if spelling.step(text.name(path)) is None and self.is_run(path):
            return Spot(path, final_model=True)
        for save in [*text.ancestry(path)][:3]:
            step, above = spelling.step(text.name(save)), [*text.ancestry(save)][1:3]
            if step is not None and above:
                run = next((p for p in above if p in self._runs), above[0])
                if self.is_run(run):
                    return Spot(run, step, save)
        return Spot(path)

    def in_present_run(self, path: str) -> bool:
        """Whether the path is of a save, present or not, in a run that is there."""
        spot = self.spot(path)
        return bool(spot.save and self.exists(spot.node))

    def removal(self, path: str) -> Change | None:
        """The last change that took away the save at or around this path, if none undid that."""
        spot = self.spot(path)
        name = (spot.save or "")[len(spot.node) + 1 :]
        for change in reversed(self._journal(spot.node) if name else ()):
            taken = any(entry.path == name and entry.target is None for entry in change.saves)
            if taken and change.stage != "undone" and not change.kind.strips_saves:
                return None if change.kind.brings_back else change
        return None
