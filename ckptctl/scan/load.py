"""One run as its state files, listing and records show it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from ckptctl import records
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Cut, Depth, Moment, Problem, Run, Save, Verdict
from ckptctl.records import Records, journal
from ckptctl.records.damage import Damage
from ckptctl.records.pins import Pin
from ckptctl.scan import cuts, homes, stripped, tiers
from ckptctl.scan.cuts import Cuts
from ckptctl.scan.discover import Found
from ckptctl.scan.homes import Home
from ckptctl.scan.sampling import Sample
from ckptctl.scan.unread import PassedOver
from ckptctl.storage.base import Stamp


class Result(NamedTuple):
    """A verdict, good for as long as the save's files keep this signature."""

    signature: str
    verdict: Verdict


@dataclass(frozen=True)
class Scan:
    site: RunLocation
    run: Run
    depth: Depth
    records: Records = field(default_factory=Records)
    records_error: str | None = None
    results: Mapping[str, Result] = field(default_factory=dict)  # by save path
    links: Mapping[str, str] = field(default_factory=dict)
    passed_over: PassedOver = field(default_factory=PassedOver)  # once it has been looked for
    around: tuple[Home, ...] = ()  # records from when the run's boundary lay elsewhere
    damage: Mapping[str, Sequence[Damage]] = field(default_factory=dict)  # recorded, not yet judged
    cuts: Cuts = field(default_factory=dict)  # the saves that repairs have abandoned
    taken_up: frozenset[str] = frozenset()  # recorded as cut off, yet the job goes on from them
    resume_only: bool = False  # older saves may have been taken on trust
    suspect_rank: bool = False  # a change saw signs of NaN in a rank
    # Shared by the copies of one scan, so that several plans read each sample once.
    samples: dict[str, Sample] = field(default_factory=dict, compare=False)

    @property
    def homes(self) -> list[Home]:
        return [Home(self.site.top, self.records, self.site.top), *self.around]

    @property
    def hides_nan(self) -> bool:
        """There may be NaN that the default sample misses, as an earlier verify found."""
        recorded = (known.is_nan for home in self.homes for known in home.records.damage)
        return self.suspect_rank or any(recorded)

    @cached_property
    def pins(self) -> dict[int, Pin]:
        """By step, wherever they are kept."""
        return {step: pin for home in self.homes[::-1] for step, pin in home.records.pins.items()}

    @property
    def changes(self) -> list[journal.Change]:
        return journal.in_force(self.records.changes, self.run.format)

    @property
    def history(self) -> list[Moment]:
        """What ckptctl's own changes removed."""
        return [moment for change in self.changes for moment in change.moments]


def signature(save: Save) -> str:
    files = save.files + save.also_checked
    return _short(" ".join([f"{file.size}:{file.version}" for file in files]))


def signatures(files: Sequence[Stamp], count: int) -> list[str]:
    """Of saves that have `count` files each."""
    parts = [f"{size}:{version}" for size, _, version in files]
    joined = map(" ".join, zip(*(parts[n::count] for n in range(count)), strict=True))
    return [*map(_short, joined)]


def _short(whole: str) -> str:
    if len(whole) <= 100:
        return whole
    import hashlib

    return hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:32]


def worse(known: Problem | None, found: Problem) -> Problem:
    """The first fault of a save stands, unless a later one is the first to harm its weights."""
    if known is None:
        return found
    if known.spares_weights and not found.spares_weights:
        return replace(found, unfinished=found.unfinished or known.unfinished)
    return known


def with_saves(run: Run, new: Mapping[str, Save]) -> Run:
    """The run with some of its saves replaced, by path."""
    if not new:
        return run
    steps = {save.step for save in new.values()}
    checkpoints = [
        replace(c, saves=tuple([_swap(save, new) for save in c.saves])) if c.step in steps else c
        for c in run.checkpoints
    ]
    return replace(run, checkpoints=tuple(checkpoints))


def _swap(save: Save, new: Mapping[str, Save]) -> Save:
    # Two series can list one path; each keeps its own place.
    other = new.get(save.path)
    if other is None:
        return save
    return other._replace(series=save.series, rank=save.rank, outside=save.outside)


def scan(found: Found, options: Options) -> Scan:
    site, tree = found
    root, kept, error = site.top, Records(), None
    try:
        if site.part_of or records.DIRECTORY in tree.list(root).dirs:
            kept = records.read(tree.storage, root)
    except StorageError as problem:
        error = str(problem)
    changes = journal.in_force(kept.changes, site.format)
    past = [moment for change in changes for moment in change.moments]
    if in_order := frozenset((f"{root}/{p}", t) for c in changes for p, t in c.in_order):
        options = replace(options, in_order=in_order)
    load = partial(registry.get(site.format).load, tree, site, options)
    run = Run(root, site.format, (), ()) if site.basis == "records" else load({}, past)
    # After the load, which has listed the directories that may hold them.
    around = tuple[Home, ...]()
    try:
        around = homes.around(tree, site, options)
    except StorageError as problem:
        error = error or str(problem)
    result = Scan(
        site, run, options.depth, kept, error, around=around, resume_only=options.resume_only
    )
    held, taken_up = cuts.judge(tree.storage, run, cuts.recorded(result.homes, site.format))
    if held and any(save.path in held for c in run.checkpoints for save in c.saves):
        run = load({path: Cut(c.entry.timestamp, c.target) for path, c in held.items()}, past)
    run = with_saves(run, _pruned(run, root, changes, options.depth))
    run = with_saves(run, stripped.recorded(run, root, changes))
    return replace(
        result,
        run=tiers.marked(run, tree, ask=options.for_prune),
        links=tree.links(),
        damage=_damage(result.homes),
        cuts=held,
        taken_up=taken_up,
    )


def _damage(places: Iterable[Home]) -> dict[str, list[Damage]]:
    found: dict[str, list[Damage]] = {}
    for home in places:
        for known in home.records.damage:
            if not known.is_nan:
                found.setdefault(home.locate(known.save), []).append(known)
    return found


def _pruned(run: Run, root: str, changes: list[journal.Change], depth: Depth) -> dict[str, Save]:
    """The saves whose absence, or whose remains, a prune accounts for."""
    recorded = {
        f"{root}/{entry.path}": (entry, bool(change.unfinished))
        for change in journal.removals(changes)
        for entry in change.saves
    }
    found = {}
    for checkpoint in run.checkpoints if recorded else ():
        for save in checkpoint.saves:
            if save.path not in recorded:
                continue
            entry, unfinished = recorded[save.path]
            if None not in (entry.timestamp, save.timestamp) and entry.timestamp != save.timestamp:
                continue  # saved again since
            if depth is Depth.state:
                pruned = not unfinished and save.timestamp is not None
            elif save.files:
                # Remains are no newer than the plan; the trainer's next save of that name is.
                pruned = unfinished and not save.whole and (save.mtime or 0) <= (entry.mtime or 0)
            else:
                # A format keeps an empty directory that its trainer may have begun to fill again.
                pruned = unfinished or bool(save.user_files) or not save.hold_is_guess
            if pruned:
                found[save.path] = save._replace(presence="pruned", problem=None)
    return found
