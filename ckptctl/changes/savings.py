"""What each command would free, by the very plan that it would make. Nothing is changed."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptctl import text
from ckptctl.analysis.usage import IDLE_DAYS, NO_ARCHIVE, Saving
from ckptctl.changes import archive, trash
from ckptctl.changes.claims import Neighbours
from ckptctl.changes.consent import Consent
from ckptctl.changes.destination import Destination
from ckptctl.changes.fates import Fate
from ckptctl.changes.freed import Freed
from ckptctl.changes.policies import NoRule, Policies, PolicySource
from ckptctl.changes.prune import Removal
from ckptctl.changes.pruner import Pruner
from ckptctl.changes.strip import Stripping
from ckptctl.database.scans import IndexedRun
from ckptctl.errors import CkptctlError
from ckptctl.formats import known
from ckptctl.model import Depth
from ckptctl.retention import gate
from ckptctl.retention.facts import Permissions
from ckptctl.retention.policy import Policy
from ckptctl.scan import discover
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session, as_list
from ckptctl.storage import Storage, Tree
from ckptctl.views import words

Rules = PolicySource | Sequence[PolicySource]

_USUAL = {"prune": 3, "strip": 1}  # --keep-last, where the user gives no rule
_IDLE = f"run.idle>{IDLE_DAYS}d"


class Silent:
    def start(self, what: str, total: int | None, unit: str) -> None: ...
    def advance(self, amount: int) -> None: ...
    def warn(self, message: str) -> None: ...


@dataclass
class _Command:
    kind: str
    pruner: Pruner
    options: str
    targets: set[tuple[str, str]]
    freed: Freed = field(default_factory=Freed)
    bytes: dict[str, int] = field(default_factory=dict)  # by run
    refused: int = 0
    leftovers: bool = False


class _Archiving(archive.Archiving):
    """What would go, wherever to. It never looks at the archive."""

    def __init__(self, whole_run: bool = False) -> None:
        self.by_rules = not whole_run

    def plan(
        self, session: Session, storage: Storage, scan: Scan, grounds: gate.Grounds
    ) -> gate.PrunePlan:
        return self.choose(scan, grounds)


def _fates() -> list[Fate]:
    return [Removal(), Stripping(estimate=True), _Archiving()]


def fates_with_rules(session: Session, rules: Rules) -> dict[str, Policies]:
    """A policy file may have rules for only some of the fates."""
    found: dict[str, Policies] = {}
    for fate in _fates():
        with suppress(NoRule):
            found[fate.name] = Policies(session, rules, fate.name)
    return found or {"prune": Policies(session, rules)}  # which says what is missing


def rule_options(session: Session, rules: Rules) -> str:
    """As a command line has them."""
    sources = [rules] if isinstance(rules, Policy | str | os.PathLike) else rules
    given = (
        source if isinstance(source, Policy) else session.open(source)[1] for source in sources
    )
    return " ".join(filter(None, map(words.policy_options, given)))


class Savings:
    """Show it each run, then ask for `found`."""

    def __init__(
        self,
        session: Session,
        finders: Sequence[Finder],
        rules: Sequence[PolicySource],
        where: Sequence[str],
        to: str | None = None,
    ) -> None:
        for finder in finders if to else ():
            options = session.settings.get("storage_options") or {}
            Destination(to or "", {}).require_outside(finder.storage, finder.path, options)
        self._finders, self._where, self.by_rules = finders, where, bool(rules)
        self._given = fates_with_rules(session, rules) if rules else {}
        exclude = [pattern for own in self._given.values() for pattern in own.exclude]
        self._policy_exclude = [*dict.fromkeys(exclude)]
        before = len(session.failures)
        self.neighbours = Neighbours(session, finders, exclude)
        self._unsearched = len(session.failures) - before  # each command reports these too
        session.try_index(lambda _: None)  # opened once, for the copy as well
        # A preview's remarks are for whoever runs its command.
        self._session = copy.copy(session)
        self._session.observer, self._session.failures = Silent(), []
        self._all_formats = False  # some run or save goes only with `--formats all`
        self._fates: list[_Command] = []
        for fate in _fates():
            if policies := self._given.get(fate.name):
                flags = rule_options(session, rules)
                if fate.name == "archive" and (to or not policies.destination()[0]):
                    flags += f" --to {text.quote(to) if to else NO_ARCHIVE}"
                self._fates.append(self._command(fate.name, fate, policies, flags))
            elif not rules and fate.name in _USUAL:
                self._fates.append(self._usual(fate.name, fate, _USUAL[fate.name]))
        for policies in [*self._given.values()][:1]:
            policies.check_against([*dict.fromkeys(site.path for _, site in self.neighbours.runs)])
            if note := self._fates[0].pruner.consent.note():
                session.observer.warn(note)
        self._last_only = self._idle = self._usual("idle", Removal(), 1)
        if to:
            no_rule = Policies(self._session, (), "archive", rules_needed=False)
            no_rule.formats, flags = frozenset([known.ALL]), f"--whole-run --to {text.quote(to)}"
            self._idle = self._command("retire", _Archiving(whole_run=True), no_rule, flags)
        self._others: list[tuple[str, int, str, str]] = []  # kind, bytes, run, start of the command
        self._trash: dict[Finder, Freed] = {}

    def _command(
        self, kind: str, fate: Fate, policies: Policies, options: str, leftovers: bool = False
    ) -> _Command:
        allowed = Permissions(leftovers=leftovers)
        pruner = Pruner(self._session, self._finders, policies, allowed, fate, self.neighbours)
        targets = {(site.path, site.format) for _, site in pruner.targets()}
        return _Command(kind, pruner, options, targets)

    def _usual(self, kind: str, fate: Fate, last: int) -> _Command:
        policies = Policies(self._session, Policy(keep_last=last), fate.name)
        policies.formats = frozenset([known.ALL])
        return self._command(kind, fate, policies, f"--keep-last {last}", kind == "prune")

    def _plan(
        self,
        command: _Command,
        storage: Storage,
        scan: Scan,
        latest: int | None,
        memory: IndexedRun,
    ) -> int | None:
        run, pruner = scan.run, command.pruner
        if (run.path, run.format) not in command.targets:
            return None
        try:
            discover.require_whole(scan.site)
            plan = pruner.plan(storage, scan, latest, memory)
            pruner.fate.require_ready(scan)
        except CkptctlError:
            command.refused += 1
            return None
        size = sum(command.freed.count(storage, plan.files()).values())
        command.bytes[run.path] = command.bytes.get(run.path, 0) + size
        command.leftovers |= bool(plan.leftovers)
        return size

    def add(
        self, storage: Storage, scan: Scan, latest: int | None, memory: IndexedRun, idle: bool
    ) -> dict[str, int | None]:
        """Returns what each fate would free of this run."""
        run = scan.run
        saves = (save for checkpoint in run.checkpoints for save in checkpoint.saves)
        self._all_formats = (
            self._all_formats
            or run.format not in known.FIRST_READ
            or any(item.opt_in for item in run.leftovers)
            or any(save.opt_in for save in saves)
            or any(change.opt_in for change in scan.records.changes)
        )
        if idle:
            self._plan(self._idle, storage, scan, latest, memory)
        return {c.kind: self._plan(c, storage, scan, latest, memory) for c in self._fates}

    def add_copy(
        self, storage: Storage, scan: Scan, latest: int | None, memory: IndexedRun
    ) -> None:
        # Picked from the folder and not named, so that what other runs need of it still stays.
        alone = replace(self._last_only, freed=Freed(), bytes={})
        if size := self._plan(alone, storage, scan, latest, memory):
            path = scan.run.path + "/" * scan.run.path[-1].isspace()  # a condition is trimmed
            where = f"--where {text.quote(f'run.path={path}')}"
            start = f"prune {self._paths()} {where} {alone.options}"
            self._others.append(("duplicate", size, scan.run.path, start))

    def add_trash(self, finder: Finder, scan: Scan) -> None:
        session, site = copy.copy(self._session), scan.site
        session.options = replace(session.options, depth=Depth.index)
        consent = Consent(self.neighbours.runs, session.options, [known.ALL])
        if site.part_of or not consent.allows(site):
            return
        # `empty-trash` takes one PATH, and no --where.
        alone = bool(self._where)
        found, formats = Found(site, Tree(finder.storage)), consent.opted_in(site)
        try:
            plan, _ = trash.run(session, found, self.neighbours, False, None, formats)
        except CkptctlError:
            return
        freed = Freed() if alone else self._trash.setdefault(finder, Freed())
        if size := freed.count(finder.storage, {site.path: plan.files})[site.path]:
            target = text.quote(site.path if alone else finder.path)
            named = alone or [site] == [own for f, own in self.neighbours.runs if f is finder]
            start = f"empty-trash {target}{'' if named else ' --all-runs'} --dry-run"
            self._others.append(("trash", size, site.path, start))

    def _paths(self) -> str:
        where = (f"--where {text.quote(condition)}" for condition in self._where)
        return " ".join([*(text.quote(finder.path) for finder in self._finders), *where])

    def _ending(self, usual: bool, stopped: bool = True) -> str:
        """The user's options that the plan depends on, less any that may hold a secret."""
        settings, parts = self._session.settings, list[str]()
        formats = self._session.options.formats
        named = {site for sites in self._idle.pruner.consent.named.values() for site in sites}
        folder = any(site not in named for _, site in self.neighbours.runs)
        if formats or (usual and self._all_formats and folder):
            parts.append(f"--formats {text.quote(','.join(sorted(formats or [known.ALL])))}")
        values: dict[str, Sequence[object]] = {
            "world-size": [settings.get("world_size")],
            "rank-pattern": [settings.get("rank_pattern")],
            "step-pattern": [settings.get("step_pattern")],
            "layout": as_list(settings.get("layout") or ()),
            # A command that does not name the policy must spare what that leaves out.
            "exclude": [*as_list(settings.get("exclude") or ()), *self._policy_exclude * usual],
            "db": [settings.get("db")],
        }
        parts += [f"--{k} {text.quote(str(v))}" for k, own in values.items() for v in own if v]
        parts += ["--stopped"] * (stopped and self._session.stopped)
        return "".join(f" {part}" for part in parts)

    def _all(self) -> Iterator[Saving]:
        for command in (*self._fates, self._idle):
            idle, size = command is self._idle, sum(command.bytes.values())
            asked = self.by_rules and not idle
            if size or asked:
                options = f"--where {text.quote(_IDLE)} " * idle + command.options
                options += " --leftovers" * command.leftovers + self._ending(not asked)
                line = f"ckptctl {command.pruner.fate.name} {self._paths()} {options}"
                runs = tuple(run for run, own in command.bytes.items() if own)
                yield Saving(command.kind, size, runs, line, command.refused + self._unsearched)
        alike: dict[tuple[str, str], dict[str, int]] = {}
        for kind, size, run, start in self._others:
            alike.setdefault((kind, start), {})[run] = size
        for (kind, start), sizes in alike.items():
            line = f"ckptctl {start}{self._ending(True, stopped=kind != 'trash')}"
            yield Saving(kind, sum(sizes.values()), (*sizes,), line, self._unsearched)

    def found(self) -> tuple[Saving, ...]:
        return tuple(sorted(self._all(), key=lambda saving: -saving.bytes))
