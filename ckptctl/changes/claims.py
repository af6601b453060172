"""Reasons to keep a checkpoint that its own run's state files do not show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptctl import records, text
from ckptctl.changes.bases import Bases
from ckptctl.changes.successors import Successors
from ckptctl.database import scans
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.lineage import evidence, graph, secrets
from ckptctl.lineage.graph import Edge
from ckptctl.model import Depth, Leftover, Run, Save
from ckptctl.records import Records, receipts
from ckptctl.records import links as lineage
from ckptctl.retention.facts import Claims, Trashed
from ckptctl.retention.protections import paths_of
from ckptctl.scan import homes
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.exclusion import Exclusion
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.views import lineage_words


class Neighbours:
    """The runs under the user's paths, and what they rely on. All are looked at before any change.

    What cannot be listed goes to `session.failures`.
    """

    def __init__(
        self, session: Session, finders: Sequence[Finder], exclude: Sequence[str] = ()
    ) -> None:
        self.runs: list[tuple[Finder, RunLocation]] = []
        self.links: dict[str, str] = {}
        self.listed: dict[str, str] = {}  # a save's real path, and a run that lists it
        self.pointed_at: dict[str, str] = {}  # and a run whose trainer would load it
        self.declared: list[Edge] = []  # by children, whose parents may not know
        self.exclusions = [Exclusion([*session.exclude, *exclude], f.path) for f in finders]
        self._marked: dict[str, bool] = {}
        self.evidence = evidence.Evidence(session)
        self.bases = Bases(session, self.evidence.recorded)
        self.successors = Successors(session)
        for finder in finders:
            for found in session.runs([finder]):
                self.runs.append((finder, found.site))
                self.bases.add_run(found)
                if found.site not in finder.at_top or len(finders) > 1:
                    self._add(session, found)
            self.links |= finder.links
            self.bases.add_rest(finder)
            self.successors.add_excluded(finder)

    def excludes(self, run: str) -> bool:
        """A search never finds such a run, but a shell's `runs/*` names it."""
        return any(exclusion.matches(run) for exclusion in self.exclusions)

    def archive_around(self, finder: Finder, site: RunLocation) -> str | None:
        """The directory of an archive that this run is, or is in."""
        for path in text.ancestry(site.path):
            if len(path) < min(len(finder.path), len(site.top)):
                break
            if path not in self._marked:
                self._marked[path] = finder.storage.stat(receipts.mark_path(path)) is not None
            if self._marked[path]:
                return path
        return None

    def _add(self, session: Session, found: Found) -> None:
        site, tree = found
        with suppress(StorageError):  # its own turn reports that
            own = [site.path] if records.DIRECTORY in tree.list(site.path).dirs else []
            outer = (home.path for home in homes.above(tree, site, session.options))
            for path in (*own, *homes.inside(tree, site), *outer):
                parents = (r for r in lineage.read(tree.storage, path) if r.role == "parent")
                self.declared += evidence.declared_edges(tree.storage, path, parents)
        if site.basis == "records":
            return
        try:
            run = registry.get(site.format).load(
                tree, site, replace(session.options, depth=Depth.state), {}
            )
        except StorageError:
            return
        self.successors.add(found, run)
        for save in (save for checkpoint in run.checkpoints for save in checkpoint.saves):
            if save.outside:
                self.listed[_real(tree.storage, save.path)] = run.path
        for series in run.series:
            if series.pointer_elsewhere:
                self.pointed_at[_real(tree.storage, series.pointer_elsewhere)] = run.path


def _real(storage: Storage, path: str) -> str:
    """A prefix is no file, so only its directory can be resolved."""
    directory, _, name = path.rpartition("/")
    return f"{storage.real(directory)}/{name}"


def gather(
    session: Session, storage: Storage, scan: Scan, neighbours: Neighbours, trash: Sequence[Trashed]
) -> Claims:
    run = scan.run
    steps: dict[int, list[str]] = {}
    paths: dict[str, list[str]] = {}
    for home in scan.homes:
        pinned = "pinned" if home.path == run.path else f"pinned in {home.path}"
        for step, pin in home.records.pins.items():
            reason = f"{pinned}: {secrets.in_text(pin.why)}" if pin.why else pinned
            steps.setdefault(step, []).append(reason)
            for path in map(home.locate, pin.saves):
                paths.setdefault(path, []).append(reason)
    remembered = session.try_index(scans.listed_elsewhere) or {}
    listed = {_real(storage, path): lister for path, lister in remembered.items()}
    root = storage.real(run.path)
    for verb, others in (
        ("listed by", listed | neighbours.listed),
        ("named by the pointer of", neighbours.pointed_at),
    ):
        for path, other in others.items():
            if path.startswith(f"{root}/") and storage.real(other) != root:
                paths.setdefault(run.path + path[len(root) :], []).append(f"{verb} the run {other}")
    for path in _excluded(run, trash, neighbours.exclusions):
        paths.setdefault(path, []).append("left out by --exclude")
    for path, reason in _linked(storage, scan, {**neighbours.links, **scan.links}).items():
        paths.setdefault(path, []).append(reason)
    guesses: dict[int, list[str]] = {}
    for where, reason, guess in _descendants(storage, scan, neighbours):
        if isinstance(where, int):
            (guesses if guess else steps).setdefault(where, []).append(reason)
        else:
            paths.setdefault(where, []).append(reason)
    declared = evidence.declared_edges(storage, run.path, scan.records.lineage)
    declared = [*declared, *neighbours.declared]
    successors = [*neighbours.successors.of(storage, scan, declared, trash)]
    return Claims(steps, paths, neighbours.bases.needs(storage, run, trash), successors, guesses)


