"""Results for other programs: Prometheus metrics and CSV. Each text ends with a newline."""

from __future__ import annotations

import csv
import io
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from ckptctl import text
from ckptctl.analysis import pace

if TYPE_CHECKING:
    from ckptctl.api.audit import Audit, RunAudit
    from ckptctl.api.drift import Drift
    from ckptctl.api.listing import Listing

_METRICS = {
    "resumable": "1 if the run has a checkpoint to resume from.",
    "latest_step": "Step of the checkpoint to resume from.",
    "latest_timestamp_seconds": "When that checkpoint was saved, as Unix time.",
    "latest_age_seconds": "Age of that checkpoint at the time of the audit.",
    "findings": "Findings of one severity.",
    "findings_by_code": "Findings of one kind. Absent when there is none.",
    "checkpoints": "Checkpoints that have not been removed.",
    "size_bytes": "Size of the run's checkpoints.",
    "stalled_seconds": "Time lost to stalls over the run's known life: an upper bound.",
    "live": "1 if the job may still be writing, going by its newest save.",
    "unreadable": "1 for each run or directory that could not be read.",
    "unreadable_runs": "Runs or directories that could not be read.",
    "unread_bytes": "Size of the files that may be saves, in no format that is read.",
    "audit_timestamp_seconds": "When the audit ended, as Unix time.",
}
_FORMULA_STARTS = tuple("=+-@＝＋－＠")

Sample = tuple[str, float | None, dict[str, str]]


def _samples(run: RunAudit, now: float) -> Iterator[Sample]:
    """What is unknown is None and is left out, since an alert would believe a zero."""
    yield "resumable", run.latest is not None, {}
    if run.latest:
        saved = run.latest.time
        yield "latest_step", run.latest.step, {}
        yield "latest_timestamp_seconds", saved, {}
        yield "latest_age_seconds", None if saved is None else round(max(0, now - saved), 3), {}
    for severity in ("error", "warning", "info"):
        yield "findings", run.count(severity), {"severity": severity}
    kinds = [(finding.code, finding.severity) for finding in run.findings]
    for code, level in dict.fromkeys(kinds):
        yield "findings_by_code", kinds.count((code, level)), {"code": code, "severity": level}
    yield "checkpoints", run.checkpoints, {}
    yield "size_bytes", None if run.checked == "state" else run.bytes, {}
    judged = all(finding.code != "speed-unchecked" for finding in run.findings)
    yield "stalled_seconds", round(run.stalled_seconds, 3) if judged else None, {}
    yield "live", run.live, {}


def run_labels(path: str, format: str, seen: set[tuple[str, str]]) -> dict[str, str]:
    """One duplicate series spoils the whole file, and two state files can share a directory."""
    label, copy = text.printable(path), 1
    while (label, format) in seen:
        copy += 1
        label = f"{text.printable(path)} ({copy})"
    seen.add((label, format))
    return {"run": label, "format": format}


def _audit_samples(result: Audit) -> Iterator[Sample]:
    now, seen = time.time(), set[tuple[str, str]]()
    for run in result.runs:
        own = run_labels(run.path, run.format, seen)
        for name, value, labels in _samples(run, now):
            yield name, value, own | labels
    unreadable = dict.fromkeys(text.printable(failure.path) for failure in result.failures)
    for label in unreadable:
        yield "unreadable", 1, {"run": label}
    yield "unreadable_runs", len(unreadable), {}
    yield "unread_bytes", sum(item.bytes for item in result.unread), {}
    yield "audit_timestamp_seconds", round(now, 3), {}


def prometheus(result: Audit) -> str:
    return gauges(_METRICS, _audit_samples(result))


def gauges(metrics: Mapping[str, str], samples: Iterable[Sample]) -> str:
    """The text format, with no sample timestamps: the text-file collector refuses those."""
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector

    families = {name: GaugeMetricFamily(f"ckptctl_{name}", doc) for name, doc in metrics.items()}
    for name, value, labels in samples:
        if value is not None:
            families[name].add_sample(f"ckptctl_{name}", labels, float(value))

    class Results(Collector):
        def collect(self) -> list[GaugeMetricFamily]:
            return [family for family in families.values() if family.samples]

    registry = CollectorRegistry()
    registry.register(Results())
    return generate_latest(registry).decode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, float):
        return round(value, 6)
    if not isinstance(value, str):
        return value
    shown = text.printable(value)
    shown = f"'{shown}" if shown.lstrip().startswith(_FORMULA_STARTS) else shown
    # Where the separator is a semicolon, a spreadsheet starts a new cell after each one.
    head, *rest = shown.split(";")
    parts = (f"'{p}" if p.lstrip(' "').startswith(_FORMULA_STARTS) else p for p in rest)
    return ";".join([head, *parts])


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(header.split())
    writer.writerows([_cell(value) for value in row] for row in rows)
    return out.getvalue()


def _utc(seconds: float | None) -> str | None:
    try:
        when = None if seconds is None else datetime.fromtimestamp(seconds, UTC)
    except (ValueError, OverflowError, OSError):
        return None
    return when.strftime("%Y-%m-%d %H:%M:%S") if when else None


def ls_csv(result: Listing, scored: bool = False) -> str:
    """One row for each checkpoint."""
    header = (
        "run format checked step name phase status bytes saved_utc estimated saves listed "
        f"latest pinned reason {'metric_name metric best' if scored else ''}"
    )
    rows = (
        (
            *(run.path, run.format, run.checked, c.step, text.name(c.saves[0].path), c.phase),
            *(c.status, None if run.checked == "state" else c.bytes, _utc(c.time), c.estimated),
            *(len(c.saves), all(save.listed for save in c.saves), c.latest, c.pinned, c.reason),
            *((run.metric and run.metric.name, c.metric, c.best) if scored else ()),
        )
        for run in result.runs
        for c in run.checkpoints
    )
    return table(header, rows)


def indexed_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    """One row for each run of `indexed_runs`."""
    plain = "bytes errors warnings step_interval seconds_per_step stalled_seconds"
    lines = (
        (
            *(row["path"], row["format"], row["checked"], len(row["ranks"]), row["latest_step"]),
            _utc(row["latest_time"]),
            sum(c["status"] not in ("pruned", "swept", "archived") for c in row["checkpoints"]),
            *(row[name] for name in plain.split()),
        )
        for row in rows
    )
    return table(f"run format checked ranks latest_step latest_utc checkpoints {plain}", lines)


def drift_csv(result: Drift) -> str:
    """One row for each save, with the interval that led to it."""
    header = (
        "run phase step saved_utc estimated after_step seconds seconds_per_step stalled_seconds "
        "stalled_gpu_hours off_cadence missing_before drift_percent new_step_interval"
    )

    def rows() -> Iterator[Sequence[object]]:
        for run in result.runs:
            for beat in (beat for stretch in pace.stretches(run.cadence) for beat in stretch):
                moment, span = beat.moment, beat.interval
                yield (
                    *(run.path, moment.phase, moment.step, _utc(moment.time), moment.estimated),
                    *((span.after, span.seconds, span.per_step) if span else (None,) * 3),
                    beat.stall_seconds if span else None,
                    run.gpus * beat.stall_seconds / 3600 if span and run.gpus else None,
                    *(beat.off_cadence, beat.missing, beat.drift and beat.drift.percent),
                    beat.new_interval,
                )

    return table(header, rows())
