"""Time whole ckptctl processes beside their peers, and print the table for docs/performance.md.

    python benchmarks/run.py [--only NAME ...] [--repeat N] [--cpu] [--in DIRECTORY]

Needs tensorflow-cpu, and 3 GB of disk (8 GB for `scale`). `archive` also needs s3fs, `weed` and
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
CAT, SIZES = "`find` and `cat`", "`find` with sizes"
FLOORS = {CAT: "find {} -name '*.index' -exec cat {{}} +", SIZES: "find {} -printf '%s %p\\n'"}


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mib:.0f} MiB"


def once(command: str, cpu: bool = False) -> Cost:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, shell=True, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    wall = time.perf_counter() - start
    return Cost(usage.ru_utime + usage.ru_stime if cpu else wall, usage.ru_maxrss / 1024)


def row(work: str, ours: Cost, peer: str, result: str, target: str, met: bool | None) -> None:
    verdict = {True: "met", False: "MISSED", None: ""}[met]
    print(f"| {work} | {ours} | {peer} | {result} | {target} | {verdict} |", flush=True)


def drop_index() -> None:
    Path("index.db").unlink(missing_ok=True)


class Bench:
    """Commands run in a scratch directory that holds the runs."""

    def __init__(self, repeat: int, share: float, cpu: bool = False) -> None:
        self.repeat, self.share, self.cpu = repeat, share, cpu

    def time(self, command: str, before: Callable[[], object] = int) -> Cost:
        return self.in_turn([command], before)[0]

    def in_turn(self, commands: list[str], before: Callable[[], object] = int) -> list[Cost]:
        """So that a passing load on the machine falls on them all."""
        rounds = []
        for _ in range(self.repeat):
            before()
            rounds.append([once(command, self.cpu) for command in commands])
        return [
            Cost(statistics.median(c.seconds for c in costs), max(c.mib for c in costs))
            for costs in zip(*rounds, strict=True)
        ]

    def first_audit(self, run: str) -> Cost:
        return self.time(f"{CKPTCTL} audit {run}", drop_index)

    def latest(self) -> None:
        for ranks, run, ratio in ((8, "small", 25), (256, "large", 18)):
            ours, peer = self.in_turn([f"{CKPTCTL} latest {run}", f"{PEER} latest {run}"])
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

    def over(
        self,
        work: str,
        run: str,
        floor: str,
        most: float | None,
        before: Callable[[], object] = int,
    ) -> None:
        ours, (seconds, _) = self.in_turn(
            [f"{CKPTCTL} audit {run}", FLOORS[floor].format(run)], before
        )
        ratio, target = ours.seconds / seconds, f"{most}x" if most else "none"
        met = ratio <= most if most else None
        row(work, ours, f"{floor}: {seconds:.2f} s", f"{ratio:.1f}x", target, met)

    def audit(self) -> None:
        once(FLOORS[CAT].format("large"))
        self.over("first `audit`", "large", CAT, 2, drop_index)
        self.over("`audit`, unchanged", "large", SIZES, 3)
        self.over(
            "`audit`, one checkpoint added", "large", SIZES, 5, lambda: runs.add(Path("large"))
        )

    def _share(self, work: str, formats: list[str], count: int) -> None:
        top = runs.share(Path("share"), formats, count)
        floor = self.time(f"find {top} -type f -exec head -qc 4096 {{}} +").seconds
        first, again = self.first_audit(str(top)), self.time(f"{CKPTCTL} audit {top}")
        sizes = self.time(FLOORS[SIZES].format(top)).seconds
        peers = f"`find` and `head`: {floor:.2f} s; {SIZES}: {sizes:.2f} s"
        row(f"first `audit`, {work}", first, peers, f"unchanged: {again}", "none", None)
        shutil.rmtree(top)

    def formats(self) -> None:
        for name in runs.REAL:
            self._share(f"100 `{name}` runs", [name], 100)

    def mixed(self) -> None:
        self._share("1,000 runs of ten formats", [*runs.REAL], 1000)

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
        once("sync && find large huge -name '*.index' -exec cat {} +")
        small, big = self.first_audit("large"), self.first_audit("huge")
        slower = big.seconds / small.seconds
        work, met = "first `audit`, 10 times the large run", slower <= 11 and big.mib < 600
        row(work, big, f"the large run: {small}", f"{slower:.1f}x the time", "11x, 600 MiB", met)
        self.over(
            "the same, one checkpoint added", "huge", SIZES, None, lambda: runs.add(Path("huge"))
        )
        shutil.rmtree("huge")


def main() -> None:
    usual, slow = ["latest", "audit", "verify", "prune", "archive"], ["formats", "mixed", "scale"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*usual, *slow], default=usual)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    parser.add_argument("--share", type=float, default=1, help="of the 2 GB that `archive` moves")
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.parent) as scratch:
        os.chdir(scratch)
        os.environ["CKPTCTL_DB"] = "index.db"
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        runs.make(Path("small"), 8, 182)
        if {*args.only} & {"latest", "audit", "prune", "scale"}:
            runs.make(Path("large"), 256, 182)
        once(f"sync && {CKPTCTL} verify small && {CKPTCTL} audit small")
        print("| Work | ckptctl | Peer | Result | Target | |\n|---|---|---|---|---|---|")
        for name in args.only:
            getattr(Bench(args.repeat, args.share, args.cpu), name)()


if __name__ == "__main__":
    main()