def _excluded(run: Run, trash: Sequence[Trashed], exclusions: Sequence[Exclusion]) -> Iterator[str]:
    """A search leaves out runs. A pattern can also name a save in one, or the PATH itself."""
    for exclusion in filter(None, exclusions):
        saves = (save for checkpoint in run.checkpoints for save in checkpoint.saves)
        items: list[Save | Leftover] = [*saves, *run.leftovers]
        paths = [path for item in items for path in paths_of(item)]
        paths += [path for trashed in trash for path in (trashed.path, *trashed.origins)]
        everything = exclusion.matches(run.path)
        yield from (path for path in paths if everything or exclusion.covers(path))


class _Hold(NamedTuple):
    where: int | str  # a step, or a save
    reason: str
    guess: bool = False  # --include-doubtful lifts it


def _descendants(storage: Storage, scan: Scan, neighbours: Neighbours) -> Iterator[_Hold]:
    """What other runs descend from."""
    known = neighbours.evidence
    run, root = scan.run, storage.real(scan.run.path)

    def absent(other: str, command: str) -> str:
        missing = evidence.is_missing(storage, root, other)
        return f", which is no longer there (see {command})" if missing else ""

    # A link that its parent could not record may name any directory that was then the run.
    recorded = {series.path: Records() for series in run.series}
    recorded |= {home.path: home.records for home in scan.homes}
    hosts = {home.path for home in scan.around if home.shared and not home.records.lineage}
    names = {storage.real(path) for path in recorded.keys() - hosts}
    declared = [e for path, r in recorded.items() for e in known.declared(storage, path, r.lineage)]
    declared += neighbours.declared
    for edge in declared:
        if edge.parent in names and edge.step is not None:
            whose = "parent" if edge.parent == root else f"linked in {edge.parent} as parent"
            yield _Hold(edge.step, f"{whose} of {edge.child}{absent(edge.child, 'lineage unlink')}")
    for edge in known.listing_children(run.path, (series.path for series in run.series)):
        if edge.step is not None:
            gone = absent(edge.child, "index --forget")
            yield _Hold(edge.step, f"listed by the run {edge.child}{gone}")

    for edge in _inferred(storage, run, known, declared):
        reason = lineage_words.reason(edge)
        if evidence.is_missing(storage, root, edge.child):
            reason += ", which has moved or is gone (see lineage scan, or index --forget)"
        yield from (_Hold(step, reason, edge.guess) for step in edge.possible_steps)

    # Only the last checkpoint that two runs share is kept, so a backup holds back one, not all.
    own = known.fingerprints(scan)
    parents = {edge.parent for edge in declared if edge.child == root}
    for match in known.content_matches(storage, own):
        is_parent = match.parent is own
        other, save = (
            (match.child, match.parent_save) if is_parent else (match.parent, match.child_save)
        )
        if evidence.real(other.path) in parents or not (is_parent or match.either_way):
            continue
        if match.either_way:
            what = "the last checkpoint shared with"
        else:
            what = "the last checkpoint copied to" if match.copy_only else "parent of"
        how = "same content" + "; the direction is a guess, see index --forget" * match.guess
        yield _Hold(save.path, f"{what} {other.path} ({how}){absent(other.path, 'index --forget')}")


def _inferred(
    storage: Storage, run: Run, known: evidence.Evidence, declared: Sequence[Edge]
) -> Iterator[Edge]:
    """The children that histories and samples show."""
    root = storage.real(run.path)
    resumed, sampled = known.recorded.resumed_from(root), known.sampled_children(storage, run)
    # A link from the child to any parent corrects a guess.
    guessed = {edge.child for edge in (*resumed, *sampled) if edge.guess}
    links = [*declared, *(edge for child in guessed for edge in known.declared(None, child, ()))]
    proofs = [edge for edge in (*resumed, *sampled) if not edge.guess]
    for edge in graph.merged([*links, *proofs, *(edge for edge in sampled if edge.guess)]):
        if edge.parent == root and edge.evidence != "declared":
            yield edge
    # Not merged: such a guess would take the place of a proof of the same step.
    settled = {edge.child for edge in links} | {e.parent for e in links if e.child == root}
    yield from (edge for edge in resumed if edge.guess and edge.child not in settled)


def _linked(storage: Storage, scan: Scan, links: Mapping[str, str]) -> dict[str, str]:
    """The paths in the run that are symbolic links, or that one leads to."""
    run, root = scan.run, storage.real(scan.run.path)
    reasons = {}
    for link, target in links.items():
        if link == target and not storage.resolves_links:
            raise StorageError(
                f"{link} is a symbolic link, and this protocol cannot tell which save it needs. "
                "Use sftp:// or a mount, or pin that save and remove the link."
            )
        if link.startswith(f"{run.path}/"):
            reasons[link] = f"reached through the symbolic link {text.name(link)}"
        if target.startswith(f"{root}/"):
            reasons[run.path + target[len(root) :]] = f"the target of the symbolic link {link}"
    # A link to a whole series' directory, like one to the run, singles out no save.
    for series in run.series:
        if series.path not in links:
            reasons.pop(series.path, None)
    return reasons
