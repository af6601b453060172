"""Train families of tiny models with the real Trainer and PEFT, and write down who came from whom.

    python benchmarks/lineage_families.py FOLDER tuning|held-out

The thresholds of `lineage scan` were chosen on `TUNING`. `HELD_OUT` is only ever scored.
"""

from __future__ import annotations

import json
import os
import sys
import sysconfig
from contextlib import chdir
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

import peft
import torch
import transformers as hf
from safetensors.torch import save_file

SAVES, EVERY, LENGTH, WORDS, CLASSES = 8, 30, 16, 128, 10


class Recipe(NamedTuple):
    architecture: str
    seed: int
    rate: float  # the peak of pretraining
    schedule: str
    decay: float

    @property
    def name(self) -> str:
        return f"{self.architecture}-{self.seed}"


TUNING = (
    Recipe("gpt2", 100, 3e-3, "cosine", 0.01),
    Recipe("bert", 200, 2e-3, "linear", 0.0),
    Recipe("resnet", 300, 3e-3, "constant", 0.05),
    Recipe("opt", 400, 2e-3, "linear", 0.1),
)
HELD_OUT = (
    Recipe("llama", 1100, 3e-3, "cosine", 0.1),
    Recipe("gpt_neox", 1200, 2e-3, "constant", 0.0),
    Recipe("vit", 1300, 2e-3, "linear", 0.01),
)
SETS = {"tuning": TUNING, "held-out": HELD_OUT}

_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_DECODER = {**_BLOCKS, **_TEXT, "max_position_embeddings": LENGTH}
_CAUSAL, _IMAGES = hf.AutoModelForCausalLM, hf.AutoModelForImageClassification
# The class, its configuration, and the layers that an adapter changes.
ARCHITECTURES = {
    "gpt2": (_CAUSAL, _DECODER, ["c_attn"]),
    "opt": (_CAUSAL, {**_DECODER, "ffn_dim": 64}, ["q_proj", "v_proj"]),
    "llama": (_CAUSAL, {**_DECODER, "intermediate_size": 64}, "all-linear"),
    "gpt_neox": (_CAUSAL, {**_DECODER, "intermediate_size": 64}, ["query_key_value"]),
    "bert": (hf.AutoModelForMaskedLM, {**_DECODER, "intermediate_size": 64}, ["query", "value"]),
    "vit": (
        _IMAGES,
        {**_BLOCKS, "intermediate_size": 64, "image_size": 8, "patch_size": 4},
        "all-linear",
    ),
    "resnet": (
        _IMAGES,
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        ["classifier.1"],
    ),
}


@cache
def text(task: int) -> torch.Tensor:
    """Python's source, its manual, and the source in capitals."""
    library = Path(sysconfig.get_paths()["stdlib"])
    code = "".join(p.read_text(errors="ignore") for p in sorted(library.glob("[a-d]*.py")))
    content = (code, "".join(topics.values()), code.upper())[task].encode()[: 4000 * LENGTH]
    return torch.tensor(list(content)).clamp(max=WORDS - 1).view(-1, LENGTH)


@cache
def examples(architecture: str, task: int) -> list[dict[str, torch.Tensor]]:
    kind, random = ARCHITECTURES[architecture][0], torch.Generator().manual_seed(task)
    if kind is _IMAGES:  # a noisy picture of each class
        pictures = torch.randn(CLASSES, 3, 8, 8, generator=random)
        labels = torch.randint(CLASSES, (4000,), generator=random)
        noisy = 0.3 * pictures[labels] + torch.randn(4000, 3, 8, 8, generator=random)
        return [{"pixel_values": x, "labels": y} for x, y in zip(noisy, labels, strict=True)]
    lines = shown = text(task)
    if kind is not _CAUSAL:
        shown = lines.masked_fill(torch.rand(lines.shape, generator=random) < 0.2, 1)
    return [{"input_ids": x, "labels": y} for x, y in zip(shown, lines, strict=True)]


