"""Cached and fresh audits agree, whatever happens to a run between them.

A failure prints the moves that led to it. EXAMPLES sets the number of lives of each kind.
"""

import os
import random
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

import ckptctl
from ckptctl.errors import CkptctlError
from tests.formats.trainers import SPECIMENS
from tests.jobs import SHARD, Job
from tests.lifetime.trainers import INTERVAL, TRAINERS
from tests.metrics import logs
from tests.reading.audit_pairs import NAN, Pair, rewrite

EXAMPLES = int(os.environ.get("EXAMPLES", 1))
RANKS = 9
OPTIONS = [
    {"max_age": "2h"},
    {"max_age": "3x"},
    {"stopped": True},
    {"check": "files"},
    {"check": "state"},
    {"world_size": 1},
    {"world_size": RANKS},
    {"world_size": RANKS + 1},
    {"exclude": "*.pt"},
    {"step_pattern": r"(\d+)0$"},
    {"rank_pattern": r"rank_(\d)"},
]


class ManyRanks:
    """A TensorFlow job with enough ranks for most to be left out."""

    def __init__(self, root, rng):
        offsets = [0] * (RANKS + 1)
        offsets[rng.randrange(RANKS + 1)] = rng.choice([0] * 6 + [20, -70, 4000])
        self.job, self.rng = Job(root, RANKS, rng.choice([None, 4]), offsets), rng

    now = property(lambda self: self.job.now)
    step = property(lambda self: self.job.step)

    def save(self, crash=False):
        rng, series = self.rng, range(RANKS + 1)
        only = rng.sample(series, rng.choice([1, 5, RANKS, RANKS])) if crash else None
        late = {rng.choice(series): rng.choice([0] * 24 + [2, 2, 25, 100, 600])}
        self.job.save(self.step + rng.choice([INTERVAL] * 24 + [1, 120]), only, late)

    def restart(self, step):
        self.job.restart(step)


