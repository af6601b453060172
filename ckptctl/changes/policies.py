"""The user's policies, with their files read."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptctl.errors import InputError
from ckptctl.formats import registry
from ckptctl.formats.known import ALL
from ckptctl.model import Run
from ckptctl.retention.policy import ANY_FORMAT, Policy, PolicyFile, Section, parse
from ckptctl.scan.load import Scan
from ckptctl.scores import Scores
from ckptctl.session import Path, Session
from ckptctl.storage import Storage
from ckptctl.survey import scoring

PolicySource = Policy | Path

_POLICY_LIMIT = 1 << 20


class NoRule(InputError):
    """The policy says nothing of this fate, or of this run."""


def _beside(file: PolicyFile, path: str) -> str:
    """In a policy file, a relative path starts from that file: cron's directory is arbitrary."""
    relative = "://" not in path and not path.startswith("~")
    return posixpath.join(posixpath.dirname(file.name), path) if relative else path


def _check_formats(by: Mapping[str, str], session: Session, where: str) -> None:
    choices = [*sorted(registry.names(session.options)), ANY_FORMAT]
    for name in sorted(by.keys() - {*choices}):
        raise InputError(f"{where}: by.{name} is for no format. Choose from {', '.join(choices)}.")


class Policies:
    """One fate's rules. A `Policy` is for whichever fate asks; a file has a section for each."""

    def __init__(
        self,
        session: Session,
        given: PolicySource | Sequence[PolicySource],
        fate: Section = "prune",
        rules_needed: bool = True,
    ) -> None:
        self._session, self._fate = session, fate
        sources = [given] if isinstance(given, Policy | str | os.PathLike) else given
        self._files = [self._load(source) for source in sources]
        self._of_metrics: list[str] = []
        for file in self._files:
            for by in (file.base.by, *(own.get("by") for _, own in file.overrides)):
                if isinstance(by, Mapping):
                    _check_formats(by, session, file.name or "The policy")
        self.exclude = [pattern for file in self._files for pattern in file.exclude]
        self.formats: frozenset[str] | None = None
        for file in (file for file in self._files if file.formats):
            own = session.format_names(file.formats, file.name)
            others = frozenset([ALL]) if self.formats is None else self.formats
            # Each policy only keeps, so a format goes only if none leaves it out.
            self.formats = own if ALL in others else others if ALL in own else own & others
        if rules_needed and not any(file.base.has_rule or file.overrides for file in self._files):
            raise self._no_rule()

    def _no_rule(self, scope: str = "") -> NoRule:
        verb = "delete" if self._fate == "prune" else self._fate
        return NoRule(
            f"The policy has no keep rule{scope}, so it would {verb} nearly everything. "
            "Add one, such as --keep-last 3."
        )

    def destination(self) -> tuple[str | None, Mapping[str, Any]]:
        """The `to` and `to-options` of [archive]."""
        found = [
            (file.to and _beside(file, file.to), file.to_options)
            for file in self._files
            if file.to or file.to_options
        ]
        if any(other != found[0] for other in found):
            raise InputError("The policy files disagree on where to archive. Leave one `to`.")
        return found[0] if found else (None, {})

    def _load(self, source: PolicySource) -> PolicyFile:
        if isinstance(source, Policy):
            return PolicyFile("", source)
        content = self._session.read_text(source, "policy", _POLICY_LIMIT)
        file = parse(content, self._session.open(source)[1])
        if self._fate == "prune":
            return file
        # Even beside flags: whoever names the file expects its rules to keep something.
        if self._fate not in file.sections:
            raise NoRule(
                f"{file.name} has no [{self._fate}] section, and its top level is for prune. "
                f"Add [{self._fate}], with a rule such as keep-last = 3 under it."
            )
        return file.sections[self._fate]

    def _metrics_path(self, file: PolicyFile, policy: Policy, run: str) -> str | None:
        return _beside(file, policy.metrics.replace("{run}", run)) if policy.metrics else None

    def check_against(self, runs: Sequence[str]) -> None:
        """What can be told to be a mistake before any run is touched."""
        users: dict[str, str] = {}
        for file in self._files:
            used = {pattern for run in runs for pattern in file.matching(run)}
            for pattern in (pattern for pattern, _ in file.overrides if pattern not in used):
                self._session.observer.warn(f"{file.name}: no run here matches {pattern!r}.")
            for run in runs:
                path = self._metrics_path(file, file.for_run(run), run)
                if path and users.setdefault(path, run) != run:
                    raise scoring.one_file_for_two(path, users[path], run)

    def _for(self, file: PolicyFile, run: Run) -> Policy:
        if policy := file.for_run(run.path).for_format(run.format):
            return policy
        raise InputError(
            f"{file.name or 'The policy'} names no metric for {run.path}, a {run.format} run. "
            f"Add {run.format} or {ANY_FORMAT} to its `by`."
        )

    def for_run(self, storage: Storage, scan: Scan) -> list[tuple[Policy, Scores | None]]:
        """The policies that apply, each with the values of its metric."""
        run = scan.run
        chosen = [(file, self._for(file, run)) for file in self._files]
        if not any(policy.has_rule for _, policy in chosen):
            raise self._no_rule(f" for {run.path}")
        flag = any(not file.name and policy.file_times for file, policy in chosen)
        found: list[tuple[Policy, Scores | None]] = []
        self._of_metrics = []
        for file, policy in chosen:
            scores = None
            if policy.keep_best:
                path = self._metrics_path(file, policy, run.path)
                scores = scoring.scores(self._session, storage, scan, policy.metric[0], path)
                self._of_metrics += [scoring.origin(scores, policy), *scores.notes]
            found.append((replace(policy, file_times=True) if flag else policy, scores))
        return found

    def metric(self, run: Run) -> Policy | None:
        """The first policy that keeps this run's best, with the whole path of its `metrics`."""
        for file in self._files:
            policy = file.for_run(run.path).for_format(run.format)
            if policy and policy.keep_best:
                return replace(policy, metrics=self._metrics_path(file, policy, run.path))
        return None

    def has_budget(self, run: str) -> bool:
        return any(file.for_run(run).keep_size for file in self._files)

    def rules(self, run: Run) -> list[str]:
        """In words, for the log: the policy file may have changed by the time anyone asks."""
        policies = (file.for_run(run.path) for file in self._files)
        words = ((policy.for_format(run.format) or policy).words() for policy in policies)
        return [*dict.fromkeys(rule for own in words for rule in own)]

    def notes(self, run: Run) -> list[str]:
        """On the run that `for_run` was last asked about."""
        patterns = (pattern for file in self._files for pattern in file.matching(run.path))
        overrides = [f"The policy's override for {pattern!r} applies." for pattern in patterns]
        return [*overrides, *dict.fromkeys(self._of_metrics)]
