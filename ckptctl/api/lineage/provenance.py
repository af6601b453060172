"""`lineage attach`, `import` and `trials`: what is known of how a run was launched."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from ckptctl import text, userfiles
from ckptctl.database import scans
from ckptctl.errors import InputError
from ckptctl.lineage import indexed_trials as stored
from ckptctl.lineage import joins, manifests, places, secrets, tables, values
from ckptctl.lineage.evidence import real
from ckptctl.lineage.joins import Matcher
from ckptctl.lineage.selection import Judge
from ckptctl.records import manifest
from ckptctl.records.lock import Lock
from ckptctl.session import Path, Session, Settings

MANIFEST_LIMIT = 1 << 20
TABLE_LIMIT = 64 << 20


@dataclass(frozen=True)
class Attached:
    run: str
    provenance: Mapping[str, Any]
    masked: tuple[str, ...]  # the keys that held a secret
    launches: int

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "masked": [*self.masked]}


class Unmatched(NamedTuple):
    line: int
    key: str


@dataclass(frozen=True)
class Imported:
    source: str
    key: str
    rows: int
    matched: int
    unmatched: tuple[Unmatched, ...]
    changed: bool

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "unmatched": [row._asdict() for row in self.unmatched]}


@dataclass(frozen=True)
class TrialRow:
    name: str
    source: str
    line: int
    runs: tuple[str, ...]
    checkpoints: int
    bytes: int
    values: Mapping[str, str]


@dataclass(frozen=True)
class Trials:
    trials: tuple[TrialRow, ...]
    imported: int  # before `where`
    keys: tuple[str, ...]  # that `where` asked about

    def to_json(self) -> dict[str, Any]:
        return {"trials": [{**vars(trial), "runs": [*trial.runs]} for trial in self.trials]}


class Rows:
    """Finds a run's trial rows, where there is an index."""

    def __init__(self, session: Session, matcher: Matcher | None) -> None:
        self._session, self._matcher = session, matcher

    def of_run(self, root: str, attached: Mapping[str, Any]) -> dict[str, Any]:
        """The manifest and the rows as one. Where they disagree, a key lists every value."""
        hits = self._matcher.hits(root, real(root)) if self._matcher else []
        rows = (self._session.try_index(stored.one, hit.source, hit.line) for hit in hits)
        found: dict[str, list[Any]] = {key: [value] for key, value in attached.items()}
        for key, cell in (item for row in rows if row for item in row.cells.items()):
            if cell not in map(str, found.setdefault(key, [])):
                found[key].append(cell)
        return {key: own if own[1:] else own[0] for key, own in found.items()}


def attach(run: Path, file: Path, **settings: Unpack[Settings]) -> Attached:
    """Store a manifest in the run, in place of any earlier one."""
    with Session(settings) as session:
        source = session.open(file)[1]
        content = userfiles.read_text(session, file, "manifest", MANIFEST_LIMIT)
        found, skipped = manifests.parse(content, source)
        storage, root, _ = places.for_writing(session, run)
        with Lock(storage, root):
            before = manifest.read(storage, root)
            if before != found:
                manifest.write(storage, root, found, secrets.in_text(source), session.now())
        if skipped:
            session.observer.warn(
                f"{source}: left out {text.count(len(skipped), 'line')} with no key=value: "
                f"{text.ranges(skipped)}. Indent commands under `commands:`."
            )
        if before and before != found:
            session.observer.warn("This replaces the manifest that was attached before.")
        masked = (key for key, value in found.items() if secrets.MASK in json.dumps(value))
        return Attached(root, found, tuple(masked), len(manifests.launches(found)))


def _joined(matcher: Matcher, runs: Iterable[Mapping[str, Any]]) -> dict[Any, list[Any]]:
    """Each row's runs, with the directory that it named."""
    found: dict[Any, list[Any]] = {}
    for run in {(real(run["path"]), run["format"]): run for run in runs}.values():
        for hit in matcher.hits(run["path"], real(run["path"])):
            found.setdefault((hit.source, hit.line), []).append((run, real(hit.directory)))
    return found


def import_trials(
    file: Path,
    *,
    key: str | None = None,
    mounts: Sequence[str] | Mapping[str, str] = (),
    **settings: Unpack[Settings],
) -> Imported:
    """Load a CSV of trials into the index. `mounts` maps the table's paths to this machine's."""
    with Session(settings) as session:
        moved = [
            (old, session.open(new or "/")[1].rstrip("/")) for old, new in joins.mounts(mounts)
        ]
        source = session.open(file)[1]
        table = tables.parse(userfiles.read_text(session, file, "table", TABLE_LIMIT), source)
        runs = scans.runs(session.index())
        spellings = [(run["path"], real(run["path"])) for run in runs]
        keys = joins.choose(table, key, moved, spellings, source)
        changed = stored.store(session.index(), source, table, keys)
        joined = _joined(Matcher((source, k) for own in keys.values() for k in own), runs)
        twice = [line for (_, line), own in joined.items() if len({d for _, d in own}) > 1]
        if twice:
            session.observer.warn(
                f"{text.count(len(twice), 'row')} fit more than one directory (line "
                f"{text.some(twice, 3)}). --where refuses a folder that holds both."
            )
        column = next(iter(keys))
        unmatched = tuple(
            Unmatched(row.line, row.cells[column])
            for row in table.rows
            if (source, row.line) not in joined
        )
        return Imported(source, column, len(table.rows), len(joined), unmatched, changed)


def forget_trials(file: Path, **settings: Unpack[Settings]) -> int:
    """Drop an imported table from the index, and return the number of its rows."""
    with Session(settings) as session:
        source, known = session.open(file)[1], list(stored.sources(session.index()))
        if source not in known:
            raise InputError(
                f"{source} was not imported. These were: {text.some(known) or 'none'}."
            )
        return stored.forget(session.index(), source)


def trials(*, where: Sequence[str] = (), **settings: Unpack[Settings]) -> Trials:
    """Each imported row, with its runs as their last scan saw them. Reads no run."""
    with Session(settings) as session:
        judge, index = Judge(session, where), session.index()
        joined, every = _joined(stored.matcher(index), scans.runs(index)), stored.every(index)
        rows = []
        for trial in every:
            if judge.conditions and not judge.accepts(trial.name, [trial.cells]):
                continue
            runs = [run for run, _ in joined.get((trial.source, trial.line), ())]
            rows.append(
                TrialRow(
                    name=trial.name,
                    source=trial.source,
                    line=trial.line,
                    runs=tuple(run["path"] for run in runs),
                    checkpoints=sum(run["checkpoints"] for run in runs),
                    bytes=sum(run["bytes"] or 0 for run in runs),
                    values=trial.cells,
                )
            )
        judge.close("trial")
        asked = dict.fromkeys(values.plain(condition.key) for condition in judge.conditions)
        return Trials(tuple(rows), len(every), tuple(asked))
