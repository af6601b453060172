"""Time `ckptctl du` beside `du -s`, and print the rows for docs/performance.md.

python benchmarks/space.py [--repeat N] [--in DIRECTORY]
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import runs
from run import CKPTCTL, Bench, once, row


def measure(bench: Bench) -> None:
    """In a directory that holds the large run."""
    once(f"{CKPTCTL} du large")
    floor = bench.time("du -s large").seconds
    for work, options, target in (
        ("`du`", "", 4),
        ("`du --check files`, which also plans the savings", " --check files", None),
    ):
        ours = bench.time(f"{CKPTCTL} du large{options}")
        ratio = ours.seconds / floor
        peer, result = f"`du -s`: {floor:.2f} s", f"{ratio:.1f}x `du -s`"
        if target:
            row(work, ours, peer, result, f"{target}x", ratio <= target)
        else:
            print(f"| {work} | {ours} | {peer} | {result} | none | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.parent) as scratch:
        os.chdir(scratch)
        os.environ["CKPTCTL_DB"] = "index.db"
        runs.make(Path("large"), 256, 182)
        once("sync")
        print("| Work | ckptctl | Peer | Result | Target | |\n|---|---|---|---|---|---|")
        measure(Bench(args.repeat, share=1))


if __name__ == "__main__":
    main()
