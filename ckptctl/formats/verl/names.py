"""The files that verl writes in a save."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckptctl.formats.stepdirs import pretrained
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
    return name in ROLES or split(name)[1] in EXPORTS or name.partition("/")[0] == QUEUE


def is_data(name: str) -> bool:
    """What the driver saves beside the roles, and rotation leaves behind."""
    return bool(DATA.fullmatch(name)) or name.startswith(f"{QUEUE}/")


def role(name: str) -> Role | None:
    """A file's role in ckptctl's sense. Elsewhere here a role is verl's: actor, critic."""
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
