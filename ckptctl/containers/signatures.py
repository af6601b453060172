"""The suffixes and the first bytes of the containers that trainers save in."""

from __future__ import annotations

import re

HEAD_BYTES = 512

# Little but a save ends in one of these.
SURE_SUFFIXES = (
    *(".ckpt", ".pt", ".pth", ".safetensors", ".distcp", ".keras", ".h5", ".hdf5", ".msgpack"),
    *(".gguf", ".nemo", ".pdparams", ".onnx", ".joblib", ".solverstate"),
)
# Saves end in these too, and so do other things.
SAVE_SUFFIXES = (*SURE_SUFFIXES, ".bin", ".pkl", ".tar")

_SIGNATURES = re.compile(
    rb"""
    PK\x03\x04 .{26} [^\0]*? (data\.pkl | \.npy | metadata\.json)  # torch, NumPy, Keras
    | PK\x03\x04 .{26} [^\0]*? \.(pt | ckpt | safetensors)  # a save that was zipped
    | PK\x03\x04 .{22} \x04\0 .. data  # Stable-Baselines
    | \x80 [\x02-\x05]  # a pickle
    | \x89 HDF \r\n
    | .{4} \0{4} \{ \s* "  # safetensors
    | GGUF
    | \x93 NUMPY
    | \{ \s* "learner" | \{ L \0{7} \x07 learner  # XGBoost
    | tree \r?\n version=  # LightGBM
    | global_step \d+ \s* \Z  # DeepSpeed's pointer, which stands for a save
    | version\ https://git-lfs  # stands for a file that was not fetched
    """,
    re.VERBOSE | re.DOTALL,
)

_CONTROL = re.compile(rb"[\0-\x06\x0e-\x1a\x1c-\x1f]")  # logs have bells, backspaces and colours


def is_text(head: bytes) -> bool:
    return not _CONTROL.search(head) and "\ufffd" not in head.decode(errors="replace")[:-1]


def is_program(head: bytes) -> bool:
    return head.startswith(b"\x7fELF")


def may_hold_tensors(head: bytes) -> bool:
    return bool(_SIGNATURES.match(head))
