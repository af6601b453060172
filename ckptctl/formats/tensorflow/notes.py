"""Findings about the state files themselves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from posixpath import dirname

from ckptctl import text
from ckptctl.formats.tensorflow.drafts import SeriesDraft, StateFile
from ckptctl.model import Depth, Finding


def describe(ledger: StateFile) -> str:
    if ledger.parsed is None:
        return f"{ledger.path} is missing."
    return f"{ledger.path} {ledger.parsed.fault}. {ledger.parsed.hint}".strip()


def needs_repair(ledgers: Sequence[StateFile]) -> str | None:
    bad = (ledger for ledger in ledgers if ledger.parsed is None or ledger.parsed.fault)
    return next(map(describe, bad), None)


def _ranks(tracks: Sequence[SeriesDraft]) -> tuple[int, ...]:
    return tuple(sorted({track.rank for track in tracks if track.rank is not None}))


def _files(root: str, tracks: Sequence[SeriesDraft]) -> str:
    paths = list(dict.fromkeys(track.ledger.path.removeprefix(f"{root}/") for track in tracks))
    more = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
    return f"State file {paths[0]}{more}"


def findings(root: str, tracks: Sequence[SeriesDraft], depth: Depth) -> Iterator[Finding]:
    repair = f"ckptctl repair {text.quote(root)}"
    faults: dict[tuple[str, str], list[SeriesDraft]] = {}
    for track in tracks:
        if (parsed := track.ledger.parsed) and parsed.fault:
            faults.setdefault((parsed.fault, parsed.hint), []).append(track)
    for (fault, hint), bad in faults.items():
        order = "" if bad[0].has_list or not bad[0].items else " Its saves are taken in step order."
        message = f"{_files(root, bad)} {fault}.{order}"
        yield Finding("bad-state", "error", message, hint or repair, _ranks(bad))

    if lost := [track for track in tracks if track.ledger.parsed is None]:
        message = f"{_files(root, lost)} is missing, so its saves are taken in step order."
        yield Finding("no-state", "warning", message, repair, _ranks(lost))

    if cut := [t for t in tracks if (p := t.ledger.parsed) and p.cut and not p.fault]:
        message = f"{_files(root, cut)} looks truncated: its timestamps end early."
        hint = "TensorFlow still reads it. Copy it again if there is an original."
        yield Finding("cut-state", "warning", message, hint, _ranks(cut))

    if moved := [t for t in tracks if any(place.moved for place in t.ledger.places)]:
        entry = next(
            item.save.entry
            for item in reversed(moved[0].items)
            if item.save.entry and not item.save.outside
        )
        found = "looked for" if depth is Depth.state else "taken from"
        message = (
            f"{_files(root, moved)} names its saves by another path, such as {entry}. "
            f"They were {found} beside it."
        )
        yield Finding("moved", "warning", message, repair, _ranks(moved))

    outside = [(t, i.save) for t in tracks for i in t.items if i.save.outside]
    if outside:
        owners = [track for track, _ in outside]
        places = list(dict.fromkeys(dirname(save.path) for _, save in outside))
        yield Finding(
            "outside-run",
            "warning",
            f"{_files(root, owners)} lists {text.count(len(outside), 'save')} "
            f"in {text.some(places, 1)}.",
            "A prune here never deletes those, but the trainer's max_to_keep will.",
            _ranks(owners),
            tuple(sorted({save.step for _, save in outside if save.step is not None})),
        )
