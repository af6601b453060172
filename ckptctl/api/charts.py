"""Each run's metric chart, for `report`."""

from __future__ import annotations

import os
from dataclasses import replace

from ckptctl.changes.policies import Policies
from ckptctl.errors import InputError, StorageError
from ckptctl.retention.policy import Policy
from ckptctl.session import Path, Session
from ckptctl.survey import charted, scoring
from ckptctl.survey.survey import AnalysedRun
from ckptctl.views.html import metric
from ckptctl.views.html.retention import Timeline


class Charts:
    def __init__(
        self, session: Session, by: str | None, path: Path | None, policies: Policies | None
    ) -> None:
        self._session, self._policies = session, policies
        self._path = None if path is None else os.fspath(path)
        self._asked = Policy(keep_best=1, by=by) if by else None
        self._lacking: list[InputError] = []
        self._drawn: list[str] = []

    def _policy(self, survey: AnalysedRun) -> Policy | None:
        run, path = survey.scan.run, self._path
        if not self._asked:
            return self._policies.metric(run) if self._policies else None
        if path and "{run}" not in path and self._drawn:
            raise scoring.one_file_for_two(path, self._drawn[0], run.path)
        return replace(self._asked, metrics=path and path.replace("{run}", run.path))

    def draw(self, survey: AnalysedRun, plan: Timeline | str | None) -> metric.Chart | str | None:
        """The chart, or why there is none of a metric that was asked for."""
        run, policy = survey.scan.run, self._policy(survey)
        try:
            found = charted.ranking(self._session, survey, policy)
        except InputError as error:
            self._lacking.append(error)
            return None if str(error) == plan else str(error)
        except StorageError as error:
            return str(error)
        if not found:
            return None
        self._drawn.append(run.path)
        going = plan.going if isinstance(plan, Timeline) else ()
        chart = metric.draw(run, found.scores, found.highest, found.best, going)
        return chart or (f"{found.scores.name} has no value at any step." if policy else None)

    def finish(self) -> None:
        """A name that no run knows is a mistake."""
        if self._asked and self._lacking and not self._drawn:
            raise self._lacking[0]
