"""The metric that the report draws for a run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ckptctl.errors import InputError
from ckptctl.formats import registry
from ckptctl.metrics.lookup import RunLogs
from ckptctl.retention.policy import Policy
from ckptctl.session import Session
from ckptctl.storage import Tree
from ckptctl.survey import scoring
from ckptctl.survey.survey import AnalysedRun


def ranking(session: Session, survey: AnalysedRun, asked: Policy | None) -> scoring.Ranking | None:
    """By the metric of `asked`, or else the one that the trainer judged by, or else the loss.

    Raises InputError only where a metric was asked for.
    """
    if asked:
        return _by(session, survey, asked)
    scan, tree = survey.scan, Tree(survey.storage)
    if not scan.run.checkpoints:
        return None
    if own := registry.get(scan.run.format).logging.monitor(tree, scan.run):
        with suppress(InputError):
            return _by(session, survey, Policy(keep_best=1, by=own))
    loss = RunLogs(tree, scan.run, session.options, scan.history).loss()
    if loss is None:
        return None
    loss = replace(loss, notes=[f"From {loss.source}.", *loss.notes])
    return scoring.ranked(session, survey, loss, Policy(keep_best=1, by=loss.name))


def _by(session: Session, survey: AnalysedRun, policy: Policy) -> scoring.Ranking:
    name, path = policy.metric[0], policy.metrics
    found = scoring.scores(session, survey.storage, survey.scan, name, path, curves=True)
    found = replace(found, notes=[scoring.origin(found, policy), *found.notes])
    return scoring.ranked(session, survey, found, policy)
