"""Reading and moving `latest_checkpointed_iteration.txt`."""

from __future__ import annotations

from ckptctl.containers.reading import too_large
from ckptctl.formats.stepdirs.draft import Draft, Notes, Steps
from ckptctl.formats.verl.names import POINTER, PREFIX
from ckptctl.model import Checkpoint, Edit, Repair, Run

_LIMIT = 1_000_000


def read(draft: Draft, steps: Steps) -> None:
    file = draft.tree.list(draft.path).files.get(POINTER)
    if file is None:
        draft.pointer_fault = f"{POINTER} is missing, so verl would start from scratch"
        return
    if file.size > _LIMIT:
        draft.over_limit = draft.pointer_fault = f"{file.path} {too_large(file.size, _LIMIT)}"
        return
    raw = draft.pointer_file = draft.tree.storage.read(file.path, 0, _LIMIT) if file.size else b""
    try:
        step = int(raw.decode())  # as lenient as verl, and no more
    except ValueError:
        step = -1
    if not 0 <= step < 10**18:
        what = "does not hold a step" if raw.strip() else "is empty"
        draft.pointer_fault = f"{POINTER} {what}, so verl cannot resume"
        return
    draft.pointer = f"{draft.path}/{PREFIX}{step}"
    if (step, f"{PREFIX}{step}") not in steps:
        draft.pointer_fault = (
            f"{POINTER} names {PREFIX}{step}, which is not there, so verl would start from scratch"
        )


def step_of(pointer: str | None) -> int | None:
    return int(pointer.rpartition("_")[2]) if pointer else None


def repair(run: Run, target: Checkpoint) -> Repair:
    if run.series[0].pointer == target.saves[0].path:
        return Repair()
    assert isinstance(run.detail, Notes) and target.step is not None
    old = step_of(run.series[0].pointer)
    edit = Edit(
        f"{run.path}/{POINTER}",
        run.detail.pointer_file,
        str(target.step).encode(),
        f"pointer {'none' if old is None else old} -> {target.step}",
    )
    # Saves that were beyond the old pointer already are not this repair's to abandon.
    cut = tuple(
        checkpoint.saves[0]
        for checkpoint in run.checkpoints
        if (step := checkpoint.step or 0) > target.step
        and (old is None or step <= old)
        and checkpoint.saves[0].files
    )
    return Repair((edit,), cut)
