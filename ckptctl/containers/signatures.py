"""The suffixes and the first bytes of the containers that trainers save in."""

from __future__ import annotations

import re

HEAD_BYTES = 512

# Little but a save ends in one of these.
SURE_SUFFIXES = (
    *(".ckpt", ".pt", ".pth", ".safetensors", ".distcp", ".keras", ".h5", ".hdf5", ".msgpack"),
    *(".gguf", ".nemo", ".pdparams", ".onnx", ".joblib", ".params", ".solverstate"),
)
# Saves end in these too, and so do other things.
SAVE_SUFFIXES = (*SURE_SUFFIXES, ".bin", ".pkl", ".tar")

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
