"""What a save records about its job: `trainer_state.json` and `training_args.bin`."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ckptctl.containers import opcodes, zips
from ckptctl.containers.reading import Damage, Reader, json_object, read_whole
from ckptctl.errors import in_memory
from ckptctl.model import File
from ckptctl.storage import Archived, Storage

_ARGUMENTS_LIMIT = 4 << 20
_SETTINGS: dict[str, type] = {
    **dict.fromkeys(("save_only_model", "fp16", "num_processes", "save_total_limit"), int),
    **dict.fromkeys(("output_dir", "resume_from_checkpoint", "save_strategy"), str),
}

Settings = dict[str, object]


class State(NamedTuple):
    step: int
    best: str | None  # the name alone: the recorded path is that of the time of saving
    history: object
    best_directory: str | None = None  # the name of the one that `best` was saved in, if it was
    ended: bool | None = None  # whether the job had no more steps to do
    save_steps: int | None = None
    epoch_steps: int | None = None
    best_metric: float | None = None

    def metrics(self) -> dict[int, dict[str, float]]:
        by_step: dict[int, dict[str, float]] = {}
        for entry in self.history if isinstance(self.history, list) else ():
            if isinstance(entry, dict) and isinstance(step := entry.get("step"), int):
                by_step.setdefault(step, {}).update(
                    (key, float(value))
                    for key, value in entry.items()
                    if key != "step" and _is_number(value)
                )
        return by_step


class Arguments(NamedTuple):
    """None where the save does not say."""

    model_only: bool | None = None
    fp16: bool | None = None
    world: int | None = None


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) < 1 << 63


def parse_state(raw: bytes) -> State:
    state = json_object(raw)
    step, best = state.get("global_step"), state.get("best_model_checkpoint")
    if not isinstance(step, int) or not 0 <= step < 1 << 63:
        raise Damage("is corrupt: it has no global_step")
    name = directory = None
    if isinstance(best, str):
        directory, name = [".", *re.split(r"[/\\]+", best[-300:].rstrip("/\\"))][-2:]
    elif isinstance(best_step := state.get("best_global_step"), int):
        name = f"checkpoint-{best_step}"
    last = state.get("max_steps")
    ended = step == last if isinstance(last, int) and last >= step else None
    every, epochs = state.get("save_steps"), state.get("epoch")
    save_steps = every if type(every) is int and every > 0 else None
    epoch_steps = (
        round(step / epochs) if isinstance(epochs, int | float) and 1 <= epochs <= step else None
    )
    score = state["best_metric"] if _is_number(state.get("best_metric")) else None
    history = state.get("log_history")
    return State(step, name, history, directory, ended, save_steps, epoch_steps, score)


def read_state(storage: Storage, file: File | None) -> State | None:
    """None for damage too, which the `index` check reports."""
    if file is None:
        return None
    try:
        with in_memory(file.path):
            return parse_state(read_whole(storage, file))
    except Damage:
        return None


def read_settings(storage: Storage, file: File | None) -> Settings:
    """A resume does not read this file, so its absence or damage only means knowing less."""
    if file is None or file.size > _ARGUMENTS_LIMIT:
        return {}
    reader = Reader(storage, file.path, file.size, ahead=file.size)
    found: Settings = {}
    try:
        reader.read(0, file.size)
        members = zips.members(reader, 0, file.size)
        pickled = [m for m in members if m.name.endswith(b"/data.pkl")]
        if not pickled or pickled[0].size > _ARGUMENTS_LIMIT:
            return {}
        key: object = None
        for value in opcodes.values(b"".join(zips.content(reader, pickled[0]))):
            if key == "save_strategy" and value is opcodes.OTHER:
                continue  # an enumeration's class comes before its value
            if isinstance(key, str) and isinstance(value, _SETTINGS.get(key, ())):
                found.setdefault(key, value)
            key = value
    except (Damage, Archived):
        return {}
    return found


def read_arguments(storage: Storage, file: File | None) -> Arguments:
    found = read_settings(storage, file)
    model_only, fp16, world = (found.get(k) for k in ("save_only_model", "fp16", "num_processes"))
    return Arguments(
        None if model_only is None else bool(model_only),
        None if fp16 is None else bool(fp16),
        world if isinstance(world, int) and 0 < world <= 1_000_000 else None,
    )
