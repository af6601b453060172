"""The user's policies, with their files read."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptctl import text
from ckptctl.errors import InputError, in_memory
from ckptctl.formats.known import ALL
from ckptctl.model import Run
from ckptctl.retention import metrics
from ckptctl.retention.policy import Policy, PolicyFile, Section, parse
from ckptctl.session import Path, Session

PolicySource = Policy | Path

_POLICY_LIMIT = 1 << 20
_METRICS_LIMIT = 256 << 20


class NoRule(InputError):
    """The policy says nothing of this fate, or of this run."""


def _beside(file: PolicyFile, path: str) -> str:
    """In a policy file, a relative path starts from that file: cron's directory is arbitrary."""
    relative = "://" not in path and not path.startswith("~")
    return posixpath.join(posixpath.dirname(file.name), path) if relative else path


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
                    raise InputError(
                        f"{path} cannot hold the metrics of both {users[path]} and {run}. "
                        "Give each run its own file, as in --metrics '{run}/metrics.csv'."
                    )

    def for_run(self, run: Run) -> list[tuple[Policy, Mapping[int, float] | None]]:
        """The policies that apply, each with the values of its metrics file."""
        chosen = [(file, file.for_run(run.path)) for file in self._files]
        if not any(policy.has_rule for _, policy in chosen):
            raise self._no_rule(f" for {run.path}")
        flag = any(not file.name and policy.file_times for file, policy in chosen)
        return [
            (replace(policy, file_times=True) if flag else policy, self._values(file, policy, run))
            for file, policy in chosen
        ]

    def _values(self, file: PolicyFile, policy: Policy, run: Run) -> Mapping[int, float] | None:
        column = policy.metric[0]
        if path := self._metrics_path(file, policy, run.path):
            content = self._session.read_text(path, "metrics file", _METRICS_LIMIT)
            with in_memory(path):
                return metrics.parse(content, column, path)
        recorded = {name: None for checkpoint in run.checkpoints for name in checkpoint.metrics}
        if policy.keep_best and column not in recorded:
            has = f"; it records {text.some([*recorded], 8)}" if recorded else ""
            raise InputError(
                f"{run.path} records no metric {column!r}{has}. Correct --by, or add --metrics."
            )
        return None

    def has_budget(self, run: str) -> bool:
        return any(file.for_run(run).keep_size for file in self._files)

    def rules(self, run: str) -> list[str]:
        """In words, for the log: the policy file may have changed by the time anyone asks."""
        return [*dict.fromkeys(rule for file in self._files for rule in file.for_run(run).words())]

    def notes(self, run: Run) -> list[str]:
        patterns = (pattern for file in self._files for pattern in file.matching(run.path))
        return [f"The policy's override for {pattern!r} applies." for pattern in patterns]
