"""The two real runs that turn to NaN, and others made of their saves."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ckptctl
from ckptctl.scan import sampling
from tests.formats import helpers as h
from tests.jobs import SHARD, START, write_state
from tests.support import FIXTURES, cli_json

RUNS = FIXTURES / "nan-runs"
NOW = ("--apply", "--stopped")
_SOURCES = {"f": 40, "N": 60}


def copy(name, target):
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    for path in run.glob("checkpoint-*"):
        h.date(path, h.START + 60 * h.step_of(path))
    return run


def write(run, step, kind, name="ckpt"):
    """One TensorFlow save: `f` is finite and `N` is NaN."""
    for suffix in (SHARD, ".index"):
        file = Path(run) / f"{name}-{step}{suffix}"
        shutil.copyfile(RUNS / f"tf-nan/ckpt-{_SOURCES[kind]}{suffix}", file)
        h.date(file, START)


def made(run, kinds, steps=None, times=None):
    """A TensorFlow run with a save for each letter, at steps 10, 20 and so on."""
    steps = steps or range(10, 10 * len(kinds) + 1, 10)
    run.mkdir(exist_ok=True)
    for step, kind in zip(steps, kinds, strict=True):
        write(run, step, kind)
    times = times or [START + 60 * n for n in range(len(kinds))]
    write_state(run, [f"ckpt-{step}" for step in steps], times)
    return run


def go_on(run, *steps):
    """The job saves these steps, with finite weights."""
    for step in steps:
        if (run / "checkpoint").exists():
            lines = (run / "checkpoint").read_text().splitlines()
            names = [line.split('"')[1] for line in lines if "_paths" in line]
            times = [float(line.split()[1]) for line in lines if "_timestamps" in line]
            write(run, step, "f")
            write_state(run, [*names, f"ckpt-{step}"], [*times, times[-1] + 600])
        else:
            save = shutil.copytree(RUNS / "hf-nan/checkpoint-20", run / f"checkpoint-{step}")
            state = (save / "trainer_state.json").read_text()
            state = state.replace('"global_step": 20', f'"global_step": {step}')
            (save / "trainer_state.json").write_text(state)
            h.date(save, h.START + 86400 + 60 * step)


def present(run):
    saves = [*run.glob("ckpt-*.index"), *run.glob("checkpoint-*")]
    return sorted(int(path.stem.rpartition("-")[2]) for path in saves)


def latest(run, *options):
    return cli_json("latest", run, *options)["step"]


def removed(run, *options, command="prune"):
    (plan,) = cli_json(command, run, *options)["runs"]
    return [one["step"] for one in plan["remove"]]


def statuses(run, **settings):
    (listing,) = ckptctl.ls(run, **settings).runs
    return {row.step: row.status for row in listing.checkpoints}


def problems(run, **settings):
    (audit,) = ckptctl.audit(run, **settings).runs
    return [finding for finding in audit.findings if finding.severity != "info"]


@contextmanager
def sampled(states=lambda checkpoint: None):
    """The steps that are sampled. `states` may give the answer for a checkpoint."""
    real, steps = sampling.sample, []

    def sample(storage, format, checkpoint, thorough=False):
        steps.append(checkpoint.step)
        if state := states(checkpoint):
            return sampling.Sample(state, "it is encrypted")
        return real(storage, format, checkpoint, thorough)

    with mock.patch.object(sampling, "sample", sample):
        yield steps


def ranks(run, count, kinds, odd):
    """Ranks that train apart. Rank `odd` saves `kinds`, and the others stay finite."""
    run.mkdir(exist_ok=True)
    for rank in range(count):
        made(run / f"rank_{rank}", kinds if rank == odd else "f" * len(kinds))
    return run
