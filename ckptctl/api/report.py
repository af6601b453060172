"""`report`: one HTML page about any number of runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from typing import Any, Unpack

from ckptctl import __version__
from ckptctl.api.charts import Charts
from ckptctl.api.du import Usage, du
from ckptctl.changes.policies import Policies, PolicySource
from ckptctl.changes.pruner import Pruner
from ckptctl.changes.savings import Silent, fates_with_rules, rule_options
from ckptctl.errors import CkptctlError, InputError, StorageError
from ckptctl.lineage import secrets
from ckptctl.lineage.assemble import Members
from ckptctl.lineage.recorded import Recorded
from ckptctl.model import Depth
from ckptctl.retention.facts import Permissions
from ckptctl.scan import discover
from ckptctl.scan.unread import Unread, sizes
from ckptctl.session import Failure, Path, Paths, Session, Settings, as_list
from ckptctl.storage import Storage
from ckptctl.survey import exported, kin, passed_over, resolving
from ckptctl.survey.summary import RunAudit, max_age_limit, summarise
from ckptctl.survey.survey import AnalysedRun, surveys
from ckptctl.views import html
from ckptctl.views.html import family, retention, sections


@dataclass(frozen=True)
class Report:
    output: str
    bytes: int  # of the page
    runs: tuple[RunAudit, ...]
    failures: tuple[Failure, ...] = ()  # what could not be read; the page lists them too
    unread: tuple[Unread, ...] = ()  # in the runs and outside them

    def to_json(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "bytes": self.bytes,
            "runs": [run.to_json() for run in self.runs],
            "failures": [failure._asdict() for failure in self.failures],
            "unread": [item._asdict() for item in self.unread],
        }


def _destination(session: Session, output: Path) -> tuple[Storage, str]:
    """Judged before the scan, which may be long."""
    if str(output) in ("", "-"):
        raise InputError("The page goes to a file. Name one, such as -o report.html.")
    storage, given = session.open(output)
    path = storage.real(given)
    kind, file = storage.kind(path), storage.stat(path)
    if kind and not file:
        raise InputError(f"{given} is not a regular file. Name one, such as -o report.html.")
    if not storage.remote and not kind and storage.kind(path.rpartition("/")[0] or "/") != "dir":
        raise InputError(f"The directory of {given} does not exist. Create it, or change -o.")
    # `-o runs/*` with the page's name forgotten must not cost a state file or a save.
    other = file and file.size and not path.lower().endswith((".html", ".htm"))
    if other and storage.read(path, 0, len(html.START)) != html.START:
        raise InputError(
            f"{given} exists and is not an HTML page, so it was left alone. "
            "Name another file, such as -o report.html."
        )
    return storage, path


def _index_first(session: Session, paths: Sequence[str]) -> None:
    """Runs find their relatives in the index, so it must know them all before one is drawn."""
    depth = min(session.options.depth, Depth.index).name
    # Whatever fails here fails again in the survey, which reports it.
    with Session({**session.settings, "check": depth}) as first, suppress(CkptctlError):
        finders = [*map(first.finder, paths)]
        several = len(list(islice(first.runs(finders), 2))) > 1
        several = several or any(finder.passed_over.models for finder in finders)
        if several and session.try_index(lambda _: True):
            kin.gather(first, paths)


class _Previewer:
    """What `prune` would plan for each run."""

    def __init__(
        self, session: Session, paths: Sequence[str], policy: PolicySource | Sequence[PolicySource]
    ) -> None:
        self.session = session
        self.policies = Policies(session, policy)
        self.options = rule_options(session, policy)
        finders = [session.finder(path) for path in paths]
        self.pruner = Pruner(session, finders, self.policies, Permissions())
        session.failures.clear()  # the survey meets them again
        runs = (site.path for _, site in self.pruner.neighbours.runs)
        self.policies.check_against(list(dict.fromkeys(runs)))

    def preview(self, survey: AnalysedRun) -> retention.Timeline | str:
        """The timeline, or why a prune would be refused."""
        session, storage, scan, latest = self.session, survey.storage, survey.scan, survey.latest
        try:
            discover.require_whole(scan.site)
            if scan.depth is Depth.files:  # a prune reads its resume point's index regardless
                scan, latest = resolving.check_until_usable(session, storage, scan, Depth.index)
            plan = self.pruner.plan(storage, scan, latest, session.recall(scan.site))
        except CkptctlError as error:
            return str(error)
        freed = self.pruner.freed
        size = sum(freed.count(storage, plan.files()).values())
        notes = [*self.policies.notes(scan.run), *freed.notes()]
        return retention.timeline(scan.run, plan, self.options, notes, size)


def _space(
    session: Session, paths: Sequence[str], policy: PolicySource | Sequence[PolicySource] | None
) -> Usage | None:
    """After the survey, whose fingerprints in the index tell which saves other runs need."""
    if session.options.depth is Depth.state:
        return None
    check = min(session.options.depth, Depth.index if policy else Depth.files).name
    settings: Settings = {**session.settings, "check": check, "observer": Silent()}
    try:
        return du(paths, policy, **settings)
    except StorageError as error:
        session.observer.warn(f"The page shows no totals. {error}")
        return None


def report(
    paths: Paths,
    output: Path,
    policy: PolicySource | Sequence[PolicySource] | None = None,
    *,
    by: str | None = None,
    metrics: Path | None = None,
    max_age: str | timedelta | None = None,
    **settings: Unpack[Settings],
) -> Report:
    """Write one self-contained page to `output`, atomically. Changes no run.

    With `policy`, as for `prune`, the page also shows what a prune would keep, and what each
    fate would free. It draws the metric `by`, found as for `ls`; or else the policy's, the one
    that the trainer judged by, or the loss.
    """
    limit, given = max_age_limit(max_age), as_list(paths)
    if by == "" or (metrics is not None and by is None):
        raise InputError("Name the metric to draw: --by NAME[:max].")
    with Session(settings, for_prune=policy is not None or bool(by)) as session:
        storage, path = _destination(session, output)
        previewer = None
        if policy is not None and "prune" in fates_with_rules(session, policy):
            previewer = _Previewer(session, given, policy)
        _index_first(session, given)
        audits, drawn, members, known = [], [], Members(), Recorded(session)
        charts = Charts(session, by, metrics, previewer.policies if previewer else None)
        # Only the drawings are kept: a survey holds every file of its run.
        for survey in surveys(session, given, limit, shows_unread=True, events="all"):
            found = exported.with_missing_bases(survey.findings, known, survey.origins.adapters)
            survey = replace(survey, findings=found)
            audits.append(summarise(survey))
            plan = previewer.preview(survey) if previewer else None
            drawn.append(
                sections.draw(
                    survey.scan.run,
                    survey.latest,
                    survey.speed,
                    survey.findings,
                    checked=survey.scan.depth,
                    live=survey.live,
                    pins={step: secrets.in_text(pin.why) for step, pin in survey.scan.pins.items()},
                    plan=plan,
                    metric=charts.draw(survey, plan),
                    lineage=kin.add_if_related(session, members, survey),
                )
            )
        charts.finish()
        unreadable = [(failure.path, failure.message) for failure in session.failures]
        rules = None if policy is None else rule_options(session, policy)
        outside = [f for model in exported.outside_runs(session, known) for f in model.findings]
        outside += passed_over.outside_runs(session)
        families = family.draw_all(kin.of_page(session, members))
        space = _space(session, given, policy)
        unlisted, now = bool(space and space.failures), session.now()
        content = html.render(
            drawn, unreadable, outside, now, rules, __version__, space, unlisted, families
        )
        storage.export(path, content)
        for _, message in unreadable:
            session.observer.warn(message)
        for finding in outside:
            session.observer.warn(finding.message)
        unread = passed_over.unknown(session, (file for run in audits for file in run._unread))
        return Report(path, len(content), tuple(audits), tuple(session.failures), sizes(unread))
