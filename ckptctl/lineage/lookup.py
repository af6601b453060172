"""From a path that the user typed to one save, and to the fingerprint of its content."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ckptctl import text
from ckptctl.errors import InputError, NoUsableCheckpoint
from ckptctl.formats import registry
from ckptctl.model import Depth, Save
from ckptctl.scan import load
from ckptctl.scan.discover import Finder, Found
from ckptctl.session import Path, Session
from ckptctl.storage import Storage, Tree


def _saves(session: Session, storage: Storage, directory: str) -> Iterator[tuple[str, Save]]:
    options = replace(session.options, depth=Depth.files)
    for site in Finder(storage, directory, options).at_top if storage.kind(directory) else ():
        for checkpoint in load.scan(Found(site, Tree(storage)), options).run.checkpoints:
            yield from ((site.format, s) for s in checkpoint.saves if s.files and not s.outside)


def _find(session: Session, storage: Storage, path: str) -> tuple[str, Save]:
    if storage.kind(path) == "dir":
        saves = list(_saves(session, storage, path))
        if len(saves) == 1:
            return saves[0]
    else:
        saves = []
        with suppress(InputError):
            saves = list(_saves(session, storage, path.rpartition("/")[0] or "/"))
    for format, save in saves:
        if path == save.path or any(path == file.path for file in save.files):
            return format, save
    there = f" Name one of: {text.some([save.path for _, save in saves], 3)}." if saves else ""
    raise InputError(f"{path} is not one checkpoint.{there or ' Give its prefix or directory.'}")


def fingerprint(session: Session, given: Path) -> tuple[Save, str]:
    storage, path = session.open(given)
    format, save = _find(session, storage, path)
    verdict = registry.get(format).check_index(storage, save) if save.whole else None
    if problem := verdict.problem if verdict else save.problem:
        raise NoUsableCheckpoint(
            f"{save.path} cannot be identified: {problem.message}. Copy it again."
        )
    if verdict is None or verdict.fingerprint is None:
        raise InputError(
            f"{save.path} cannot be identified: its files hold no checksums that tell it from "
            "another save. If you know its origin, record it with `ckptctl lineage link`."
        )
    return save, verdict.fingerprint
