"""The files that the Trainer writes in a save."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from ckptctl.formats.stepdirs import distributed, pretrained
from ckptctl.model import Role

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
SHARD_SUFFIXES = (".safetensors", ".bin")
ARCHIVES = (FSDP_WEIGHTS, OPTIMIZER, FSDP_OPTIMIZER, SCHEDULER, SCALER, RNG)

_IN_TAG = re.compile(r"global_step[0-9]+(/.*)?")
_PER_RANK = re.compile(
    r"rank[0-9]+-of-[0-9]+-[^/]*|optimizer\.pt_[^/]*"
    r"|(pytorch_model_fsdp|optimizer)(_[0-9]+)?_rank[0-9]+\.bin"
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(ARCHIVES, "resume"),
    **dict.fromkeys((STATE, ARGUMENTS, INCOMPLETE), "side"),
    FSDP_WEIGHTS: "weights",
}


def role(name: str) -> Role | None:
    directory, _, leaf = name.partition("/")
    if directory in SHARDED and distributed.writes(leaf):
        return "weights" if directory == SHARDED_WEIGHTS else "resume"
    return (
        _ROLES.get(name)
        or pretrained.role(name)
        or ("resume" if RANK_RNG.fullmatch(name) else None)
    )


def own(names: Collection[str]) -> list[str]:
    # PEFT writes a model card.
    card = any(name in names for name in ("adapter_config.json", *pretrained.ADAPTERS))
    return [name for name in names if role(name) or (card and name == "README.md")]


def is_optimizer(name: str) -> bool:
    return name in (OPTIMIZER, FSDP_OPTIMIZER) or name.startswith(f"{SHARDED_OPTIMIZER}/")


def unjudged(names: Collection[str], tag_is_read: bool) -> str | None:
    """The kind of training state in the save that ckptctl cannot tell whole from broken."""
    if not tag_is_read and any(map(_IN_TAG.fullmatch, names)):
        return "DeepSpeed state of an unknown layout"
    return "per-rank state" if any(map(_PER_RANK.fullmatch, names)) else None


def named_adapters(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.partition("/")[2] in pretrained.ADAPTERS]


def weights(names: Collection[str]) -> list[str]:
    """The weight files and shard indexes that are there, the one that a resume reads first."""
    order = (*pretrained.SINGLE, *pretrained.ADAPTERS, *pretrained.INDEXES.values())
    return [name for name in order if name in names]


def rng_ranks(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := RANK_RNG.fullmatch(name)))


def has_rng(names: Collection[str]) -> bool:
    return RNG in names or any(map(RANK_RNG.fullmatch, names))
