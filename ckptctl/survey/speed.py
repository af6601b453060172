"""Choose where a run's times come from. Event times are for people to read, and decide nothing."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Literal

from ckptctl import text
from ckptctl.analysis import cadence
from ckptctl.analysis.cadence import Cadence
from ckptctl.errors import StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.model import Finding
from ckptctl.scan.load import Scan
from ckptctl.storage import Storage, Tree

Reach = Literal["none", "small", "all"]  # the event files to read
# Bytes of event files that an audit reads for one run, and where the saves suggest a stall.
AUDIT_LIMIT, SUSPECT_LIMIT = 256_000, 4_000_000
_IN_VERSION = re.compile(r"/version_[0-9]+/[^/]+$")  # a logger's directory, which has its events


def _saves_suffice(saved: Cadence) -> bool:
    """The trainer recorded their times, and they go back over half of the job."""
    first, last = (saved.moments[n].step if saved.moments else 0 for n in (0, -1))
    return bool(saved.intervals) and not saved.estimated and 2 * first <= last


def _less_copied(scan: Scan, saved: Cadence) -> Cadence:
    """A copy of a pruned run has true times for the removed saves, and its own for the others.

    A prune keeps the save after the last that it removes, so that one cannot be newer than it.
    """
    prunes = (c for c in reversed(scan.changes) if c.kind.command == "prune" and c.moments)
    if not saved.estimated or not (prune := next(prunes, None)):
        return saved
    last, since = prune.moments[-1], prune.last_time
    later = {m for m in saved.moments if m.estimated and (m.time or 0) > since}
    next_step = last.step + (saved.save_steps or 0)
    kept = {m.step for m in later if m.phase == last.phase and m.step <= next_step}
    # With no stall to show for it, the file server's clock is only ahead of the pruner's.
    if not kept or (saved.intervals[1:] and kept.isdisjoint(s.before for s in saved.stalls)):
        return saved
    line = [m._replace(time=None) if m in later else m for m in saved.moments]
    return cadence.measure(scan.run, line)


def measure(
    storage: Storage, scan: Scan, saved: Cadence, options: Options, reach: Reach
) -> tuple[Cadence, list[Finding]]:
    """Where event files are too large for `reach`, stalls and drift are not judged."""
    saved = _less_copied(scan, saved)
    run, suspect = scan.run, bool(saved.stalls or saved.drift)
    near = scan.passed_over.event_files or _IN_VERSION.search(run.path)
    wanted = reach == "all" or (reach == "small" and (suspect or near))
    if not wanted or not run.checkpoints or _saves_suffice(saved):
        return saved, []
    from ckptctl.metrics import wall_times  # it loads protobuf

    limit = math.inf if reach == "all" else SUSPECT_LIMIT if suspect else AUDIT_LIMIT
    tree, few = Tree(storage), len(saved.moments) < 3 or not saved.step_interval
    try:
        if few and (every := registry.get(run.format).logging.save_steps(tree, run)):
            saved = cadence.with_setting(saved, every)
        return wall_times.measure(tree, run, saved, options, limit), []
    except wall_times.TooLarge as error:
        message = f"Stalls and drift were not judged: that takes {error} of event files."
        note = Finding("speed-unchecked", "info", message, f"ckptctl drift {text.quote(run.path)}")
        return replace(saved, stalls=(), drift=()), [note]
    except wall_times.NoTimes as error:
        reason = str(error)
    except StorageError as error:
        reason = f"they cannot be read ({str(error).rstrip('.')})"
    return replace(saved, no_events=reason) if saved.estimated or saved.unknown else saved, []
