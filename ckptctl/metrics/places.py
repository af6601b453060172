"""Which log files are a run's. Another run's would score its saves wrongly, so doubt finds none."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptctl import text
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.metrics.events import is_event_file
from ckptctl.model import Checkpoint, File, Run
from ckptctl.storage import Listing, Tree

DEPTH = 4
LISTING_LIMIT = 2000  # directories that one search looks into
_SAMPLE = 16  # subdirectories of a large directory that is not named for logs, such as a dataset
_SAVES = (
    r"(?:(?:tf|train|training|model|saved?)[-_]?)?"
    r"(?:checkpoints?|ch?kpts?|models?|weights|saves?|snapshots?|outputs?|results?)(?:[-_]?dir)?"
)
_FOR_SAVES = re.compile(_SAVES, re.IGNORECASE)
_FOR_OTHER_SAVES = re.compile(r"(?:checkpoints?|ch?kpts?)[-_.]?\w+", re.IGNORECASE)
_FOR_COPIES = re.compile(r"best|final|export", re.IGNORECASE)  # of the same job's model
_SPLIT = r"train(?:ing)?|val(?:id(?:ation)?)?|eval|test"
_FOR_SPLIT = re.compile(_SPLIT, re.IGNORECASE)
_FOR_LOGS = re.compile(
    rf"(?:(?:lightning|tb|tensorboard|tf|keras|csv|train|training)[-_])?"
    rf"(?:logs?|logging|tb|tblogs?|tensorboard|summary|summaries|events|runs)"
    rf"(?:[-_]?(?:dir|data))?|{_SPLIT}",
    re.IGNORECASE,
)


class LogFile(NamedTuple):
    file: File
    folder: str  # its directory, from the one that was searched: "validation"
    own: bool  # no job writes there that saves elsewhere
    contested: bool = False  # a run nested in this one has no logs, unless these are they


class Located(NamedTuple):
    files: Sequence[LogFile] = ()
    shared: str | None = None  # a directory of logs that may be another run's, and was passed over


@dataclass
class _Search:
    """The log files under one directory, and the other runs among them."""

    tree: Tree
    options: Options
    wanted: Callable[[str], bool]
    base: str
    until_other: bool = False  # one other run is enough to know
    files: list[File] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    cut_short: bool = False

    def run(self, skipped: Collection[str], own: Collection[str] = ()) -> _Search:
        """`own`: the directories that are not asked whether they are a run."""
        queue = deque([(self.base, 0, False)])
        for _ in range(LISTING_LIMIT):
            if not queue:
                return self
            path, depth, for_logs = queue.popleft()
            listing = self.tree.list_if_open(path)
            files = (listing.files.get(name) for name in sorted(listing.files) if self.wanted(name))
            self.files += filter(None, files)
            members = self._members(listing) if path not in own else ()
            if self.others and self.until_other:
                self.cut_short = True
                return self
            names = [n for n in sorted(listing.dirs) if n[0] != "." and n not in listing.links]
            names = [n for n in names if n not in members and _join(path, n) not in skipped]
            if depth and not for_logs and names[4 * _SAMPLE :]:
                names = [n for k, n in enumerate(names) if k < _SAMPLE or _FOR_LOGS.fullmatch(n)]
            for name in names if depth < DEPTH else ():
                named = for_logs or bool(_FOR_LOGS.fullmatch(name))
                queue.append((_join(path, name), depth + 1, named))
        self.cut_short = any(depth == 1 for _, depth, _ in queue)
        return self

    def _members(self, listing: Listing) -> Collection[str]:
        if not (listing.files or listing.dirs):
            return ()
        claims = registry.detect(self.tree, listing.path, self.options)
        if claims and not (listing.path == self.base and all(map(self._is_final_model, claims))):
            self.others.append(listing.path)
        return {name for claim in claims for name in claim.members}

    def _is_final_model(self, site: RunLocation) -> bool:
        """A `best.keras` beside `checkpoints/` is no second job."""
        if not known.named(site.format).loose:
            return False
        run = registry.get(site.format).load(self.tree, site, self.options, {})
        return not any(is_numbered(checkpoint) for checkpoint in run.checkpoints)

    def sort_out(self) -> tuple[list[File], bool]:
        """The files that are plainly no other run's, and whether one may have a claim on them."""
        homes = {self._home(path) for path in self.others}
        named = {text.name(home) for home in homes - {self.base}}
        left = [file for file in self.files if named.isdisjoint(self.folder(file).split("/"))]
        bare = homes.difference(*(text.ancestry(file.path) for file in self.files))
        claims = (not _FOR_COPIES.match(text.name(home)) for home in bare)
        return left, self.cut_short or self.base in homes or any(claims)

    def _home(self, run: str) -> str:
        above = _above(run)
        inside = len(above) > len(self.base) and _FOR_SAVES.fullmatch(text.name(run))
        return above if inside else run

    def folder(self, file: File) -> str:
        return _above(file.path)[len(self.base) :].strip("/")

    def located(self, files: Sequence[File], own: bool, contested: bool = False) -> Located:
        return Located([LogFile(file, self.folder(file), own, contested) for file in files])


