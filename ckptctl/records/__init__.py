"""What a run's `.ckptctl/` directory holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptctl.records import damage, events, files, journal, links, manifest, pins
from ckptctl.records.damage import Damage
from ckptctl.records.files import DIRECTORY
from ckptctl.records.pins import Pin
from ckptctl.storage import Storage

__all__ = ["DIRECTORY", "Records", "read"]


@dataclass(frozen=True)
class Records:
    pins: Mapping[int, Pin] = field(default_factory=dict)  # by step
    changes: tuple[journal.Change, ...] = ()  # oldest first
    lineage: tuple[links.Link, ...] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)  # the attached manifest
    damage: tuple[Damage, ...] = ()
    logged: bool = False  # there is something for the log to tell

    def show_checkpoints(self, besides: Collection[int | None] = ()) -> bool:
        """Whether a save was finished here once. A pin or a link of a step in `besides` is none."""
        steps = {*self.pins, *(link.step for link in self.lineage if link.role == "child")}
        changed = any(not change.kind.starts_afresh for change in self.changes)
        return changed or bool(self.damage or steps.difference(besides))


def read(storage: Storage, root: str) -> Records:
    """Raises StorageError unless every record can be read."""
    present = storage.list(files.path(root)).dirs
    return Records(
        pins=pins.read(storage, root) if pins.FOLDER in present else {},
        changes=journal.read(storage, root) if journal.FOLDER in present else (),
        lineage=links.read(storage, root) if links.FOLDER in present else (),
        provenance=manifest.read(storage, root) if manifest.FOLDER in present else {},
        damage=damage.read(storage, root) if damage.FOLDER in present else (),
        logged=any(folder in present for folder in (journal.FOLDER, events.FOLDER, pins.FOLDER)),
    )
