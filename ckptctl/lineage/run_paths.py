"""From what the user typed to the run that holds lineage records."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ckptctl import records
from ckptctl.errors import InputError, NothingSaved, NoUsableCheckpoint
from ckptctl.lineage import evidence
from ckptctl.records import room
from ckptctl.scan import models
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.models import Model
from ckptctl.session import Path, Session
from ckptctl.storage import Storage


class RunDirectory(NamedTuple):
    storage: Storage
    root: str
    found: Found | None  # None for a directory where nothing that we read has been saved
    model: Model | None = None

    @property
    def real(self) -> str:
        return evidence.real(self.root)


def with_step(session: Session, given: Path, step: int | None) -> tuple[str, int | None]:
    """Split `RUN@STEP`, unless a directory has that very name."""
    path = os.fspath(given)
    run, at, tail = path.rpartition("@")
    if step is not None or not at or not run or "/" in tail:
        return path, step
    storage, location = session.open(path)
    if storage.kind(location):
        return path, None
    if re.fullmatch(r"[0-9]{1,18}", tail):
        return run, int(tail)
    storage, location = session.open(run)
    if storage.kind(location):
        raise InputError(f"{path}: after @ comes a step in plain digits, as in {run}@3000.")
    return path, None


def model_at(finder: Finder) -> Model | None:
    """The exported model that the user named."""
    storage, path = finder.storage, finder.path
    if finder.at_top or storage.kind(path) != "dir":
        return None
    return models.at(storage, storage.list(path))


def place(session: Session, path: Path) -> RunDirectory:
    """A job can be described before its first save, so an empty directory will do."""
    finder = session.finder(path)
    if model := model_at(finder):
        return RunDirectory(finder.storage, finder.path, None, model)
    try:
        found = finder.one()
    except (NothingSaved, NoUsableCheckpoint):
        if finder.storage.kind(finder.path) != "dir":
            raise
        return RunDirectory(finder.storage, finder.path, None)
    return RunDirectory(finder.storage, found.site.path, found)


def for_writing(session: Session, path: Path) -> RunDirectory:
    found = place(session, path)
    if found.found is None and found.model is None:
        room.require(found.storage, found.root, is_run=False)
        if warning := room.warning(found.root):
            session.observer.warn(warning)
        session.observer.warn(
            f"{found.root} holds no run yet. The record goes in {records.DIRECTORY}/ there, and "
            "belongs to the run that saves in that very directory."
        )
    return found
