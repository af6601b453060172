"""What Orbax calls its files, and what the names that users give their items say."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from ckptctl.containers.ocdbt import MANIFEST
from ckptctl.model import Role
from ckptctl.storage import Listing

MARKER = "_CHECKPOINT_METADATA"
COMMIT = "commit_success.txt"
TREE = "_METADATA"
SHARDING = "_sharding"
STRINGS = "_strings.json"
AGGREGATE = "checkpoint"  # MessagePack: until mid-2024 it held the tree and its small values
METRICS = "metrics/metrics"
TEMPORARY = re.compile(r"\.orbax-checkpoint-tmp(?:-[0-9]+)?(?=/|$)")
AT_TOP = (MARKER, COMMIT, "orbax.checkpoint")

# From the top of a tree.
OCDBT = re.compile(r"(?:ocdbt\.[\w.]+/)*(?:manifest\.ocdbt|d/[0-9a-f]{32})")
TREE_JSON = re.compile(
    r"(?:_CHECKPOINT)?_METADATA|_sharding|_strings\.json|array_metadatas/process_[0-9]+"
)
TREE_DIRECTORY = re.compile(r"array_metadatas|d|(?:ocdbt\.[\w.]+/)*ocdbt\.[\w.]+(?:/d)?")
IN_ARRAY = re.compile(r"\.zarray|zarr\.json|(?:c|[0-9]+)(?:[./][0-9]+)*")

_MODEL = re.compile(r"(model_)?(params|parameters|weights|variables)|model(_state)?")
_MORE_WEIGHTS = re.compile(r"(.*_)?(params|weights|ema|batch_stats)")
_OPTIMIZER_STATE = re.compile(r"(.*_)?opt_?states?")  # Optax's, which holds no model
_OPTIMIZER = re.compile(r"(opt|optim|optimi[sz]er)(_?state)?")
_TRAIN_STATE = re.compile(r"train(ing)?_state")
_RANDOM = re.compile(r"(.*_)?(p?rngs?|random)(_(keys?|state))?")
_POSITION = re.compile(r"(.*_)?(data(set|loader)?|loader|iter(ator)?)(_state)?")


class Use(NamedTuple):
    role: Role
    model: bool = False  # a fault in it harms the weights
    optimizer: bool = False


def uses(trees: Collection[str], others: Collection[str]) -> dict[str, Use]:
    """What each item is for. One is `resume` only if the weights are plainly in another."""
    named_model = any(map(is_model, trees))

    def of_tree(name: str) -> Use:
        if _MODEL.fullmatch(name) or _MORE_WEIGHTS.fullmatch(name):
            return Use("weights", model=True)
        # An NNX optimizer can hold its model, and a train state can hold anything.
        if is_optimizer_state(name) or (named_model and _OPTIMIZER.fullmatch(name)):
            return Use("resume", optimizer=True)
        if named_model and _TRAIN_STATE.fullmatch(name):
            return Use("mixed", optimizer=True)
        return Use("resume") if _RANDOM.fullmatch(name) else Use("mixed", model=True)

    def of_other(name: str) -> Use:
        if not trees and name != "metrics":
            return Use("mixed", model=True)
        return Use("resume" if _RANDOM.fullmatch(name) or _POSITION.fullmatch(name) else "side")

    found = {name: of_tree(name.lower()) for name in trees}
    if not any(use.model for use in found.values()):
        found = dict.fromkeys(trees, Use("mixed", model=True))
    return found | {name: of_other(name.lower()) for name in others}


def is_tree(listing: Listing) -> bool:
    """Whether a directory holds the arrays of one tree, or what is left of them."""
    signs = (TREE, MANIFEST, SHARDING)
    return any(name in listing.files for name in signs) or "ocdbt.process_0" in listing.dirs


def inside(directory: str) -> str:
    """What goes before a name in this directory of a save, which may be the top."""
    return f"{directory}/" if directory else ""


def is_note(name: str) -> bool:
    """Whether the arrays can be loaded without this file."""
    return name.rpartition("/")[2] in (*AT_TOP, SHARDING)


def is_model(item: str) -> bool:
    return bool(_MODEL.fullmatch(item.lower()))


def is_optimizer_state(item: str) -> bool:
    return bool(_OPTIMIZER_STATE.fullmatch(item.lower())) and "and" not in item.split("_")
