"""The HTML report: values in, one page out. It has no script and fetches nothing."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import jinja2
from markupsafe import Markup

from ckptctl import text
from ckptctl.model import Finding
from ckptctl.views import words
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
) -> bytes:
    """`unreadable` holds paths with their errors, and `unread` tells of files in no run.

    `policy` is the keep rules as options.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ckptctl.views.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    folder = _folder([*(section.path for section in sections), *(path for path, _ in unreadable)])
    runs = sorted(sections, key=lambda section: section.urgency)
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
        now=now, words=words, anchors={run.family.path: run.anchor for run in runs}
    )
    template = environment.get_template("page.html")
    page = template.render(
        runs=runs,
        verdicts=words.runs_by_verdict([(r.errors, r.warnings) for r in runs], len(unreadable)),
        unreadable=unreadable,
        unread=unread,
        folder=folder,
        policy=policy,
        version=version,
    )
    return page.encode()
