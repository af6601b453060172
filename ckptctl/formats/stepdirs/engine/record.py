"""What the engine's files record about the job that wrote them."""

from __future__ import annotations

from typing import NamedTuple

from ckptctl.containers import torch_files
from ckptctl.containers.pickles import Call
from ckptctl.errors import in_memory
from ckptctl.model import File
from ckptctl.storage import Storage


class Record(NamedTuple):
    """None where it does not say. A job's `client_state` can replace any key."""

    step: int | None = None
    replicas: int | None = None  # data-parallel ranks
    slices: int | None = None  # model-parallel ranks, times pipeline stages
    sharded: bool = False  # each rank saves its part of the optimizer in a file of its own
    optimizer: bool = False  # such state is in this file
    scheduler: bool | None = None  # and so is the scheduler's
    bf16: bool | None = None
    gathers: bool | None = None  # under ZeRO-3, an export gathers the weights
    universal: bool = False  # the job resumes from `latest_universal`
    pipeline: bool = False
    layers: frozenset[int] = frozenset()  # those of this pipeline stage that are trained
    experts: tuple[int, ...] = ()  # how many each layer of experts has


def read(storage: Storage, file: File) -> Record:
    """Raises as `torch_files.read` does."""
    with in_memory(file.path):
        return parse(torch_files.read(storage, file).value)


def updates(storage: Storage, shard: File) -> float | None:
    """How many steps a rank's part of the optimizer had taken, if it counts them as Adam does."""
    with in_memory(shard.path):
        content = torch_files.read(storage, shard)
        outer = _table(_table(content.value).get("optimizer_state_dict"))
        inner = _table(outer.get("base_optimizer_state", outer.get("optimizer_state_dict")))
        count = content.scalar(_table(_table(inner.get("state")).get(0)).get("step"))
    return count if count is not None and 0 < count < 10**18 else None


def parse(value: object) -> Record:
    state = _table(value)
    if "dp_world_size" not in state:
        return Record()
    config = _table(state.get("ds_config"))
    zero, shapes = _table(config.get("zero_optimization")), state.get("param_shapes")
    optimizer, experts = state.get("optimizer") is not None, state.get("num_experts")
    pipeline = state.get("module", True) is None
    sharded = not optimizer and bool(shapes is not None or _count(zero.get("stage")))
    gathers = [
        zero.get(f"stage3_gather_{bits}_weights_on_model_save") for bits in ("16bit", "fp16")
    ]
    bf16 = _table(config.get("bf16", config.get("bfloat16"))).get("enabled")
    return Record(
        _count(state.get("global_steps")),
        # Under MiCS only one group of ranks saves.
        None if _count(zero.get("mics_shard_size")) else _count(state["dp_world_size"]) or None,
        _count(state.get("mp_world_size")) or None,
        sharded,
        optimizer,
        state["lr_scheduler"] is not None if "lr_scheduler" in state else None,
        bf16 is True if config else None,
        any(flag is True for flag in gathers) if config else None,
        _table(config.get("checkpoint")).get("load_universal") is True,
        pipeline,
        _layers(shapes) if pipeline else frozenset(),
        tuple(_count(n) or 0 for n in experts) if isinstance(experts, list) else (),
    )


def _table(node: object) -> dict[object, object]:
    if isinstance(node, Call):
        return node.items
    return node if isinstance(node, dict) else {}


def _count(node: object) -> int | None:
    return node if type(node) is int and 0 <= node < 10**18 else None


def _layers(shapes: object) -> frozenset[int]:
    """A pipeline names each parameter after the number of its layer: `12.weight`."""
    groups = {id(group): group for group in (shapes if isinstance(shapes, list) else [shapes])}
    names = (name for group in groups.values() for name in _table(group))
    heads = (name[:6].partition(".")[0] for name in names if isinstance(name, str))
    return frozenset(int(head) for head in heads if head.isdecimal() and len(head) < 6)
