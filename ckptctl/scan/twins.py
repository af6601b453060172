"""Ranks with the same history need analysing once.

An audit checks the files of every rank, and then leaves most of the whole and equal ones out of the
run. A few stay to stand for them. Whenever that could show in the result, it raises NotAlike.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ckptctl.formats import registry
from ckptctl.formats.base import NotAlike, Options, PlainSeries, RunLocation
from ckptctl.model import Depth, File, Finding, Save, Verdict
from ckptctl.scan import checks, forking, load, sampling
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Result, Scan
from ckptctl.scan.watching import Answer, Watch, digest
from ckptctl.storage import Storage, Tree

LEAST_RANKS = 16

Stamp = tuple[int, str]  # how many saves a series has, and a digest of all that is known of them


@dataclass(slots=True)
class Twin:
    series: PlainSeries
    sizes: Sequence[int]  # of each file, save by save
    last_write: float
    stamp: Stamp
    stamped: int  # its first so many saves are as they were when the last audit found them whole
    signatures: Sequence[str]  # of the others
    fingerprints: Sequence[str | None] = ()  # of the same. None for a save that is not whole
    verified: Collection[int] = ()  # the positions of those whose data has been checked

    def path(self, position: int) -> str:
        return f"{self.series.path}/{self.series.names[position]}"

    def bytes(self) -> list[int]:
        count = len(self.series.suffixes)
        return [*map(sum, zip(*(self.sizes[n::count] for n in range(count)), strict=True))]

    def checks(self) -> Iterator[tuple[str, str | None]]:
        return zip(self.signatures, self.fingerprints, strict=True)


class Twins(NamedTuple):
    left_out: Sequence[Twin] = ()
    stand_ins: Sequence[Twin] = ()


def _enough(ranks: Collection[object]) -> None:
    if len(ranks) < LEAST_RANKS:
        raise NotAlike


def candidates(site: RunLocation, options: Options) -> Sequence[tuple[int, str]]:
    _enough(site.members if options.depth is Depth.index else ())
    _enough(ranks := registry.get(site.format).rank_series(site, options))
    return ranks


def look(
    found: Found,
    watch: Watch,
    ranks: Sequence[tuple[int, str]],
    options: Options,
    stamps: Mapping[int, Stamp],
) -> list[Twin]:
    """The ranks that list the commonest steps, as far as their listings and state files show."""
    site, tree = found

    def one(rank: tuple[int, str]) -> tuple[Twin | None, list[Answer] | None]:
        own = Watch(tree)  # this may be another process
        series = registry.get(site.format).plain_series(seen := own.tree(), *rank, options)
        return series and _twin(seen, series, stamps.get(series.rank, (0, ""))), own.answers()

    plain = []
    for twin, answers in forking.each(tree.storage, one, ranks, options.fork, tree.size // 2):
        watch.adopt(answers)
        plain += [twin] if twin else []
    _enough(plain)
    ((usual, _),) = Counter(twin.series.steps for twin in plain).most_common(1)
    _enough(alike := [twin for twin in plain if twin.series.steps == usual])
    return alike


def _twin(tree: Tree, series: PlainSeries, old: Stamp) -> Twin:
    _, _, names, steps, times, suffixes = series
    count = len(suffixes)
    files = tree.list(series.path).stamps([name + end for name in names for end in suffixes])

    sizes, mtimes, versions = zip(*files, strict=True)

    def stamp(n: int) -> Stamp:
        texts = "/".join([series.path, *suffixes, *names[:n], *versions[: n * count]])
        return n, digest([texts, steps[:n], times[:n], sizes[: n * count]])

    stamped = old[0] if 0 < old[0] <= len(names) and stamp(old[0]) == old else 0
    signatures = load.signatures(files[stamped * count :], count)
    return Twin(series, sizes, max(mtimes[-count:]), stamp(len(names)), stamped, signatures)


def stamped(twins: Iterable[Twin]) -> list[str]:
    """The directories whose rows in the index need no second look."""
    return [twin.series.path for twin in twins if twin.stamped]


def checked(
    found: Found, twins: Sequence[Twin], options: Options, known: Mapping[str, Result]
) -> Twins:
    """Those whose every save is whole. `known` spares the reading of what has not changed."""
    site, storage = found.site, found.tree.storage
    check = partial(_check, storage, site.format, known)
    reads = sum(len(twin.signatures) for twin in twins) - len(known)
    outcomes = forking.each(storage, check, twins, options.fork, reads)
    for twin, outcome in zip(twins, outcomes, strict=True):
        twin.fingerprints, twin.verified = outcome
    _enough(whole := [twin for twin in twins if None not in twin.fingerprints])
    # The analysis asks for the lowest and highest rank, and for the time of the last write.
    newest = max(whole, key=lambda twin: twin.series.timestamps[-1])
    chosen = (whole[0], whole[-1], newest, max(whole, key=lambda twin: twin.last_write))
    ranks = {twin.series.rank for twin in chosen} | {sampling.middle_rank(range(len(site.members)))}
    return Twins(
        [twin for twin in whole if twin.series.rank not in ranks],
        [twin for twin in whole if twin.series.rank in ranks],
    )


def _check(
    storage: Storage, format: str, known: Mapping[str, Result], twin: Twin
) -> tuple[list[str | None], set[int]]:
    rank, suffixes = twin.series.rank, twin.series.suffixes

    def check(position: int) -> Verdict:
        path = twin.path(position)
        if (old := known.get(path)) and old.signature == twin.signatures[position - twin.stamped]:
            return old.verdict
        sizes = enumerate(suffixes, position * len(suffixes))
        files = tuple([File(path + suffix, twin.sizes[n], 0.0, "") for n, suffix in sizes])
        return checks.read_index(storage, format, Save(path, 0, rank, None, files))

    verdicts = storage.each(check, range(twin.stamped, len(twin.series.names)))
    verified = {n for n, own in enumerate(verdicts, twin.stamped) if own.depth is Depth.data}
    return [None if own.problem else own.fingerprint for own in verdicts], verified


def results(twins: Iterable[Twin]) -> dict[str, Result]:
    """So that a scan does not read again what `checked` has."""
    return {
        twin.path(n): Result(signature, Verdict(Depth.index, None, fingerprint))
        for twin in twins
        for n, (signature, fingerprint) in enumerate(twin.checks(), twin.stamped)
        if n not in twin.verified
    }


def counted(scan: Scan, twins: Twins) -> Scan:
    """The scan of a run less these twins, with their number and their bytes."""
    run, series = scan.run, twins.left_out[0].series
    steps = {twin.series.rank: list[int | None]() for twin in twins.stand_ins}
    for save in (save for checkpoint in run.checkpoints for save in checkpoint.saves):
        if save.rank in steps:
            steps[save.rank].append(save.step if save.whole and save.listed else None)
    if any(own != [*series.steps] for own in steps.values()):  # the job has saved meanwhile
        raise NotAlike
    directories = {twin.series.path for twin in twins.left_out}
    recorded = (path.rpartition("/")[0] for path in (*scan.damage, *scan.cuts))
    if not directories.isdisjoint(recorded) or any(change.shelf for change in scan.changes):
        raise NotAlike

    sizes = dict(
        zip(series.steps, map(sum, zip(*map(Twin.bytes, twins.left_out), strict=True)), strict=True)
    )
    checkpoints = (
        replace(c, twin_saves=len(directories), twin_bytes=sizes[c.step]) if c.step in sizes else c
        for c in run.checkpoints
    )
    like = dict.fromkeys((t.series.rank for t in twins.left_out), twins.stand_ins[0].series.rank)
    if scan.hides_nan or sampling.middle_rank(run.ranks) in like:
        raise NotAlike
    return replace(scan, run=replace(run, checkpoints=tuple(checkpoints), twins=like))


def require_unnamed(twins: Twins, latest: int | None, findings: Iterable[Finding]) -> None:
    """What is said of a stand-in would have to be said of them all."""
    ranks = {twin.series.rank for twin in twins.stand_ins}
    if latest is None or any(not ranks.isdisjoint(finding.ranks) for finding in findings):
        raise NotAlike
