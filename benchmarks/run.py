"""Time whole ckptctl processes beside their peers, and print the table for docs/performance.md.

    python benchmarks/run.py [--scale] [--repeat N] [--only NAME ...] [--in DIRECTORY]

Needs tensorflow-cpu, and 3 GB of disk (8 GB with --scale). `archive` also needs s3fs, `weed` and
`rclone` (conda-forge has seaweedfs and rclone), and 6 GB more, plus 4 GB for each repeat.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import runs
import s3

PYTHON = shlex.quote(sys.executable)
CKPTCTL = f"{PYTHON} -m ckptctl"
PEER = f"{PYTHON} {shlex.quote(str(Path(__file__).with_name('peer.py')))}"


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mib:.0f} MiB"


def once(command: str) -> Cost:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, shell=True, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def row(work: str, ours: Cost, peer: str, result: str, target: str, met: bool) -> None:
    print(
        f"| {work} | {ours} | {peer} | {result} | {target} | {'met' if met else 'MISSED'} |",
        flush=True,
    )


class Bench:
    """Commands run in a scratch directory that holds the runs."""

    def __init__(self, repeat: int, share: float) -> None:
        self.repeat, self.share = repeat, share

    def time(self, command: str, before: Callable[[], object] = int) -> Cost:
        costs = []
        for _ in range(self.repeat):
            before()
            costs.append(once(command))
        return Cost(statistics.median(c.seconds for c in costs), max(c.mib for c in costs))

    def first_audit(self, run: str) -> Cost:
        return self.time(f"{CKPTCTL} audit {run}", lambda: Path("index.db").unlink(missing_ok=True))

    def latest(self) -> None:
        for ranks, run, ratio in ((8, "small", 15), (256, "large", 10)):
            ours, peer = self.time(f"{CKPTCTL} latest {run}"), self.time(f"{PEER} latest {run}")
            faster = peer.seconds / ours.seconds
            target = f"{ratio}x{', 60 MiB' if ranks == 8 else ''}"
            met = faster >= ratio and (ranks > 8 or ours.mib < 60)
            row(
                f"`latest`, {ranks} ranks",
                ours,
                f"TensorFlow: {peer}",
                f"{faster:.1f}x faster",
                target,
                met,
            )

    def audit(self) -> None:
        peer, first = self.time(f"{PEER} audit large"), self.first_audit("large")
        floor = self.time("find large -name '*.index' -exec cat {} +").seconds
        faster = peer.seconds / first.seconds
        peers = f"TensorFlow: {peer}; `find` and `cat`: {floor:.2f} s"
        met = faster >= 2.5 and first.mib < 250
        row("first `audit`", first, peers, f"{faster:.1f}x faster", "2.5x, 250 MiB", met)
        again = self.time(f"{CKPTCTL} audit large")
        floor = self.time("find large -printf '%s %p\\n'").seconds
        faster = peer.seconds / again.seconds
        peers = f"the same script; `find`: {floor:.2f} s"
        row("repeated `audit`", again, peers, f"{faster:.1f}x faster", "5x", faster >= 5)

    def verify(self) -> None:
        once(f"{PEER} write-2gb heavy && sync && cat heavy/*")
        cat, ours = self.time("cat heavy/*").seconds, self.time(f"{CKPTCTL} verify heavy")
        start = self.time(f"{CKPTCTL} verify {runs.make(Path('tiny'), 0, 4)}").seconds
        ratio = (ours.seconds - start) / cat
        result = f"{ratio:.1f}x `cat`, less {start:.2f} s of start-up"
        row(
            "`verify`, 2 GB",
            ours,
            f"`cat`: {cat:.2f} s",
            result,
            "2x, 200 MiB",
            ratio <= 2 and ours.mib < 200,
        )
        shutil.rmtree("heavy")

    def prune(self) -> None:
        def fresh() -> None:
            once("rm -rf copy index.db && cp -r large copy && sync")

        command = f"{CKPTCTL} prune copy --keep-last 18"
        scan, ours = self.time(command, fresh).seconds, self.time(f"{command} --apply", fresh)
        files = (f"copy/{path.relative_to('large')}" for path in Path("large").rglob("*.*"))
        Path("gone").write_text("\n".join(path for path in files if not os.path.exists(path)))
        rm = self.time("xargs rm < gone", fresh).seconds
        ratio = (ours.seconds - scan) / rm
        result = f"{ratio:.1f}x `rm`, less {scan:.2f} s of scan"
        row("`prune` of 90%", ours, f"`xargs rm`: {rm:.2f} s", result, "3x", ratio <= 3)

    def archive(self) -> None:
        def fresh() -> None:
            once("rm -rf copy index.db && cp -r ended copy && sync")
            os.environ["TO"] = f"bucket/{time.time_ns()}"

        once(f"{PEER} write-2gb ended {self.share}")
        with s3.serving(Path("s3")):
            once("rclone copy ended cold:bucket/first")  # a new server is slow for whoever is first
            command = f"{CKPTCTL} archive copy --to s3://$TO --whole-run --stopped --apply"
            ours, peer = self.time(command, fresh), self.time("rclone move copy cold:$TO", fresh)
        ratio = ours.seconds / peer.seconds
        work, met = f"`archive` to S3, {2 * self.share:g} GB", ratio <= 1.5 and ours.mib < 300
        row(work, ours, f"`rclone move`: {peer}", f"{ratio:.1f}x `rclone`", "1.5x, 300 MiB", met)
        once("rm -r ended copy s3")

    def scale(self) -> None:
        runs.make(Path("huge"), 2560, 182)
        for number in range(1000):
            runs.make(Path(f"many/{number // 100}/{number}"), 2, 10)
        for work, whole, tenth, memory in (
            ("first `audit`, 10 times the large run", "huge", "large", 12),
            ("first `audit`, 1,000 small runs", "many", "many/0", 1.25),
        ):
            big, small = self.first_audit(whole), self.first_audit(tenth)
            slower, larger = big.seconds / small.seconds, big.mib / small.mib
            result = f"{slower:.1f}x the time, {larger:.1f}x the memory"
            row(
                work,
                big,
                f"a tenth of it: {small}",
                result,
                "linear",
                slower <= 12 and larger <= memory,
            )


def main() -> None:
    names = ["latest", "audit", "verify", "prune", "archive"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="also a million files, and 1,000 runs")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="of the 2 GB that `archive` moves")
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.parent) as scratch:
        os.chdir(scratch)
        os.environ["CKPTCTL_DB"] = "index.db"
        runs.make(Path("small"), 8, 182)
        if args.scale or {*args.only} - {"verify", "archive"}:
            runs.make(Path("large"), 256, 182)
        once(f"sync && {CKPTCTL} verify small")
        print("| Work | ckptctl | Peer | Result | Target | |\n|---|---|---|---|---|---|")
        for name in [*args.only, *(["scale"] if args.scale else [])]:
            getattr(Bench(args.repeat, args.share), name)()


if __name__ == "__main__":
    main()
