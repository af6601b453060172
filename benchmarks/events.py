"""Time the reader of event files beside TensorBoard's, and print the rows for docs/performance.md.

python benchmarks/events.py [--repeat N] [--share FRACTION] [--in DIRECTORY]
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import runs
from run import CKPTCTL, PYTHON, Bench, once, row

from ckptctl.metrics.events import checksum
from ckptctl.metrics.generated.event_pb2 import Event

TAGS = ("train/loss", "train/lr", "train/grad_norm", "train/epoch", "eval/loss")
SAVES = 20
# TensorFlow's start-up varies by more than a read takes, so each script times its own read.
TIMED = """
import sys, time
def timed(scalars):
    start = time.process_time()
    assert sum(1 for _ in scalars) == int(sys.argv[2])
    with open(f"{sys.argv[0]}.cpu", "a") as file:
        print(time.process_time() - start, file=file)
"""
READ = """
from ckptctl.metrics.events import EventReader
from ckptctl.storage import open_storage
storage, path = open_storage(sys.argv[1], None)
timed(EventReader(storage, storage.stat(path)))
"""
# TensorBoard reads with EventFileLoader. The legacy one is its leanest, and converts nothing.
PEER = """
from tensorboard.backend.event_processing import event_file_loader
events = getattr(event_file_loader, sys.argv[3])(sys.argv[1]).Load()
timed((v.tag, e.step, e.wall_time, v.simple_value) for e in events for v in e.summary.value)
"""


def record(body: bytes) -> bytes:
    head = struct.pack("<Q", len(body))
    return head + struct.pack("<I", checksum(head)) + body + struct.pack("<I", checksum(body))


def write(name: str, scalars: int, other_bytes: int = 0) -> str:
    """A run whose event file has this many scalars, among graphs of 1 MB and 50 MB."""
    steps = scalars // len(TAGS)
    every = steps // SAVES
    Path(name).mkdir()
    for step in range(every, steps + 1, every):
        shutil.copy(
            runs.FIXTURES / "event-runs/loop/checkpoints/model_epoch_1.pt", f"{name}/step_{step}.pt"
        )
    event = Event()
    value = event.summary.value.add()
    with open(path := f"{name}/events.out.tfevents.1.host", "wb") as file:
        for step in range(1, steps + 1):
            event.step, event.wall_time, value.simple_value = step, 1.7e9 + step, 1 / step
            for tag in TAGS:
                value.tag = tag.encode()
                file.write(record(event.SerializeToString()))
            if step % every == 0 and other_bytes:
                size = other_bytes // SAVES
                for part in [size] if step // every % 2 else [1_000_000] * (size // 1_000_000):
                    file.write(record(graph(part)))
    return path


def graph(size: int) -> bytes:
    """An event with only field 4."""
    length = bytes([size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)] + [size >> 28])
    return b"\x22" + length + bytes(size)


def write_apart(name: str, scalars: int, other_bytes: int) -> str:
    """A process starts with its parent's peak memory, so this one must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(write, name, scalars, other_bytes).result()


def cpu_seconds(script: str) -> float:
    times = Path(f"{script}.cpu")
    seconds = statistics.median(map(float, times.read_text().split()))
    times.unlink()
    return seconds


def measure(bench: Bench) -> None:
    Path("read.py").write_text(TIMED + READ)
    Path("peer.py").write_text(TIMED + PEER)
    count, scripts = round(10_000 * bench.share) * 100, ("read.py", "peer.py")
    for name, scalars, other, loader in (
        ("few", count // 10, 0, "EventFileLoader"),
        ("scalars", count, 0, "LegacyEventFileLoader"),
        ("mixed", count, 950_000_000, "LegacyEventFileLoader"),
    ):
        path = write_apart(name, scalars, round(other * bench.share))
        ours, peer = bench.in_turn([f"{PYTHON} {s} {path} {scalars} {loader}" for s in scripts])
        own, theirs = map(cpu_seconds, scripts)
        faster = theirs / own
        work = f"Read {scalars:,} scalars in {os.path.getsize(path) / 1e6:,.0f} MB"
        result, met = (
            f"{faster:.1f}x faster in CPU time, start-up aside",
            faster > 1 and ours.mib < 200,
        )
        row(work, ours, f"TensorBoard's {loader}: {peer}", result, "1x, 200 MiB", met)
    count *= 5
    size = os.path.getsize(write_apart("dense", count, round(760_000_000 * bench.share)))
    ours = once(f"{CKPTCTL} ls dense --by eval/loss")
    work = f"`ls --by`, {count:,} scalars in {size / 1e6:,.0f} MB"
    row(work, ours, "", f"{count / ours.seconds:,.0f} a second", "200 MiB", ours.mib < 200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="of the full sizes")
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.parent) as scratch:
        os.chdir(scratch)
        os.environ["CKPTCTL_DB"] = "index.db"
        print("| Work | ckptctl | Peer | Result | Target | |\n|---|---|---|---|---|---|")
        measure(Bench(args.repeat, args.share))


if __name__ == "__main__":
    main()
