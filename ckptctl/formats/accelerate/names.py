"""The files that `save_state` writes, and those that diffusers' hooks write for it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from ckptctl.formats.stepdirs import distributed, pretrained
from ckptctl.formats.stepdirs.engine import names as engine
from ckptctl.model import Role

FOLDER = "checkpoints"  # of a project, under automatic naming
AUTOMATIC = "checkpoint_"
MARKER = "random_states_0.pkl"  # there is no true marker: only custom states come after this
OPTIMIZER, SCHEDULER = "optimizer.bin", "scheduler.bin"
TAG = "pytorch_model"  # the directory in which DeepSpeed saves the first model

_TAG = re.compile(rf"{TAG}(_[0-9]{{1,3}})?")
_INDEX = r"(?:_(?P<index>[0-9]{1,3}))?"  # the second object of a kind is `_1`
_RNG = re.compile(r"random_states_(0|[1-9][0-9]{0,5})\.pkl")
_MODEL = re.compile(rf"(?:pytorch_model_fsdp|pytorch_model|model){_INDEX}\.(?:safetensors|bin)")
_NUMBERED = re.compile(rf"(optimizer|scheduler|sampler|dl_state_dict){_INDEX}\.bin")
_OTHER_STATE = re.compile(r"scaler\.pt|custom_checkpoint_(0|[1-9][0-9]{0,2})\.pkl")
_SHARDED = re.compile(r"(pytorch_model_fsdp|optimizer)_[0-9]{1,3}")  # FSDP's directories
# Only the names that diffusers' scripts use. A model in any other folder may be the user's export.
_COMPONENT = re.compile(
    r"(unet|transformer|controlnet|t2iadapter|text_encoder(_[23])?|vae|vqmodel|discriminator)"
    r"(_ema|_target)?"
)
_PRETRAINED = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model|adapter_model|pytorch_lora_weights)"
    r"(?:-[0-9]{5}-of-(?P<total>[0-9]{5}))?\.(?P<suffix>safetensors|bin)(?P<index>\.index\.json)?"
)
_PER_RANK = re.compile(r"(pytorch_model_fsdp|optimizer)(_[0-9]+)?_rank[0-9]+\.bin")


def role(name: str) -> Role | None:
    directory, _, leaf = name.rpartition("/")
    if _TAG.fullmatch(directory):
        return engine.role(leaf)
    if is_sharded(directory):
        kind: Role = "resume" if directory.startswith("optimizer") else "weights"
        return kind if distributed.writes(leaf) else None
    if directory and not _COMPONENT.fullmatch(directory):
        return None
    if model_index(name) is not None or of_hook(name):
        return "weights"
    if _RNG.fullmatch(name) or _NUMBERED.fullmatch(name) or _OTHER_STATE.fullmatch(name):
        return "resume"
    return "side" if pretrained.role(leaf) == "side" else None


def are_steps(numbers: Sequence[int]) -> bool:
    """Whether a job named its saves `checkpoint_N` itself: automatic numbers rise by 1, from 0."""
    stride = math.gcd(*numbers)
    return all(numbers) and (stride >= 50 if numbers[1:] else stride % 100 == 0)


def is_sharded(directory: str) -> bool:
    return bool(_SHARDED.fullmatch(directory))


def is_own_directory(name: str) -> bool:
    return is_sharded(name) or bool(_COMPONENT.fullmatch(name) or _TAG.fullmatch(name))


def tag_of(name: str) -> str | None:
    """The directory of a file that DeepSpeed wrote, with its slash."""
    directory, leaf = distributed.split(name)
    return directory if _TAG.fullmatch(directory[:-1]) and engine.role(leaf) else None


def tags(names: Iterable[str]) -> list[str]:
    return sorted({tag for name in names if (tag := tag_of(name))})


def model_index(name: str) -> int | None:
    """Which of the prepared models Accelerate itself wrote to this file."""
    match = _MODEL.fullmatch(name)
    written = match and name.startswith("model") == name.endswith(".safetensors")
    return int(match["index"] or 0) if match and written else None


def of_hook(name: str) -> re.Match[str] | None:
    """The parts of the name of weights that a model saved itself, from a hook."""
    directory, _, leaf = name.rpartition("/")
    known = _COMPONENT.fullmatch(directory) if directory else model_index(name) is None
    return _PRETRAINED.fullmatch(leaf) if known else None


def nth(first: str, index: int) -> str:
    return first.replace(".", f"_{index}.") if index else first


def predecessors(name: str) -> list[str]:
    """The files that the job wrote before this one, if it is not the first of its kind."""
    if (match := _NUMBERED.fullmatch(name)) and match[1] in ("optimizer", "scheduler"):
        return [nth(f"{match[1]}.bin", index) for index in range(int(match["index"] or 0))]
    match = _OTHER_STATE.fullmatch(name)
    count = int(match[1] or 0) if match else 0
    return [f"custom_checkpoint_{index}.pkl" for index in range(count)]


def rng(rank: int) -> str:
    return f"random_states_{rank}.pkl"


def is_rng(name: str) -> bool:
    return bool(_RNG.fullmatch(name))


def ranks(names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := _RNG.fullmatch(name)))


def unjudged(names: Iterable[str]) -> str | None:
    """The kind of training state in the save that ckptctl cannot tell whole from broken."""
    return "per-rank state" if any(map(_PER_RANK.fullmatch, names)) else None
