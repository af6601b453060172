"""Time ckptctl where each operation waits, and print the rows for docs/performance.md.

    python benchmarks/slow.py [--repeat N] [--only NAME ...] [--in DIRECTORY]

Run it in a clone, whose history has the first release. Needs Linux and `cc`. `store` also needs
the `s3` extra, `weed` and `rclone` (conda-forge has seaweedfs and rclone).
"""

from __future__ import annotations

import argparse
import io
import os
import shlex
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import latency
import runs
import s3
from run import CKPTCTL, Bench, Cost, drop_index, once, row

CLONE = Path(__file__).resolve().parent.parent
FIRST_RELEASE = "921fa0a"
VERL = CLONE / "fixtures/torch-runs/verl-ppo/global_step_50"
DISK_SECONDS, STORE_SECONDS = 0.001, 0.020


def verl_run(root: Path, ranks: int, saves: int) -> int:
    """Returns the number of files in a save. They are hard links to shards that verl wrote."""
    root.mkdir(parents=True)
    for step in range(10, 10 * saves + 1, 10):
        save = root / f"global_step_{step}"
        (save / "actor").mkdir(parents=True)
        for kind in ("model", "optim", "extra_state"):
            names = (f"{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks))
            first, *others = (save / "actor" / name for name in names)
            first.write_bytes(shard(kind))
            for path in others:
                path.hardlink_to(first)
        shutil.copyfile(VERL / "data.pt", save / "data.pt")
    (root / "latest_checkpointed_iteration.txt").write_text(str(step))
    return 3 * ranks + 1


def shard(kind: str) -> bytes:
    """As in a real job, the weights and the optimizer are too large for one small read."""
    stream = io.BytesIO(next(VERL.glob(f"actor/{kind}_*_rank_0.pt")).read_bytes())
    if kind != "extra_state":
        with zipfile.ZipFile(stream, "a") as archive:
            archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/padding", bytes(1 << 17))
    return stream.getvalue()


class Slow(Bench):
    def on_disk(
        self, disk: latency.Disk, arguments: str, before: Callable[[], object] = int
    ) -> tuple[Cost, int, Cost, int]:
        """Our cost and operations, then the first release's, which only waits, and runs once."""

        def fresh() -> None:
            drop_index()
            before()
            disk.reset()

        command = f"{disk.prefix} {CKPTCTL} {arguments}"
        ours = self.time(command, fresh), disk.operations
        fresh()
        return *ours, once(f"PYTHONPATH=first {command}"), disk.operations

    def disk(self) -> None:
        once(
            f"mkdir first && git -C {shlex.quote(str(CLONE))} archive {FIRST_RELEASE} ckptctl >tar"
        )
        once("tar -xf tar -C first")
        root = Path("nfs").resolve()
        disk, run = latency.Disk(root, DISK_SECONDS), root / "run"

        def fresh() -> None:
            shutil.rmtree(run, ignore_errors=True)
            runs.make(run, 32, 60)

        for name, options in (("audit", ""), ("prune", "--keep-last 6 --apply")):
            arguments = f"{name} {shlex.quote(str(run))} {options}"
            ours, count, first, before = self.on_disk(disk, arguments, fresh)
            faster = first.seconds / ours.seconds
            peer = f"first release: {first.seconds:.2f} s, {before:,} operations"
            result = f"{faster:.1f}x faster, {count:,} operations"
            row(f"`{name}` at 1 ms, 32 ranks of 60 saves", ours, peer, result, "4x", faster >= 4)

        files = verl_run(root / "verl", 256, 40)
        ours, count, first, before = self.on_disk(disk, f"latest {shlex.quote(f'{root}/verl')}")
        faster, each = first.seconds / ours.seconds, count / files
        row(
            "`latest` at 1 ms, verl, 256 ranks of 40 saves",
            ours,
            f"first release: {first.seconds:.2f} s, {before / files:.1f} operations a file",
            f"{faster:.1f}x faster, {each:.1f} operations for each of one save's {files} files",
            "10x, 4 operations",
            faster >= 10 and each <= 4,
        )

    def store(self) -> None:
        for number in range(100):
            runs.make(Path(f"many/{number}"), 2, 10)
        with s3.serving(Path("s3")):
            once("rclone copy --transfers 16 --no-check-dest --s3-no-head many cold:bucket/many")
            proxy = latency.Proxy(urlsplit(os.environ["AWS_ENDPOINT_URL"]).port, STORE_SECONDS)
            os.environ.update(AWS_ENDPOINT_URL=proxy.url, RCLONE_CONFIG_COLD_ENDPOINT=proxy.url)

            def fresh() -> None:
                drop_index()
                proxy.reset()

            for work, before, target in (("first", fresh, 12), ("repeated", proxy.reset, 6)):
                floor = self.time("rclone size --fast-list cold:bucket/many", proxy.reset).seconds
                peer = f"`rclone size --fast-list`: {floor:.2f} s, {proxy.requests} requests"
                ours = self.time(f"{CKPTCTL} audit s3://bucket/many", before)
                ratio = ours.seconds / floor
                result = f"{ratio:.1f}x `rclone`, {proxy.requests:,} requests"
                work = f"{work} `audit` of 100 small runs on S3 at 20 ms"
                row(work, ours, peer, result, f"{target}x", ratio <= target)


def main() -> None:
    names = ["disk", "store"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=names, default=names)
    parser.add_argument("--in", dest="parent", help="where to put the scratch directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.parent) as scratch:
        os.chdir(scratch)
        os.environ["CKPTCTL_DB"] = "index.db"
        print("| Work | ckptctl | Peer | Result | Target | |\n|---|---|---|---|---|---|")
        for name in args.only:
            getattr(Slow(args.repeat, share=1), name)()


if __name__ == "__main__":
    main()
