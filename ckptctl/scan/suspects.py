"""What a name says of whether a file may be a save, or a directory may hold one."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Literal

LARGE = 1 << 20  # a file of no known kind may be a save from this size up


def _words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SAVE_SUFFIXES = _words("ckpt pt pth safetensors keras h5 hdf5 distcp msgpack gguf nemo pdparams")
_SAVE_NAMES = _words("saved_model.pb saved_model.pbtxt")
_HARMLESS_SUFFIXES = _words(
    """
    log out err txt md rst pdf html htm css tex pid lock wandb prof nsys-rep
    json jsonl yaml yml toml ini cfg conf gin jsonnet xml env pbtxt properties
    py pyc pyi ipynb sh bash sbatch slurm c cc cpp cu h hpp rs go js so diff patch
    png jpg jpeg gif svg webp bmp tif tiff mp4 webm avi wav mp3 flac ogg
    csv tsv parquet arrow tfrecord tfrecords vocab tiktoken spm
    """
)
_HARMLESS_NAMES = re.compile(
    r"""
    .*tfevents.* | .*\.(log|out|err)[.-][\w.-]* | .*\.[oe]\d+ | .*\.(jsonl?|txt|csv|tsv)\.(gz|zst)
    | std(out|err) | log | notes? | readme | license | makefile | dockerfile
    | \.ds_store | \.git.*
    | (.*[._-])?(tokeni[sz]er|spiece|sentencepiece|spm|bpe|vocab)([._-].*)?\.model(\.v\d+)?
    | (training_)?(args|config|cfg|hparams|opts?|tokenizer|vocab)\.(bin|pkl|pickle)
    # What TensorFlow has yet to rename into a save:
    | .*\.(tempstate\d+|tmp[0-9a-f]{32})
    | (.*\.)?part-\d{5}(-of-\d{5})?\.(index|data-\d{5}-of-\d{5})
    """,
    re.VERBOSE,
)
_SAVE_WORDS = r"checkpoint|ckpt|weights|model|epoch|(?<![a-z])(step|iter)s?(?![a-z])"
_SAVE_WORD = re.compile(rf"{_SAVE_WORDS}|\.data-\d{{5}}-of-")
_PLACE_WORD = re.compile(rf"{_SAVE_WORDS}|save|output|(rank|worker|task)[-_]?\d")
_OTHER_PLACE = re.compile(
    r"(.*[._-])?(data|datasets?|corpus|notes?|docs?|images|plots|figures|samples|cache|code|src"
    r"|configs?|tokenizers?|tensorboard|tb|events)([._-]?\d*)"
)

_ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final|current)(?![a-z])")

_TRACKERS = _words("wandb mlruns mlartifacts .neptune .aim .cometml-runs swanlog dvclive .hydra")
_SOFTWARE = _words("site-packages dist-packages node_modules __pycache__ .venv .ipynb_checkpoints")

# Whose directory a file is in. Trackers keep large files of their own, and now and then a save.
# The files of an Orbax save have no telling names or bytes.
Owner = Literal["user", "tracker", "software", "save"]
_MARKS_A_SAVE = "_CHECKPOINT_METADATA"


def owner_within(owner: Owner, files: Container[str]) -> Owner:
    return "save" if owner != "software" and _MARKS_A_SAVE in files else owner


def owner_below(owner: Owner, name: str) -> Owner:
    if owner == "software" or name in _SOFTWARE:
        return "software"
    return "tracker" if name in _TRACKERS else owner


def is_alias(name: str) -> bool:
    """Whether a link is named like one that gives a save a second name."""
    return bool(_ALIAS.search(name.lower()))


def is_dataset(name: str) -> bool:
    return holds_saves(name) is False and "data" in name.lower()


def is_save(name: str, owner: Owner = "user") -> bool | None:
    """None where only the file's size and first bytes can tell."""
    lower = name.lower()
    suffixes = lower.split(".")[1:]
    if owner == "software" or lower.startswith("._"):
        return False
    if owner == "save" or name in _SAVE_NAMES or (suffixes and suffixes[-1] in _SAVE_SUFFIXES):
        return True
    if (suffixes and suffixes[-1] in _HARMLESS_SUFFIXES) or _HARMLESS_NAMES.fullmatch(lower):
        return False
    if not _SAVE_SUFFIXES.isdisjoint(suffixes):
        return True
    return False if owner == "tracker" else bool(_SAVE_WORD.search(lower)) or None


def holds_saves(name: str, owner: Owner = "user") -> bool | None:
    """For a file or a directory that cannot be looked at. None where the name does not say."""
    lower = name.lower()
    by_name = is_save(name, owner)
    if by_name is False or owner_below(owner, name) in ("tracker", "software"):
        return bool(by_name)
    if by_name or _PLACE_WORD.search(lower):
        return True
    return False if _OTHER_PLACE.fullmatch(lower) else None
