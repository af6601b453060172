"""What scans have seen: read before a scan to spare work, and written after it."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ckptctl.analysis import resume, timeline
from ckptctl.analysis.cadence import Cadence
from ckptctl.database import audits, samples, twin_rows
from ckptctl.database.audits import Entry
from ckptctl.database.connection import Index
from ckptctl.model import Depth, Finding, Moment, Problem, Verdict
from ckptctl.scan import archived, load, twins
from ckptctl.scan.data import Key
from ckptctl.scan.load import Result, Scan
from ckptctl.scan.twins import Twin

Row = tuple[Any, ...]

_PROGRESS_SECONDS = 7 * 86400  # older progress says too little about the bytes today
_STEP, _LOST = 3, ("broken", "swept")
_OUTSIDE, _STATUS, _SIGNATURE, _CHECKED, _PROBLEM, _FINGERPRINT = range(8, 14)
_CHECKS = {Depth.index: "index", Depth.data: "data"}  # the depths whose results are worth keeping
# Ends the signature of an `index` result. Change it when that check learns to see more, and
# older results are read again. Those of `data` cost too much to forget.
_CHECK_VERSION = " v2"


@dataclass(frozen=True)
class IndexedRun:
    """One run as the index last saw it."""

    root: str = ""
    origin: float | None = None
    history: Sequence[Moment] = ()
    saves: Mapping[str, Row] = field(default_factory=dict)
    stamp: tuple[int, int] | None = None  # while it holds, `saves` is what the index has
    last_whole: int | None = None  # the step of its resume point, or of a save that has lost files
    twins: Sequence[Twin] = ()  # left out of the scan. `saves` lacks those with a stamp

    def results(self, beyond: Depth = Depth.files) -> dict[str, Result]:
        """Those of checks that went deeper than `beyond`."""
        depths, root = dict(Depth.__members__), f"{self.root}/"
        return {
            path if row[_OUTSIDE] else root + path: Result(
                row[_SIGNATURE].removesuffix(_CHECK_VERSION),
                Verdict(
                    depths[row[_CHECKED]],
                    row[_PROBLEM] and _problem(row[_PROBLEM]),
                    row[_FINGERPRINT],
                ),
            )
            for path, row in self.saves.items()
            if row[_CHECKED]
            and row[_SIGNATURE] is not None
            and (
                row[_CHECKED] == "data"
                or (beyond < Depth.index and row[_SIGNATURE].endswith(_CHECK_VERSION))
            )
        }

    def is_of(self, scan: Scan) -> bool:
        """False once the run has been deleted and another started in its place."""
        run = scan.run
        same_files = any(
            save.files and (row := self.saves.get(save.path.removeprefix(f"{run.path}/")))
            and (row[_SIGNATURE] or "").removesuffix(_CHECK_VERSION) == load.signature(save)
            for checkpoint in run.checkpoints
            for save in checkpoint.saves[:1]
        )  # fmt: skip
        same_origin = run.origin is not None and run.origin == self.origin
        now = timeline.whole_life(run, scan.history)
        return timeline.continues(now, self.history, same_origin, same_files)


def _problem(stored: str) -> Problem:
    content = json.loads(stored)
    depth, ranks = Depth[content["depth"]], tuple(content["ranks"])
    return Problem(content["message"], depth, False, ranks, content.get("spares_weights", False))


def _stored(problem: Problem) -> str:
    content = {"message": problem.message, "depth": problem.depth.name, "ranks": problem.ranks}
    return json.dumps(content | {"spares_weights": problem.spares_weights})


def _rows(index: Index, table: str, run_id: int, run: str) -> dict[Any, Row]:
    found = index.rows(f"SELECT * FROM {table} WHERE run_id = ? ORDER BY 2", [run_id], run)
    return {row[1]: row for row in found}


def _run_row(index: Index, path: str, format: str) -> dict[str, Any] | None:
    found = index.dicts("SELECT * FROM runs WHERE path = ? AND format = ?", [path, format], path)
    return found[0] if found else None


def version(index: Index) -> tuple[int, int]:
    """Changes with any write, by another process or by this one."""
    with index.reading():
        return index.sql.execute("PRAGMA data_version").fetchone()[0], index.sql.total_changes


def recall(index: Index, path: str, format: str, skip: Sequence[str] = ()) -> IndexedRun:
    with index.transaction():
        run = _run_row(index, path, format)
        if run is None:
            return IndexedRun(path)
        history = [
            Moment(phase, step, time, bool(estimated), follows)
            for _, _, phase, step, time, estimated, follows in _rows(
                index, "history", run["id"], path
            ).values()
            if step is not None
        ]
        saves, step = twin_rows.outside(index, run["id"], path, skip), run["latest_step"]
        if step is None:
            lost = (r for r in saves.values() if r[_FINGERPRINT] and r[_STATUS] in _LOST)
            step = max((row[_STEP] or 0 for row in lost), default=None)
        return IndexedRun(path, run["origin"], history, saves, version(index), step)


def _write(index: Index, table: str, rows: Iterator[Row]) -> None:
    """`executemany` is twice as fast as `insert_all`."""
    if first := next(rows, None):
        query = f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(first))})"
        index.sql.executemany(query, chain([first], rows))


def _sync(index: Index, table: str, key: str, old: Mapping[Any, Row], new: Iterable[Row]) -> None:
    """Write only the rows that differ."""
    rows = {row[1]: row for row in new}
    _write(index, table, (row for name, row in rows.items() if old.get(name) != row))
    gone = [row[:2] for name, row in old.items() if name not in rows]
    index.sql.executemany(f"DELETE FROM {table} WHERE run_id = ? AND {key} = ?", gone)


def _save_rows(run_id: int, scan: Scan, old: Mapping[str, Row]) -> list[Row]:
    root, results, shallow = f"{scan.run.path}/", scan.results, scan.depth is Depth.state
    rows = {}
    for checkpoint in scan.run.checkpoints:
        for save in checkpoint.saves:
            path = save.path if save.outside else save.path.removeprefix(root)
            if shallow and path in old:
                rows[path] = old[path]  # this look knows less than the last
                continue
            signature = checked = problem = fingerprint = None
            present = save.presence == "present"
            if result := results.get(save.path):
                signature, (depth, found, fingerprint) = result
                checked, problem = _CHECKS.get(depth), found and _stored(found)
                signature += _CHECK_VERSION if depth is Depth.index else ""
            elif save.whole and save.files:
                signature = load.signature(save)
            if path in old and not fingerprint and (save.weights_only or not save.whole):
                fingerprint = old[path][_FINGERPRINT]  # so that a copy can still be identified
            if not present:
                signature = checked = problem = None
            status = "broken" if save.problem else "whole" if present else save.presence
            rows[path] = (
                run_id, path, checkpoint.phase, save.step, save.rank, save.timestamp, save.bytes,
                int(save.listed), int(save.outside), status,
                signature, checked, problem, fingerprint,
            )  # fmt: skip
    pruned = {entry.path for change in scan.changes for entry in change.saves}
    for path in old.keys() - rows.keys():
        row = old[path]
        if scan.depth > Depth.state:
            status = "pruned" if path in pruned or row[_STATUS] == "pruned" else "swept"
            row = (*row[:_STATUS], status, None, None, None, row[_FINGERPRINT])
        rows[path] = row
    return list(rows.values())


def _checkpoint_rows(scan: Scan, sizes: Sequence[int]) -> Iterator[Row]:
    for one in archived.merged(scan):
        if isinstance(one, archived.Away):
            yield one.what.phase, one.what.step, one.what.time, archived.STATUS, 0, one.what.bytes
        else:
            c = scan.run.checkpoints[one]
            yield c.phase, c.step, c.time, resume.status(c), len(c.saves) + c.twin_saves, sizes[one]


def _finding_row(f: Finding) -> Row:
    return f.code, f.severity, f.message, f.hint, json.dumps(f.ranks), json.dumps(f.steps)


def _counts(findings: Sequence[Finding]) -> dict[str, int]:
    severities = [finding.severity for finding in findings]
    return {"errors": severities.count("error"), "warnings": severities.count("warning")}


def _sync_list(index: Index, table: str, run_id: int, run: str, rows: Iterable[Row]) -> None:
    numbered = ((run_id, position, *row) for position, row in enumerate(rows))
    _sync(index, table, "position", _rows(index, table, run_id, run), numbered)


def _put_run(index: Index, summary: Mapping[str, Any]) -> int:
    before = _run_row(index, summary["path"], summary["format"]) or {"id": None}
    if (row := {**before, **summary}) == before:
        return int(before["id"])
    query = f"INSERT OR REPLACE INTO runs ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return index.sql.execute(query, [*row.values()]).lastrowid or 0


def store(
    index: Index,
    scan: Scan,
    latest: int | None,
    cadence: Cadence,
    findings: Sequence[Finding],
    memory: IndexedRun,
    inherit: bool,
    entry: Entry | None = None,
) -> None:
    """One transaction for the run. Without `inherit`, the saves seen before are forgotten."""
    run = scan.run
    best = None if latest is None else run.checkpoints[latest]
    sizes = [checkpoint.bytes for checkpoint in run.checkpoints]
    summary = {
        "path": run.path,
        "format": run.format,
        "ranks": json.dumps(run.ranks),
        "checked": scan.depth.name,
        "origin": run.origin,
        "latest_step": best and best.step,
        "latest_time": best and best.time,
        "checkpoints": sum(not checkpoint.gone for checkpoint in run.checkpoints),
        "bytes": None if scan.depth is Depth.state else sum(sizes),
        **_counts(findings),
        "step_interval": cadence.step_interval,
        "seconds_per_step": cadence.seconds_per_step,
        "stalled_seconds": cadence.stalled_seconds,
    }
    with index.writing():
        fresh = memory.stamp == version(index)
        run_id = _put_run(index, summary)
        skip = twins.stamped(memory.twins)
        old = memory.saves if fresh else twin_rows.outside(index, run_id, run.path, skip)
        if skip and (memory.stamp or [None])[0] != version(index)[0]:
            entry = None  # another process may have changed the rows that were skipped
        if memory.twins:
            old = {**old}
            rows = twin_rows.new(run_id, run, memory.twins, _CHECK_VERSION)
            _write(index, "saves", (row for row in rows if old.pop(row[1], None) != row))
        _sync(index, "saves", "path", old, _save_rows(run_id, scan, old if inherit else {}))
        _sync_list(index, "checkpoints", run_id, run.path, _checkpoint_rows(scan, sizes))
        _sync_list(index, "history", run_id, run.path, cadence.moments)
        _sync_list(index, "findings", run_id, run.path, map(_finding_row, findings))
        if entry:
            audits.put(index, run_id, entry)


def store_findings(
    index: Index, path: str, format: str, findings: Sequence[Finding], old: Entry, new: Entry
) -> None:
    """For a run that has not changed, unless a newer scan has been stored meanwhile."""
    with index.writing():
        if audits.recall(index, path, format, old.key) == old.content:
            run_id = _put_run(index, {"path": path, "format": format, **_counts(findings)})
            _sync_list(index, "findings", run_id, path, map(_finding_row, findings))
            audits.put(index, run_id, new)


def runs(index: Index) -> list[dict[str, Any]]:
    return index.dicts("SELECT * FROM runs ORDER BY path")


def paths(index: Index) -> list[str]:
    """Readable whatever else is damaged, so that a damaged run can be forgotten."""
    query = "SELECT path FROM runs WHERE typeof(path) = 'text' ORDER BY path"
    return [path for (path,) in index.rows(query)]


def forget(index: Index, paths: Collection[str]) -> None:
    with index.writing():
        for path in paths:
            for table in ("saves", "checkpoints", "history", "findings"):
                index.db.table(table).delete_where(
                    "run_id IN (SELECT id FROM runs WHERE path = ?)", [path]
                )
            index.db.table("runs").delete_where("path = ?", [path])
            index.db.table("changes").delete_where("run = ?", [path])
            index.db.table("adapters").delete_where("holder = ?", [path])
            index.db.table("trails").delete_where("path = ?", [path])
        samples.forget(index, paths)


def verified(index: Index, run: str, now: float) -> set[Key]:
    """The parts that an interrupted verify had passed."""
    query = "SELECT path, signature, part FROM verify_progress WHERE run = ? AND time > ?"
    return set(index.rows(query, [run, now - _PROGRESS_SECONDS]))


def add_verified(index: Index, run: str, keys: Iterable[Key], now: float) -> None:
    rows = ({"path": p, "signature": s, "part": k, "run": run, "time": now} for p, s, k in keys)
    with index.writing():
        index.db.table("verify_progress").insert_all(rows, replace=True)


def clear_verified(index: Index, saves: Iterable[tuple[str, str | None]]) -> None:
    """Each is a run with one of its saves, or with None for all."""
    query = "DELETE FROM verify_progress WHERE run = ? AND coalesce(? = path, 1)"
    with index.writing():
        index.sql.executemany(query, saves)


def checkpoints(index: Index, run_id: int) -> list[dict[str, Any]]:
    query = "SELECT step, status, bytes, time, phase FROM checkpoints WHERE run_id = ?"
    return index.dicts(f"{query} ORDER BY position", [run_id])


def listed_elsewhere(index: Index) -> dict[str, str]:
    """The saves that some run's state file lists outside itself, each with that run."""
    query = """SELECT saves.path, runs.path FROM saves JOIN runs ON runs.id = run_id
        WHERE outside AND status IN ('whole', 'broken')"""
    return dict(index.rows(query))
