"""The state files as a prune or a repair leaves them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from posixpath import dirname
from typing import cast

from ckptctl import text
from ckptctl.formats.tensorflow import reading, state
from ckptctl.formats.tensorflow.drafts import StateFile
from ckptctl.formats.tensorflow.entries import Place
from ckptctl.model import Checkpoint, Edit, Repair, Run, Save


def _ledgers(run: Run) -> Sequence[StateFile]:
    return cast("Sequence[StateFile]", run.detail)


def _path(place: Place) -> str:
    return f"{place.directory}/{place.name}"


def after_prune(run: Run, gone: Collection[str]) -> list[Edit]:
    edits = []
    for ledger in {ledger.path: ledger for ledger in _ledgers(run)}.values():
        old = ledger.parsed.state if ledger.parsed else None
        if old is None:
            continue
        kept = [n for n in range(len(old.paths)) if _path(ledger.places[n]) not in gone]
        if len(kept) < len(old.paths):
            new = replace(
                old,
                paths=tuple(old.paths[n] for n in kept),
                timestamps=tuple(old.timestamps[n] for n in kept if n < len(old.timestamps)),
            )
            edits.append(Edit(ledger.path, ledger.data, state.render(new)))
    return edits


def start_afresh(run: Run) -> list[Edit] | None:
    """A save is listed once it is finished, so a listed one that is broken was damaged later."""
    ledgers = _ledgers(run)
    for save in (save for checkpoint in run.checkpoints for save in checkpoint.saves):
        if save.outside or (save.problem and (save.entry or not save.problem.unfinished)):
            return None
    there = {ledger.path: ledger for ledger in ledgers if ledger.parsed}.values()
    # A job that got as far as its second step in any series had finished with the first.
    steps = {checkpoint.step for checkpoint in run.checkpoints}
    if any(not ledger.usable for ledger in there) or (there and len(steps) > 1):
        return None
    return [Edit(ledger.path, ledger.data, None, "remove it") for ledger in there]


def repair(run: Run, target: Checkpoint) -> Repair:
    # Of ranks that share a state file, it goes on describing the one that it points at.
    owners: dict[str, Save] = {}
    for save in target.saves:
        path = _ledgers(run)[save.series].path
        if path not in owners or run.series[save.series].pointer:
            owners[path] = save
    position = run.checkpoints.index(target)
    before: dict[int, list[Save]] = {}
    for checkpoint in run.checkpoints[:position]:
        for save in checkpoint.saves if not checkpoint.cut else ():
            before.setdefault(save.series, []).append(save)
    edits = [_edit(run, target, save, before.get(save.series, [])) for save in owners.values()]
    later = run.checkpoints[position + 1 :]
    cut = [s for c in later if not c.cut for s in c.saves if s.files and not s.outside]
    needed = tuple(filter(None, edits))
    return Repair(needed, tuple(cut) if needed else ())


def _edit(run: Run, target: Checkpoint, save: Save, earlier: list[Save]) -> Edit | None:
    ledger = _ledgers(run)[save.series]
    parsed, here = ledger.parsed, dirname(ledger.path)
    old = parsed.state if parsed and parsed.state else state.State()
    spelled = [
        place.name if place.moved else entry
        for entry, place in zip([*old.paths, old.pointer], ledger.places, strict=False)
    ]
    names = dict(zip(map(_path, ledger.places), spelled, strict=True))
    rows: list[tuple[str, float | None]]
    back: list[Save] = []
    if parsed and parsed.state and ledger.usable:
        stay = {s.path for s in earlier}
        times = reading.timestamps(parsed)
        rows = [(spelled[n], t) for n, t in enumerate(times) if _path(ledger.places[n]) in stay]
        # A save that is unlisted and dated was cut off by a repair which this one overrules.
        back = [s for s in earlier if not s.listed and s.timestamp is not None]
        rows += [(s.path.removeprefix(f"{here}/"), s.timestamp) for s in back]
    else:
        rows = [(s.path.removeprefix(f"{here}/"), None) for s in earlier if s.whole]
    pointer = names.get(save.path, save.path.removeprefix(f"{here}/"))
    time = save.timestamp
    if time is None and target.time is not None and rows and not target.estimated:
        time = target.time + run.series[save.series].clock_offset
    rows.append((pointer, time))

    stamps = []
    for _, stamp in rows:
        if stamp is None:  # they pair from the start, so none can follow a hole
            break
        stamps.append(stamp)
    new = state.State(pointer, tuple(n for n, _ in rows), tuple(stamps), old.last_preserved)
    fault = parsed.fault if parsed else "is missing"
    # A pointer that its list lacks is TensorFlow's to follow as it is.
    if not fault and old.pointer == pointer and old.paths in (new.paths, new.paths[:-1]):
        return None
    return Edit(
        ledger.path, ledger.data, state.render(new), _summary(ledger, old, new, save, len(back))
    )


def _summary(ledger: StateFile, old: state.State, new: state.State, save: Save, back: int) -> str:
    if not ledger.usable:
        return f"rebuild it from {text.count(len(new.paths), 'save')}"
    parts = []
    if not old.pointer or _path(ledger.places[-1]) != save.path:
        parts.append(f"point at {text.steps([save.step])}")
    if dropped := len(set(map(_path, ledger.places)) | {save.path}) - len(set(new.paths)) + back:
        parts.append(f"take {text.count(dropped, 'later save')} off the list")
    if back:
        parts.append(f"list {text.count(back, 'earlier save')} again")
    if any(place.moved for place in ledger.places):
        parts.append("make its paths relative")
    if ledger.parsed and ledger.parsed.fault:
        parts.append("write it in the form that TensorFlow reads")
    return ", ".join(parts) or "put its list in save order"
