"""Simulated trainers of each format. They write real trainers' bytes and note each file."""

import json
import os
import re
from functools import cache
from typing import NamedTuple

from tests.jobs import SHARD, START, Job
from tests.support import FIXTURES

INTERVAL = 500  # steps between saves; a step takes a second


class Written(NamedTuple):
    step: int
    attempt: int
    cut: bool = False


class Trainer:
    """`line` is the job's history: the steps that no rollback has abandoned, on disk or not.

    A subclass picks files by patterns: those `needed` to resume, all `weights`, those of the
    `model` proper, the sets that people remove `by_hand`, and those that are `optional`: the
    trainer can be told not to write them.
    """

    forgets = True  # its pointer shows a rollback, so the steps above are abandoned
    timestamps = False
    optional = ()

    def __init__(self, root, rng):
        self.root, self.rng = root, rng
        self.step, self.attempt, self.now = 0, 0, START
        self.line, self.losses = [], {}
        # A move keeps a file's time, so name and time identify it in the trash and after an undo.
        self.ledger = {}

    def note(self, name, cut=False):
        when = (self.root / name).stat().st_mtime_ns
        self.ledger[name, when] = Written(self.step, self.attempt, cut)

    def advance(self):
        self.step += INTERVAL
        self.now += INTERVAL
        self.losses.setdefault(self.step, round(self.rng.uniform(1, 3), 6))

    def extend_line(self):
        kept = [step for step in self.line if step < self.step or not self.forgets]
        self.line = sorted({*kept, self.step})

    def restart(self, step):
        self.step, self.attempt, self.now = step, self.attempt + 1, self.now + 120

    def named(self, step, pattern):
        return [name for name in self.names(step) if re.search(pattern, name)]


class TensorFlow(Trainer):
    """A shared series, which holds the model, and two ranks."""

    timestamps = True
    needed = "."
    weights = model = "^ckpt-"
    by_hand = ("^ckpt-", "^iter_rank", "^iter_rank_01", r"\.index$", r"\.data-")

    def __init__(self, root, rng):
        super().__init__(root, rng)
        self.job = Job(root, 2, offsets=[0, rng.choice([0, 4000]), 0])
        self.settings = {"world_size": 2}
        self.pointers = [manager.directory / "checkpoint" for manager in self.job.managers]

    def names(self, step, series=range(3)):
        files = [self.job.file(n, step, suffix) for n in series for suffix in (SHARD, ".index")]
        return [str(file.relative_to(self.root)) for file in files]

    def save(self, crash=False):
        self.advance()
        series = self.rng.sample(range(3), self.rng.randint(1, 2)) if crash else range(3)
        self.job.save(self.step, series)
        for name in self.names(self.step, series):
            self.note(name)
        self.extend_line()

    def restart(self, step):
        super().restart(step)
        self.job.restart(step)
        for manager in self.job.managers:  # it drops entries with no time, as in a rebuilt file
            manager.listed = {name: when for name, when in manager.listed.items() if when}

    def would_load(self):
        return {int(re.search(r'-(\d+)"', file.read_text())[1]) for file in self.pointers}


@cache
def _template(save, order):
    """The files of a real save, in the order in which its trainer writes them."""
    top = FIXTURES / "torch-runs" / save
    files = {str(p.relative_to(top)): p.read_bytes() for p in sorted(top.rglob("*")) if p.is_file()}
    return {name: files[name] for pattern in order for name in files if re.search(pattern, name)}


class Directories(Trainer):
    """A directory for each step. A step that is saved again is written over in place."""

    forgets = False
    pointers = ()

    def __init__(self, root, rng):
        super().__init__(root, rng)
        self.files = _template(rng.choice(self.templates), self.order)
        self.settings = {}

    def names(self, step):
        return [f"{self.prefix}{step}/{name}" for name in self.files]

    def content(self, name):
        return self.files[name]

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, (self.now, self.now))

    def save(self, crash=False):
        self.advance()
        names = self.names(self.step)
        dies_in = self.rng.choice(self.named(self.step, self.needed)) if crash else None
        for name, source in zip(names, self.files, strict=True):
            if name == dies_in and self.rng.random() < 0.3:  # between two files
                break
            content = self.content(source)
            self.write(name, content[: len(content) // 2] if name == dies_in else content)
            self.note(name, cut=name == dies_in)
            if name == dies_in:
                break
        self.finish(crash)

    def finish(self, crash):
        self.extend_line()

    def steps_with(self, pattern):
        found = (path.relative_to(self.root).parts[0] for path in self.root.glob(pattern))
        return [int(name.removeprefix(self.prefix)) for name in found]


class HuggingFace(Directories):
    prefix = "checkpoint-"
    templates = ("hf-2rank/checkpoint-10", "hf-sharded/checkpoint-10")
    order = ("config", "^model", "training_args", "optimizer", "scheduler", "rng", "trainer_state")
    needed = "/(model|optimizer|scheduler|rng|trainer_state)"
    weights = model = "/model"
    optional = ("optimizer|scheduler|rng",)
    by_hand = ("optimizer", "optimizer|scheduler|rng", "optimizer|scheduler|rng|trainer_state")

    def content(self, name):
        if name != "trainer_state.json":
            return self.files[name]
        steps = range(INTERVAL, self.step + 1, INTERVAL)
        history = [{"step": step, "eval_loss": self.losses[step]} for step in steps]
        state = {"global_step": self.step, "save_steps": INTERVAL, "max_steps": 10**6}
        return json.dumps(
            {**json.loads(self.files[name]), **state, "log_history": history}
        ).encode()

    def would_load(self):
        return {max(self.steps_with("checkpoint-*"))}


class Verl(Directories):
    prefix = "global_step_"
    templates = ("verl-ppo/global_step_50",)
    order = ("^actor/.*pt$", "^actor/.*json$", "^critic/.*pt$", "^critic/.*json$", "^data")
    needed = r"\.pt$"
    weights, model = "/model_", "actor/model_"
    optional = ("actor/optim_", "actor/extra_", "critic/optim_", "critic/extra_")
    by_hand = ("/optim_", "/optim_|/extra_state_", "actor/optim_", "rank_1")
    forgets = True

    def __init__(self, root, rng):
        super().__init__(root, rng)
        self.pointers = [root / "latest_checkpointed_iteration.txt"]

    def finish(self, crash):
        if not crash:
            self.write(self.pointers[0].name, str(self.step).encode())
            self.extend_line()

    def would_load(self):
        return {int(self.pointers[0].read_text())}


class Dcp(Directories):
    prefix = "step-"
    templates = ("dcp-2rank/step-10",)
    order = ("distcp", "metadata")
    needed = weights = model = "."
    by_hand = ("__1_", "distcp", "metadata")

    def would_load(self):
        return {max(self.steps_with("step-*/.metadata"))}


TRAINERS = {"tensorflow": TensorFlow, "huggingface": HuggingFace, "verl": Verl, "dcp": Dcp}