class Family:
    """Writes into the current directory."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.kind, self.configuration, self.adapted = ARCHITECTURES[recipe.architecture]
        self.truth: dict[str, dict[str, object]] = {}

    def new(self, seed: int):
        torch.manual_seed(self.recipe.seed + seed)
        name = self.recipe.architecture
        config = hf.AutoConfig.for_model(name, num_labels=CLASSES, **self.configuration)
        return self.kind.from_config(config)

    def note(self, name: str, kind: str, *parents: str) -> None:
        self.truth[name] = {"kind": kind, "parents": parents}

    def fit(self, model, name, task, saves, every, rate, order, resume=None, **more):
        settings = {"lr_scheduler_type": "linear", "save_only_model": True, **more}
        arguments = hf.TrainingArguments(
            name,
            max_steps=saves * every,
            save_steps=every,
            logging_steps=every,
            learning_rate=self.recipe.rate * rate,
            weight_decay=self.recipe.decay,
            seed=self.recipe.seed + order,
            per_device_train_batch_size=8,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **settings,
        )
        trainer = hf.Trainer(
            model, arguments, train_dataset=examples(self.recipe.architecture, task)
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    def tune(self, name, kind, parent, *how, frozen=lambda name: False, **more) -> None:
        model = self.kind.from_pretrained(parent)
        for key, parameter in model.named_parameters():
            parameter.requires_grad = not frozen(key)
        self.fit(model, name, *how, **more)
        self.note(name, kind, parent)

    def from_scratch(self) -> None:
        same = {"lr_scheduler_type": self.recipe.schedule}
        self.fit(self.new(0), "pretrain", 0, SAVES, EVERY, 1, 0, save_only_model=False, **same)
        self.fit(self.new(0), "twin", 0, 3, EVERY, 1, 1, **same)
        self.fit(self.new(0), "twin-slow", 0, 2, EVERY, 1 / 3, 0, **same)
        self.fit(self.new(0), "twin-short", 0, 1, EVERY, 1, 2, **same)
        self.fit(self.new(1), "stranger", 0, 2, EVERY, 1, 3, **same)
        for name in ("twin", "twin-slow", "twin-short"):
            self.note(name, "same seed")
        for name in ("pretrain", "stranger"):
            self.note(name, "from scratch")

    def full_tunes(self) -> None:
        for n in range(1, SAVES + 1):
            saves, rate = 1 + n % 3, (1 / 20, 1 / 10)[n % 2]
            schedule = {"lr_scheduler_type": ("linear", "constant")[n // 2 % 2]}
            self.tune(f"gentle-{n}", "gentle", save(n), 1, saves, 15, rate, 10 + n, **schedule)
        # A sweep: siblings on the same data, two of them in the same order.
        for name, rate, order in (("a", 1 / 40, 20), ("b", 1 / 20, 20), ("c", 1 / 20, 21)):
            self.tune(f"sweep-{name}", "gentle", save(5), 1, 3, 10, rate, order)
        self.tune("second", "gentle", "gentle-2/checkpoint-45", 2, 2, 10, 1 / 40, 22)
        for n in (2, 6):
            self.tune(f"same-data-{n}", "hard", save(n), 0, 2, 15, 1 / 4, 30 + n)
            self.tune(f"hard-{n + 1}", "hard", save(n + 1), 1, 2, 20, 1, 40 + n)

    def frozen_tunes(self) -> None:
        for name, n, saves, frozen in (
            ("frozen-a", 4, 2, lambda key: ".1." not in key),
            ("frozen-b", 4, 1, lambda key: ".1." not in key),
            ("frozen-block", 7, 2, lambda key: ".0." in key),
            ("frozen-input", 6, 1, lambda key: "embed" in key or "wte" in key),
            ("frozen-first", 1, 2, lambda key: ".1." not in key),
        ):
            order = 50 + len(self.truth)
            self.tune(name, "frozen", save(n), 1, saves, 10, 1 / 3, order, frozen=frozen)

    def exports(self) -> None:
        load = self.kind.from_pretrained
        for name, parent, dtype in (
            ("bf16", save(7), torch.bfloat16),
            ("fp16", save(3), torch.float16),
            ("tuned-bf16", "gentle-4/checkpoint-30", torch.bfloat16),
        ):
            load(parent).to(dtype).save_pretrained(name)
            self.note(name, "export", parent)
        load(save(8)).save_pretrained("sharded", max_shard_size="20KB")
        self.note("sharded", "export", save(8))
        model = load(save(2))
        renamed = {f"module.{key}": value.clone() for key, value in model.state_dict().items()}
        for name in ("prefixed", "pickled"):
            model.config.save_pretrained(name)
            self.note(name, "export", save(2))
        save_file(renamed, "prefixed/model.safetensors")
        torch.save(model.state_dict(), "pickled/pytorch_model.bin")

    def recorded(self) -> None:
        config = peft.LoraConfig(r=4, target_modules=self.adapted)
        model = peft.get_peft_model(self.kind.from_pretrained(save(6)), config)
        self.fit(model, "lora", 1, 2, 10, 1, 60).merge_and_unload().save_pretrained("merged")
        self.note("lora", "adapter", save(6))
        self.note("merged", "merged", save(6), "lora/checkpoint-20")
        self.fit(self.new(2), "branch", 0, 4, EVERY, 1, 0, resume=save(3))
        self.note("branch", "resumed", save(3))


def save(n: int) -> str:
    return f"pretrain/checkpoint-{n * EVERY}"


def train(folder: Path, recipe: Recipe) -> Path:
    """Does nothing if the family is there already."""
    home = folder / recipe.name
    if not (home / "truth.json").exists():
        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        home.mkdir(parents=True, exist_ok=True)
        with chdir(home):
            family = Family(recipe)
            family.from_scratch()
            family.full_tunes()
            family.frozen_tunes()
            family.exports()
            family.recorded()
            Path("truth.json").write_text(json.dumps(family.truth, indent=1))
    return home


if __name__ == "__main__":
    for recipe in SETS[sys.argv[2]]:
        print(train(Path(sys.argv[1]).absolute(), recipe), flush=True)
