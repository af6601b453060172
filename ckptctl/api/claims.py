"""Reasons to keep a checkpoint that its own run's state files do not show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ckptctl import text
from ckptctl.api.session import Session
from ckptctl.database import scans
from ckptctl.errors import StorageError
from ckptctl.formats import FORMATS
from ckptctl.model import Depth, Leftover, Save
from ckptctl.retention.plan import Claims
from ckptctl.scan.look import Scan
from ckptctl.scan.sites import Finder, Found
from ckptctl.storage import Storage


class Neighbours:
    """What the other runs under the user's paths rely on."""

    def __init__(self) -> None:
        self.links: dict[str, str] = {}
        self.listed: dict[str, str] = {}  # a save's real path, and a run that lists it

    def add_run(self, session: Session, found: Found) -> None:
        site, tree = found
        try:
            run = FORMATS[site.format].load(
                tree, site, replace(session.options, depth=Depth.state), {}
            )
        except StorageError:
            return  # its own turn reports that
        for save in (save for checkpoint in run.checkpoints for save in checkpoint.saves):
            if save.outside:
                self.listed[_real(tree.storage, save.path)] = run.path

    def add_links(self, finder: Finder) -> None:
        self.links |= finder.links


def _real(storage: Storage, path: str) -> str:
    """A prefix is no file, so only its directory can be resolved."""
    directory, _, name = path.rpartition("/")
    return f"{storage.real(directory)}/{name}"


def gather(session: Session, storage: Storage, scan: Scan, neighbours: Neighbours) -> Claims:
    run = scan.run
    steps = {
        step: [f"pinned: {why}" if why else "pinned"] for step, why in scan.records.pins.items()
    }
    paths: dict[str, list[str]] = {}
    remembered = session.in_passing(scans.listed_elsewhere) or {}
    listed = {_real(storage, path): lister for path, lister in remembered.items()}
    root = storage.real(run.path)
    for path, lister in (listed | neighbours.listed).items():
        if path.startswith(f"{root}/") and storage.real(lister) != root:
            paths.setdefault(run.path + path[len(root) :], []).append(f"listed by the run {lister}")
    for path, reason in _linked(storage, scan, {**neighbours.links, **scan.links}).items():
        paths.setdefault(path, []).append(reason)
    return Claims(steps, paths)


def _linked(storage: Storage, scan: Scan, links: Mapping[str, str]) -> dict[str, str]:
    """The saves and leftovers that are reached through a symbolic link, or that one leads to."""
    run, root = scan.run, storage.real(scan.run.path)
    reasons = {}
    for link, target in links.items():
        if link.startswith(f"{run.path}/"):
            reasons[link] = f"reached through the symbolic link {text.name(link)}"
        if target.startswith(f"{root}/"):
            reasons[run.path + target[len(root) :]] = f"the target of the symbolic link {link}"
    # A link to a whole series' directory, like one to the run, singles out no save.
    for series in run.series:
        if series.path not in links:
            reasons.pop(series.path, None)
    found = {}
    saves = (save for checkpoint in run.checkpoints for save in checkpoint.saves)
    items: list[Save | Leftover] = [*saves, *run.leftovers] if reasons else []
    for item in items:
        parent = item.path.rpartition("/")[0]
        for path in (item.path, parent, *item.directories, *(file.path for file in item.files)):
            if path in reasons:
                found[item.path] = reasons[path]
    return found