class Life:
    def __init__(self, pair, root, rng, trainer=None):
        self.pair, self.root, self.rng, self.trainer = pair, root, rng, trainer
        self.options, self.harmed = {}, []

    def file(self):
        files = sorted(path for path in self.root.rglob("*") if path.is_file())
        return self.rng.choice([path for path in files if ".ckptctl" not in path.parts] or files)

    def step(self):
        (run,) = ckptctl.ls(self.root, db=self.pair.db.with_suffix(".ls")).to_json()["runs"][:1]
        return self.rng.choice([c["step"] for c in run["checkpoints"]] or [0])

    def save(self):
        if self.trainer:
            self.trainer.save()
            self.pair.now = self.trainer.now + 10

    def crash(self):
        if self.trainer:
            self.trainer.save(crash=True)

    def go_back(self):
        if self.trainer:
            self.trainer.restart(max(0, self.trainer.step - INTERVAL * self.rng.randrange(3)))
            self.save()

    def wait(self):
        self.pair.now += self.rng.choice([1, 400, 1600, 10**5, -3000])

    def fill_the_disk(self):
        self.pair.free = self.rng.choice([0, 5000, 10**12])

    def change_options(self):
        self.options = {} if self.options else self.rng.choice(OPTIONS)

    def flip_a_byte(self):
        content = bytearray((file := self.file()).read_bytes())
        if content:
            self.harmed.append((file, bytes(content)))
            content[self.rng.randrange(len(content))] ^= 1
            rewrite(file, content)

    def set_a_pointer_back(self):
        states = [*self.root.rglob("checkpoint"), *self.root.glob("latest*")]
        if states and self.trainer:
            self.harmed.append((file := self.rng.choice(sorted(states)), file.read_bytes()))
            step = self.trainer.step
            rewrite(file, file.read_bytes().replace(b"%d" % step, b"%d" % (step - INTERVAL), 1))

    def lose_a_file(self):
        self.harmed.append((file := self.file(), file.read_bytes()))
        file.unlink()

    def mend(self):
        while self.harmed:
            file, content = self.harmed.pop()
            file.write_bytes(content)

    def add_a_file(self):
        name = self.rng.choice(["train.log", "extra.pt", f"checkpoint.tmp{'0' * 32}", "x-7.index"])
        with (self.file().parent / name).open("ab") as file:
            file.write(b"PK\3\4")

    def link_a_file(self):
        """To a copy outside the run, or to a half of one. Later harm goes through the link."""
        content = (file := self.file()).read_bytes()
        target = self.root.with_name(f"target-{self.rng.random()}")
        target.write_bytes(content[: self.rng.choice([None, None, len(content) // 2])])
        file.unlink()
        file.symlink_to(target)

    def log_events(self):
        where = self.rng.choice([self.root, self.root / "logs", self.root.with_name("logs")])
        times = [
            self.pair.now - logs.START - 10 * n for n in reversed(range(self.step() // 10 + 2))
        ]
        pause = self.rng.choice([0, 5000])
        rows = [("loss", 10 * n, at - pause * (n < 60), 1.0) for n, at in enumerate(times[-200:])]
        logs.write_events(where, rows)

    def turn_to_nan(self):
        if indexes := sorted(self.root.rglob(f"*-{self.step()}.index")):
            prefix = self.rng.choice(indexes[:1] + indexes).with_suffix("")
            for end in (".index", SHARD):
                shutil.copy(f"{NAN}{end}", f"{prefix}{end}")

    def lose_a_directory(self):
        if (directory := self.file().parent) != self.root:
            shutil.rmtree(directory)

    def look(self):
        command = self.rng.choice([ckptctl.drift, ckptctl.du, ckptctl.log, ckptctl.lineage.scan])
        command(self.root, db=self.pair.db)

    def copy_in_place(self):
        shutil.copytree(self.root, copy := self.root.with_name("copy"), symlinks=True)
        shutil.rmtree(self.root)
        copy.rename(self.root)

    def prune(self):
        policy = ckptctl.Policy(keep_last=3)
        trash = self.rng.random() < 0.5
        ckptctl.prune(self.root, policy, trash=trash, **self.changing())

    def repair(self):
        ckptctl.repair(self.root, to=self.rng.choice([None, self.step()]), **self.changing())

    def undo(self):
        ckptctl.undo(self.root, **self.changing())

    def pin(self):
        ckptctl.pin(self.root, self.step(), db=self.index())

    def verify(self):
        ckptctl.verify(self.root, db=self.index())

    def list(self):
        ckptctl.ls(self.root, check=self.rng.choice(["state", "files", "index"]), db=self.pair.db)

    def edit_the_index(self):
        """As an earlier release would, which knows nothing of kept audits."""
        edits = ["DELETE FROM findings", "UPDATE runs SET errors = 9", "DELETE FROM changes"]
        edits += ["UPDATE saves SET status = 'swept' WHERE rowid % 7 = 0", "DELETE FROM history"]
        edits += ["UPDATE saves SET phase = 'other'", "DELETE FROM saves WHERE rowid % 5 = 0"]
        with closing(sqlite3.connect(self.pair.db)) as index, index:
            index.execute(self.rng.choice(edits))

    def index(self):
        """Half of the commands are run on another machine."""
        return self.rng.choice([self.pair.db, self.pair.db.with_suffix(".other")])

    def changing(self):
        return {"apply": True, "stopped": True, "db": self.index()}

    def live(self, moves):
        often = [self.save, self.wait, self.change_options, self.mend] * 3 + [self.save] * 2
        harms = [self.crash, self.go_back, self.flip_a_byte, self.lose_a_file, self.add_a_file]
        commands = [self.prune, self.repair, self.undo, self.pin, self.verify, self.list]
        others = [self.fill_the_disk, self.copy_in_place, self.edit_the_index, self.look]
        others += [self.link_a_file, self.log_events, self.turn_to_nan, self.lose_a_directory]
        self.pair.audit(self.root)
        for move in self.rng.choices(
            [*often, *harms, self.set_a_pointer_back, *commands, *others], k=moves
        ):
            with suppress(CkptctlError, FileNotFoundError):
                move()
            print(move.__name__, self.options, self.pair.now, end=": ")
            self.pair.audit(self.root, **self.options)
            print(self.pair.way)


@pytest.fixture
def pair(monkeypatch, private_index):
    return Pair(monkeypatch, private_index)


def trained(kind, seed, pair, root):
    rng = random.Random(f"{kind.__name__} {seed}")
    life = Life(pair, root, rng, kind(root, rng))
    for _ in range(4):
        life.save()
    return life


@pytest.mark.parametrize("seed", range(EXAMPLES))
@pytest.mark.parametrize("kind", TRAINERS.values(), ids=TRAINERS)
def test_a_job(kind, seed, pair, tmp_path):
    trained(kind, seed, pair, tmp_path / "run").live(10 if EXAMPLES == 1 else 20)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_job_of_many_ranks(seed, pair, tmp_path):
    trained(ManyRanks, seed, pair, tmp_path / "run").live(10 if EXAMPLES == 1 else 20)


@pytest.mark.parametrize("seed", range(EXAMPLES))
@pytest.mark.parametrize("name", SPECIMENS)
def test_a_real_trainers_run(name, seed, pair, tmp_path):
    run, pair.now = SPECIMENS[name].copy(tmp_path / "run"), 2e9
    pair.audit(run)
    Life(pair, run, random.Random(f"{name} {seed}")).live(2 if EXAMPLES == 1 else 16)
    assert pair.ways["reused"]
