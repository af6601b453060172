"""A run's checkpoints by a metric, for the keep rules and for `ls`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ckptctl import text
from ckptctl.errors import CkptctlError, InputError, StorageError, in_memory
from ckptctl.formats import registry
from ckptctl.metrics import names, tables
from ckptctl.metrics.events import is_event_file
from ckptctl.metrics.lookup import RunLogs
from ckptctl.retention import metrics, rules
from ckptctl.retention.policy import Policy
from ckptctl.scan.load import Scan
from ckptctl.scores import Scores
from ckptctl.session import Failure, Session
from ckptctl.storage import Storage, Tree

if TYPE_CHECKING:
    from ckptctl.survey.survey import AnalysedRun


def scores(
    session: Session,
    storage: Storage,
    scan: Scan,
    name: str,
    path: str | None,
    curves: bool = False,
) -> Scores:
    """`path`: where the user says that the values are."""
    tree = Tree(storage)
    found = _found(session, tree, scan, name, path, curves)
    monitor = registry.get(scan.run.format).logging.monitor(tree, scan.run) or ""
    monitored, _, end = monitor.rpartition(":")
    by_trainer = end == "max" and names.key(monitored) == names.key(found.name)
    return replace(found, rises=by_trainer or names.is_better_high(found.name))


def _found(
    session: Session, tree: Tree, scan: Scan, name: str, path: str | None, curves: bool
) -> Scores:
    logs = RunLogs(tree, scan.run, session.options, scan.history)
    if path:
        theirs, location = session.open(path)
        kind = theirs.kind(location)
        if kind is None or (kind == "file" and not is_event_file(text.name(location))):
            return _from_file(session, scan, name, path)
        logs.use(Tree(theirs), location)
    found = logs.scores(name, curves)
    if directory := logs.beyond(found):
        note = f"The logs have it for more saves. To use those: --metrics {text.quote(directory)}"
        return replace(found, notes=[note])
    return found


def _from_file(session: Session, scan: Scan, name: str, path: str) -> Scores:
    content = session.read_text(path, "metrics file", tables.LIMIT)
    with in_memory(path):
        by_step = metrics.parse(content, name, path)
    logging = registry.get(scan.run.format).logging
    tag = name if "/" in name else logging.tag(name)
    values = {
        c.saves[0].path: logging.value(tag, by_step[c.step])
        for c in scan.run.checkpoints
        if c.step is not None and c.step in by_step
    }
    notes = []
    if not values and text.name(path) == logging.table:
        directory = text.quote(path.rpartition("/")[0] or ".")
        notes += [f"To read it by the trainer's steps, name its directory: --metrics {directory}"]
    return Scores(name, text.printable(path), values, notes=notes, literal=True)


def origin(found: Scores, policy: Policy) -> str:
    """For the plan."""
    highest = policy.metric[1]
    said = f"{text.printable(found.name)} is from {found.source}."
    wins = _which_end(found, policy) or f"The {'highest' if highest else 'lowest'} wins."
    return f"{said} {wins}"


def _which_end(found: Scores, policy: Policy) -> str | None:
    if not found.rises or policy.by != (name := policy.metric[0]):
        return None
    if found.literal:
        highest = text.quote(f"{name}:max")
        return f"Warning: the lowest wins, but higher may be better. If so, write {highest}"
    choices = " or ".join(text.quote(f"{name}:{end}") for end in ("max", "min"))
    return f"Higher may be better, so keep-best keeps both ends. To choose, write {choices}"


class Ranking(NamedTuple):
    scores: Scores
    highest: bool
    best: Sequence[int]  # positions in the run, the winner first


def ranked(session: Session, survey: AnalysedRun, found: Scores, policy: Policy) -> Ranking:
    run, (name, highest) = survey.scan.run, policy.metric
    latest = len(run.checkpoints) - 1 if survey.latest is None else survey.latest
    view = rules.Candidates(run, latest, session.now())
    best = {n for n, _ in rules.best(view, policy.keep_best or 1, name, highest, found)}
    order = sorted(best, key=lambda n: (found.of(run.checkpoints[n]) or 0) * (1 - 2 * highest))
    return Ranking(found, highest, order)


class Ranker:
    """For `ls`, which shows a run even if it lacks the metric, so long as another has it."""

    def __init__(self, session: Session, by: str, path: str | None) -> None:
        self._session, self._policy, self._path = session, Policy(keep_best=1, by=by), path
        self._lacking: list[CkptctlError] = []
        self._ranked: list[str] = []

    def rank(self, survey: AnalysedRun) -> Ranking | None:
        session, run, name = self._session, survey.scan.run, self._policy.metric[0]
        if self._path and "{run}" not in self._path and self._ranked:
            raise one_file_for_two(self._path, self._ranked[0], run.path)
        try:
            path = self._path and self._path.replace("{run}", run.path)
            found = scores(session, survey.storage, survey.scan, name, path)
        except InputError as error:
            self._lacking.append(error)
            return None
        except StorageError as error:
            session.failures.append(Failure.of(run.path, error))
            return None
        self._ranked.append(run.path)
        unsaid = filter(None, [_which_end(found, self._policy)])
        for note in (*found.notes, *_doubts(survey, found), *unsaid):
            session.observer.warn(note)
        return ranked(session, survey, found, self._policy)

    def finish(self) -> None:
        if self._lacking and not self._ranked:
            raise self._lacking[0]
        for error in self._lacking:
            self._session.observer.warn(str(error))


def one_file_for_two(path: str, run: str, other: str) -> InputError:
    return InputError(
        f"{path} cannot hold the metrics of both {run} and {other}. "
        "Give each run its own file, as in --metrics '{run}/metrics.csv'."
    )


def _doubts(survey: AnalysedRun, found: Scores) -> list[str]:
    steps: dict[str, list[int | None]] = {}
    for checkpoint in survey.scan.run.checkpoints:
        if not checkpoint.gone and (doubt := found.doubt(checkpoint)):
            steps.setdefault(doubt, []).append(checkpoint.step)
    lead = f"{survey.scan.run.path}: {text.printable(found.name)} is in doubt for"
    return [f"{lead} {text.steps(own)}, as {doubt}." for doubt, own in steps.items()]
