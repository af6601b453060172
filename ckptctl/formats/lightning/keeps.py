"""The saves that stay whatever the policy, and the scores by which the others are judged."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import groupby

from ckptctl import text
from ckptctl.formats.lightning import names
from ckptctl.formats.lightning.records import Callback
from ckptctl.formats.lightning.saves import Ckpt
from ckptctl.model import Finding


def by_name(save: Ckpt) -> None:
    name = save.relative
    if names.is_last(name) and not names.is_copy(name):
        save.keep('ckpt_path="last" may load it')
    elif names.is_alias(name) or not (save.own or names.has_number(name)):
        save.keep("its name has no number")
    elif save.step is None:
        save.keep("it records no step")
    elif save.record and not save.own:
        save.keep("no ModelCheckpoint gave it this name, so it may be a copy of yours", guess=True)


def _moments(saves: Sequence[Ckpt]) -> list[list[Ckpt]]:
    """The saves that record their callbacks, newest first, with those of one step together."""
    recording = (save for save in reversed(saves) if save.callbacks and not save.cut)
    return [[*group] for _, group in groupby(recording, lambda save: save.place)]


def _states(saves: Sequence[Ckpt]) -> dict[str, list[Callback]]:
    """Each callback's states, newest first."""
    found: dict[str, list[Callback]] = {}
    for save in reversed(saves):
        for key, callback in save.callbacks.items():
            found.setdefault(key, []).append(callback)
    return found


def _keeps_all(states: Sequence[Callback]) -> bool:
    """`save_top_k` is not recorded. Only with -1 does a list that is full go on growing."""
    lists = {state.top for state in states if state.filled}
    return len({len(top) for top in lists}) == len(lists) > 1


def best_models(saves: Sequence[Ckpt], named: Mapping[str, Ckpt], fallbacks: int) -> None:
    """A resume takes its best from the save that it loads: the newest whole one, or a fallback.

    `named` has every job's saves, since a launch can inherit its best from an earlier one.
    """
    states = _states(saves)
    heeded: list[Callback] = [own[0] for own in states.values()]
    limited = {key for key, own in states.items() if not _keeps_all(own)}
    top = {name for key in limited for name in states[key][0].top}
    for group in _moments(saves):
        # Within a step, a file lacks what the callbacks after its own were about to save.
        heeded += [callback for save in group for callback in save.callbacks.values()]
        top.update(*(c.top for save in group for k, c in save.callbacks.items() if k in limited))
        fallbacks -= any(not (save.problem or save.weights_only or save.barred) for save in group)
        if fallbacks < 0:
            break
    for callback in heeded:
        if best := named.get(callback.best or ""):
            by = f" by {text.printable(callback.monitor)}" if callback.monitor else ""
            best.keep(f"it is ModelCheckpoint's best model{by}")
        if last := named.get(callback.last or ""):
            last.keep("it is ModelCheckpoint's last_model_path")
    for name in top & named.keys():
        named[name].keep("it is in ModelCheckpoint's top k")
    _unranked(saves)


def _unranked(saves: Sequence[Ckpt]) -> None:
    """With `save_weights_only` a file records no callback, and only a later full save can."""
    for save in saves:
        if save.weights_only and not (save.callbacks or save.metrics):
            save.keep("no save records its score, so it may be the best", guess=True)
    if any(save.unjudged and not save.record for save in saves[-1:]):
        for save in saves:
            save.keep(f"{saves[-1].name} was not read, and may name it as the best", guess=True)


def last_of_other_job(saves: Sequence[Ckpt], fallbacks: int) -> None:
    whole = None
    for save in reversed(saves):
        if whole and whole.place != save.place and (fallbacks := fallbacks - 1) < 0:
            break
        save.keep("it is the last save of another job in this directory")
        if not (save.problem or save.weights_only or save.unjudged):
            whole = save


def scores(saves: Sequence[Ckpt]) -> None:
    """`current_score` is stale in a file that another callback wrote, so the lists are used."""
    found: dict[str, dict[str, float]] = {}
    for save in saves:
        for callback in save.callbacks.values():
            for name, score in callback.scores.items():
                if callback.monitor and math.isfinite(score):
                    found.setdefault(name, {})[callback.monitor] = score
    for _, group in groupby(saves, lambda save: save.place):
        twins = [save for save in group if save.record]
        shared = {k: v for save in twins for k, v in found.get(save.relative, {}).items()}
        for save in twins:
            save.metrics = shared


def count_once(saves: Sequence[Ckpt]) -> None:
    """`last.ckpt` repeats a step, and a callback with a monitor skips and removes saves."""
    states = _states(saves)
    sparse = len(states) != 1 or any(o[0].monitor and not _keeps_all(o) for o in states.values())
    for earlier, save in zip([None, *saves], saves, strict=False):
        save.irregular = sparse or not save.own or names.hpc_number(save.relative) is not None
        if earlier and earlier.step == save.step:
            save.repeats = earlier.place == save.place or not (earlier.record and save.record)
            save.earlier_time = earlier.time


def missing_best(run: str, saves: Sequence[Ckpt], present: Container[str]) -> Iterator[Finding]:
    bests: dict[tuple[str, bool], set[str]] = {}
    for save in (save for group in _moments(saves)[:1] for save in group):
        for callback in save.callbacks_here(run):
            if callback.monitor and callback.best:
                bests.setdefault((callback.monitor, callback.highest), set()).add(callback.best)
    # A file can name a best that the next file of its step replaced, even one that is cut.
    torn = any(not save.record for save in saves[-1:])
    for (monitor, _), named in bests.items():
        if not (torn or any(name in present for name in named)):
            message = f"ModelCheckpoint's best model by {monitor}, {min(named)}, is gone."
            hint = 'Restore it if you need it: ckpt_path="best" would fail.'
            yield Finding("missing-best", "warning", text.printable(message), hint)
