"""The HTML report: values in, one page out. It fetches nothing, and reads without its script."""

from __future__ import annotations

import base64
import hashlib
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import jinja2
from markupsafe import Markup

from ckptctl import text
from ckptctl.analysis.usage import IDLE_DAYS, Space
from ckptctl.model import Finding
from ckptctl.views import usage_words, words
from ckptctl.views.html import capacity
from ckptctl.views.html.family import Families
from ckptctl.views.html.sections import Section

START = b"<!doctype html>"


def _utc(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
    except (ValueError, OverflowError, OSError):
        return "an impossible date"


def _printable(value: object) -> object:
    """Escaping stops markup. This stops controls and bidirectional overrides too."""
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return text.printable(str(value)) if plain else value


def _folder(paths: Sequence[str]) -> str:
    """The directory that holds them all, with its slash. What is left of each path names it."""
    common = posixpath.commonprefix(list(paths))
    folder = common[: common.rfind("/") + 1]
    # Alone, `checkpoints` says nothing about the job.
    if any(path[len(folder) :] in ("checkpoints", "checkpoint", "ckpt") for path in paths):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return "" if folder.endswith("//") or folder == "/" else folder


def render(
    sections: Sequence[Section],
    unreadable: Sequence[tuple[str, str]],
    unread: Sequence[Finding],
    now: float,
    policy: str | None,
    version: str,
    space: Space | None = None,
    unlisted: bool = False,
    families: Families | None = None,
) -> bytes:
    """`unreadable` holds paths with their errors, and `unread` tells of files in no run.

    `policy` is the keep rules as options. `unlisted`: `space` lacks what could not be listed.
    """
    loader = jinja2.PackageLoader("ckptctl.views.html")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    folder = _folder([*(section.path for section in sections), *(path for path, _ in unreadable)])
    if space and len(space.paths) == 1 and folder.startswith(top := f"{space.paths[0]}/"):
        folder = top  # what lies beside the runs is counted too
    usage = {(run.path, run.format): run for run in reversed(space.runs if space else ())}
    runs = [replace(run, usage=usage.pop((run.path, run.format), None)) for run in sections]
    runs.sort(key=lambda section: section.urgency)
    # Two state files in one directory are two runs with one path.
    copies: Counter[str] = Counter()
    for n, run in enumerate(runs):
        copies[run.anchor] += 1
        if copies[run.anchor] > 1:
            runs[n] = replace(run, anchor=f"{run.anchor}-{copies[run.anchor]}")
    environment.filters.update(
        size=text.size,
        duration=text.duration,
        counted=text.count,
        utc=_utc,
        px=lambda number: f"{round(number, 1):g}",
        short=lambda path: path.removeprefix(folder),
    )
    environment.globals.update(
        now=now,
        words=words,
        usage_words=usage_words,
        anchors={run.family.path: run.anchor for run in runs},
    )
    template = environment.get_template("page.html")
    # The page lets no script run but this very one.
    script = loader.get_source(environment, "page.js")[0]
    page = template.render(
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        capacity=capacity.draw(space) if space and space.bytes else None,
        unlisted=unlisted,
        families=families,
        idle_days=IDLE_DAYS,
        runs=runs,
        verdicts=words.runs_by_verdict([(r.errors, r.warnings) for r in runs], len(unreadable)),
        unreadable=unreadable,
        unread=unread,
        folder=folder,
        policy=policy,
        version=version,
    )
    return page.encode()
