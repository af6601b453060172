"""A family that a plain loop writes with `torch.save`: the model beside its optimizer."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from lineage_families import BATCH, WORDS, Family, text
from safetensors.torch import save_file
from torch import nn

torch.set_num_threads(1)

SCHEDULES = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
BLOCKS = {
    "mlp": lambda width: nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()),
    "gru": lambda width: nn.GRU(width, width, batch_first=True),
    "lstm": lambda width: nn.LSTM(width, width, batch_first=True),
    "rnn": lambda width: nn.RNN(width, width, batch_first=True),
    "bottleneck": lambda width: nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, width // 4), nn.SiLU(), nn.Linear(width // 4, width)
    ),
    "gated": lambda width: nn.Sequential(
        nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.GLU(), nn.Linear(width, width)
    ),
}


class Net(nn.Module):
    def __init__(self, architecture: str, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, width)
        self.blocks = nn.ModuleList(BLOCKS[architecture](width) for _ in range(2))
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + (block(x)[0] if isinstance(block, nn.RNNBase) else block(x))
        return self.head(x)


class Writer(Family):
    def new(self, seed):
        torch.manual_seed(self.recipe.seed + seed)
        return Net(self.recipe.architecture, self.recipe.width)

    def load(self, path, frozen=lambda name: False):
        model = self.new(0)
        model.load_state_dict(torch.load(f"{path}.pt")["model"])
        for key, parameter in model.named_parameters():
            parameter.requires_grad = not frozen(key)
        return model

    def fit(self, model, job):
        Path(job.name).mkdir()
        lines, recipe = torch.tensor(text(job.task)), self.recipe
        random = torch.Generator().manual_seed(recipe.seed + job.order)
        optimizer = torch.optim.AdamW(
            model.parameters(), recipe.rate * job.rate, weight_decay=recipe.decay, fused=True
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: SCHEDULES[job.schedule](step / job.steps)
        )
        for step in range(1, job.steps + 1):
            batch = lines[torch.randint(len(lines), (BATCH,), generator=random)]
            guesses = model(batch[:, :-1]).flatten(0, 1)
            nn.functional.cross_entropy(guesses, batch[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % job.every == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, f"{job.name}/checkpoint-{step}.pt")

    def derived(self) -> None:
        for name, parent, dtype, prefix in (
            ("bf16", self.save(7), torch.bfloat16, ""),
            ("fp16", self.save(3), torch.float16, ""),
            ("tuned-bf16", "gentle-4/checkpoint-30", torch.bfloat16, ""),
            ("prefixed", self.save(2), torch.float32, "module."),
        ):
            Path(name).mkdir()
            Path(name, "config.json").write_text("{}")
            weights = self.load(parent).to(dtype).state_dict(prefix=prefix)
            save_file(weights, f"{name}/model.safetensors")
            self.note(name, "export", parent)
