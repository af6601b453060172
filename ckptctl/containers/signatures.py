"""Whether a file's first bytes are those of a container that trainers save in."""

from __future__ import annotations

import re

HEAD_BYTES = 512

_SIGNATURES = re.compile(
    rb"""
    PK\x03\x04 .{26} [^\0]*? (data\.pkl | \.npy | metadata\.json | \.pth)  # torch, NumPy, Keras
    | PK\x03\x04 .{22} \x04\0 .. data  # Stable-Baselines
    | \x80 [\x02-\x05]  # a pickle
    | \x89 HDF \r\n
    | .{4} \0{4} \{ \s* "  # safetensors
    | GGUF
    | version\ https://git-lfs  # stands for a file that was not fetched
    """,
    re.VERBOSE | re.DOTALL,
)


def may_hold_tensors(head: bytes) -> bool:
    return bool(_SIGNATURES.match(head))
