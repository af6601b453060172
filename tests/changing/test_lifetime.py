"""A job that saves, crashes, rolls back and is pruned and repaired, in any order."""

import os
import random

import pytest

import ckptctl
from tests.jobs import Job
from tests.support import tree

SERIES = 3


def a_policy(rng):
    choices = {
        "keep_last": range(1, 5),
        "keep_every": [1000, 1700],
        "keep_hourly": range(1, 5),
        "keep_within": ["20m"],
        "keep_size": ["5kB"],
    }
    names = rng.sample([*choices], rng.randint(1, 3))
    return ckptctl.Policy(**{name: rng.choice(choices[name]) for name in names})


class Life:
    def __init__(self, home, rng):
        self.root, self.rng = home / "run", rng
        self.settings = {"world_size": SERIES - 1, "db": home / "index.db"}
        self.attempt, self.written_in, self.line, self.pins = 0, {}, [], set()
        self.job = Job(self.root, SERIES - 1, offsets=[0, rng.choice([0, 4000]), 0])
        for _ in range(3):
            self.save(range(SERIES))

    def save(self, only):
        step = self.job.step + 500
        self.job.save(step, only)
        self.line = [s for s in self.line if s < step] + [step]
        self.written_in.update({(n, step): self.attempt for n in only})

    def on_disk(self, step):
        return [self.job.file(n, step).exists() for n in range(SERIES)]

    def usable(self):
        attempts = {s: {self.written_in.get((n, s)) for n in range(SERIES)} for s in self.line}
        return [s for s in self.line if len(attempts[s]) == 1 and all(self.on_disk(s))]

    def restart(self, step):
        self.attempt += 1
        self.job.restart(step)

    def train(self):
        for _ in range(self.rng.randint(1, 4)):
            self.save(range(SERIES))

    def crash(self):
        self.save(self.rng.sample(range(SERIES), self.rng.randint(1, 2)))
        if self.usable() and self.rng.random() < 0.5:
            ckptctl.repair(self.root, apply=True, **self.settings)
            self.line = [step for step in self.line if step <= self.usable()[-1]]
            assert ckptctl.audit(self.root, **self.settings).ok
        self.restart([0, *self.usable()][-1])

    def roll_back(self):
        step = self.rng.choice(self.usable())
        if self.rng.random() < 0.5:
            ckptctl.repair(self.root, to=step, apply=True, **self.settings)
            self.line = [s for s in self.line if s <= step]
        self.restart(step)

    def pin(self):
        step = self.rng.choice(self.usable())
        ckptctl.pin(self.root, step, **self.settings)
        self.pins.add(step)

    def prune(self):
        policy, trash = a_policy(self.rng), self.rng.random() < 0.5
        usable, before = self.usable(), tree(self.root)
        needed = {*usable[-(policy.keep_last or 1) :], *self.pins}
        needed |= {step for _, step in self.written_in if step > usable[-1]}
        had = {step: self.on_disk(step) for _, step in self.written_in}
        ckptctl.prune(self.root, policy, apply=True, trash=trash, **self.settings)
        after = tree(self.root)
        assert all(self.on_disk(step) == had[step] for step in needed)
        assert all(all(self.on_disk(step)) or not any(self.on_disk(step)) for step in usable)
        assert all(after[name] == before[name] for name in after if "checkpoint" not in name)
        ckptctl.prune(self.root, policy, apply=True, trash=trash, **self.settings)
        assert tree(self.root) == after
        (run,) = ckptctl.audit(self.root, **self.settings).runs
        assert not {finding.code for finding in run.findings} & {"broken-save", "no-data", "gap"}

    def the_resume_point_is_the_truth(self):
        try:
            named = ckptctl.latest(self.root, **self.settings).step
        except ckptctl.NoUsableCheckpoint:
            named = None
        assert named == [None, *self.usable()][-1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 40))))
def test_the_promises_hold_through_a_life(seed, tmp_path):
    life = Life(tmp_path, random.Random(seed))
    events = [life.train, life.crash, life.roll_back, life.pin, life.prune, life.prune]
    for _ in range(16):
        life.rng.choice(events if life.usable() else [life.train])()
        life.the_resume_point_is_the_truth()
