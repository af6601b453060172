"""Where a checkpoint came from: the functions behind `ckptctl lineage`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from ckptctl import text
from ckptctl.api.lineage_scan import scan as scan
from ckptctl.changes import locking
from ckptctl.database import scans
from ckptctl.errors import InputError
from ckptctl.lineage import (
    assemble,
    indexed_trials,
    joins,
    linking,
    lookup,
    manifests,
    run_paths,
    secrets,
    tables,
    values,
)
from ckptctl.lineage.evidence import real
from ckptctl.lineage.graph import Lineage as Lineage
from ckptctl.lineage.lookup import Match as Match
from ckptctl.lineage.selection import Filter
from ckptctl.records import manifest
from ckptctl.records.lock import Lock
from ckptctl.session import Path, Session, Settings
from ckptctl.survey import kin
from ckptctl.survey.survey import AnalysedRun


@dataclass(frozen=True)
class Linked:
    child: str
    parent: str
    step: int | None  # None for an exported model
    protected: bool  # the parent holds the record too, so every machine's prune sees it

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "linked": True}


@dataclass(frozen=True)
class Unlinked:
    child: str
    parent: str
    steps: tuple[int, ...]  # empty if there was no such link

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "steps": [*self.steps], "linked": False}


@dataclass(frozen=True)
class Identity:
    path: str
    fingerprint: str
    matches: tuple[Match, ...]  # the save itself comes last, if it is indexed

    def to_json(self) -> dict[str, Any]:
        matches = [{**m._asdict(), "evidence": m.evidence, "note": m.note} for m in self.matches]
        return {**vars(self), "matches": matches}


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


def show(run: Path, step: int | None = None, **settings: Unpack[Settings]) -> Lineage:
    """The relatives of a run, which may be `PATH@STEP`, of a model, or of all in a folder.

    It samples their weights into the index, unless `check` is "files" or "state".
    """
    if settings.get("check") == "data":  # a sample of the tensors is all that is read
        settings["check"] = "index"
    with Session(settings) as session:
        return kin.show(session, *run_paths.with_step(session, run, step))


def of_survey(session: Session, survey: AnalysedRun, step: int | None = None) -> Lineage:
    """The lineage of a run that has been scanned. It knows only the runs indexed so far."""
    return assemble.of_scan(session, survey.storage, survey.scan, survey.origins, step)


def link(
    child: Path, parent: Path, step: int | None = None, **settings: Unpack[Settings]
) -> Linked:
    """Record in both runs that `child` started from `parent`, which may be `PATH@STEP`."""
    with (
        Session({**settings, "check": "index"}) as session,
        linking.NewLink(session, child, parent, step) as new,
    ):
        source, found = new.lock(), new.child.found
        scan = locking.scan_and_index(session, source) if source else None
        new.refuse_cycle(locking.scan_and_index(session, found) if found else None, scan)
        new.write(scan)
        if scan and locking.may_be_live(session, scan):
            session.observer.warn(
                "The parent may still be training. Only ckptctl obeys a link: it cannot stop "
                "the trainer's own rotation (max_to_keep, save_total_limit)."
            )
        step = new.step if scan else None
        return Linked(new.child.real, new.parent.real, step, new.unwritable is None or not scan)


def unlink(
    child: Path, parent: Path, step: int | None = None, **settings: Unpack[Settings]
) -> Unlinked:
    """Remove the links between two runs, or the one from this step. Either run may be gone."""
    with Session(settings) as session:
        child, parent, steps = linking.unlink(session, child, parent, step)
        return Unlinked(child, parent, tuple(steps))


def identify(prefix: Path, **settings: Unpack[Settings]) -> Identity:
    """The indexed saves and models with the same content or weights, pruned ones too."""
    with Session(settings) as session:
        path, fingerprint, matches = lookup.identify(session, prefix)
        return Identity(path, fingerprint, tuple(matches))


def attach(run: Path, file: Path, **settings: Unpack[Settings]) -> Attached:
    """Store a manifest in the run, in place of any earlier one."""
    with Session(settings) as session:
        source = session.open(file)[1]
        content = session.read_text(file, "manifest", manifests.MOST_BYTES)
        found, skipped = manifests.parse(content, source)
        storage, root, *_ = run_paths.for_writing(session, run)
        with Lock(storage, root, session.lock_wait):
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
        table = tables.parse(session.read_text(file, "table", tables.MOST_BYTES), source)
        runs = scans.runs(session.index())
        spellings = [(run["path"], real(run["path"])) for run in runs]
        keys = joins.choose(table, key, moved, spellings, source)
        changed = indexed_trials.store(session.index(), source, table, keys)
        joined = indexed_trials.runs_by_row(
            joins.RowMatcher((source, k) for own in keys.values() for k in own), runs
        )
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
        source, known = session.open(file)[1], list(indexed_trials.sources(session.index()))
        if source not in known:
            raise InputError(
                f"{source} was not imported. These were: {text.some(known) or 'none'}."
            )
        return indexed_trials.forget(session.index(), source)


def trials(*, where: Sequence[str] = (), **settings: Unpack[Settings]) -> Trials:
    """Each imported row, with its runs as their last scan saw them.

    It reads no run, unless `where` asks for a run's size, owner or idle time.
    """
    with Session(settings) as session:
        wanted, index = Filter(session, where), session.index()
        joined, every = (
            indexed_trials.runs_by_row(indexed_trials.matcher(index), scans.runs(index)),
            indexed_trials.every(index),
        )
        rows = []
        for trial in every:
            runs = [run for run, _ in joined.get((trial.source, trial.line), ())]
            places = ((run["path"], run["format"]) for run in runs if wanted.run_keys)
            own = (wanted.of_run(session.open(path)[0], path, name) for path, name in places)
            if wanted.conditions and not wanted.accepts(trial.name, [trial.cells, *own]):
                continue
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
        wanted.close("trial")
        asked = {values.plain(c.key): 0 for c in wanted.conditions if c.key not in wanted.run_keys}
        return Trials(tuple(rows), len(every), tuple(asked))