def is_numbered(checkpoint: Checkpoint) -> bool:
    """Unlike `best.pt` or `last.ckpt`."""
    return bool(re.search(r"(?<!\.h)(?<!\.hdf)\d", text.name(checkpoint.saves[0].path)))


def _join(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"


def _above(path: str) -> str:
    """Empty at the top of a disk or a bucket."""
    above = path.rpartition("/")[0]
    return "" if above.endswith(":/") else above


def _saves(run: Run) -> set[str]:
    paths = {save.path for checkpoint in run.checkpoints for save in checkpoint.saves}
    return paths | {leftover.path for leftover in run.leftovers}


def under(
    tree: Tree, path: str, run: Run, options: Options, wanted: Callable[[str], bool]
) -> Located:
    """The log files at and below `path`, less those of other runs there."""
    own = {path, run.path, *(series.path for series in run.series)}
    own |= {_above(save) for save in _saves(run)}
    search = _Search(tree, options, wanted, path).run(_saves(run), own)
    files, shared = search.sort_out()
    return search.located(files, own=True, contested=shared)


def find(
    tree: Tree, run: Run, options: Options, wanted: Callable[[str], bool] = is_event_file
) -> Located:
    """In the run; or else beside it; or else in a folder of logs, under the run's name."""
    if (inside := under(tree, run.path, run, options, wanted)).files:
        return inside
    if (beside := _beside(tree, run, options, wanted)).files:
        return beside
    for path in _mirrors(tree, run.path):
        search = _Search(tree, options, wanted, path).run(())
        if search.files and not search.others:
            return search.located(search.files, own=True)
    return beside


def _mirrors(tree: Tree, run: str) -> Iterator[str]:
    """`logs/exp` and `exp_logs` for `exp`; `logs/project/exp` for `checkpoints/project/exp`."""
    path = _above(run) if _FOR_SAVES.fullmatch(text.name(run)) else run
    parts: list[str] = []
    while len(parts) < 3 and (above := _above(path)):
        parts.insert(0, text.name(path))
        path = above
        if parts[1:] and not _FOR_SAVES.fullmatch(parts[0]):
            continue
        for name in sorted(tree.list_if_open(path).dirs):
            if name != parts[0] and _FOR_LOGS.fullmatch(name) and not _FOR_SPLIT.fullmatch(name):
                yield "/".join([path, name, *(parts[1:] or parts)])
            elif name.startswith((f"{parts[0]}_", f"{parts[0]}-")) and not parts[1:]:
                suffix = name[len(parts[0]) + 1 :]
                if _FOR_LOGS.fullmatch(suffix) and not _FOR_SPLIT.fullmatch(suffix):
                    yield f"{path}/{name}"


def _beside(tree: Tree, run: Run, options: Options, wanted: Callable[[str], bool]) -> Located:
    """Only where no other run is near that could have written them."""
    if not (above := _above(run.path)):
        return Located()
    listing, name = tree.list_if_open(above), text.name(run.path)
    folders = {n for n in listing.dirs if n != name and _FOR_LOGS.fullmatch(n)}
    for_saves = bool(_FOR_SAVES.fullmatch(name))
    if not for_saves:  # it is named for its job, as `logs/NAME` would be for another
        inside = {n: tree.list_if_open(f"{above}/{n}").dirs for n in folders}
        folders = {n for n in folders if all(map(_FOR_SPLIT.fullmatch, inside[n]))}
    if not folders and not any(map(wanted, listing.files)):
        return Located()
    # Such a run may be one of thousands, and each must not look at all the others.
    search = _Search(tree, options, wanted, above, until_other=not for_saves).run({run.path})
    files, shared = search.sort_out()
    files = [f for f in files if search.folder(f).partition("/")[0] in ("", *folders)]
    shared |= any(_FOR_OTHER_SAVES.fullmatch(n) for n in listing.dirs if n != name)
    if shared:
        return Located(shared=f"{above}/{min(folders)}" if folders else above)
    return search.located(files, own=not any(map(search.folder, files)))
