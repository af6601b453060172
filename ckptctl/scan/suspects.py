"""Whether a file may be a save, or a path that cannot be looked at may hold one."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Literal

from ckptctl.containers import signatures
from ckptctl.formats import known

_LARGE = 1 << 20  # a binary file of no known kind may be a save from this size up
_TRACKED_VALUE = 256  # trackers keep each parameter in a file of its own, smaller than this


def _words(words: str) -> frozenset[str]:
    return frozenset(words.split())


_SAVE_NAMES = _words("saved_model.pb saved_model.pbtxt")
# A trainer writes these only when it saves. Other programs use the names that are taken out.
TRACES = frozenset(
    name for t in known.TRAINERS if not t.anywhere for name in (*t.pointers, *t.signs)
) - _words("metadata.json latest zero_to_fp32.py actor")
_NEVER = re.compile(
    r"""
    .*\.( md|rst|pdf|html?|css|tex|pid|lock|wandb|prof|nsys-rep|xplane\.pb
        | jsonl|ya?ml|toml|ini|cfg|conf|gin|jsonnet|xml|env|pbtxt|properties
        | py[ci]?|ipynb|sh|bash|sbatch|slurm|cc?|cpp|cu|h|hpp|rs|go|js|so|diff|patch
        | png|jpe?g|gif|svg|webp|bmp|tiff?|mp4|webm|avi|wav|mp3|flac|ogg
        | [ct]sv|parquet|arrow|tfrecords?(-\d+-of-\d+)?|vocab|tiktoken|spm|sw[op] )
    | .*tfevents.* | .*\.(jsonl?|txt|csv|tsv)\.(gz|zst) | mlflow\.db | \.ds_store | \.git.* | \._.*
    | (training_)?(args|config|cfg|hparams|tokenizer|vocab)\.(bin|pkl|pickle)
    # What TensorFlow has yet to rename into a save:
    | .*\.(tempstate\d+|tmp[0-9a-f]{32})
    | (.*\.)?part-\d{5}(-of-\d{5})?\.(index|data-\d{5}-of-\d{5})
    """,
    re.VERBOSE,
)
# Logs, notes and tokenizers, unless the name also has a save's word and the bytes agree.
_SELDOM = re.compile(
    r"""
    .*\.(txt|json) | .*\.(log|out|err)([.-][\w.-]*)? | .*\.[oe]\d+ | (.*\.)?std(out|err)
    | log | notes? | readme | license | makefile | dockerfile
    | (.*[._-])?(tokeni[sz]er|spiece|sentencepiece|spm|bpe|vocab)([._-].*)?\.model(\.v\d+)?
    """,
    re.VERBOSE,
)
_SHARD = re.compile(r"\.data-\d{5}-of-")
_OPTIONS = re.compile(r"opts?\.(pkl|pickle)")  # or, if large, an optimizer
_SAVE_WORDS = r"checkpoint|ckpt|weights|model|epoch|(?<![a-z])(step|iter)s?(?![a-z])"
_ALIAS = re.compile(r"(?<![a-z])(best|last|latest|final|current)(?![a-z])")
_SAVE_WORD = re.compile(rf"{_SAVE_WORDS}|{_ALIAS.pattern}|snapshot|\.params$")
_TEXT_SAVE = re.compile(r"((.*[._-])?(checkpoint|ckpt|weights)|model)[._-]?\d*(\.(json|txt))?")

_PLACE_WORD = re.compile(rf"{_SAVE_WORDS}|save|(rank|worker|task)[-_]?\d")
_INPUT_WORD = re.compile(r"(?<![a-z])(base|pretrained|init|initial|teacher|ref|reference)(?![a-z])")
_RUN_WORD = re.compile(r"run|exp|job|trial|seed|output|\d")
# With any other word in front, as in `sft_clean_data`, it may be the name of a run.
_OTHER_PLACE = re.compile(
    r"((train|training|val|valid|validation|test|eval|raw|hf|slurm|source|my)?[._-])?"
    r"(data|datasets?|corpus|notes?|docs?|images|plots|figures|samples|cache|code|src"
    r"|configs?|tokenizers?|tensorboard|tb|events|logs?)([._-]?\d*)"
)
_DATASET = re.compile(r"(.*[._-])?(data|datasets?)[._-]?\d*")

_TRACKERS = _words("wandb mlruns mlartifacts .neptune .aim .cometml-runs swanlog dvclive .hydra")
_SOFTWARE = _words(
    "site-packages dist-packages node_modules __pycache__ .venv venv .ipynb_checkpoints"
)

# Whose directory a file is in. Trackers keep large files of their own, and now and then a save.
# The files of an Orbax save have no telling names or bytes.
Owner = Literal["user", "tracker", "software", "save"]
_MARK_A_SAVE = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "commit_success.txt")


def owner_within(owner: Owner, files: Container[str]) -> Owner:
    return "save" if owner != "software" and any(m in files for m in _MARK_A_SAVE) else owner


def owner_below(owner: Owner, name: str) -> Owner:
    if owner == "software" or name in _SOFTWARE:
        return "software"
    return "tracker" if name in _TRACKERS else owner


def is_alias(name: str) -> bool:
    """Whether a link is named like one that gives a save a second name."""
    return bool(_ALIAS.search(name.lower()))


def is_dataset(name: str) -> bool:
    return bool(_DATASET.fullmatch(name.lower())) and not holds_saves(name)


def is_save(name: str, owner: Owner = "user") -> bool | None:
    """By the name alone. None where it takes the file's size and first bytes."""
    lower = name.lower()
    if owner == "software" or lower.startswith("._"):
        return False
    if owner == "save" or name in _SAVE_NAMES or lower.endswith(signatures.SURE_SUFFIXES):
        return True
    if _NEVER.fullmatch(lower):
        return False
    worded = _SAVE_WORD.search(lower)
    if _SELDOM.fullmatch(lower):
        return None if worded else False
    if _SHARD.search(lower) or any(f"{suffix}." in lower for suffix in signatures.SURE_SUFFIXES):
        return True
    return True if worded and lower.endswith((*signatures.SAVE_SUFFIXES, ".zip")) else None


