"""Find the logged job that wrote a run's saves, and measure its speed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product

from ckptctl import text
from ckptctl.analysis import launches, logged
from ckptctl.analysis.cadence import Cadence
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.metrics import places, progress
from ckptctl.metrics.events import is_event_file
from ckptctl.metrics.places import LogFile
from ckptctl.model import Run
from ckptctl.storage import Tree

# TensorBoard loggers that number their directories open a new one for each launch.
_VERSION = re.compile(r"(.*/version_)([0-9]{1,9})")
_SAVES = "checkpoints"
_SKIPPED = 3  # versions in a row that logged nothing, as when a launch fails at once


class NoTimes(Exception):
    """Why the event files give none."""


class TooLarge(Exception):
    """How much there is to read."""


def measure(tree: Tree, run: Run, saved: Cadence, options: Options, limit: float) -> Cadence:
    """`saved` with the times of the event files, of which at most `limit` bytes are read."""
    located, logging = places.find(tree, run, options), registry.get(run.format).logging
    numbered = [c for c in run.checkpoints if c.step is not None]
    if located.shared:
        raise NoTimes(f"those in {located.shared} may be another run's")
    if not located.files:
        raise NoTimes("none was found")
    if len({moment.phase for moment in saved.moments}) > 1:
        raise NoTimes("they do not say which of the run's phases a step is in")
    if numbered and all(logging.number(c) != c.step for c in numbered):
        raise NoTimes("the saves are not numbered by the steps that they log")
    size, evaluations = 0, list[float]()

    def read(logs: Sequence[LogFile]) -> list[progress.Curve]:
        nonlocal size
        if (size := size + sum(log.file.size for log in logs)) > limit:
            raise TooLarge(text.size(size))
        curves, times = progress.read(tree.storage, logs, cache(partial(logging.axis, run)))
        evaluations.extend(times)
        return curves

    saves = [moment.step for moment in saved.moments]
    first_save = min(filter(None, [saved.step_interval, *saves[:1]]), default=0)
    curves, ended = read(located.files), {c.step or 0 for c in numbered if c.ended}
    # A part of the job is better than nothing, but not than times for all of it.
    tests = [launches.covers, launches.covers_some] if saved.unknown else [launches.covers]
    reason = "they do not cover the saves' steps" if curves else "they hold no steps"
    for covers, curve in product(tests, curves):
        if not any(covers(job, saves, curve.sure) for job in launches.jobs(curve.launches, 0)):
            continue
        whole = _with_earlier(curve, _versions_before(tree, located.files), read)
        for job in reversed(launches.jobs(whole, first_save)):
            if covers(job, saves, curve.sure):
                if timed := logged.measure(saved, job, sorted(evaluations), ended):
                    return logged.since(timed, _end_of_earlier_run(tree, curve, whole))
                reason = "they were written faster than the job trained"
    raise NoTimes(reason)


def _end_of_earlier_run(
    tree: Tree, curve: progress.Curve, whole: Sequence[launches.Launch]
) -> float:
    """A version that has saves is a run, and shows its stalls itself."""
    for launch in sorted(whole[len(curve.launches) :], key=lambda launch: -launch.times[-1]):
        folder = launch.file.rpartition("/")[0]
        if _SAVES in tree.list(folder).dirs:
            saves = tree.list(f"{folder}/{_SAVES}")
            if any(name.endswith(".ckpt") for name in (*saves.files, *saves.dirs)):
                return launch.times[-1]
    return 0.0


def _versions_before(tree: Tree, logs: Sequence[LogFile]) -> Iterator[list[LogFile]]:
    folders = {log.file.path.rpartition("/")[0] for log in logs}
    if len(folders) > 1 or not (named := _VERSION.fullmatch(min(folders))):
        return
    siblings = tree.list(named[1].rpartition("/")[0] or "/").dirs
    for number in reversed(range(int(named[2]))):
        path = f"{named[1]}{number}"
        files = tree.list(path).files if text.name(path) in siblings else {}
        yield [LogFile(files[name], "", True) for name in sorted(files) if is_event_file(name)]


def _with_earlier(
    curve: progress.Curve,
    versions: Iterator[list[LogFile]],
    read: Callable[[Sequence[LogFile]], list[progress.Curve]],
) -> list[launches.Launch]:
    """Each version is a run of its own, yet the restart between two is the later one's loss."""
    found, empty = [*curve.launches], 0
    for logs in versions if launches.resumed(found) else ():
        before = [own for c in read(logs) if c.tag == curve.tag for own in c.launches]
        empty = 0 if before else empty + 1
        if empty > _SKIPPED or (before and not launches.goes_on(before, found)):
            break
        found += before
        if not launches.resumed(found):
            break
    return found
