"""The files that verl writes in a save."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckptctl.formats.stepdirs import dist_checkpointing, distributed, pretrained, rank_directories
from ckptctl.model import Role

POINTER = "latest_checkpointed_iteration.txt"
PREFIX = "global_step_"
# A fixed list, so that a copy such as `actor_backup` is the user's. The supervised trainer has
# no roles: it writes the same files at the top of the save, which is the role "".
ROLES = ("actor", "critic", "ref", "reward", "reward_model")
KINDS = ("model", "optim", "extra_state")
MARKER, SUPERVISED_MARKER = "data.pt", "data_0.pt"
CONFIG = "fsdp_config.json"
QUEUE = "transfer_queue"
DATA = re.compile(r"data(?:_(0|[1-9][0-9]{0,5}))?\.pt")
SHARD = re.compile(
    r"(model|optim|extra_state)_world_size_([1-9][0-9]{0,5})_rank_(0|[1-9][0-9]{0,5})\.pt"
)
EXPORTS = ("huggingface", "lora_adapter")
# The Megatron backend's, inside a role.
MANIFEST = "ckpt_contents.json"
PARTS = ("model/dist_ckpt/", "optimizer/dist_ckpt/", "extra/dist_ckpt/")
EXPORT = "model/huggingface/"
SPLIT = (*PARTS, EXPORT)  # the directories of the newest layout
SINGLE = "dist_ckpt/"
BY_RANK = re.compile(
    rf"model/{rank_directories.PATTERN}/model\.pt|optimizer_scheduler\.pt"
    r"|(optim/(distrib_)?optim|rng_states/rng_states)(_[0-9]+|(_[ptcd]p[0-9]+){2,4})?\.pt"
)
_PART_ROLES: dict[str, Role] = dict(zip(PARTS, ("weights", "resume", "resume"), strict=True))
_PRETRAINED = (EXPORT, "hf_config_and_tokenizer/")
_MEGATRON_DIRECTORY = re.compile(
    r"(model|optimizer|extra)(/dist_ckpt)?|dist_ckpt|model/huggingface|hf_config_and_tokenizer"
    rf"|model/{rank_directories.PATTERN}|optim|rng_states"
)
# The torchtitan engine's, in place of the actor.
TITAN = re.compile(r"step-[0-9]{1,18}")
_BACKEND = re.compile(
    r"dist_ckpt|ckpt_contents\.json|transformer_config\.json|mp_rank_[0-9_]+|step-[0-9]+"
)

# role -> world size -> kind -> ranks
Grid = dict[str, dict[int, dict[str, set[int]]]]


def split(name: str) -> tuple[str, str]:
    """The role, and the name inside it."""
    head, _, rest = name.partition("/")
    return (head, rest) if head in ROLES else ("", name)


def join(role: str, name: str) -> str:
    return f"{role}/{name}" if role else name


def is_own_directory(name: str) -> bool:
    fsdp = name in ROLES or split(name)[1] in EXPORTS or name.partition("/")[0] == QUEUE
    return fsdp or is_backend_directory(name)


def is_backend_directory(name: str) -> bool:
    return bool(_MEGATRON_DIRECTORY.fullmatch(split(name)[1]) or TITAN.fullmatch(name))


def is_data(name: str) -> bool:
    """What the driver saves beside the roles, and rotation leaves behind."""
    return bool(DATA.fullmatch(name)) or name.startswith(f"{QUEUE}/")


def role(name: str) -> Role | None:
    """A file's role in ckptctl's sense. Elsewhere here a role is verl's: actor, critic."""
    return fsdp_role(name) or megatron_role(name) or ("mixed" if is_titan(name) else None)


def is_titan(name: str) -> bool:
    directory, _, leaf = name.partition("/")
    return bool(TITAN.fullmatch(directory)) and distributed.writes(leaf)


def megatron_role(name: str) -> Role | None:
    inner = split(name)[1]
    directory, leaf = distributed.split(inner)
    if directory in (*PARTS, SINGLE):
        return _PART_ROLES.get(directory, "mixed") if dist_checkpointing.writes(leaf) else None
    if directory in _PRETRAINED:
        return pretrained.role(leaf)
    if BY_RANK.fullmatch(inner):
        return "weights" if inner.startswith("model/") else "resume"
    return "side" if inner in (MANIFEST, f"{MANIFEST}.tmp", "transformer_config.json") else None


def megatron_roles(names: Iterable[str]) -> set[str]:
    """The roles with files that show this backend. A model in `model/huggingface/` does not."""
    return {split(n)[0] for n in names if megatron_role(n) and "huggingface/" not in n}


def fsdp_role(name: str) -> Role | None:
    """Also of what every backend writes."""
    inner = split(name)[1]
    directory, _, leaf = inner.partition("/")
    if leaf and directory in EXPORTS:
        return pretrained.role(leaf)
    if match := SHARD.fullmatch(inner):
        return "weights" if match[1] == "model" else "resume"
    if is_data(name):
        return "resume"
    return "side" if inner in (CONFIG, "lora_train_meta.json") else None


def unjudged_roles(names: Iterable[str]) -> set[str]:
    """The roles that a backend other than FSDP has saved."""
    roles = set()
    for name in names:
        role, inner = split(name)
        if inner.endswith(".distcp") or any(map(_BACKEND.fullmatch, inner.split("/")[:2])):
            roles.add(role)
    return roles


def grid(names: Iterable[str]) -> Grid:
    found: Grid = {}
    for name in names:
        role, inner = split(name)
        if match := SHARD.fullmatch(inner):
            kinds = found.setdefault(role, {}).setdefault(int(match[2]), {})
            kinds.setdefault(match[1], set()).add(int(match[3]))
    return found


def shard(role: str, kind: str, world: int, rank: int) -> str:
    return join(role, f"{kind}_world_size_{world}_rank_{rank}.pt")
