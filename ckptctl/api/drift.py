"""`drift`: how a job has saved, how fast it has trained, and how often it should save."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Unpack

from ckptctl import units
from ckptctl.analysis.advice import Advice, advise
from ckptctl.analysis.cadence import Cadence
from ckptctl.analysis.timing import Stall
from ckptctl.errors import InputError
from ckptctl.session import Failure, Paths, Session, Settings
from ckptctl.survey.remarks import with_remarks
from ckptctl.survey.survey import surveys


def _iso(time: float) -> str | None:
    try:
        return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
    except (ValueError, OverflowError, OSError):
        return None


def _stall(stall: Stall) -> dict[str, Any]:
    dates = {"start": _iso(stall.start), "end": _iso(stall.end)}
    return {**stall._asdict(), **dates, "repeated": stall.repeated}


@dataclass(frozen=True)
class RunDrift:
    path: str
    checked: str
    cadence: Cadence = field(repr=False)
    gpus: int | None = None
    advice: Advice | None = None

    def to_json(self) -> dict[str, Any]:
        cadence = self.cadence
        return {
            "path": self.path,
            "checked": self.checked,
            "saves": len(cadence.moments),
            "step_interval": cadence.step_interval,
            "seconds_per_step": cadence.seconds_per_step,
            "speed_unknown": cadence.unknown,
            "estimated": cadence.estimated,
            "times_from": cadence.source,
            "event_files": [*cadence.event_files],
            "off_cadence": [*cadence.off_cadence],
            "gaps": [gap._asdict() for gap in cadence.gaps],
            "cadence_changes": [change._asdict() for change in cadence.changes],
            "stalls": [*map(_stall, cadence.stalls)],
            "stalled_seconds": cadence.stalled_seconds,
            "elapsed_seconds": cadence.elapsed_seconds,
            "stalled_gpu_hours": self.gpus and self.gpus * cadence.stalled_seconds / 3600,
            "interruptions": cadence.interruptions,
            "advice": self.advice and self.advice._asdict(),
            "drift": [move._asdict() for move in cadence.drift],
            "skew": [skew._asdict() for skew in cadence.skew],
        }


@dataclass(frozen=True)
class Drift:
    runs: tuple[RunDrift, ...]
    failures: tuple[Failure, ...] = ()
    save_seconds: float | None = None  # None where no advice was asked for

    def to_json(self) -> dict[str, Any]:
        failures = [failure._asdict() for failure in self.failures]
        return {"runs": [run.to_json() for run in self.runs], "failures": failures}


def drift(
    paths: Paths,
    *,
    gpus: int | None = None,
    save_time: str | timedelta | None = None,
    **settings: Unpack[Settings],
) -> Drift:
    """Cadence, gaps, stalls, drift and skew, over as much of each job's life as is known.

    With `save_time`, how long a save holds the job up, each run that was interrupted gets advice.
    """
    if gpus is not None and gpus < 1:
        raise InputError(f"--gpus must be 1 or more, not {gpus}.")
    cost = None if save_time is None else units.seconds(save_time, "--save-time")
    with Session(settings) as session:
        runs = []
        for survey in with_remarks(session, surveys(session, paths, events="all")):
            scan, cadence = survey.scan, survey.speed
            advice = advise(cadence, cost) if cost else None
            runs.append(RunDrift(scan.run.path, scan.depth.name, cadence, gpus, advice))
        return Drift(tuple(runs), tuple(session.failures), cost)
