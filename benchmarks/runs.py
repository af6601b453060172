"""Runs to measure on: copies of real ones, and TensorFlow's bundles patched to differ."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import google_crc32c

FIXTURES = Path(__file__).parent.parent / "fixtures"
FIXTURE = FIXTURES / "tf-runs/electra-4rank/checkpoints"
REAL = {
    "tensorflow": "tf-runs/multi-shard",
    "huggingface": "torch-runs/hf-2rank",
    "verl": "torch-runs/verl-ppo",
    "dcp": "torch-runs/dcp-2rank",
    "deepspeed": "deepspeed-runs/zero2",
    "megatron": "megatron-runs/torch-dist",
    "accelerate": "accelerate-runs/auto",
    "orbax": "orbax-runs/together",
    "lightning": "lightning-runs/every",
    "files": "files-runs/torch-loop",
}
SHARD = ".data-00000-of-00001"
START = 1_724_000_000.0


def _masked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class Template:
    """A bundle with one 4-byte tensor that can be set, checksums and all."""

    def __init__(self, prefix: Path) -> None:
        self.index = Path(f"{prefix}.index").read_bytes()
        self.data = Path(f"{prefix}{SHARD}").read_bytes()
        index, data = self.index, self.data
        self.at = next(n for n in range(len(data)) if index.count(_masked(data[n : n + 4])) == 1)
        self.crc_at = index.index(_masked(data[self.at : self.at + 4]))
        self.block = next(n for n in range(1, len(index)) if _masked(index[:n]) == index[n : n + 4])

    def write(self, prefix: Path, value: int) -> None:
        tensor = struct.pack("<I", value)
        block = (
            self.index[: self.crc_at] + _masked(tensor) + self.index[self.crc_at + 4 : self.block]
        )
        data = self.data[: self.at] + tensor + self.data[self.at + 4 :]
        Path(f"{prefix}{SHARD}").write_bytes(data)
        Path(f"{prefix}.index").write_bytes(block + _masked(block) + self.index[self.block + 4 :])


@cache
def _template(prefix: str) -> Template:
    return Template(FIXTURE / prefix)


def make(root: Path, ranks: int, saves: int, done: int = 0) -> Path:
    """A shared series and `ranks` ranks, saved every 500 steps. `done` saves are there already."""
    model = _template("ckpt-500")
    iterator = _template("iter_ckpt_rank_00/iter_ckpt_rank_00-500")
    for series in range(ranks + 1):
        name = f"iter_ckpt_rank_{series - 1:02}" if series else "ckpt"
        directory = root / name if series else root
        directory.mkdir(parents=True, exist_ok=True)
        names = [f"{name}-{500 * n}" for n in range(1, saves + 1)]
        for n in range(done, saves):
            (iterator if series else model).write(directory / names[n], series * 1000 + n)
        lines = [f'model_checkpoint_path: "{names[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{save}"' for save in names]
        times = (START + 568.013 * n + series / 997 for n in range(1, saves + 1))
        lines += [f"all_model_checkpoint_timestamps: {time!r}" for time in times]
        lines += [f"last_preserved_timestamp: {START}\n"]
        (directory / "checkpoint").write_text("\n".join(lines))
    return root


def share(root: Path, formats: Sequence[str], count: int) -> Path:
    """So many copies of real trainers' runs, of each format in turn, a hundred to a folder."""
    for n in range(count):
        shutil.copytree(FIXTURES / REAL[formats[n % len(formats)]], root / f"team{n // 100}/run{n}")
    return root


def add(root: Path) -> None:
    """One more save in every series."""
    ranks, saves = len([*root.glob("iter_*")]), len([*root.glob("*.index")])
    make(root, ranks, saves + 1, saves)
