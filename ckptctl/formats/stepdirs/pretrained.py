"""The names that `save_pretrained` writes, in a Trainer's save or in verl's."""

from __future__ import annotations

import re

from ckptctl.model import Role

SHARD = re.compile(r"(?:model|pytorch_model)-([0-9]{5})-of-([0-9]{5})\.(safetensors|bin)")
SINGLE = ("model.safetensors", "pytorch_model.bin")
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
INDEXES = {"safetensors": "model.safetensors.index.json", "bin": "pytorch_model.bin.index.json"}
_SIDE = {
    "adapter_config.json",
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "target.spm",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
}


def role(name: str) -> Role | None:
    if is_weights(name) or name in INDEXES.values():
        return "weights"
    return "side" if name in _SIDE else None


def is_weights(name: str) -> bool:
    return name in SINGLE or name in ADAPTERS or SHARD.fullmatch(name) is not None
