"""The files that the Trainer writes in a save."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckptctl.formats.dcp import layout as dcp
from ckptctl.formats.stepdirs import pretrained

STATE = "trainer_state.json"
ARGUMENTS = "training_args.bin"
INCOMPLETE = "checkpoint-is-incomplete.txt"
OPTIMIZER, SCHEDULER, SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"
RNG = "rng_state.pth"
RANK_RNG = re.compile(r"rng_state_(0|[1-9][0-9]{0,5})\.pth")
# Under FSDP: single files, or directories that are distributed checkpoints.
FSDP_WEIGHTS, FSDP_OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
SHARDED_WEIGHTS, SHARDED_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
SHARDED = (SHARDED_WEIGHTS, SHARDED_OPTIMIZER)
ARCHIVES = (FSDP_WEIGHTS, OPTIMIZER, FSDP_OPTIMIZER, SCHEDULER, SCALER, RNG)

_UNJUDGED = {
    "DeepSpeed": re.compile(r"global_step[0-9]+/.*"),
    "per-rank": re.compile(
        r"rank[0-9]+-of-[0-9]+-[^/]*|optimizer\.pt_[^/]*"
        r"|(pytorch_model_fsdp|optimizer)(_[0-9]+)?_rank[0-9]+\.bin"
    ),
}


def own(names: Collection[str]) -> list[str]:
    if "random_states_0.pkl" in names and STATE not in names:
        return []  # Accelerate's own `save_state`, which shares some names
    fixed = {STATE, ARGUMENTS, INCOMPLETE, *ARCHIVES}
    if any(name in names for name in ("adapter_config.json", *pretrained.ADAPTERS)):
        fixed.add("README.md")  # PEFT writes a model card
    return [
        name
        for name in names
        if name in fixed
        or pretrained.writes(name)
        or RANK_RNG.fullmatch(name)
        or (name.partition("/")[0] in SHARDED and dcp.writes(name.partition("/")[2]))
    ]


def unjudged(names: Collection[str]) -> str | None:
    """The kind of training state in the save that ckptctl cannot tell whole from broken."""
    for kind, pattern in _UNJUDGED.items():
        if any(map(pattern.fullmatch, names)):
            return kind
    return None


def has_named_adapters(names: Iterable[str]) -> bool:
    return any(name.partition("/")[2] in pretrained.ADAPTERS for name in names)


def weights(names: Collection[str]) -> list[str]:
    """The weight files and shard indexes that are there, the one that a resume reads first."""
    order = (*pretrained.SINGLE, *pretrained.ADAPTERS, *pretrained.INDEXES.values())
    return [name for name in order if name in names]


def rng_ranks(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := RANK_RNG.fullmatch(name)))
