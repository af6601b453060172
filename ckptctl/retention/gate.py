"""The one way to a deletion or a move. `changes/` carries out only the plans that are made here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.analysis import divergence, resume
from ckptctl.errors import NoUsableCheckpoint
from ckptctl.model import Checkpoint, File, Leftover, Repair, Role, Run, Save
from ckptctl.retention import diverged, rules, stripping
from ckptctl.retention.facts import Facts, Permissions
from ckptctl.retention.policy import Policy
from ckptctl.retention.protections import TOO_YOUNG, Protection, Stops, protections, too_young
from ckptctl.scores import Scores

Reasons = dict[int | str, dict[str, None]]  # by subject: each reason once, in order
Policies = Sequence[tuple[Policy, Scores | None]]  # each with the values of its metric
Further = Callable[[Facts], Iterable[Protection]]  # a fate's own reasons to keep

_SEAL = object()


class Grounds(NamedTuple):
    """What a fate is decided on.

    What verify found only ever keeps more, so the rules also see the run in two other ways.
    """

    facts: Facts
    policies: Policies
    allowed: Permissions
    verified: Facts | None = None  # with the damage that only the index remembers
    unverified: Facts | None = None  # with none of verify's


@dataclass(frozen=True)
class Plan:
    """It can be neither built nor altered outside this module."""

    seal: InitVar[object]
    run: Run

    def __post_init__(self, seal: object) -> None:
        if seal is not _SEAL:
            raise TypeError("only the gate makes a plan")


def require(plan: object, run: Run, fate: Stops | None = None) -> None:
    """The first line of whatever deletes or moves a save."""
    if not isinstance(plan, Plan) or plan.run is not run:
        raise TypeError("not a plan that the gate made from this look at the run")
    if fate and not (isinstance(plan, PrunePlan) and plan.fate in fate):
        raise TypeError("a plan for another fate")


@dataclass(frozen=True)
class PrunePlan(Plan):
    """Checkpoints by position in the run, oldest first. Those with no files left are in neither."""

    keep: Mapping[int, tuple[str, ...]]
    remove: tuple[int, ...]
    leftovers: tuple[Leftover, ...]
    blind: tuple[str, ...]  # the time rules that could judge nothing, and so kept everything
    fate: Stops = Stops.PRUNE

    def going(self, position: int) -> Checkpoint:
        """What is removed of a checkpoint in `remove`."""
        return _in_reach(self.run.checkpoints[position])

    def files(self) -> dict[str, Sequence[File]]:
        """All that goes, by the path of its save or leftover."""
        saves = (save for n in self.remove for save in self.going(n).saves)
        items: list[Save | Leftover] = [*saves, *self.leftovers]
        return {item.path: item.files for item in items}


@dataclass(frozen=True, kw_only=True)
class StripPlan(PrunePlan):
    state: Mapping[str, Sequence[File]]  # what goes of each save, by its path, in order

    def going(self, position: int) -> Checkpoint:
        checkpoint = super().going(position)
        saves = (s for s in checkpoint.saves if not stripping.of_save(s, self.state[s.path]))
        return replace(checkpoint, saves=tuple(map(self._state_of, saves)))

    def _state_of(self, save: Save) -> Save:
        files = tuple(self.state[save.path])
        above = {path for file in files for path in text.ancestry(file.path)} - {save.path}
        role: Role = "resume"
        return save._replace(
            files=files,
            roles=(role,) * len(files),
            directories=tuple(path for path in save.directories if path in above),
            user_files=(),
        )


@dataclass(frozen=True)
class RepairPlan(Plan):
    target: Checkpoint | None  # None: the trainer starts afresh
    repair: Repair
    needs_stop: bool  # the job may be running, so this can only be shown
    warnings: tuple[str, ...]
    never_emptied: tuple[str, ...]  # the files and saves that stay in the trash for good


@dataclass(frozen=True)
class TrashPlan(Plan):
    files: tuple[File, ...]
    directories: tuple[str, ...]  # removed once empty, deepest first
    spared: frozenset[str]  # the directories of the changes that can still be undone
    notes: tuple[str, ...]


def _against(found: Collection[Protection], action: Stops) -> Reasons:
    reasons: Reasons = {}
    for subject, reason, stops in found:
        if stops & action:
            reasons.setdefault(subject, {})[reason] = None
    return reasons


def prune(
    facts: Facts,
    policies: Policies,
    allowed: Permissions,
    verified: Facts | None = None,
    unverified: Facts | None = None,
) -> PrunePlan:
    return decide(Grounds(facts, policies, allowed, verified, unverified), Stops.PRUNE)


def decide(grounds: Grounds, fate: Stops, further: Further = lambda _: ()) -> PrunePlan:
    """What meets `fate`. Whatever stops a prune stops it too, unless it is RETIRE."""
    facts, policies, allowed, verified, unverified = grounds
    by_rules = fate is not Stops.RETIRE

    def kept(facts: Facts) -> Reasons:
        found = [*protections(facts, allowed), *further(facts)]
        if not by_rules:
            return _against(found, fate)
        view, known = _candidates(facts), facts.run.checkpoints
        for policy, metrics in policies:
            found += [
                Protection(n, reason)
                for n, reason in rules.apply(policy, view, metrics)
                if not known[n].diverged or known[n].step in (policy.keep_step or ())
            ]
        return _against(
            found, fate | Stops.PRUNE | (fate if fate is Stops.STRIP else Stops.REMOVAL)
        )

    run, reasons = facts.run, kept(facts)
    if divergence.found(run):  # what a sample shows only ever keeps more, unless the user says so
        unaware = diverged.overlooked(run)
        for n in kept(replace(facts, run=unaware, latest=resume.latest(unaware))):
            if isinstance(n, int) and run.checkpoints[n].diverged and not allowed.diverged:
                reasons.setdefault(n, {diverged.STAYS: None})
    for n in kept(verified) if verified else ():
        reasons.setdefault(n, {"stands in for a save that verify found corrupt": None})
    for n in kept(unverified) if unverified else ():
        reasons.setdefault(n, {"it would stay if verify had found no damage": None})
    for follow in (_witnesses, _sharing_files):
        for n, reason in list(follow(run, reasons)):
            reasons[n] = {reason: None}
    reachable = enumerate(map(_in_reach, run.checkpoints))
    there = [n for n, c in reachable if not c.gone or _has_remains(c)]
    blind = (rules.blind(policy, _candidates(facts)) for policy, _ in policies if by_rules)
    return PrunePlan(
        _SEAL,
        run,
        keep={n: tuple(reasons[n]) for n in there if n in reasons},
        remove=tuple(n for n in there if n not in reasons),
        leftovers=tuple(i for i in run.leftovers if fate is Stops.PRUNE and i.path not in reasons),
        blind=tuple({rule: 0 for own in blind for rule in own}),
        fate=fate,
    )


def relied_on(grounds: Grounds) -> set[int]:
    """The checkpoints to sample first. If none of them is NaN, no other can change the plan."""
    chosen: set[int] = set()
    for facts in (grounds.facts, grounds.verified, grounds.unverified):
        if facts and facts.latest is not None:
            chosen |= diverged.picks(_candidates(facts), grounds.policies)
            chosen.update(n for n, _, _ in stripping.last_optimizers(facts) if isinstance(n, int))
    return chosen


def strip(
    chosen: PrunePlan, state: Mapping[str, Sequence[File]], views: Sequence[Run]
) -> StripPlan:
    """Of what `decide` chose, those whose weights are whole without `state`.

    `views` are the same run with what further checks have found.
    """
    run, keep = chosen.run, dict(chosen.keep)
    require(chosen, run, Stops.STRIP)
    for n in chosen.remove:
        for save in run.checkpoints[n].saves:
            if not {*stripping.with_role(save, "resume")}.issuperset(state[save.path]):
                raise TypeError("the gate lets a strip take only resume state")
        reasons = (stripping.obstacle(view.checkpoints[n], state) for view in (run, *views))
        if reason := next(filter(None, reasons), None):
            keep[n] = (reason,)
    remove = tuple(n for n in chosen.remove if n not in keep)
    return StripPlan(_SEAL, run, keep, remove, (), chosen.blind, chosen.fate, state=state)


def _candidates(facts: Facts) -> rules.Candidates:
    assert facts.latest is not None, "a run with no resume point is never pruned"
    return rules.Candidates(facts.run, facts.latest, facts.now, facts.sizes_known)


def _in_reach(checkpoint: Checkpoint) -> Checkpoint:
    saves = tuple([save for save in checkpoint.saves if not save.extra_rank])
    return checkpoint if len(saves) == len(checkpoint.saves) else replace(checkpoint, saves=saves)


def _has_remains(checkpoint: Checkpoint) -> bool:
    return any(save.files or save.directories for save in checkpoint.saves)


def _witnesses(run: Run, kept: Reasons) -> rules.Kept:
    """A save is known to be abandoned by a later one at or below its step, so one must stay."""
    found: dict[int, str] = {}
    stays = [(n, c) for n, c in enumerate(run.checkpoints) if c.abandoned and n in kept]
    for position, old in sorted(stays, key=lambda pair: pair[1].step or 0):
        later = [
            n
            for n, c in enumerate(run.checkpoints)
            if n > position and c.phase == old.phase and not (c.abandoned or c.gone)
            and c.step is not None and c.step <= (old.step or 0)
        ]  # fmt: skip
        if later and not old.cut and not any(n in kept or n in found for n in later):
            found[later[0]] = f"shows that step {old.step}, which stays, was abandoned"
    return iter(found.items())


def _sharing_files(run: Run, kept: Reasons) -> rules.Kept:
    """Two entries can name the same file, as after a state file was edited by hand."""
    numbered = list(enumerate(run.checkpoints))
    needed = {f.path for n, c in numbered if n in kept for save in c.saves for f in save.files}
    for n, c in numbered:
        if n not in kept and any(file.path in needed for save in c.saves for file in save.files):
            yield n, "shares a file with a checkpoint that stays"


def repair(
    facts: Facts, target: Checkpoint, wanted: Repair, named: bool, stopped: bool
) -> RepairPlan:
    """Pass what the format wants done. `named`: the user chose the target with --to."""
    run = facts.run
    positions = {save.path: n for n, c in enumerate(run.checkpoints) for save in c.saves}
    strays = [save for save in wanted.aside if save.path not in positions]
    found = list(protections(replace(facts, strays=strays), Permissions()))

    def stopping(action: Stops, saves: Sequence[Save] = wanted.aside) -> Iterator[tuple[str, str]]:
        reasons = _against(found, action)
        for save in reversed(saves):
            if own := reasons.get(positions.get(save.path, save.path)):
                yield save.path, "; ".join(own)

    for path, why in stopping(Stops.ANY_MOVE, [s for s in wanted.aside if s.weights_whole]):
        raise NoUsableCheckpoint(
            f"For the trainer to load {text.steps([target.step])}, {path} would have to be set "
            f"aside, and it is needed where it is: {why}. Nothing was changed. Resume into another "
            "directory, or copy that save and name the copy in adapter_config.json."
        )
    cut = [save for save in wanted.cut if not run.checkpoints[positions[save.path]].abandoned]
    if not named and (needed := next(stopping(Stops.UNASKED_MOVE, [*cut, *wanted.aside]), None)):
        repair, top = f"ckptctl repair {text.quote(run.path)} --to", run.checkpoints[-1]
        instead = top.consistent and not top.diverged and top is not target
        keep = f"To go on from it instead: {repair} {top.step}. " if instead else ""
        raise NoUsableCheckpoint(
            f"For the trainer to load {text.steps([target.step])}, {needed[0]} would have to be "
            f"set aside, and {needed[1]}. Nothing was changed. {keep}To set it aside, which undo "
            f"takes back: {repair} {target.step}"
        )
    noted = {save.path: "it holds files of yours" for save in wanted.aside if save.user_files}
    noted |= stopping(Stops.SILENT_MOVE)
    ends = _ends_of_other_jobs(run, target).intersection(save.path for save in wanted.aside)
    noted |= dict.fromkeys(sorted(ends), "another job's last save, which empty-trash will leave")
    warnings = [f"{path} moves aside ({why}). Nothing is lost." for path, why in noted.items()]
    if target.unjudged:
        warnings.append(
            f"{target.saves[0].path} holds {target.unjudged}, which ckptctl cannot judge: "
            "it may not be whole."
        )
    writing = not stopped and any(stopping(Stops.MOVE))
    spared = [file.path for save in wanted.aside for file in save.user_files]
    # The weights alone are what a job may end with, as well as what a kill may leave.
    alone = [c.saves[0] for c in run.checkpoints if c.weights_whole and c.saves[0].no_optimizer]
    final = {save.path for save in alone if not named} | ends
    final |= {save.path for save in wanted.aside if save.like_export and save.weights_whole}
    spared += [save.path for save in wanted.aside if save.unjudged or save.path in final]
    return RepairPlan(
        _SEAL, run, target, wanted, facts.live or writing, tuple(warnings), tuple(spared)
    )


def _ends_of_other_jobs(run: Run, target: Checkpoint) -> set[str]:
    """Of each: its last save, its last whole weights, and the last that it can resume from."""
    last: dict[tuple[int, str], str] = {}
    for c in run.checkpoints:
        save = c.saves[0]
        if save.job is not None and save.job != target.saves[0].job and not c.diverged:
            kinds = {"save": True, "weights": c.weights_whole, "whole": c.consistent}
            last |= {(save.job, kind): save.path for kind, holds in kinds.items() if holds}
    return {*last.values()}


def fresh_start(facts: Facts, wanted: Repair, stopped: bool) -> RepairPlan:
    """Pass the setting aside of a first save that was never finished, unless it is claimed."""
    run, found = facts.run, list(protections(facts, Permissions()))
    for n in range(len(run.checkpoints)):
        if claims := _against(found, Stops.EMPTYING).get(n):
            raise NoUsableCheckpoint(
                f"No checkpoint in {run.path} can be resumed from, but "
                f"{run.checkpoints[n].saves[0].path} is needed ({'; '.join(claims)}), so this is "
                "no fresh start. Lift that, as with ckptctl unpin, or use another directory."
            )
    yours = [save.path for save in wanted.aside if save.user_files]
    warnings = [f"{path} moves aside (it holds files of yours). Nothing is lost." for path in yours]
    writing = not stopped and bool(_against(found, Stops.MOVE))
    spared = [file.path for save in wanted.aside for file in save.user_files]
    # A finished checkpoint that has lost a file can look just like a first save that was killed.
    for save in (save for save in wanted.aside if save.unjudged or save.weights_whole):
        spared += [save.path] if save.directories else [file.path for file in save.files]
    return RepairPlan(
        _SEAL, run, None, wanted, facts.live or writing, tuple(warnings), tuple(spared)
    )


def empty_trash(
    facts: Facts,
    verified: Facts | None = None,
    older_than: float | None = None,
    formats: frozenset[str] | None = None,
) -> TrashPlan:
    views = (facts, verified) if verified else (facts,)
    allowed = Permissions(formats=formats)
    found = [protection for view in views for protection in protections(view, allowed)]
    if older_than is not None:
        found += [p for trashed in facts.trash for p in too_young(trashed, facts.now, older_than)]
    reasons = _against(found, Stops.EMPTYING)
    spared = [trashed for trashed in facts.trash if trashed.path in reasons]
    going = [trashed for trashed in facts.trash if trashed.path not in reasons]
    notes = []
    # What the user's own option keeps is worth no note, which cron would mail every night.
    for trashed in (t for t in spared if t.files and TOO_YOUNG not in reasons[t.path]):
        holding = f", with {text.steps(trashed.steps)}," if trashed.steps else ""
        notes.append(
            f"{trashed.path}{holding} stays: {text.some([*reasons[trashed.path]], 3)}. "
            f"Delete it yourself, or bring it back: ckptctl undo {text.quote(facts.run.path)} "
            f"--id {text.quote(text.name(trashed.path))}"
        )
    files = [file for trashed in going for file in trashed.files]
    if first := min((file.path for file in files if file.path in reasons), default=None):
        notes.append(f"The trash keeps {next(iter(reasons[first]))}, such as {first}.")
    return TrashPlan(
        _SEAL,
        facts.run,
        files=tuple(file for file in files if file.path not in reasons),
        directories=tuple(path for trashed in going for path in trashed.directories),
        spared=frozenset(trashed.path for trashed in spared),
        notes=tuple(notes),
    )
