"""What a `.ckpt` file says of itself: its step, its model, and its ModelCheckpoint callbacks."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from ckptctl.containers import pickles, torch_files
from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.containers.torch_files import TorchFile
from ckptctl.errors import in_memory
from ckptctl.model import ARCHIVED, File
from ckptctl.storage import Archived, Missing, Storage, Tree

VERSION = "pytorch-lightning_version"
_BEFORE_VERSIONS = {"epoch", "global_step", "state_dict", "optimizer_states", "lr_schedulers"}
NO_MODEL = "a state_dict with no tensors"
_MOST_CALLBACKS = 32
_MOST_LISTED = 100_000
_MOST_SCORES = 32  # each is a read of its own, and `save_top_k=-1` lists every save in every save
_MOST_SETTINGS = 1000
_LONGEST_TEXT = 4096
_MID_EPOCH = re.compile(r"'every_n_train_steps': [1-9]|'train_time_interval': datetime")


@dataclass(frozen=True)
class Callback:
    """One ModelCheckpoint as it stood. Names are relative to its `dirpath` at the time."""

    monitor: str | None
    highest: bool  # is best
    dirpath: str
    best: str | None
    last: str | None
    top: frozenset[str]
    filled: bool  # it has as many as it keeps
    scores: Mapping[str, float]  # of some of `top`
    best_score: float | None
    worst_score: float | None
    mid_epoch: bool = False  # it saves by steps or by time, and so before that step's validation


@dataclass(frozen=True)
class Record:
    step: int | None
    epoch: int | None = None
    resumable: bool = True
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    model: int | None = None  # equal for equal names and shapes
    weights: int | None = None  # equal for equal checksums
    settings: Mapping[str, object] = field(default_factory=dict)  # the plain hyperparameters
    log_step: int | None = None


@dataclass(frozen=True)
class Reading:
    """One look at a file. With no `record`, the step is what its first bytes say."""

    record: Record | None = None
    step: int | None = None
    marked: bool = False  # it is Lightning's, by what could be read
    begins_well: bool = False  # as `torch.save` begins
    damage: str | None = None
    unjudged: str | None = None


# Detection and loading read the same files, and a Tree lasts for one look at storage.
_seen: WeakKeyDictionary[Tree, dict[str, Reading]] = WeakKeyDictionary()


def read(tree: Tree, file: File, name: str) -> Reading:
    seen = _seen.setdefault(tree, {})
    if file.path not in seen:
        with in_memory(file.path):
            seen[file.path] = _read(tree.storage, file, name)
    return seen[file.path]


def glance(storage: Storage, file: File) -> Reading:
    """From one small read. Lightning writes the step first, so even a cut file has it."""
    try:
        first = torch_files.first_items(storage, file)
    except Archived:
        return Reading(unjudged=ARCHIVED)
    if first is None:
        return Reading()
    return Reading(None, _count(first.get("global_step")), VERSION in first, begins_well=True)


def _read(storage: Storage, file: File, name: str) -> Reading:
    try:
        content = torch_files.read(storage, file)
        top = _mapping(content.value)
        if VERSION not in top and not _BEFORE_VERSIONS.issubset(top):
            return Reading(begins_well=True)
        sizes = [all(tensor.shape) for tensor in pickles.tensors(top.get("state_dict"))]
        if not sizes:  # `on_save_checkpoint` may have put the model under another key
            return Reading(None, _count(top.get("global_step")), True, True, unjudged=NO_MODEL)
        if not any(sizes):
            raise Damage("holds no tensor data")
        record = _record(content, top, name)
    except Archived:
        return Reading(unjudged=ARCHIVED)
    except Damage as damage:
        if (now := storage.stat(file.path)) is None or now.size != file.size:
            raise Missing(
                f"{file.path} changed while it was read. Run the command again."
            ) from None
        start, large = glance(storage, file), isinstance(damage, TooLarge)
        fault, unjudged = (None, "a pickle too large to read") if large else (str(damage), None)
        return Reading(None, start.step, start.marked, start.begins_well, fault, unjudged)
    return Reading(record, record.step, marked=True, begins_well=True)


def _record(content: TorchFile, top: Mapping[Any, object], name: str) -> Record:
    step, state = _count(top.get("global_step")), _mapping(top.get("state_dict"))
    tensors = {k: v for k, v in state.items() if _text(k) and isinstance(v, pickles.Tensor)}
    sums = tuple(map(content.checksum, tensors.values()))
    optimizers = top.get("optimizer_states")
    settings = islice(_mapping(top.get("hyper_parameters")).items(), _MOST_SETTINGS)
    return Record(
        step,
        _count(top.get("epoch")),
        # Only an optimizer advances the step. Lightning resumes from an emptied list, wrongly.
        resumable=isinstance(optimizers, list) and bool(optimizers or not step),
        callbacks=dict(islice(_callbacks(content, top, name), _MOST_CALLBACKS)),
        model=hash(tuple((key, tensor.shape) for key, tensor in tensors.items())),
        weights=hash(sums) if any(sums) else None,
        settings={k: v for k, v in settings if _text(k) and _is_plain(v)},
        log_step=_log_step(_mapping(_mapping(top.get("loops")).get("fit_loop"))),
    )


def _log_step(loop: Mapping[Any, object]) -> int | None:
    """Loggers count the batches that stepped, and `global_step` each step of each optimizer."""
    stepped = _count(_mapping(loop.get("epoch_loop.state_dict")).get("_batches_that_stepped"))
    epochs = _mapping(_mapping(loop.get("epoch_progress")).get("total"))
    started, processed = _count(epochs.get("started")), _count(epochs.get("processed"))
    if stepped is None or started is None or processed is None:
        return None
    return stepped - (processed >= started)  # at an epoch's end, its last batch has been counted


def _callbacks(
    content: TorchFile, top: Mapping[Any, object], name: str
) -> Iterator[tuple[str, Callback]]:
    """By their keys, so that subclasses count. Before version 1.5 the key was the class."""
    for key, value in _mapping(top.get("callbacks")).items():
        label = key.path if isinstance(key, pickles.Name) else _text(key)
        if label and "best_model_path" in (state := _mapping(value)):
            yield label, _callback(content, label, state, name)
    if best := top.get("checkpoint_callback_best_model_path"):  # before version 1.0
        yield "", _callback(content, "", {"best_model_path": best}, name)


def _callback(content: TorchFile, label: str, state: Mapping[Any, object], own: str) -> Callback:
    dirpath = _slashed(state.get("dirpath")).rstrip("/")

    def relative(value: object) -> str | None:
        path = _slashed(value)
        if not dirpath:
            return path.rpartition("/")[2] or None
        return sys.intern(path[len(dirpath) + 1 :]) if path.startswith(f"{dirpath}/") else None

    def score(node: object) -> float | None:
        value = content.scalar(node)
        return None if value is None or math.isnan(value) else float(value)

    listed = islice(_mapping(state.get("best_k_models")).items(), _MOST_LISTED)
    top = {name: node for path, node in listed if (name := relative(path))}
    wanted = top if len(top) <= _MOST_SCORES else top.keys() & {own}
    best = relative(state.get("best_model_path"))
    if "best_k_models" not in state:  # before version 1.6, a save has only its own score
        top = {own: state.get("current_score")} if best == own else {}
        wanted = top
    return Callback(
        monitor=_text(state.get("monitor")) or None,
        highest="'mode': 'max'" in label,
        dirpath=dirpath,
        best=best,
        last=relative(state.get("last_model_path")),
        top=frozenset(top),
        filled=bool(_text(state.get("kth_best_model_path"))),
        scores={name: value for name in wanted if (value := score(top[name])) is not None},
        best_score=score(state.get("best_model_score")),
        worst_score=score(state.get("kth_value")),
        mid_epoch=bool(_MID_EPOCH.search(label)),
    )


def _mapping(node: object) -> Mapping[Any, object]:
    if isinstance(node, pickles.Call):  # a subclass of dict
        return node.items
    return node if isinstance(node, dict) else {}


def _text(node: object) -> str:
    return node if isinstance(node, str) and len(node) <= _LONGEST_TEXT else ""


def _slashed(node: object) -> str:
    """The job may have run on Windows."""
    return _text(node).replace("\\", "/")


def _count(node: object) -> int | None:
    return node if type(node) is int and 0 <= node < 1 << 63 else None


def _is_plain(node: object) -> bool:
    """Not text, which holds run names and paths that change with each launch."""
    return isinstance(node, int | float) and node == node
