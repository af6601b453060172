"""`--where`: pick runs by their directories, manifests and trial rows. Doubt picks nothing."""

from __future__ import annotations

import difflib
import pwd
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckptctl import text
from ckptctl.errors import InputError, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import RunLocation
from ckptctl.lineage import conditions, indexed_trials, manifests, values
from ckptctl.lineage.conditions import Condition
from ckptctl.lineage.joins import RowMatch
from ckptctl.model import Finding
from ckptctl.records import manifest
from ckptctl.scan import footprint
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, sizes


def manifest_findings(scan: Scan) -> list[Finding]:
    """A warning when the manifest's only launch disagrees with the ranks."""
    return [] if scan.site.part_of else manifests.findings(scan.run, scan.records.provenance)


class Filter:
    """Applies the conditions to one run or row after another."""

    def __init__(self, session: Session, where: Sequence[str]) -> None:
        self._session = session
        given = [where] if isinstance(where, str) else where
        self.conditions = [self._checked(conditions.parse(condition)) for condition in given]
        self.run_keys = {c.key for c in self.conditions}.intersection(conditions.RUN_KEYS)
        self._keys = {*self.run_keys}
        self._doubts: dict[str, list[str]] = {}

    def _checked(self, condition: Condition) -> Condition:
        if condition.sign == "~":
            return condition
        if condition.key == "run.path":
            storage, path = self._session.open(condition.value)
            if condition.sign == "!=" and not storage.kind(path):  # it would select every run
                raise InputError(
                    f"--where {condition.given!r}: {path} does not exist. Check the spelling."
                )
            return condition._replace(value=storage.real(path))
        if condition[1:3] == ("run.owner", "!=") and not condition.value.isdecimal():
            try:
                pwd.getpwnam(condition.value)
            except (KeyError, ValueError):  # it would select every run
                raise InputError(
                    f"--where {condition.given!r}: this machine has no such user. "
                    "For the owners: ckptctl du PATH --by owner"
                ) from None
        if condition.key == "run.format":  # with !=, a misspelling would select every run
            names = sorted(registry.names(self._session.options))
            if values.folded(condition.value) not in names:
                raise InputError(
                    f"--where {condition.given!r}: that is no format. "
                    f"Choose from {', '.join(names)}."
                )
        return condition

    def of_run(self, storage: Storage, path: str, format: str) -> dict[str, object]:
        """The `run.…` keys that were asked for. One that is not known is left out, with a word."""
        found: dict[str, object] = {"run.format": format, "run.path": path}
        why = {"run.owner": "the store tells no owner"}
        for condition in (c for c in self.conditions if c.key == "run.path" and c.sign != "~"):
            real = storage.real(path)
            if real == condition.value:  # by whichever link either was reached
                found["run.path"] = real
            elif condition.sign == "!=" and real.startswith(f"{condition.value.rstrip('/')}/"):
                self.doubt(path, f"{condition.given} names a folder that it is in")
                return {}
        if "run.owner" in self.run_keys:
            found["run.owner"] = sizes.owner(storage, path)
        if not self.run_keys.isdisjoint(("run.idle", "run.size")):
            exclusion = self._session.exclusion(RunLocation(path, format))
            with suppress(StorageError):
                size, written = footprint.measure(storage, path, exclusion)
                if written is not None:
                    idle = footprint.idle(storage, written, self._session.now())
                    found |= {"run.size": size, "run.idle": idle}
                    why["run.idle"] = "its files have lost their times"
        for key in sorted(key for key in self.run_keys if found.get(key) is None):
            cause = why.get(key, "its files cannot be listed")
            self.doubt(path, f"{key} is not known where {cause}")
        return {key: found[key] for key in self.run_keys if found.get(key) is not None}

    def doubt(self, name: str, why: str) -> None:
        self._doubts.setdefault(why, []).append(name)

    def accepts(self, name: str, sources: Iterable[Mapping[str, Any]]) -> bool:
        cells: dict[str, dict[int, list[str]]] = {}  # by key and source
        for n, source in enumerate(sources):
            for key, cell in values.flat(source):
                cells.setdefault(values.plain(key), {}).setdefault(n, []).append(cell)
        self._keys.update(cells)
        verdicts = [self._verdict(c, cells.get(c.key, {}).values()) for c in self.conditions]
        if False not in verdicts:
            for why in (verdict for verdict in verdicts if isinstance(verdict, str)):
                self.doubt(name, why)
        return all(verdict is True for verdict in verdicts)

    @staticmethod
    def _verdict(condition: Condition, sources: Iterable[Sequence[str]]) -> bool | str:
        if condition.sign == "~":  # looks through a whole list, such as a block of commands
            sources = (["\n".join(cells)] for cells in sources)
        answers = {condition.holds(cell) for cells in sources for cell in cells}
        if None in answers:
            return f"{condition.given} cannot be judged: one side is no plain number or date"
        if len(answers) > 1:
            return f"there are several values for {condition.key}, and they disagree"
        return answers == {True}

    def close(self, noun: str) -> None:
        for why, names in self._doubts.items():
            self._session.observer.warn(f"Not selected, since {why}: {text.some(names, 3)}.")
        for key in (c.key for c in self.conditions if c.key not in self._keys):
            own = conditions.RUN_KEYS if key.startswith("run.") else ()
            near = difflib.get_close_matches(key, self._keys | {*own})
            if near:
                advice = f"Did you mean {' or '.join(near)}?"
            elif self._keys:
                advice = f"The keys are: {text.some(sorted(self._keys), 12)}."
            else:
                advice = "None has any: see `ckptctl lineage import` and `ckptctl lineage attach`."
            raise InputError(f"--where: no {noun} has the key {key!r}. {advice}")


