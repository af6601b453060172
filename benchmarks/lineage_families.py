"""Families of small models, with a note of who came from whom.

What is trained is the same for every family. `lineage_trainer.py`, `lineage_torch.py` and
`lineage_keras.py` say how.
"""

from __future__ import annotations

import importlib
import json
import os
import sysconfig
from contextlib import chdir
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

SAVES, BATCH, LENGTH, WORDS, CLASSES = 8, 8, 16, 128, 10


class Recipe(NamedTuple):
    writer: str  # trainer, torch or keras
    architecture: str
    seed: int
    rate: float  # the peak of pretraining
    schedule: str
    decay: float
    width: int = 32
    every: int = 30  # steps between the saves of pretraining

    @property
    def name(self) -> str:
        return f"{self.architecture}-{self.seed}"


# Whoever changes a threshold after seeing `held-out` moves it to `tuning`, and draws new seeds.
SETS = {
    "tuning": (
        Recipe("trainer", "gpt2", 100, 3e-3, "cosine", 0.01),
        Recipe("trainer", "bert", 200, 2e-3, "linear", 0.0),
        Recipe("trainer", "opt", 400, 2e-3, "linear", 0.1),
        Recipe("trainer", "resnet", 300, 3e-3, "constant", 0.05),
        Recipe("trainer", "llama", 1100, 3e-3, "cosine", 0.1),
        Recipe("trainer", "vit", 1300, 2e-3, "linear", 0.01),
        Recipe("torch", "mlp", 2100, 2e-3, "cosine", 0.01, 128, 100),
        Recipe("torch", "gru", 2200, 3e-3, "constant", 0.0, 48, 50),
        Recipe("keras", "dense", 2300, 1e-3, "constant", 0.0, 64, 100),
        Recipe("trainer", "phi", 7100, 3e-3, "cosine", 0.1),
        Recipe("trainer", "electra", 7200, 2e-3, "linear", 0.01, 48),
        Recipe("torch", "lstm", 7300, 3e-3, "linear", 0.0, 40, 50),
        Recipe("torch", "gated", 7400, 1e-3, "constant", 0.05, 192, 100),
        Recipe("keras", "conv", 7500, 1e-3, "cosine", 0.01, 16, 100),
    ),
    "held-out": (
        Recipe("trainer", "olmo", 8100, 3e-3, "cosine", 0.1),
        Recipe("trainer", "megatron-bert", 8200, 2e-3, "linear", 0.01),
        Recipe("torch", "rnn", 8300, 2e-3, "linear", 0.01, 64, 50),
        Recipe("torch", "bottleneck", 8400, 1e-3, "constant", 0.05, 192, 100),
        Recipe("keras", "separable", 8500, 2e-3, "cosine", 0.01, 24, 60),
    ),
}


@cache
def text(task: int) -> np.ndarray:
    """Python's source, its manual, and the source in capitals."""
    library = Path(sysconfig.get_paths()["stdlib"])
    code = "".join(p.read_text(errors="ignore") for p in sorted(library.glob("[a-d]*.py")))
    content = (code, "".join(topics.values()), code.upper())[task].encode()[: 4000 * LENGTH]
    return np.array(list(content)).clip(max=WORDS - 1).reshape(-1, LENGTH)


@cache
def pictures(task: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy copies of a picture for each class, and their classes."""
    random = np.random.default_rng(task)
    classes = random.standard_normal((CLASSES, 3, 8, 8), np.float32)
    labels = random.integers(CLASSES, size=4000)
    return 0.3 * classes[labels] + random.standard_normal((4000, 3, 8, 8), np.float32), labels


class Job(NamedTuple):
    name: str
    task: int
    saves: int
    every: int
    rate: float  # over the peak of pretraining
    order: int  # the seed of the batches
    schedule: str = "linear"

    @property
    def steps(self) -> int:
        return self.saves * self.every


class Family:
    """Writes into the current directory. A save is `RUN/checkpoint-STEP`, with any extensions."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.truth: dict[str, dict[str, object]] = {}

    def new(self, seed: int):
        raise NotImplementedError

    def load(self, path: str, frozen=lambda name: False):
        raise NotImplementedError

    def fit(self, model, job: Job):
        raise NotImplementedError

    def derived(self) -> None:
        """Exports, and whatever else this library can make of a save."""
        raise NotImplementedError

    def save(self, n: int) -> str:
        return f"pretrain/checkpoint-{n * self.recipe.every}"

    def note(self, name: str, kind: str, *parents: str) -> None:
        self.truth[name] = {"kind": kind, "parents": parents}

    def tune(self, kind: str, parent: str, job: Job, frozen=lambda name: False) -> None:
        self.fit(self.load(parent, frozen), job)
        self.note(job.name, kind, parent)

    def from_scratch(self) -> None:
        for name, seed, saves, rate, order in (
            ("pretrain", 0, SAVES, 1, 0),
            ("twin", 0, 3, 1, 1),
            ("twin-slow", 0, 2, 1 / 3, 0),
            ("twin-short", 0, 1, 1, 2),
            ("stranger", 1, 2, 1, 3),
        ):
            job = Job(name, 0, saves, self.recipe.every, rate, order, self.recipe.schedule)
            self.fit(self.new(seed), job)
            self.note(name, "same seed" if "twin" in name else "from scratch")

    def full_tunes(self) -> None:
        save = self.save
        for n in range(1, SAVES + 1):
            rate, schedule = (1 / 20, 1 / 10)[n % 2], ("linear", "constant")[n // 2 % 2]
            job = Job(f"gentle-{n}", 1, 1 + n % 3, 15, rate, 10 + n, schedule)
            self.tune("gentle", save(n), job)
        # A sweep: siblings on the same data, two of them in the same order.
        for name, rate, order in (("a", 1 / 40, 20), ("b", 1 / 20, 20), ("c", 1 / 20, 21)):
            self.tune("gentle", save(5), Job(f"sweep-{name}", 1, 3, 10, rate, order))
        self.tune("gentle", "gentle-2/checkpoint-45", Job("second", 2, 2, 10, 1 / 40, 22))
        for n in (3, SAVES):
            self.tune("long", save(n), Job(f"long-{n}", 1, 3, 100, 1 / 20, 23 + n))
        for n in (2, 6):
            self.tune("hard", save(n), Job(f"same-data-{n}", 0, 2, 15, 1 / 4, 30 + n))
            self.tune("hard", save(n + 1), Job(f"hard-{n + 1}", 1, 2, 20, 1, 40 + n))

    def frozen_tunes(self) -> None:
        for name, n, saves, frozen in (
            ("frozen-a", 4, 2, lambda key: ".1." not in key),
            ("frozen-b", 4, 1, lambda key: ".1." not in key),
            ("frozen-block", 7, 2, lambda key: ".0." in key),
            ("frozen-input", 6, 1, lambda key: "embed" in key or "wte" in key),
            ("frozen-first", 1, 2, lambda key: ".1." not in key),
        ):
            order = 50 + len(self.truth)
            self.tune("frozen", self.save(n), Job(name, 1, saves, 10, 1 / 3, order), frozen)


def train(folder: Path, recipe: Recipe) -> Path:
    """Does nothing if the family is there already."""
    home = folder / recipe.name
    if not (home / "truth.json").exists():
        home.mkdir(parents=True, exist_ok=True)
        with chdir(home):
            family = importlib.import_module(f"lineage_{recipe.writer}").Writer(recipe)
            family.from_scratch()
            family.full_tunes()
            family.frozen_tunes()
            family.derived()
            Path("truth.json").write_text(json.dumps(family.truth, indent=1))
    return home
