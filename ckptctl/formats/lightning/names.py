"""What Lightning's names say. `filename=` can be anything, so they seldom say much."""

from __future__ import annotations

import re

SUFFIX = ".ckpt"
EMA = f"-EMA{SUFFIX}"  # NeMo's second file of a save

_DEFAULT = re.compile(r"epoch=[0-9]+(-step=[0-9]+)?(-v[0-9]+)?\.ckpt")
_HPC = re.compile(r"hpc_ckpt_([0-9]{1,18})\.ckpt")
_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_COPY = re.compile(r"last-repair-[0-9]+(-v[0-9]+)?\.ckpt")
_COUNTER = re.compile(r"(epoch|step)=[0-9]")
_STEP = re.compile(r"(?<![a-z])step=([0-9]{1,18})(?![0-9])")
_VERSION = re.compile(r"-v([0-9]{1,9})\.ckpt$")
_ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final)(?![a-z])", re.IGNORECASE)
# A metric such as `val/loss` in the template makes `epoch=3-val/loss=0.5.ckpt`.
_BEFORE_SLASH = re.compile(r".*=-?[0-9][^=]*[-_][A-Za-z_]+")
_AFTER_SLASH = re.compile(r"(?!epoch=|step=)[\w.@]+=-?([0-9]|nan|inf)")


def is_last(name: str) -> bool:
    """`ckpt_path="last"` takes the newest of these, even `last_backup.ckpt`."""
    return name.startswith("last") and name.endswith(SUFFIX) and "/" not in name


def is_default_last(name: str) -> bool:
    return bool(_LAST.fullmatch(name))


def is_default(name: str) -> bool:
    return bool(_DEFAULT.fullmatch(name) or _HPC.fullmatch(name))


def is_typical(name: str) -> bool:
    return is_last(name) or is_default(name) or bool(_COUNTER.search(name))


def hpc_number(name: str) -> int | None:
    return int(match[1]) if (match := _HPC.fullmatch(name)) else None


def copy_name(step: int | None, attempt: int) -> str:
    """A name that `ckpt_path="last"` finds, and that Lightning never writes or removes."""
    return f"last-repair-{step or 0}{f'-v{attempt}' if attempt else ''}{SUFFIX}"


def is_copy(name: str) -> bool:
    return bool(_COPY.fullmatch(name))


def step(name: str) -> int | None:
    return int(match[1]) if (match := _STEP.search(name)) else None


def is_past_first_epoch(name: str) -> bool:
    return bool(re.search(r"epoch[=_-]?0*[1-9]", name))


def version(name: str) -> int:
    """Lightning adds `-vK` to a name that is taken."""
    return int(match[1]) if (match := _VERSION.search(name)) else 0


def has_number(name: str) -> bool:
    return any(letter.isdecimal() for letter in _VERSION.sub("", name))


def is_alias(name: str) -> bool:
    return bool(_ALIAS.search(name)) and not has_number(name)


def shape(name: str) -> str:
    """Equal for the names that one template gives."""
    return re.sub(r"[0-9]+", "0", _VERSION.sub(SUFFIX, name))


def unfinished_marker(name: str) -> str:
    """NeMo keeps this file while it writes or removes the save."""
    return f"{name.removesuffix(SUFFIX).removesuffix('-EMA')}-unfinished"


def ends_at_slash(directory: str) -> bool:
    return bool(_COUNTER.search(directory) and _BEFORE_SLASH.fullmatch(directory))


def follows_slash(name: str) -> bool:
    return bool(_AFTER_SLASH.match(name))
