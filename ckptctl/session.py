"""What the commands share: their settings, storage, the index and workers."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Concatenate, NamedTuple, ParamSpec, Protocol, TypedDict, TypeVar

from ckptctl import units
from ckptctl.errors import CkptctlError, InputError, StorageError, Unfinished
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Depth
from ckptctl.scan.discover import Finder, Found, Unreadable
from ckptctl.scan.exclusion import Exclusion
from ckptctl.storage import Storage, open_storage

if TYPE_CHECKING:
    from ckptctl.database.connection import Index
    from ckptctl.database.scans import IndexedRun
    from ckptctl.formats.described.description import Description
    from ckptctl.scan.workers import Workers

P = ParamSpec("P")
R = TypeVar("R")

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]

_MOST_RANKS = 100_000
_LAYOUT_LIMIT = 1 << 20


class Observer(Protocol):
    """Hears of progress and of things worth a remark. `advance` may come from any thread."""

    def start(self, what: str, total: int | None, unit: str) -> None: ...
    def advance(self, amount: int) -> None: ...
    def warn(self, message: str) -> None: ...


class _Logger:
    def start(self, what: str, total: int | None, unit: str) -> None:
        return None

    def advance(self, amount: int) -> None:
        return None

    def warn(self, message: str) -> None:
        import logging

        logging.getLogger("ckptctl").warning("%s", message)


class Settings(TypedDict, total=False):
    """The keyword arguments that every function takes."""

    check: str
    world_size: int | None
    rank_pattern: str | None
    step_pattern: str | None
    exclude: Paths | None
    layout: Paths | None
    formats: str | Iterable[str] | None
    stopped: bool
    lock_wait: str | timedelta | None
    storage_options: Mapping[str, object] | None
    db: Path | None
    scheduler: str | None
    fork: bool
    observer: Observer | None
    command: Sequence[str] | None


class Failure(NamedTuple):
    """A run or directory that could not be dealt with, while the others were."""

    path: str
    message: str
    exit_code: int

    @property
    def refused(self) -> bool:
        """It was left as it was. Otherwise a change to it began, and did not finish."""
        return self.exit_code != Unfinished.exit_code

    @classmethod
    def of(cls, path: str, error: CkptctlError) -> Failure:
        return cls(path, str(error), error.exit_code)


def _pattern(given: str | None, name: str) -> re.Pattern[str] | None:
    try:
        return re.compile(given) if given else None
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--{name} {given!r} is not a regular expression: {error}.") from None


def as_list(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [os.fspath(path) for path in given]


class Session(ExitStack):
    """One call of a command."""

    def __init__(
        self, settings: Settings, resume_only: bool = False, for_prune: bool = False
    ) -> None:
        super().__init__()
        for name in settings.keys() - Settings.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {name!r}")
        check, world = settings.get("check", "index"), settings.get("world_size")
        if check not in Depth.__members__:
            raise InputError(f"--check must be state, files, index or data, not {check!r}.")
        if world is not None and not 0 < world <= _MOST_RANKS:
            raise InputError(f"--world-size must be from 1 to {_MOST_RANKS:,}, not {world}.")
        self.settings = settings
        self.options = Options(
            Depth[check],
            world,
            _pattern(settings.get("rank_pattern"), "rank-pattern"),
            _pattern(settings.get("step_pattern"), "step-pattern"),
            resume_only,
            for_prune,
            settings.get("fork", False),
        )
        self.exclude = as_list(settings.get("exclude") or ())  # read when a search starts
        self.stopped = settings.get("stopped", False)
        wait = settings.get("lock_wait")
        self.lock_wait = 0.0 if wait is None else units.seconds(wait, "--lock-wait")
        self.observer: Observer = settings.get("observer") or _Logger()
        command = settings.get("command") or sys.argv  # what the log will show
        self.command = tuple(map(str, command.split() if isinstance(command, str) else command))
        self.failures: list[Failure] = []
        self.finders: list[Finder] = []
        self.needs_index = False
        self._index: Index | None = None
        self._index_failed = False
        self._index_faults: set[str] = set()
        self._workers: dict[bool, Workers] = {}
        self.options = replace(self.options, layouts=self._layouts())
        if formats := settings.get("formats"):
            self.options = replace(self.options, formats=self.format_names(formats, "--formats"))

    def _layouts(self) -> tuple[Description, ...]:
        found: dict[str, Description] = {}
        for path in as_list(self.settings.get("layout") or ()):
            from ckptctl.formats.described import description

            content, location = self.read_text(path, "layout", _LAYOUT_LIMIT), self.open(path)[1]
            layout = description.parse(content, location)
            if found.setdefault(layout.name, layout) != layout:
                raise InputError(f"{location}: another layout is named {layout.name}. Rename one.")
        return (*found.values(),)

    def format_names(self, given: str | Iterable[str], where: str) -> frozenset[str]:
        """From a list of names, or from names with commas between them."""
        lists = [given] if isinstance(given, str) else given
        names = frozenset(name.strip().lower() for one in lists for name in str(one).split(","))
        choices = [known.ALL, *sorted(registry.names(self.options))]
        for name in sorted(names.difference(choices)):
            raise InputError(f"{where}: {name!r} is no format. Choose from {', '.join(choices)}.")
        return names

    def read_text(self, path: Path, what: str, limit: int) -> str:
        from ckptctl import userfiles

        return userfiles.read_text(*self.open(path), what, limit)

    @staticmethod
    def now() -> float:
        return time.time()

    def open(self, path: Path) -> tuple[Storage, str]:
        return open_storage(os.fspath(path), self.settings.get("storage_options"))

    def finder(self, path: Path) -> Finder:
        self.finders.append(
            Finder(*self.open(path), self.options, self.exclude, self.observer.warn)
        )
        return self.finders[-1]

    def one(self, path: Path) -> Found:
        finder = self.finder(path)
        found, self.options = finder.one(), finder.options  # which say whether to ask packages
        return found

    def exclusion(self, site: RunLocation) -> Exclusion:
        """What is left out under the PATH that holds this run."""
        above = (f for f in self.finders if f"{site.path}/".startswith(f"{f.path.rstrip('/')}/"))
        return next((finder.exclusion for finder in above), Exclusion(self.exclude, site.path))

    def runs(self, finders: Iterable[Finder]) -> Iterator[Found]:
        """Each run once. What cannot be listed goes to `failures`."""
        seen = set()
        for finder in finders:
            for item in finder.walk():
                if isinstance(item, Unreadable):
                    self.failures.append(Failure.of(*item))
                    continue
                site = item.site
                key = (finder.storage.real(site.state_file or site.path), site.format)
                if key not in seen:
                    seen.add(key)
                    yield item

    def index(self) -> Index:
        """For commands whose job is the index. Raises StorageError if it cannot be used."""
        if self._index is None:
            from ckptctl.database import connection

            self._index = connection.Index(connection.location(self.settings.get("db")))
            self.callback(self._index.close)
        return self._index

    def try_index(
        self, use: Callable[Concatenate[Index, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R | None:
        """Use the index if that works; otherwise warn once and do without."""
        if self._index_failed:
            return None
        try:
            return use(self.index(), *args, **kwargs)
        except StorageError as error:
            if self.needs_index:
                raise
            from ckptctl.database.connection import DamagedRow

            # A damaged row, or a name that SQLite cannot hold, concerns one run only.
            odd_name = isinstance(error.__cause__, UnicodeError | OverflowError)
            self._index_failed = not (odd_name or isinstance(error, DamagedRow))
            if str(error) not in self._index_faults:
                self._index_faults.add(str(error))
                self.observer.warn(f"{error} Going on without it.")
            return None

    def recall(self, site: RunLocation, skip: Sequence[str] = ()) -> IndexedRun:
        """What the index knows of a run, which may be nothing, less the saves in `skip`."""
        from ckptctl.database import scans

        wanted = site.path, site.format, skip
        known = None if site.part_of else self.try_index(scans.recall, *wanted)
        return known or scans.IndexedRun(site.path)

    def workers(self, remote_storage: bool = False) -> Workers:
        from ckptctl.scan import workers

        address = self.settings.get("scheduler")
        key = remote_storage and not address
        if key not in self._workers:
            pool = workers.cluster(address) if address else workers.local(remote_storage)
            self._workers[key] = self.enter_context(pool)
        return self._workers[key]
