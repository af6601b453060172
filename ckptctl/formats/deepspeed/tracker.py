"""Megatron-DeepSpeed's second pointer.

The trainer reads only `latest`, but its example launch scripts first rewrite that from this one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptctl.formats import known
from ckptctl.formats.stepdirs import pointer
from ckptctl.formats.stepdirs.draft import Draft, Notes
from ckptctl.formats.stepdirs.engine import names
from ckptctl.model import Edit, Finding, Run
from ckptctl.storage import Archived

_NAME = known.named("megatron").pointers[0]
_LONGEST = 64


class _Tracker(NamedTuple):
    raw: bytes
    step: int


def annotate(draft: Draft) -> None:
    """Keep its save, and note the file for `edits`, unless another run here may own it."""
    listing = draft.tree.list(draft.path)
    file = listing.files.get(_NAME)
    owners = (trainer for trainer in known.TRAINERS if _NAME in trainer.pointers)
    prefixes = tuple(prefix for trainer in owners for prefix in trainer.prefixes)
    shared = any(name.startswith(prefixes) for name in listing.dirs)
    if file is None or shared or not 0 < file.size <= _LONGEST:
        return
    with suppress(Archived):
        raw = draft.tree.storage.read(file.path, 0, _LONGEST)
        if (step := pointer.number(raw.decode(errors="replace"))) is None:
            return
        draft.own_notes = _Tracker(raw, step)
        for folder in draft.folders:
            if folder.path != draft.pointer:
                if folder.name == f"{names.PREFIX}{step}":
                    folder.keep(f"{_NAME} names it")
            elif names.DEFAULT_TAG.fullmatch(folder.name) and step > (folder.step or 0):
                draft.findings.append(_ahead(step, folder.name))


def _ahead(step: int, tag: str) -> Finding:
    return Finding(
        "unsafe-resume",
        "warning",
        f"{names.POINTER} names {tag}, but {_NAME} names step {step}."
        " Megatron-DeepSpeed's example launch scripts follow the second.",
        "Run `ckptctl repair` to make them agree.",
    )


def edits(run: Run, tag: str, moved: bool) -> Iterator[Edit]:
    """`moved`: so is `latest`. Otherwise one that lags stays: a save ends by writing it."""
    assert isinstance(run.detail, Notes)
    tracker, match = run.detail.own_notes, names.DEFAULT_TAG.fullmatch(tag)
    if isinstance(tracker, _Tracker) and match:
        old, new = tracker.step, int(match[1])
        if old > new or (moved and old != new):
            yield Edit(f"{run.path}/{_NAME}", tracker.raw, b"%d" % new, f"pointer {old} -> {new}")
