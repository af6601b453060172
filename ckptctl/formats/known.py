"""The trainers that ckptctl knows of, and the names by which each shows in a listing.

This is all that one format knows of another. A format is imported only once a name fits.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from ckptctl.model import STRIPPED
from ckptctl.storage import Listing


class Trainer(NamedTuple):
    name: str
    reader: str | None = None  # "module:Class"; None where its saves are not read
    prefixes: tuple[str, ...] = ()  # the names of its saves' directories, less the number
    pointers: tuple[str, ...] = ()  # patterns for its files beside the saves
    signs: tuple[str, ...] = ()  # names inside a save, which show it under any name
    yields_to: tuple[str, ...] = ()  # trainers that write its files as a part of their own saves
    fits: Callable[[Listing], bool] | None = None  # where no prefix or pointer can say "ask it"
    folder: str = ""  # a subdirectory in which its saves may lie instead
    turn: Literal["first", "second", "last"] = "first"  # when it is asked; see `registry.detect`
    anywhere: bool = False  # its saves have no fixed names, so it is asked of every directory
    loose: bool = False  # its saves are files that may also lie about at the top of a folder

    def shows_in(self, save: Listing) -> bool:
        signs = (*self.signs, self.stripped_mark)
        return any(name in save.files or name in save.dirs for name in signs)

    @property
    def stripped_mark(self) -> str:
        """The file that `strip` leaves in a save, whose other signs it may have taken."""
        return STRIPPED + self.name


_ITERATION = "latest_checkpointed_iteration.txt"
# PyTorch leaves the name to the job. Bare numbers are left out: they are as often seeds.
_STEP_WORDS = ("step", "global_step", "checkpoint", "ckpt", "iter", "epoch")
_RUN_WORDS = ("run", "exp", "experiment", "job", "trial", "seed", "fold", "version", "v")
NUMBERED_SAVE = r"(?:epoch|step|iter|ckpt|checkpoint|cp|model|net|weights)[-_=.]?\d"
_LOOSE_NAMES = (
    r"(?im)\.(?:pth?|ckpt|keras|h5|hdf5|bkp|safetensors|tar|bin|zip|weights\.json)$"
    rf"|{NUMBERED_SAVE}|\d\d[-_]\d+\.\d\d"
    r"|^training_metadata\.json$"
)
# A file of torch.save with one of these keys is a trainer's own, and no loose file.
PICKLE_KEYS = ("pytorch-lightning_version",)


def _has_numbered(listing: Listing) -> bool:
    """A temporary directory has a suffix after its number."""
    names = (n for n in listing.dirs if n.rstrip("0123456789").rstrip("-_") not in _RUN_WORDS)
    return any(n[-1:].isdigit() or n.rpartition(".")[0][-1:].isdigit() for n in names)


def _has_ckpt(listing: Listing) -> bool:
    """A slash in a metric's name puts each save in a directory of its own."""
    return any(name.endswith(".ckpt") for name in (*listing.files, *listing.dirs)) or any(
        "epoch=" in name or "step=" in name for name in listing.dirs
    )


def _has_loose(listing: Listing) -> bool:
    return bool(re.search(_LOOSE_NAMES, "\n".join([*listing.files, *listing.dirs])))


TRAINERS = (
    Trainer(
        "verl",
        "ckptctl.formats.verl.format:Verl",
        prefixes=("global_step_",),
        pointers=(_ITERATION,),
        signs=("actor", "data_0.pt"),
    ),
    Trainer(
        "huggingface",
        "ckptctl.formats.huggingface.format:HuggingFace",
        prefixes=("checkpoint-", "last-checkpoint"),
        signs=("trainer_state.json", "rng_state.pth", "rng_state_0.pth"),
        yields_to=("accelerate",),
    ),
    Trainer(
        "accelerate",
        "ckptctl.formats.accelerate.format:Accelerate",
        prefixes=("checkpoint_", "checkpoint-", "step_", "epoch_"),
        folder="checkpoints",
        signs=("random_states_0.pkl",),
        yields_to=("huggingface", "dcp"),
    ),
    Trainer(
        "dcp",
        "ckptctl.formats.dcp:Dcp",
        prefixes=_STEP_WORDS,
        signs=(".metadata", "__0.metadata", "__0_0.distcp"),
        yields_to=("megatron", "verl"),
    ),
    Trainer(
        "megatron",
        "ckptctl.formats.megatron.format:Megatron",
        prefixes=("iter_", "release"),
        pointers=(_ITERATION,),
        signs=("metadata.json", "common.pt", "mp_rank_00", "mp_rank_00_000", "mp_rank_00_000_000"),
    ),
    Trainer(
        "orbax",
        "ckptctl.formats.orbax.format:Orbax",
        signs=("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt", "default"),
        fits=_has_numbered,
        turn="second",
    ),
    Trainer(
        "deepspeed",
        "ckptctl.formats.deepspeed.format:DeepSpeed",
        prefixes=("global_step",),
        pointers=("latest", "zero_to_fp32.py"),  # the script shows a run that has lost `latest`
        signs=("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        yields_to=("huggingface", "accelerate"),
    ),
    Trainer("lightning", "ckptctl.formats.lightning.format:Lightning", fits=_has_ckpt, loose=True),
    Trainer(
        "files", "ckptctl.formats.files.format:Files", fits=_has_loose, turn="last", loose=True
    ),
    # Last of the readers: it takes any file that the user names for a state file.
    Trainer(
        "tensorflow",
        "ckptctl.formats.tensorflow:TensorFlow",
        pointers=("checkpoint", "*.index"),
        anywhere=True,
    ),
)


# What the first release read. In a folder of runs, a deletion touches no other unless asked to.
FIRST_READ = ("tensorflow", "verl", "dcp", "huggingface")
ALL = "all"  # as a value of `--formats`


def named(name: str) -> Trainer:
    """A described layout has no row but its name."""
    for trainer in TRAINERS:
        if trainer.name == name:
            return trainer
    from ckptctl.formats import packages

    return next((t for t in packages.installed().trainers if t.name == name), Trainer(name))
