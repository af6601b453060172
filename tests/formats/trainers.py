"""One real run of each trainer that the first release did not read, for the shared suites."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.formats import helpers as h
from tests.support import FIXTURES


class Specimen(NamedTuple):
    format: str
    fixture: str
    save: str  # a pattern for a save's directory or files, with {} for its step
    steps: tuple[int, ...]
    needed: str = ".*"  # the files of a save that a resume reads, by their paths
    opt_in: str = ""  # what --formats must name besides the format

    def copy(self, target):
        """A writable copy, saved long ago at ten minutes a step."""
        run = Path(shutil.copytree(FIXTURES / self.fixture, target))
        h.date(run, h.START)
        for step in self.steps:
            for path in self.paths(run, step):
                h.date(path, h.START + 600 * step)
        return run

    def paths(self, run, step):
        return sorted(run.glob(self.save.format(step)))

    def files(self, run, step):
        return [f for p in self.paths(run, step) for f in (h.files(p) if p.is_dir() else [p])]

    def needs(self, run, step):
        files = (f for f in self.files(run, step) if f.stat().st_size)
        return [f for f in files if re.fullmatch(self.needed, str(f.relative_to(run)))]

    def present(self, run):
        return [step for step in self.steps if self.files(run, step)]


_TRAINER = r".*(_states\.pt|/latest|rng_state_.\.pth|scheduler\.pt|trainer_state\.json)"
SPECIMENS = {
    "files": Specimen("files", "files-runs/torch-pairs", "*_{}.pt", (1, 2, 3)),
    "keras": Specimen("files", "files-runs/keras-sharded", "epoch{}*", (1, 2, 3)),
    "saved-model": Specimen(
        "files", "files-runs/saved-models", "epoch_{}", (1, 2, 3), r"(?!.*fingerprint).*"
    ),
    "lightning": Specimen("lightning", "lightning-runs/every", "*step={}.ckpt", (2, 4, 6, 8, 10)),
    "deepspeed": Specimen("deepspeed", "deepspeed-runs/zero3", "global_step{}", (2, 4, 6)),
    "trainer-deepspeed": Specimen(
        "huggingface",
        "deepspeed-runs/trainer-zero3",
        "checkpoint-{}",
        (2, 4, 6),
        _TRAINER,
        opt_in="deepspeed",
    ),
    "megatron": Specimen(
        "megatron", "megatron-runs/train-state", "iter_000000{}", (2, 4, 6), r"(?!.*yaml).*"
    ),
    "megatron-legacy": Specimen("megatron", "megatron-runs/legacy", "iter_000000{}", (2, 4, 6)),
    "verl-megatron": Specimen(
        "verl",
        "megatron-runs/verl-megatron",
        "global_step_{}",
        (2, 4, 6),
        r"(?!.*(config|contents)\.json).*",
        opt_in="megatron",
    ),
    "accelerate": Specimen(
        "accelerate", "accelerate-runs/auto", "checkpoints/checkpoint_{}", (0, 1, 2, 3)
    ),
    "orbax": Specimen(
        "orbax",
        "orbax-runs/separate",
        "{}",
        (10, 20, 30),
        r"\d+/\w+/(_METADATA|manifest\.ocdbt|metadata)",
    ),
}
