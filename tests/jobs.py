"""A simulated TensorFlow job: a manager's bookkeeping, with bundles that TensorFlow wrote."""

import os
from pathlib import Path

from tests.support import FIXTURES, cli_json

START = 1_724_000_000.0
_REAL = FIXTURES / "tf-runs/preserved/ckpt-12000"
SHARD = ".data-00000-of-00001"
INDEX_BYTES = Path(f"{_REAL}.index").read_bytes()
DATA_BYTES = Path(f"{_REAL}{SHARD}").read_bytes()


def write_bundle(prefix, mtime=None):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in ((SHARD, DATA_BYTES), (".index", INDEX_BYTES)):
        Path(f"{prefix}{suffix}").write_bytes(content)
        if mtime is not None:
            os.utime(f"{prefix}{suffix}", (mtime, mtime))


def write_state(directory, names, times=(), pointer=None, origin=None):
    def spelled(name):
        return name.replace("\\", "\\\\").replace('"', '\\"')

    lines = [f'model_checkpoint_path: "{spelled(pointer or names[-1])}"']
    lines += [f'all_model_checkpoint_paths: "{spelled(name)}"' for name in names]
    lines += [f"all_model_checkpoint_timestamps: {float(time)!r}" for time in times]
    lines += [f"last_preserved_timestamp: {origin!r}"] if origin else []
    Path(directory).mkdir(parents=True, exist_ok=True)
    (Path(directory) / "checkpoint").write_text("\n".join(lines) + "\n")


def write_series(directory, steps, times=None, name="ckpt", pointer=None):
    """One series with its files, at 1 s a step unless `times` says otherwise."""
    times = [START + step for step in steps] if times is None else times
    for step in steps:
        write_bundle(Path(directory) / f"{name}-{step}", START + step)
    write_state(directory, [f"{name}-{s}" for s in steps], times, pointer and f"{name}-{pointer}")
    return Path(directory)


class Manager:
    def __init__(self, directory, name, keep, offset, origin):
        self.directory, self.name, self.keep, self.offset = Path(directory), name, keep, offset
        self.origin = origin + offset - 1
        self.listed = {}
        self.directory.mkdir(parents=True, exist_ok=True)

    def restart(self):
        """A new manager takes its list from the state file, which ckptctl may have changed."""
        state = self.directory / "checkpoint"
        lines = state.read_text().splitlines() if state.exists() else []
        names = [line.split('"')[1] for line in lines if "_paths" in line]
        times = [float(line.split()[1]) for line in lines if "_timestamps" in line]
        self.listed = dict(zip(names, times, strict=False)) if times else dict.fromkeys(names)

    def save(self, step, now, timestamps=True, listed=True):
        name = f"{self.name}-{step}"
        write_bundle(self.directory / name, now)
        if not listed:
            return
        self.listed.pop(name, None)
        self.listed[name] = now + self.offset
        while self.keep and len(self.listed) > self.keep:
            oldest = next(iter(self.listed))
            del self.listed[oldest]
            for suffix in (".index", SHARD):
                (self.directory / f"{oldest}{suffix}").unlink(missing_ok=True)
        times = self.listed.values() if timestamps else ()
        write_state(self.directory, [*self.listed], times, origin=timestamps and self.origin)


class Job:
    """Series 0 is shared, and series n is rank n-1. A step takes a second."""

    def __init__(self, root, ranks=2, keep=None, offsets=None, start=START, timestamps=True):
        self.root, self.now, self.step, self.timestamps = Path(root), start, 0, timestamps
        keep = keep if isinstance(keep, list) else [keep] * (ranks + 1)
        offsets = offsets or [0] * (ranks + 1)
        places = [(self.root, "ckpt")]
        places += [(self.root / f"iter_rank_{r:02}", f"iter_rank_{r:02}") for r in range(ranks)]
        self.managers = [Manager(*p, keep[n], offsets[n], start) for n, p in enumerate(places)]

    def save(self, step, only=None, late=None, listed=True):
        self.now += step - self.step
        self.step = step
        for n in range(len(self.managers)) if only is None else only:
            when = self.now + 0.01 * n + (late or {}).get(n, 0)
            self.managers[n].save(step, when, self.timestamps, listed)
        self.now += max((late or {0: 0}).values())
        return self

    def train(self, last, every=500, only=None):
        for step in range(self.step + every, last + 1, every):
            self.save(step, only)
        return self

    def restart(self, step, pause=120):
        self.step, self.now = step, self.now + pause
        for manager in self.managers:
            manager.restart()
        return self

    def file(self, series, step, suffix=".index"):
        manager = self.managers[series]
        return manager.directory / f"{manager.name}-{step}{suffix}"


def findings(path, *args):
    (run,) = cli_json("audit", path, *args, code=None)["runs"]
    return run["findings"]


def codes(path, *args):
    return sorted(finding["code"] for finding in findings(path, *args))


def latest(path, *args):
    return cli_json("latest", path, *args, code=None)["step"]


def steps_on_disk(directory, name="ckpt"):
    return sorted(int(p.stem.rpartition("-")[2]) for p in Path(directory).glob(f"{name}-*.index"))
