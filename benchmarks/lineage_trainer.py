"""A family that the Hugging Face Trainer and PEFT write."""

from __future__ import annotations

from functools import cache

import peft
import torch
import transformers as hf
from lineage_families import BATCH, CLASSES, LENGTH, WORDS, Family, Job, pictures, text
from safetensors.torch import save_file

torch.set_num_threads(1)
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

_CAUSAL, _MASKED = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM
_IMAGES = hf.AutoModelForImageClassification
# The class, and the layers that an adapter changes.
ARCHITECTURES = {
    "llama": (_CAUSAL, "all-linear"),
    "bert": (_MASKED, ["query", "value"]),
    "vit": (_IMAGES, "all-linear"),
    "resnet": (_IMAGES, ["classifier.1"]),
    "phi": (_CAUSAL, ["q_proj", "v_proj"]),
    "gpt2": (_CAUSAL, ["c_attn"]),
    "opt": (_CAUSAL, ["q_proj", "v_proj"]),
    "olmo": (_CAUSAL, ["q_proj", "v_proj"]),
    "megatron-bert": (_MASKED, ["query", "value"]),
    "electra": (_MASKED, ["query", "value"]),
}


def configuration(architecture: str, width: int) -> dict[str, object]:
    if architecture == "resnet":
        sizes = {"embedding_size": width // 4, "hidden_sizes": [width // 4, width // 2]}
        return {**sizes, "depths": [1, 1], "layer_type": "basic"}
    blocks = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    blocks["ffn_dim" if architecture == "opt" else "intermediate_size"] = 2 * width
    if architecture == "vit":
        return {**blocks, "image_size": 8, "patch_size": 4}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    return {**blocks, **tokens, "vocab_size": WORDS, "max_position_embeddings": LENGTH}


@cache
def examples(kind: type, task: int) -> list[dict[str, torch.Tensor]]:
    if kind is _IMAGES:
        pairs = zip(*map(torch.tensor, pictures(task)), strict=True)
        return [{"pixel_values": x, "labels": y} for x, y in pairs]
    lines = shown = torch.tensor(text(task))
    if kind is _MASKED:
        random = torch.Generator().manual_seed(task)
        shown = lines.masked_fill(torch.rand(lines.shape, generator=random) < 0.2, 1)
    return [{"input_ids": x, "labels": y} for x, y in zip(shown, lines, strict=True)]


class Writer(Family):
    def __init__(self, recipe) -> None:
        super().__init__(recipe)
        self.kind, self.adapted = ARCHITECTURES[recipe.architecture]

    def new(self, seed):
        torch.manual_seed(self.recipe.seed + seed)
        name = self.recipe.architecture
        sizes = configuration(name, self.recipe.width)
        return self.kind.from_config(hf.AutoConfig.for_model(name, num_labels=CLASSES, **sizes))

    def load(self, path, frozen=lambda name: False):
        model = self.kind.from_pretrained(path)
        for key, parameter in model.named_parameters():
            parameter.requires_grad = not frozen(key)
        return model

    def fit(self, model, job, resume=None):
        arguments = hf.TrainingArguments(
            job.name,
            max_steps=job.steps,
            save_steps=job.every,
            logging_steps=job.every,
            learning_rate=self.recipe.rate * job.rate,
            lr_scheduler_type=job.schedule,
            weight_decay=self.recipe.decay,
            seed=self.recipe.seed + job.order,
            per_device_train_batch_size=BATCH,
            save_only_model=job.name != "pretrain",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = hf.Trainer(model, arguments, train_dataset=examples(self.kind, job.task))
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model

    def derived(self) -> None:
        self.exports()
        self.recorded()

    def exports(self) -> None:
        load, save = self.load, self.save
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
        save = self.save
        config = peft.LoraConfig(r=4, target_modules=self.adapted)
        model = peft.get_peft_model(self.load(save(6)), config)
        tuned = self.fit(model, Job("lora", 1, 2, 10, 1, 60))
        tuned.merge_and_unload().save_pretrained("merged")
        self.note("lora", "adapter", save(6))
        self.note("merged", "merged", save(6), "lora/checkpoint-20")
        self.fit(self.new(2), Job("branch", 0, 4, self.recipe.every, 1, 0), resume=save(3))
        self.note("branch", "resumed", save(3))
