"""The files that Megatron writes."""

from __future__ import annotations

import re

from ckptctl.formats.stepdirs import dist_checkpointing, pretrained, rank_directories
from ckptctl.model import Role

TRACKER, STATE_POINTER = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
PREFIX, RELEASE = "iter_", dist_checkpointing.RELEASE
TRAIN_STATE, RUN_CONFIG = "train_state.pt", "run_config.yaml"
# Written after the save proper, and only by some versions and settings.
LATER_FILES = (dist_checkpointing.INTEGRITY, RUN_CONFIG, TRAIN_STATE)
MODEL, OPTIMIZER = "model_optim_rng.pt", "distrib_optim.pt"
EARLY_MODEL = "model_rng.pt"  # of the first versions that had a distributed optimizer
# One for each data-parallel rank.
PER_REPLICA = re.compile(r"(layer_wise_optimizer_|train_dataloader_dprank)([0-9]{1,5})\.pt")
_TOKENIZER = "tokenizer"
_LEGACY = (f"/{MODEL}", f"/{EARLY_MODEL}", f"/{OPTIMIZER}")


def directory(step: int) -> str:
    return f"{PREFIX}{step:07d}"


def is_own_directory(name: str) -> bool:
    return name == _TOKENIZER or rank_directories.place(name) is not None


def role(name: str) -> Role | None:
    head, _, leaf = name.partition("/")
    if name in LATER_FILES:
        return "side"
    if not leaf:
        if PER_REPLICA.fullmatch(name):
            return "resume"
        # The weights do not load without `common.pt` and `metadata.json`.
        return "mixed" if dist_checkpointing.writes(name) else None
    if head == _TOKENIZER:
        return "side" if pretrained.role(leaf) == "side" else None
    if rank_directories.place(head) is None:
        return None
    if leaf in (MODEL, EARLY_MODEL):
        return "mixed"
    return "resume" if leaf == OPTIMIZER or PER_REPLICA.fullmatch(leaf) else None


def is_legacy(name: str) -> bool:
    return name.endswith(_LEGACY) and role(name) is not None
