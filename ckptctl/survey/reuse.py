"""A run's last audit, kept in the index for as long as a new one would say the same."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckptctl.analysis.limits import Judged, MaxAge
from ckptctl.database import audits
from ckptctl.database.audits import Entry
from ckptctl.formats import known, registry
from ckptctl.formats.base import RunLocation
from ckptctl.scan import watching
from ckptctl.scan.watching import Answer
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import plain
from ckptctl.survey.summary import RunAudit


class Stamps(NamedTuple):
    """The ranks whose saves the index has as whole, so that their rows need not be read."""

    series: tuple[tuple[int, tuple[int, str]], ...] = ()  # by rank: how many saves, and a digest
    context: str = ""


class Kept(NamedTuple):
    audit: RunAudit
    judged: Judged  # its findings, with what it takes to judge the limits again
    since: float
    until: float  # when the job stops counting as live
    answers: tuple[Answer, ...]
    stamps: Stamps


@cache
def _code() -> str | None:
    """The version alone would miss a change to a checkout, or a build from another commit."""
    top, files = Path(__file__).parents[1], []
    try:
        for directory, below, names in os.walk(top):
            below[:] = sorted(name for name in below if name != "__pycache__")
            infos = (os.stat(f"{directory}/{name}") for name in sorted(names) if name[0] != ".")
            files += [(info.st_size, info.st_mtime) for info in infos]
        with_version = (top / "__init__.py").read_bytes()
    except OSError:  # in a zip, or part-way through an upgrade
        return None
    return watching.digest([with_version, sys.version, files])


def key(session: Session, site: RunLocation) -> str | None:
    """All that an audit rests on besides storage and the time. None where that is not known."""
    reader = known.named(site.format).reader
    if site.part_of or not _code() or (reader and not reader.startswith("ckptctl.")):
        return None
    options = session.options
    given = replace(options, fork=False, formats=None, layouts=(*registry.layouts(options),))
    patterns = [own and own.pattern for own in (options.rank_pattern, options.step_pattern)]
    formats = registry.names(options), sorted(options.formats or ())
    # Relative patterns start at the PATH that was named, and at the working directory.
    here = [os.path.abspath(own) for own in session.exclude if "/" in own.rstrip("/")]
    left_out = session.exclude and (session.exclude, session.exclusion(site).top, here)
    user = os.geteuid(), os.getgroups(), time.tzname, time.timezone
    parts = site, given, patterns, formats, left_out, session.stopped, user
    return watching.digest([_code(), repr(parts)])


def recall(session: Session, site: RunLocation, key: str | None) -> Kept | None:
    content = key and session.try_index(audits.recall, site.path, site.format, key)
    return plain.loads(Kept, content) if content else None


def as_of_now(
    session: Session, storage: Storage, key: str, kept: Kept, max_age: MaxAge | None
) -> RunAudit:
    path = kept.audit.path
    found = kept.judged.at(session.now(), max_age, storage.free_bytes(path))
    audit = replace(kept.audit, findings=found)
    if found != kept.audit.findings:
        from ckptctl.database import scans

        old, new = (Entry(key, plain.dumps(kept._replace(audit=a))) for a in (kept.audit, audit))
        session.try_index(scans.store_findings, path, audit.format, found, old, new)
    return audit
