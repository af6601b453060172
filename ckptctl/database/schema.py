"""Tables and views. A released step never changes: add a step.

Raise VERSION only if an earlier release would misread the result. That release then goes on without
the index, and so prunes without the reasons to keep that are in it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptctl.database.steps import Steps

if TYPE_CHECKING:
    from sqlite_utils import Database

VERSION = 1
APPLICATION_ID = 0x636B7074  # "ckpt"

migrations = Steps("ckptctl")
_RUN = [("run_id", "runs", "id")]


@migrations()
def v1_scans(db: Database) -> None:
    db.table("runs").create(
        {
            "id": int, "path": str, "format": str, "ranks": str, "checked": str, "origin": float,
            "latest_step": int, "latest_time": float, "checkpoints": int, "bytes": int,
            "errors": int, "warnings": int, "step_interval": int, "seconds_per_step": float,
            "stalled_seconds": float,
        },
        pk="id",
    )  # fmt: skip
    db.table("runs").create_index(["path", "format"], unique=True)
    db.table("saves").create(
        {
            "run_id": int, "path": str, "phase": str, "step": int, "rank": int, "timestamp": float,
            "bytes": int, "listed": int, "outside": int, "status": str, "signature": str,
            "checked": str, "problem": str, "fingerprint": str,
        },
        pk=("run_id", "path"),
        foreign_keys=_RUN,
    )  # fmt: skip
    db.execute("CREATE INDEX saves_outside ON saves (path) WHERE outside")
    db.table("checkpoints").create(
        {
            "run_id": int, "position": int, "phase": str, "step": int, "time": float,
            "status": str, "saves": int, "bytes": int,
        },
        pk=("run_id", "position"),
        foreign_keys=_RUN,
    )  # fmt: skip
    db.table("history").create(
        {
            "run_id": int, "position": int, "phase": str, "step": int, "time": float,
            "estimated": int, "follows": int,
        },
        pk=("run_id", "position"),
        foreign_keys=_RUN,
    )  # fmt: skip
    db.table("findings").create(
        {
            "run_id": int, "position": int, "code": str, "severity": str, "message": str,
            "hint": str, "ranks": str, "steps": str,
        },
        pk=("run_id", "position"),
        foreign_keys=_RUN,
    )  # fmt: skip
    db.table("verify_progress").create(
        {"path": str, "signature": str, "part": str, "run": str, "time": float},
        pk=("run", "path", "signature", "part"),
    )
    db.create_view(
        "run_summary",
        """SELECT path, format, latest_step, datetime(latest_time, 'unixepoch') AS latest_utc,
        checkpoints, round(bytes / 1e9, 3) AS gigabytes, errors, warnings,
        round(stalled_seconds / 3600, 2) AS stalled_hours
        FROM runs ORDER BY errors DESC, warnings DESC, path""",
    )
    db.create_view(
        "problems",
        """SELECT runs.path AS run, severity, code, message, hint
        FROM findings JOIN runs ON runs.id = run_id
        WHERE severity != 'info' ORDER BY severity, run, position""",
    )
    db.create_view(
        "save_intervals",
        """SELECT runs.path AS run, b.phase, a.step AS after_step, b.step AS step,
        datetime(b.time, 'unixepoch') AS saved_utc, b.time - a.time AS seconds,
        (b.time - a.time) / (b.step - a.step) AS seconds_per_step
        FROM history b JOIN history a ON a.run_id = b.run_id AND a.position = b.position - 1
        JOIN runs ON runs.id = b.run_id WHERE a.phase = b.phase AND a.step < b.step""",
    )


@migrations()
def v1_lineage(db: Database) -> None:
    db.execute("CREATE INDEX saves_content ON saves (fingerprint) WHERE fingerprint IS NOT NULL")
    db.table("links").create(
        {"child": str, "parent": str, "step": int}, pk=("child", "parent", "step")
    )
    db.table("links").create_index(["parent"])
    db.table("trial_tables").create({"source": str, "key": str, "digest": str}, pk="source")
    db.table("trials").create(
        {"source": str, "line": int, "name": str, "cells": str}, pk=("source", "line")
    )
    db.table("trial_keys").create(
        {"source": str, "line": int, "kind": str, "value": str},
        pk=("source", "line", "kind", "value"),
    )
    db.create_view(
        "trial_runs",
        """SELECT DISTINCT source, line, name, runs.path AS run, checkpoints, bytes, cells
        FROM trials JOIN trial_keys USING (source, line) JOIN runs ON CASE kind
            WHEN 'path' THEN instr(runs.path || '/', value || '/') = 1
            ELSE instr(runs.path || '/', '/' || value || '/') > 0 END""",
    )
    db.create_view(
        "shared_content",
        """SELECT fingerprint, runs.path AS run, saves.path AS save, step, status
        FROM saves JOIN runs ON runs.id = run_id
        WHERE rank IS NULL AND NOT outside AND fingerprint IN (
            SELECT fingerprint FROM saves WHERE rank IS NULL AND NOT outside
            GROUP BY fingerprint HAVING count(DISTINCT run_id) > 1)
        ORDER BY fingerprint, run""",
    )


@migrations()
def v1_changes(db: Database) -> None:
    # By path, not by `runs.id`: a log can outlive the last save of its run.
    db.table("changes").create(
        {
            "run": str, "id": str, "position": int, "kind": str, "status": str, "time": float,
            "user": str, "host": str, "command": str, "rules": str, "steps": str, "bytes": int,
            "trash": int, "of_changes": str, "why": str,
        },
        pk=("run", "id"),
    )  # fmt: skip
    db.create_view(
        "change_log",
        """SELECT datetime(time, 'unixepoch') AS time_utc, run, id, kind, status, user, host,
        command, rules, steps, bytes, trash, of_changes, why
        FROM changes ORDER BY time DESC, run, position DESC""",
    )


@migrations()
def v1_audits(db: Database) -> None:
    db.table("audits").create({"run_id": int, "seal": str, "content": str}, pk="run_id")
    # An audit stands for the rows written with it. Triggers see an earlier release's writes too.
    stale = {
        **dict.fromkeys(("saves", "checkpoints", "history", "findings"), "run_id = {}.run_id"),
        "runs": "run_id = {}.id",
        "changes": "run_id IN (SELECT id FROM runs WHERE path = {}.run)",
        "links": "1",
    }
    _drop_audits(db, stale)


def _drop_audits(db: Database, stale: dict[str, str]) -> None:
    for table, condition in stale.items():
        for event, row in (("insert", "new"), ("update", "old"), ("delete", "old")):
            db.execute(
                f"CREATE TRIGGER {table}_{event}_audits AFTER {event} ON {table} "
                f"BEGIN DELETE FROM audits WHERE {condition.format(row)}; END"
            )


@migrations()
def v1_samples(db: Database) -> None:
    # By real path, not by `runs.id`: an exported model is in no run.
    db.table("samples").create(
        {
            "id": int, "run": str, "format": str, "path": str, "series": str, "step": int,
            "signature": str, "status": str, "generation": int, "digest": str, "related": int,
        },
        pk="id",
    )  # fmt: skip
    db.table("samples").create_index(["run", "format", "path"])
    db.table("samples").create_index(["digest"])
    db.table("sample_values").create({"digest": str, "layout": str, "spots": bytes}, pk="digest")
    db.table("sample_layouts").create({"digest": str, "tensors": str}, pk="digest")
    db.table("sample_edges").create(
        {
            "parent": str, "child": str, "step": int, "evidence": str, "guess": int, "note": str,
            "steps": str, "margin": float, "final_model": int,
        }
    )  # fmt: skip


@migrations()
def v1_recorded(db: Database) -> None:
    # By path: an adapter may be in no run.
    db.table("adapters").create(
        {"format": str, "holder": str, "path": str, "base": str, "fault": str, "output": str}
    )
    db.table("adapters").create_index(["holder"])
    db.table("trails").create({"path": str, "trail": str}, pk="path")


@migrations()
def v1_audits_of_origins(db: Database) -> None:
    own = "run_id IN (SELECT id FROM runs WHERE path = {}.path)"
    holding = "run_id IN (SELECT id FROM runs WHERE instr({}.holder || '/', path || '/') = 1)"
    _drop_audits(db, {"adapters": holding, "trails": own})
