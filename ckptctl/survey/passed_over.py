"""Say what a scan did not read, and whether that could change the resume point."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ckptctl import text
from ckptctl.model import Checkpoint, File, Finding, Severity
from ckptctl.scan import unread
from ckptctl.scan.models import others
from ckptctl.scan.unread import Unreachable
from ckptctl.session import Session

if TYPE_CHECKING:
    from ckptctl.scan.load import Scan

_NUMBERED = re.compile(r"(.*?)(\d{1,18})(\.\D.*)?")
_STEP = re.compile(r"(?:checkpoint|ckpt|step|iter)[-_=]?(\d{1,18})", re.IGNORECASE)


def findings(scan: Scan) -> Iterator[Finding]:
    files, unreachable = scan.passed_over.unknown, scan.passed_over.unreachable
    if final := scan.passed_over.final_model:
        names, size = [text.name(file.path) for file in final], sum(file.size for file in final)
        message = (
            f"The job's final model is beside its saves: {text.some(sorted(names))} "
            f"({text.size(size)}). It is not checked, resumed from or deleted."
        )
        yield Finding("final-model", "info", message)
    inside = (m for m in scan.passed_over.models if not (m.may_be_save or {*m.files} & {*final}))
    if names := [
        f"{m.path[len(scan.run.path) + 1 :] or '.'} ({text.size(m.bytes)})" for m in inside
    ]:
        message = f"Exported here, and never checked, resumed from or deleted: {text.some(names)}."
        yield Finding("final-model", "info", message)
    told = " ".join(f.message for f in scan.run.findings if f.code == "missing-best")
    for link, target in scan.passed_over.lost:
        if f" {text.name(target)}," not in told:
            message = f"{text.name(link)} is a link to {text.name(target)}, which is gone."
            yield Finding("missing-best", "warning", message, "Restore it, or remove the link.")
    if files:
        message = f"Not read: {unread.describe(files, scan.run.path)}."
        yield Finding("unread", "warning", message, unread.UNREAD_HINT)
    for likely in (True, False):
        if paths := [item for item in unreachable if item.named_like_saves is likely]:
            more = f" So could {text.count(len(paths) - 1, 'more path')}." if paths[1:] else ""
            message = f"{paths[-1].message}{more}"
            severity: Severity = "error" if likely else "warning"
            yield Finding("unreachable", severity, message, unread.UNREACHABLE_HINT)


def outside_runs(session: Session) -> Iterator[Finding]:
    """One for each PATH that has unread files in no run."""
    for finder in session.finders:
        if files := finder.passed_over.unknown:
            message = f"Not read in {finder.path}: {unread.describe(files, finder.path)}."
            yield Finding("unread", "warning", message, unread.UNREAD_HINT)


def everything(session: Session, inside: Iterable[File]) -> list[File]:
    """The unread files of these runs, and those that the search for runs met on its way."""
    beside = (file for finder in session.finders for file in finder.unread)
    return sorted({file.path: file for file in (*inside, *beside)}.values())


def unknown(session: Session, inside: Iterable[File]) -> list[File]:
    """As `everything`, less the exported models."""
    models = (model for finder in session.finders for model in finder.passed_over.models)
    return [*others(everything(session, inside), models)]


def newer(session: Session, scan: Scan, checkpoint: Checkpoint) -> list[File]:
    """By time or, since a copy loses times, by a step in the name."""
    saved = min((t for s in checkpoint.saves if (t := s.mtime or s.timestamp)), default=0.0)

    def is_newer(file: File) -> bool:
        steps = _STEP.findall(file.path.removeprefix(scan.run.path))
        return file.mtime >= saved or any(int(step) > (checkpoint.step or 0) for step in steps)

    return [*filter(is_newer, everything(session, scan.passed_over.unread))]


def notes(session: Session, scan: Scan, checkpoint: Checkpoint) -> Iterator[str]:
    """What whoever resumes from this checkpoint should know of the files that were not read."""
    files, than = newer(session, scan, checkpoint), text.steps([checkpoint.step])
    if session.options.for_prune:  # `outside_runs` names the rest once, and not for each run
        inside = {*scan.passed_over.unknown}
        files = [file for file in files if file in inside]
    for run in scan.passed_over.runs:
        rest = [file for file in files if not file.path.startswith(f"{run}/")]
        if len(rest) < len(files):
            yield f"Another run, perhaps newer than {than}, is inside this one: {run}"
        files = rest
    if files:
        yield f"Not read, and perhaps newer than {than}: {unread.describe(files)}."
    if left := scan.passed_over.unsearched:
        yield (
            f"To be quick, {left:,} of the run's directories went unsearched for other saves. "
            f"To search them: ckptctl audit {text.quote(scan.run.path)}"
        )


def could_be_newer(item: Unreachable, checkpoint: Checkpoint) -> bool:
    """Anything named like saves could, except an earlier step under the run's own naming."""
    if not item.named_like_saves:
        return False
    match = _NUMBERED.fullmatch(text.name(item.path))
    if not match or checkpoint.step is None or int(match[2]) >= checkpoint.step:
        return True
    return all(text.name(save.path).rstrip("0123456789") != match[1] for save in checkpoint.saves)
