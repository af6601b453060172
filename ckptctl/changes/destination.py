"""The store that an archive is in, and each run's own directory there."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckptctl import text
from ckptctl.changes.common import contents
from ckptctl.errors import CkptctlError, InputError, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import Depth, Listed
from ckptctl.records import DIRECTORY, receipts
from ckptctl.scan.load import Scan
from ckptctl.storage import Archived, Storage, Tree, open_storage, uploads

_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?")
_NEARLY_URL = re.compile(r"[^/:]+:(?!//)")  # s3:/bucket, or as scp and rclone name a place
_WORD = re.compile(r"[\w-]+")
_LETTERS = "bcdfghjkmnpqrstvwxz"  # no digit, which would read as a rank or a step


def address(url: str, options: Mapping[str, Any]) -> dict[str, str]:
    """The options that tell which server a URL is on. Only these are ever recorded."""
    protocol = url.partition("://")[0].lower()
    nested = options.get("client_kwargs")
    given = {**(nested if isinstance(nested, Mapping) else {}), **options}
    if protocol in ("s3", "s3a"):
        name, shape = "endpoint_url", _PLAIN_URL
    elif protocol in ("az", "abfs", "abfss"):
        name, shape = "account_name", _WORD
    else:
        return {}
    value = given.get(name)
    return {name: value} if isinstance(value, str) and shape.fullmatch(value) else {}


def reworded(error: CkptctlError, flag: str) -> CkptctlError:
    """Storage knows only of the run's own options."""
    error.args = (str(error).replace("--storage-option", flag),)
    return error


def connect(url: str, options: Mapping[str, Any], flag: str) -> tuple[Storage, str]:
    try:
        return open_storage(url, options)
    except CkptctlError as error:
        reworded(error, flag)
        raise


class Destination:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if _NEARLY_URL.match(url):
            raise InputError(
                "--to is not a URL such as s3://bucket/runs, so the archive would stay on this "
                "disk. If you mean a directory with a colon in its name, begin it with ./"
            )
        self.storage, self.url = connect(url, options, "--to-option")
        self.address = address(self.url, options)

    def require_outside(self, storage: Storage, path: str, options: Mapping[str, Any]) -> None:
        if type(storage) is not type(self.storage) or address(path, options) != self.address:
            return
        # Without the protocol, of which a store may have several spellings.
        there, here = (storage.real(one).rpartition("://")[2] for one in (self.url, path))
        if f"{there}/".startswith(f"{here.rstrip('/')}/"):
            raise InputError(
                f"--to {self.url} is inside {path}, so the archive would lie among the runs. "
                "Choose a place outside it."
            )

    def places(self, storage: Storage, scan: Scan) -> Iterator[str]:
        """The run's directory, then others for when a name in it is taken by another save."""
        real = storage.real(scan.run.path)

        def place(attempt: int) -> str:
            digest = hashlib.sha256(os.fsencode(f"{attempt} {real}")).digest()
            tag = "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:8])
            return f"{self.url.rstrip('/')}/{text.name(real)[:60] or 'run'}-{tag}"

        used = [c.shelf for c in scan.changes if c.shelf and c.shelf.address == self.address]
        ours = {shelf.place for shelf in used}
        first = max((n for n in range(len(used) + 8) if place(n) in ours), default=0)
        for candidate in map(place, itertools.count(first)):
            if self._is_free(storage, scan.run.path, candidate, candidate in ours):
                yield candidate

    def _is_free(self, storage: Storage, root: str, place: str, ours: bool) -> bool:
        """Another job may have had the same path. A first try that was cut short left no record."""
        if self.storage.kind(place) == "file" or self.storage.real(place) != (
            f"{self.storage.real(self.url).rstrip('/')}/{text.name(place)}"
        ):
            return False
        files, links, _ = contents(self.storage, place)
        if links:  # one could lead back to the original, and pass for its copy
            return False
        if ours:
            return True
        names = [file.path[len(place) :] for file in files]
        copies = [
            n for n in names if not n.startswith(f"/{DIRECTORY}/") and not uploads.is_staged(n)
        ]
        originals = storage.each(lambda name: storage.stat(root + name), copies)
        if not all(originals):
            return False
        # A job that is run again writes the same names, and may write the same bytes.
        times = {file.path: file.mtime for file in originals if file}
        parcels = (p for receipt in receipts.read(self.storage, place) for p in receipt.parcels)
        markers = (marker for parcel in parcels for marker in parcel.markers)
        return all(one.like.dates(times.get(f"{root}/{one.path}", 0)) for one in markers)

    def prepare(self, place: str, like: uploads.Traits) -> None:
        storage, top = self.storage, self.url
        if storage.kind(top) == "file":
            raise StorageError(f"--to {top} is a file. Name a directory.")
        if not storage.remote and storage.kind(top) is None:
            there = next((path for path in text.ancestry(top) if storage.kind(path)), "/")
            storage.make_directory(there, top)
        uploads.make_directory(storage, top, place, like)
        with suppress(Archived):  # in an archive tier it can be written and not read
            receipts.mark(storage, place)

    def publish(self, place: str, format: str, options: Options, listed: Sequence[Listed]) -> None:
        """Bring the state files there up to date, so that the trainer finds the newest save."""
        reader = registry.get(format)
        self.storage.each(
            lambda item: self._relist(place, format, *item), [*by_state_file(listed).items()]
        )
        if listed:
            return
        tree, options = Tree(self.storage), replace(options, depth=Depth.files, for_prune=False)
        for site in (s for s in registry.detect(tree, place, options) if s.format == format):
            run = reader.load(tree, site, options, {})
            for target in [c for c in run.checkpoints if c.consistent and not c.abandoned][-1:]:
                with suppress(InputError):  # such a save cannot be pointed at
                    for edit in reader.repair(run, target).edits:
                        if edit.after is not None:
                            self.storage.replace(place, edit.path, edit.before, edit.after)

    def _relist(self, place: str, format: str, name: str, entries: Sequence[Listed]) -> None:
        storage, path = self.storage, f"{place}/{name}"
        before = storage.read(path) if storage.stat(path) else None
        after = registry.get(format).relist(before, entries, point=True)
        if after is not None and after != before:
            storage.make_directory(place, path.rpartition("/")[0])
            storage.replace(place, path, before, after)


def by_state_file(listed: Sequence[Listed]) -> dict[str, list[Listed]]:
    groups: dict[str, list[Listed]] = {}
    for one in listed:
        groups.setdefault(one.state, []).append(one)
    return groups
