"""A job that saves, crashes, rolls back and is pruned and repaired, in any order."""

import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ckptctl
from tests.jobs import Job
from tests.support import tree

SERIES = 3
COUNT = st.none() | st.integers(1, 4)
POLICIES = st.builds(
    ckptctl.Policy,
    keep_last=COUNT,
    keep_every=st.sampled_from([None, 1000, 1700]),
    keep_hourly=COUNT,
    keep_within=st.sampled_from([None, "20m"]),
    keep_size=st.sampled_from([None, "5kB"]),
).filter(lambda policy: policy.has_rule)


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.root = self.home / "run"
        self.settings = {"world_size": SERIES - 1, "db": self.home / "index.db"}
        self.attempt, self.written_in, self.line, self.pins = 0, {}, [], set()

    def teardown(self):
        shutil.rmtree(self.home)

    @initialize(offset=st.sampled_from([0, 4000]))
    def start(self, offset):
        self.job = Job(self.root, SERIES - 1, offsets=[0, offset, 0])
        self.train(3)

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

    @rule(saves=st.integers(1, 4))
    def train(self, saves):
        for _ in range(saves):
            self.save(range(SERIES))

    @precondition(lambda self: self.usable())
    @rule(finishers=st.sets(st.integers(0, SERIES - 1), min_size=1, max_size=2), mend=st.booleans())
    def crash(self, finishers, mend):
        self.save(sorted(finishers))
        if self.usable() and mend:
            ckptctl.repair(self.root, apply=True, **self.settings)
            self.line = [step for step in self.line if step <= self.usable()[-1]]
            assert ckptctl.audit(self.root, **self.settings).ok
        self.restart([0, *self.usable()][-1])

    @precondition(lambda self: self.usable())
    @rule(data=st.data(), by_repair=st.booleans())
    def roll_back(self, data, by_repair):
        step = data.draw(st.sampled_from(self.usable()))
        if by_repair:
            ckptctl.repair(self.root, to=step, apply=True, **self.settings)
            self.line = [s for s in self.line if s <= step]
        self.restart(step)

    @precondition(lambda self: self.usable())
    @rule(data=st.data())
    def pin(self, data):
        step = data.draw(st.sampled_from(self.usable()))
        ckptctl.pin(self.root, step, **self.settings)
        self.pins.add(step)

    @precondition(lambda self: self.usable())
    @rule(policy=POLICIES, trash=st.booleans())
    def prune(self, policy, trash):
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

    @invariant()
    def the_resume_point_is_the_truth(self):
        try:
            named = ckptctl.latest(self.root, **self.settings).step
        except ckptctl.NoUsableCheckpoint:
            named = None
        assert named == [None, *self.usable()][-1]


TestLife = Life.TestCase
TestLife.settings = settings(
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    stateful_step_count=14,
    phases=[Phase.generate],
)
