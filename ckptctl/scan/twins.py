"""Ranks with the same history need analysing once.

An audit checks the files of every rank, and then leaves most of the whole and equal ones out of the
run. A few stay to stand for them. Whenever that could show in the result, it raises NotAlike.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

from ckptctl.formats import registry
from ckptctl.formats.base import NotAlike, Options, PlainSeries
from ckptctl.model import Depth, File, Finding, Save, Verdict
from ckptctl.scan import checks, load, sampling
from ckptctl.scan.discover import Found
from ckptctl.scan.load import Result, Scan
from ckptctl.storage import Storage, Tree

LEAST_RANKS = 16


@dataclass(slots=True)
class Twin:
    series: PlainSeries
    sizes: Sequence[int]  # of each file, save by save
    last_write: float
    stamps: Sequence[int]  # of the saves that the index has as they are now
    new: Mapping[int, str]  # the signatures of the others, by position
    fingerprints: Sequence[str | None] = ()  # of `new`

    def save_sizes(self, position: int) -> Sequence[int]:
        count = len(self.series.suffixes)
        return self.sizes[position * count : (position + 1) * count]

    def path(self, position: int) -> str:
        return f"{self.series.path}/{self.series.names[position]}"


class Twins(NamedTuple):
    left_out: Sequence[Twin] = ()
    stand_ins: Sequence[Twin] = ()


def are_likely(found: Found, options: Options) -> bool:
    site = found.site
    several = len(site.members) >= LEAST_RANKS and registry.get(site.format).has_rank_series
    return several and options.depth is Depth.index


def find(found: Found, options: Options, indexed: Mapping[int, object]) -> Twins:
    """`indexed` has the hash of each save's path in the run, step, rank, timestamp and signature,
    for those that are known to be whole."""
    site, tree = found
    plain = registry.get(site.format).plain_series(tree, site, options)
    ((usual, _),) = Counter(series.steps for series in plain).most_common(1) or [((), 0)]
    alike = [series for series in plain if series.steps == usual]
    if len(alike) < LEAST_RANKS:
        raise NotAlike
    twins = tree.storage.each(partial(_look, tree, site.path, indexed), alike)
    check, reads = partial(_check, tree.storage, site.format), sum(len(t.new) for t in twins)
    for twin, read in zip(
        twins, checks.each(tree.storage, check, twins, options.fork, reads), strict=True
    ):
        twin.fingerprints = read
    whole = [twin for twin in twins if None not in twin.fingerprints]
    if len(whole) < LEAST_RANKS:
        raise NotAlike
    # The analysis asks for the lowest and highest rank, and for the time of the last write.
    newest = max(whole, key=lambda twin: twin.series.timestamps[-1])
    chosen = (whole[0], whole[-1], newest, max(whole, key=lambda twin: twin.last_write))
    ranks = {twin.series.rank for twin in chosen} | {sampling.middle_rank(range(len(site.members)))}
    return Twins(
        [twin for twin in whole if twin.series.rank not in ranks],
        [twin for twin in whole if twin.series.rank in ranks],
    )


def _look(tree: Tree, root: str, indexed: Mapping[int, object], series: PlainSeries) -> Twin:
    count, folder = len(series.suffixes), f"{series.path[len(root) + 1 :]}/"
    names = [name + suffix for name in series.names for suffix in series.suffixes]
    files = tree.list(series.path).stamps(names)
    signatures = load.signatures(files, count)
    paths = [folder + name for name in series.names]
    stamps = [
        *map(hash, zip(paths, series.steps, repeat(series.rank), series.timestamps, signatures))
    ]
    return Twin(
        series,
        [file[0] for file in files],
        max(file[1] for file in files[-count:]),
        [stamp for stamp in stamps if stamp in indexed],
        {n: signatures[n] for n, stamp in enumerate(stamps) if stamp not in indexed},
    )


def _check(storage: Storage, format: str, twin: Twin) -> Sequence[str | None]:
    """A fingerprint for each new save that is whole."""
    series = twin.series

    def check(position: int) -> str | None:
        path = twin.path(position)
        sizes = zip(series.suffixes, twin.save_sizes(position), strict=True)
        files = tuple([File(path + suffix, size, 0.0, "") for suffix, size in sizes])
        verdict = checks.read_index(storage, format, Save(path, 0, series.rank, None, files))
        return None if verdict.problem else verdict.fingerprint

    return storage.each(check, [*twin.new])


def results(twins: Iterable[Twin]) -> dict[str, Result]:
    """What was read in finding them."""
    return {
        twin.path(n): Result(signature, Verdict(Depth.index, None, fingerprint))
        for twin in twins
        for (n, signature), fingerprint in zip(twin.new.items(), twin.fingerprints, strict=True)
    }


def require_new(twins: Twins, known: Mapping[str, Result]) -> None:
    """A deeper check may have found damage in a save that passed ours."""
    for twin in (*twins.left_out, *twins.stand_ins) if known else ():
        for n, signature in twin.new.items():
            if (result := known.get(twin.path(n))) and result.signature == signature:
                raise NotAlike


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
        zip(series.steps, map(sum, zip(*map(_bytes, twins.left_out), strict=True)), strict=True)
    )
    checkpoints = (
        replace(c, twin_saves=len(directories), twin_bytes=sizes[c.step]) if c.step in sizes else c
        for c in run.checkpoints
    )
    like = dict.fromkeys((t.series.rank for t in twins.left_out), twins.stand_ins[0].series.rank)
    if sampling.middle_rank(run.ranks) in like:
        raise NotAlike
    return replace(scan, run=replace(run, checkpoints=tuple(checkpoints), twins=like))


def _bytes(twin: Twin) -> Iterable[int]:
    count = len(twin.series.suffixes)
    return map(sum, zip(*(twin.sizes[n::count] for n in range(count)), strict=True))


def require_unnamed(twins: Twins, latest: int | None, findings: Iterable[Finding]) -> None:
    """What is said of a stand-in would have to be said of them all."""
    ranks = {twin.series.rank for twin in twins.stand_ins}
    if latest is None or any(not ranks.isdisjoint(finding.ranks) for finding in findings):
        raise NotAlike
