"""Find adapters, and read what each records of the model that it is loaded onto."""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.reading import too_large
from ckptctl.errors import StorageError
from ckptctl.model import Run
from ckptctl.scan import suspects
from ckptctl.scan.models import ADAPTER_CONFIG, has_adapter
from ckptctl.scan.unread import NOT_SEARCHED
from ckptctl.storage import Missing, Storage, Tree

_LIMIT, _LONGEST_PATH = 16 << 20, 4096
_IN_A_DATASET = 200  # directories, the shallowest first
_KEY = "base_model_name_or_path"
_FIELD = re.compile(rf'"{_KEY}"\s*:\s*("(?:[^"\\]|\\.){{0,{_LONGEST_PATH}}}"|null)')


class Adapter(NamedTuple):
    holder: str  # the run that saved it, or else its own directory
    path: str  # its directory
    base: str | None  # as it was typed
    fault: str | None = None  # why its configuration does not tell
    output: str | None = None  # the holder's directory, as the job was given it


def read(storage: Storage, holders: Mapping[str, str]) -> list[Adapter]:
    """Of the adapters in these directories, the last for each holder and base.

    One that cannot be read is taken to have the base of its like in the run's other saves.
    """
    found = storage.each(lambda path: _read(storage, holders[path], path), [*holders])
    told = {_kind(adapter) for adapter in found if not adapter.fault}
    telling = (a for a in found if a.base or (a.fault and _kind(a) not in told))
    return [*{(adapter.holder, adapter.base): adapter for adapter in telling}.values()]


def _kind(adapter: Adapter) -> tuple[str, str]:
    return adapter.holder, adapter.path[len(adapter.holder) + 1 :].partition("/")[2]


def _read(storage: Storage, holder: str, path: str) -> Adapter:
    try:
        raw = storage.read(f"{path}/{ADAPTER_CONFIG}", 0, _LIMIT + 1)
    except Missing:
        return Adapter(holder, path, None, _dangling(storage, path))
    except StorageError as error:
        return Adapter(holder, path, None, str(error).rstrip("."))
    content = text.decode(raw)[0]
    try:
        base = json.loads(content).get(_KEY)
    except (ValueError, RecursionError, AttributeError):
        base = _salvaged(content)
    if base is None or (isinstance(base, str) and len(base) <= _LONGEST_PATH and "\0" not in base):
        return Adapter(holder, path, base and text.printable(base.strip()))
    cause = too_large(len(raw), _LIMIT) if raw[_LIMIT:] else "is truncated or corrupt"
    return Adapter(holder, path, None, f"{path}/{ADAPTER_CONFIG} {cause}")


def _dangling(storage: Storage, path: str) -> str | None:
    """Otherwise it was rotated away just now."""
    with suppress(StorageError):
        if target := storage.list(path).links.get(ADAPTER_CONFIG):
            return f"{path}/{ADAPTER_CONFIG} is a link to {target}, which is not there"
    return None


def _salvaged(content: str) -> object:
    """The keys are sorted, so a file that was cut short often still has this one."""
    with suppress(ValueError):
        if field := _FIELD.search(content):
            return json.loads(field[1])
    return False


def in_saves(run: Run) -> Iterator[str]:
    """A named adapter lies in a subdirectory of its save."""
    saves = (s for c in run.checkpoints for s in c.saves if s.directories and not s.outside)
    for file in (file for save in saves for file in (*save.files, *save.user_files)):
        if file.path.endswith(f"/{ADAPTER_CONFIG}"):
            yield file.path.rpartition("/")[0]


def below(tree: Tree, tops: Iterable[str]) -> Iterator[str]:
    """At or under these directories. Whoever needs one that cannot be listed reports it.

    A dataset may have a million files, but a run may be named like one: its top is searched.
    """
    pending = deque[tuple[str, str | None]]((top, None) for top in tops)
    listed = Counter[str]()
    while pending:
        path, dataset = pending.popleft()
        name = text.name(path)
        if name in NOT_SEARCHED or suspects.owner_below("user", name) == "software":
            continue
        if dataset := dataset or (path if suspects.is_dataset(name) else None):
            listed[dataset] += 1
            if listed[dataset] > _IN_A_DATASET:
                continue
        with suppress(StorageError):
            listing = tree.list(path)
            if has_adapter(listing):
                yield listing.path
            names = sorted({*listing.dirs}.difference(listing.links))
            pending += ((f"{listing.path}/{name}", dataset) for name in names)
