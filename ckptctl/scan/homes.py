"""The directories whose records speak of a run's saves.

A run's boundary moves: a second rank appears, `--rank-pattern` is left out, the saves are moved
into a subdirectory. What was recorded before then lies a level below the run, or a level above.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from ckptctl import records
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Depth
from ckptctl.records import DIRECTORY, Records, files, journal, links
from ckptctl.storage import Tree, is_denied


class Home(NamedTuple):
    """A directory that has records, and where the paths in them lead."""

    path: str
    records: Records
    base: str  # the paths are relative to this, which is spelled as the run is
    prefix: str = ""  # above the run: the run's name, with which its paths begin there
    shared: bool = False  # above the run, and a run itself: some records are of its own saves

    def locate(self, relative: str) -> str:
        base, rest = self.base, relative.removeprefix(self.prefix)
        while rest.startswith("../"):
            base, rest = base.rpartition("/")[0], rest[3:]
        return base if rest == "." else f"{base}/{rest}"


def relative(root: str, path: str) -> str:
    """The inverse of `Home.locate`."""
    return links.way(root, path) or path


def inside(tree: Tree, site: RunLocation) -> list[str]:
    """The series' or saves' own directories that have records."""
    paths = [site.path] if site.part_of else [f"{site.path}/{name}" for name in site.members]

    def has_records(path: str) -> bool:
        try:
            return DIRECTORY in tree.list(path).dirs
        except StorageError as error:
            if is_denied(error):  # a private folder in a save; a series would have failed to load
                return False
            raise

    # Where the saves lie a level down, their folder may have had records before the first one.
    folders = {path.rpartition("/")[0] for path in paths if not site.part_of} - {site.path, *paths}
    paths += [
        f for f in sorted(folders) if has_records(f) and not registry.detect(tree, f, Options())
    ]
    return [p for p, yes in zip(paths, tree.storage.each(has_records, paths), strict=True) if yes]


def above(tree: Tree, site: RunLocation, options: Options) -> Iterator[Home]:
    """The directory above, unread, if it has records. It has two if the run is a link."""
    storage, seen = tree.storage, set()
    for path in (site.top, storage.real(site.top)):
        parent, _, name = path.rpartition("/")
        if not parent or parent.endswith("/") or storage.real(parent) in seen:
            continue
        seen.add(storage.real(parent))
        if not _has_records(tree, parent):
            continue
        is_run = bool(registry.detect(tree, parent, options))
        yield Home(parent, Records(), site.top, f"{name}/", is_run)


def _has_records(tree: Tree, path: str) -> bool:
    try:
        return bool(tree.list(files.path(path)).dirs)
    except StorageError as error:
        if not is_denied(error):
            raise
        # A key for one prefix of a bucket is refused the rest, whether or not anything is there.
        return not tree.storage.remote


def around(tree: Tree, site: RunLocation, options: Options) -> tuple[Home, ...]:
    """Every home but the run's own. Raises StorageError unless all their records can be read."""
    found = [Home(path, Records(), path) for path in inside(tree, site)]
    found += above(tree, site, options)
    read = (home._replace(records=records.read(tree.storage, home.path)) for home in found)
    return tuple(_left_behind(tree, site, options, home) if home.shared else home for home in read)


def _left_behind(tree: Tree, site: RunLocation, options: Options, home: Home) -> Home:
    """Of the records of a run above, those that may be of saves which are now in this one.

    All damage stays, since the bytes tell which save has it. Its signature does not tell: one
    copy or `chmod -R` can give the same to both saves of a name.
    """
    damage = tuple(
        known if known.save.startswith(home.prefix) else known._replace(signature="")
        for known in home.records.damage
    )
    kept = replace(home.records, damage=damage)
    if not (kept.pins or kept.lineage or any(e.target for c in kept.changes for e in c.saves)):
        return home._replace(records=kept)
    options = replace(options, depth=Depth.files)
    hosts = registry.detect(tree, home.path, options)
    runs = (registry.get(host.format).load(tree, host, options, {}) for host in hosts)
    saves = [s for run in runs for c in run.checkpoints for s in c.saves if s.files]
    written = {relative(home.path, save.path): save.mtime or 0 for save in saves}
    steps = {save.step: save.mtime or 0 for save in saves}
    is_series = registry.get(site.format).may_be_series(home.prefix[:-1])

    def is_here(path: str, recorded: float) -> bool:
        """The next job above can use the name again, but only after the record was made."""
        return path.startswith(home.prefix) or written.get(path, inf) > recorded

    pins = {
        step: pin
        for step, pin in kept.pins.items()
        if is_series or any(is_here(path, pin.time) for path in pin.saves)
    }
    changes = tuple(
        replace(
            c,
            saves=tuple(entry for entry in c.saves if is_here(entry.path, c.time)),
            lifts=tuple(path for path in c.lifts if is_here(path, c.time)),
        )
        for c in kept.changes
    )
    lineage = tuple(
        link
        for link in kept.lineage
        if is_series or (link.role == "child" and steps.get(link.step, inf) > link.time)
    )
    return home._replace(records=replace(kept, pins=pins, changes=changes, lineage=lineage))


def namesakes(tree: Tree, home: str, save: str) -> Iterator[str]:
    """The saves that a record may be of: in its directory, a level below, and in the trash."""
    tops = (home, files.path(home, journal.TRASH))
    for base in (home, *(f"{top}/{name}" for top in tops for name in tree.list(top).dirs)):
        directory, _, name = (path := f"{base}/{save}").rpartition("/")
        try:
            listing = tree.list(directory)
        except StorageError as error:
            if not is_denied(error):
                raise
            continue
        if name in listing.dirs or any(file.startswith(f"{name}.") for file in listing.files):
            yield path