def is_likely(name: str, size: int, owner: Owner) -> bool:
    """Whether a file that `is_save` left open counts as a save unless its bytes acquit it."""
    lower = name.lower()
    if _SELDOM.fullmatch(lower):
        return False
    archive = lower.endswith(".tar") and not _OTHER_PLACE.fullmatch(lower.removesuffix(".tar"))
    return bool(_SAVE_WORD.search(lower)) or (owner != "tracker" and (archive or size >= _LARGE))


def by_size(name: str, size: int, owner: Owner) -> bool | None:
    """For a file that `is_save` left open. None where it has to be opened."""
    lower = name.lower()
    if size >= _LARGE:
        return True if _TEXT_SAVE.fullmatch(lower) else None
    if not size or _OPTIONS.fullmatch(lower) or (owner == "tracker" and size < _TRACKED_VALUE):
        return False
    return None


def holds_saves(name: str, owner: Owner = "user") -> bool | None:
    """For a file or a directory that cannot be looked at. None where the name does not say."""
    lower = name.lower()
    by_name = is_save(name, owner)
    if owner_below(owner, name) in ("tracker", "software"):
        return bool(by_name)
    if not by_name and (by_name is False or _SELDOM.fullmatch(lower)):
        return False
    if by_name or _PLACE_WORD.search(lower):
        return None if _INPUT_WORD.search(lower) else True
    return False if _OTHER_PLACE.fullmatch(lower) else None


def link_holds_saves(name: str, target: str, owner: Owner) -> bool | None:
    """As `holds_saves`. The target's name can raise a doubt, or settle one."""
    lower, (*parents, leaf) = name.lower(), target.lower().split("/")
    own, other = holds_saves(name, owner), holds_saves(leaf)
    if own is False and owner == "user" and _OTHER_PLACE.fullmatch(lower):
        return None if other or (other is None and "output" in leaf) else False
    if own is None and other is False and not (_RUN_WORD.search(lower) or lower in parents):
        return False
    return own
