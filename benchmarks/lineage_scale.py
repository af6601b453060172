"""Time `lineage scan` on 10,000 checkpoints, and the comparison of whole copies.

    python benchmarks/lineage_scale.py [--checkpoints N] [--in DIRECTORY]

Needs numpy and safetensors. The weights are random walks, all of one family, which is the worst
case: no run can be set aside as a stranger. The peer reads every file and hashes it.
"""

from __future__ import annotations

import argparse
import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import ckptctl
from ckptctl import lineage
from ckptctl.database.connection import Index
from ckptctl.lineage.weights import relate

COPIED = Path(__file__).parent.parent / "fixtures/torch-runs/hf-1rank"
MATRICES, SIDE = 12, 16


def write_run(directory: Path, start: np.ndarray, saves: int, size: float, seed: int) -> list:
    random, path = np.random.default_rng(seed), [start]
    drift = random.standard_normal(start.shape, np.float32)
    directory.mkdir(parents=True)
    for step in range(1, saves + 1):
        path.append(path[-1] + size * (drift + random.standard_normal(start.shape, np.float32)))
        tensors = {f"layers.{n}.weight": matrix for n, matrix in enumerate(path[-1])}
        save_file(tensors, directory / f"step-{100 * step}.safetensors")
    return path[1:]


def write_family(top: Path, runs: int, saves: int) -> dict[str, int]:
    """One run from scratch, and the step from which each of the others was tuned."""
    start = np.random.default_rng(0).standard_normal((MATRICES, SIDE, SIDE), np.float32)
    parents = write_run(top / "pretrain", start, saves, 0.1, 1)
    for n in range(1, runs):
        write_run(top / f"tune-{n}", parents[n % saves], saves, 0.005, 1 + n)
    return {f"tune-{n}": 100 * (1 + n % saves) for n in range(1, runs)}


def timed(work: Callable[[], object]) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s CPU)"


def family(scratch: Path, runs: int, saves: int) -> None:
    top, db, found = scratch / f"family-{runs}", scratch / f"family-{runs}.db", []
    truth = write_family(top, runs, saves)
    peer = timed(lambda: [hashlib.sha256(p.read_bytes()) for p in top.glob("*/*")])
    whole = timed(lambda: found.extend(lineage.scan(top, db=db).edges))
    relating = timed(lambda: relate.afresh(Index(db)))
    right = sum(
        Path(edge.parent).name == "pretrain" and truth.get(Path(edge.child).name) == edge.step
        for edge in found
    )
    counts = (
        f"{right:,} of {len(truth):,} | {len(found) - right} | {db.stat().st_size / 1e6:.0f} MB"
    )
    print(
        f"| {runs:,} runs of {saves} saves | {whole} | {relating} | {counts} | {peer} |", flush=True
    )
    shutil.rmtree(top)


def copies(scratch: Path, count: int) -> None:
    top, db = scratch / f"copies-{count}", scratch / f"copies-{count}.db"
    for n in range(count):
        shutil.copytree(COPIED, top / f"copy-{n}")
    indexing = timed(lambda: ckptctl.index(top, db=db))
    pruning = timed(lambda: ckptctl.prune(top, ckptctl.Policy(keep_last=1), db=db))
    print(f"| {count} | {pruning} | {indexing} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=int, default=10_000)
    parser.add_argument("--saves", type=int, nargs="*", default=[100, 10], help="in each run")
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.parent) as scratch:
        print("| Checkpoints | First scan | Of that, relating | Right | Wrong | Index | SHA-256 |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for saves in given.saves:
            family(Path(scratch), given.checkpoints // saves, saves)
        print("\n| Whole copies | `prune` preview | `index` |\n|--:|--:|--:|")
        for count in (75, 150, 300):
            copies(Path(scratch), count)


if __name__ == "__main__":
    main()
