"""Reasons to keep a checkpoint that its own run's state files do not show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ckptctl import records, text
from ckptctl.database import scans
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.lineage import evidence
from ckptctl.lineage.graph import Edge
from ckptctl.model import Depth, Leftover, Save
from ckptctl.records import links as lineage
from ckptctl.retention.plan import Claims
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage


class Neighbours:
    """What the other runs under the user's paths rely on."""

    def __init__(self) -> None:
        self.links: dict[str, str] = {}
        self.listed: dict[str, str] = {}  # a save's real path, and a run that lists it
        self.declared: list[Edge] = []  # by children, whose parents may not know
        self.evidence: evidence.Evidence | None = None

    def add_run(self, session: Session, found: Found) -> None:
        site, tree = found
        with suppress(StorageError):  # its own turn reports that
            if records.DIRECTORY in tree.list(site.path).dirs:
                parents = (r for r in lineage.read(tree.storage, site.path) if r.role == "parent")
                self.declared += evidence.declared_edges(tree.storage, site.path, parents)
        try:
            run = registry.get(site.format).load(
                tree, site, replace(session.options, depth=Depth.state), {}
            )
        except StorageError:
            return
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
    steps: dict[int, list[str]] = {}
    paths: dict[str, list[str]] = {}
    for step, pin in scan.records.pins.items():
        reason = f"pinned: {pin.why}" if pin.why else "pinned"
        steps[step] = [reason]
        paths |= {f"{run.path}/{save}": [reason] for save in pin.saves}
    remembered = session.try_index(scans.listed_elsewhere) or {}
    listed = {_real(storage, path): lister for path, lister in remembered.items()}
    root = storage.real(run.path)
    for path, lister in (listed | neighbours.listed).items():
        if path.startswith(f"{root}/") and storage.real(lister) != root:
            paths.setdefault(run.path + path[len(root) :], []).append(f"listed by the run {lister}")
    for path, reason in _linked(storage, scan, {**neighbours.links, **scan.links}).items():
        paths.setdefault(path, []).append(reason)
    for where, reason in _descendants(session, storage, scan, neighbours):
        if isinstance(where, int):
            steps.setdefault(where, []).append(reason)
        else:
            paths.setdefault(where, []).append(reason)
    return Claims(steps, paths)


def _descendants(
    session: Session, storage: Storage, scan: Scan, neighbours: Neighbours
) -> Iterator[tuple[int | str, str]]:
    """Each step or save that another run descends from, with the reason."""
    known = neighbours.evidence = neighbours.evidence or evidence.Evidence(session)
    run, root = scan.run, storage.real(scan.run.path)

    def absent(other: str, command: str) -> str:
        missing = evidence.is_missing(storage, root, other)
        return f", which is no longer there (see {command})" if missing else ""

    declared = [*known.declared(storage, run.path, scan.records.lineage), *neighbours.declared]
    for edge in declared:
        if edge.parent == root and edge.step is not None:
            yield edge.step, f"parent of {edge.child}{absent(edge.child, 'lineage unlink')}"
    for edge in known.listers(run.path, (series.path for series in run.series)):
        if edge.step is not None:
            yield edge.step, f"listed by the run {edge.child}{absent(edge.child, 'index --forget')}"

    # Only the last checkpoint that two runs share is kept, so a backup holds back one, not all.
    own = known.holder(scan)
    parents = {edge.parent for edge in declared if edge.child == root}
    for kin in known.kin(storage, own):
        is_parent = kin.parent is own
        other, save = (kin.child, kin.theirs) if is_parent else (kin.parent, kin.ours)
        if evidence.real(other.path) in parents or not (is_parent or kin.toss_up):
            continue
        if kin.toss_up:
            what = "the last checkpoint shared with"
        else:
            what = "the last checkpoint copied to" if kin.bare else "parent of"
        how = "same content; the direction is a guess" if kin.guess else "same content"
        yield save.path, f"{what} {other.path} ({how}){absent(other.path, 'index --forget')}"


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