class Selection:
    """Call `accepts` for each run found, then `close` before acting on the answers."""

    def __init__(self, session: Session, where: Sequence[str]) -> None:
        self._session = session
        self._filter = Filter(session, where)
        recorded = any(c.key not in conditions.RUN_KEYS for c in self._filter.conditions)
        self._matcher = indexed_trials.matcher(session.index()) if recorded else None
        self._directories: dict[tuple[str, int], set[str]] = {}  # that each row names
        self._selected: dict[tuple[str, int], list[str]] = {}
        self._seen = 0

    def accepts(self, storage: Storage, site: RunLocation) -> bool:
        if not self._filter.conditions:
            return True
        self._seen += 1
        root = site.part_of or site.path
        hits = self._matcher.hits(root, storage.real(root)) if self._matcher else []
        for hit in hits:
            self._directories.setdefault(hit[:2], set()).add(storage.real(hit.directory))
        try:
            attached = manifest.read(storage, root)
        except StorageError as error:
            self._session.observer.warn(f"{root} was not selected. {error}")
            return False
        own = self._filter.of_run(storage, root, site.format)
        holds = self._filter.accepts(root, [own, attached, *map(self._cells, hits)])
        # A manifest's or a table's key of the same name stands in for no unknown value.
        if not holds or own.keys() != self._filter.run_keys:
            return False
        for hit in hits:
            self._selected.setdefault(hit[:2], []).append(root)
        return True

    def _cells(self, hit: RowMatch) -> Mapping[str, str]:
        return indexed_trials.one(self._session.index(), hit.source, hit.line).cells

    def close(self) -> None:
        """Raises InputError for a key that no run has, or a row that may be another run's."""
        if not self._seen:
            return
        self._filter.close("run here")
        for (source, line), runs in self._selected.items():
            row = f"Line {line} of {source}"
            if len(places := sorted(self._directories[source, line])) > 1:
                raise InputError(
                    f"{row} fits {len(places)} directories: {text.some(places, 3)}. Name a path "
                    "that holds only one of them, or import the table with a path column as --key."
                )
            if len(runs) == 1:
                continue
            inside = (
                other
                for (table, other), theirs in self._directories.items()
                if table == source and any(place.startswith(f"{places[0]}/") for place in theirs)
            )
            if other := next(inside, None):
                raise InputError(
                    f"{row} fits {places[0]}, which also holds the trial of line {other}. "
                    "Import the table with a path column as --key."
                )
            self._session.observer.warn(f"{row} selects all {len(runs):,} runs in {places[0]}.")
