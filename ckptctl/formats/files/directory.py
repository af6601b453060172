"""The entries of one directory that may be saves: files, Keras's sharded weights, SavedModels."""

from __future__ import annotations

import re
from collections import defaultdict

from ckptctl.formats.files import names, recorded, saved_models
from ckptctl.formats.files.names import SHARD_INDEX, Reading
from ckptctl.formats.files.recorded import Recorded
from ckptctl.formats.singles.draft import FileSave
from ckptctl.model import Role
from ckptctl.storage import Tree

PATTERN_LIMIT = 2000  # of names that differ in more than their digits. Past it, this is a dataset

_SHARD = re.compile(r"(.+)_[0-9]{5}\.weights\.h5")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_MANY = 200


class Directory:
    def __init__(self, tree: Tree, path: str, step_pattern: re.Pattern[str] | None) -> None:
        self.tree, self.path, self.listing = tree, path, tree.list(path)
        self.step_pattern = step_pattern
        self.shards = self._shards()

    @property
    def was_changed(self) -> bool:
        """By ckptctl, so it held a run. A pin is enough, so this must never let a file go."""
        return ".ckptctl" in self.listing.dirs

    def _shards(self) -> dict[str, list[str]]:
        """By their index, which is written last, and so may be missing."""
        found: dict[str, list[str]] = defaultdict(list)
        for name in self.listing.files:
            if name.endswith(SHARD_INDEX):
                found[name] += []
            elif name.endswith(".weights.h5") and (match := _SHARD.fullmatch(name)):
                found[match[1] + SHARD_INDEX].append(name)

        def is_sharded(index: str, shards: list[str]) -> bool:
            if index in self.listing.files:
                return True
            reading = names.read(index)
            return min(shards).endswith("_00000.weights.h5") and bool(reading and reading.place)

        return {index: sorted(own) for index, own in found.items() if is_sharded(index, own)}

    def readings(self) -> list[Reading]:
        listing = self.listing
        inside = {name for shards in self.shards.values() for name in shards}
        alike = defaultdict(list)
        for name in {*listing.files, *listing.dangling, *listing.dirs, *self.shards} - inside:
            if not names.has_other_suffix(name):
                alike[name.translate(_NO_DIGITS), name in listing.dirs].append(name)
        found = []
        for (_, is_directory), group in alike.items() if len(alike) <= PATTERN_LIMIT else ():
            if group[_MANY:] and not self._may_be_saves(group):
                continue
            for name in sorted(group):
                reading = names.read(name, self.step_pattern)
                # A SavedModel records no step, so its name must say that it has one.
                if reading and not (is_directory and reading.basis == "bare"):
                    found.append(reading)
        return sorted(found, key=lambda reading: reading.name)

    def _may_be_saves(self, group: list[str]) -> bool:
        """A dataset has a million files, and the first few speak for all."""
        readings = (names.read(name, self.step_pattern) for name in sorted(group)[:3])
        return any(
            self.holds_state(r) or r.parts or (r.basis != "bare" and not self.recorded(r))
            for r in filter(None, readings)
        )

    def recorded(self, reading: Reading) -> Recorded | None:
        name = reading.name
        if name in self.listing.dirs:
            is_model = saved_models.shows_in(self.tree, f"{self.path}/{name}")
            return Recorded(model=True) if is_model else None
        if name in self.shards:
            name = next(iter(self.shards[name]), name)
        return recorded.of(self.tree, f"{self.path}/{name}")

    def holds_state(self, reading: Reading) -> bool:
        """Whether its bytes, with the help of its name, show a model or an optimizer."""
        found = self.recorded(reading)
        if found is None or found.foreign or not found.tensors:
            return False
        return found.model or found.optimizer or reading.says_model or reading.basis == "user"

    def time(self, reading: Reading) -> float:
        save = FileSave(f"{self.path}/{reading.name}", None)
        self.add(save, reading.name, "mixed")
        return save.time or 0.0

    def add(self, save: FileSave, name: str, role: Role) -> None:
        if name in self.listing.dirs:
            saved_models.add(save, self.tree, self.listing, name)
        elif name in self.shards:
            save.add(self.listing, name, role)
            # The first goes last, since it shows that the others are shards.
            first = name.removesuffix(SHARD_INDEX) + "_00000.weights.h5"
            for shard in sorted({*self.shards[name], first}, reverse=True):
                save.add(self.listing, shard, role)
        else:
            save.add(self.listing, name, role)
