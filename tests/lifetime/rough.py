"""The moves of a rough life, each with what must hold after it."""

import os
import re
import shlex
import shutil
from contextlib import nullcontext

import ckptctl
from tests.lifetime.kills import killed
from tests.lifetime.oracle import must_stay
from tests.lifetime.stamped import TRAINERS, Truth, contents
from tests.lifetime.trainers import INTERVAL
from tests.support import cli

REFUSALS = (ckptctl.InputError, ckptctl.NoUsableCheckpoint, ckptctl.StorageError)


def offers(message, root):
    """The commands that a message names, with the run left out."""
    pattern = rf"ckptctl ([a-z-]+) {re.escape(str(root))}((?: --[\w-]+| \d[\w-]*)*)"
    found = re.findall(pattern, message)
    return [(command, *shlex.split(options)) for command, options in dict.fromkeys(found)]


def is_unfinished(outcome):
    """Only an unfinished change excuses a refusal."""
    return "did not finish" in str(outcome)


class RoughLife:
    """`careful`: the job runs `repair` before each start, and may then save at other steps."""

    def __init__(self, format, home, rng, careful=False, host=None):
        self.home, self.rng, self.careful = home, rng, careful
        self.trainer = TRAINERS[format](host.root / "finetune" if host else home / "run", rng)
        self.lives = host.lives if host else []  # all in this tree, the top one first
        self.lives.append(self)
        self.places = 0
        self.settings = {**self.trainer.settings, "db": home / "index.db"}
        self.pins, self.running = set(), True
        self.before = {}  # for each repair, the job's history and its pointers as they were

    @property
    def root(self):
        return self.trainer.root

    @property
    def top(self):
        return self.lives[0].root

    def tick(self):
        """The time, which passes for all the jobs in the tree."""
        trainers = [life.trainer for life in self.lives]
        for trainer in trainers:
            trainer.wait(0)
        now = max(trainer.now for trainer in trainers) + 0.05
        for trainer in trainers:
            trainer.wait(now - trainer.now)
        return now

    def truth(self, top=None):
        return Truth(self.trainer, top)

    def trash(self, root=None):
        return [self.truth(top) for top in sorted((root or self.root).glob(".ckptctl/trash/*"))]

    def anywhere(self, root=None):
        return {file for place in (self.truth(root), *self.trash(root)) for file in place.files}

    def changes(self):
        return sorted(path.stem for path in self.root.glob(".ckptctl/changes/[0-9]*.json"))

    def pointers(self):
        return [path.read_bytes() for path in self.trainer.pointers]

    def place(self):
        self.lives[0].places += 1
        return self.home / f"place{self.lives[0].places}" / "run"

    def follow(self, top):
        for life in self.lives[::-1]:
            life.trainer.move_to(top / life.root.relative_to(self.top))

    def call(self, command, *args, kill=None, **options):
        """Returns "done", "killed" or the error of a refusal, which must have changed nothing."""
        print(" ", command.__name__, *(a for a in args if isinstance(a, int)), options, kill or "")
        before, outcome = contents(self.root), "done"
        with killed(self.root, *kill) if kill else nullcontext() as dead:
            try:
                command(self.root, *args, **options, **self.settings)
            except REFUSALS as refusal:
                outcome = refusal
        if dead:
            outcome = "killed"
        elif outcome != "done":
            assert contents(self.root) == before
        print("   ", str(outcome).replace(str(self.root), "RUN"), self.truth().steps)
        return outcome

    def some_kill(self):
        files = self.rng.choice([1, len(self.trainer.names(0))])
        most = {"any": 10 + 3 * files, "file": 2 * files, "record": 3, "rmdir": 2}
        kind = self.rng.choice(["any", "file", "file", "file", "record", "rmdir"])
        return (kind, self.rng.randint(1, most[kind])) if self.rng.random() < 0.7 else None

    # The job's moves.

    def start(self, step=None):
        if self.careful and self.repair(step) != "done":
            self.undo(give_up=True)
            assert self.repair(step) == "done"
        self.trainer.restart(step or self.truth().latest)
        self.running = True
        print("  restarted from", self.trainer.step)
        if self.careful and self.trainer.forgets and self.rng.random() < 0.7:
            self.trainer.advance()  # so that it passes an abandoned save and leaves it there

    def train(self, saves=None, crash=False):
        if not self.running:
            self.start()
        for _ in range(saves or self.rng.randint(1, 3)):
            self.trainer.save(crash)
            print("  died saving" if crash else "  saved", self.trainer.step)
        self.running = not crash

    def crash(self):
        self.train(1, crash=True)

    def roll_back(self):
        self.start(self.rng.choice(self.truth().resumable[-4:]))
        self.train()

    # What befalls the files.

    def rot(self, step=None):
        """A byte changes, and `verify` finds it on another machine."""
        if not self.truth().resumable[1:]:
            self.train(2)
        step = step or self.rng.choice(self.truth().resumable[-2:])
        name = self.rng.choice(self.trainer.named(step, self.trainer.checked))
        print("  a byte changed in", name, "and verify ran")
        self.trainer.rot(name)
        ckptctl.verify(self.root, **self.settings | {"db": self.home / "theirs.db"})
        self.running = False

    def move(self):
        target = self.place()
        target.parent.mkdir()
        self.follow(self.top.rename(target))
        print("  moved")

    def copy(self):
        self.follow(shutil.copytree(self.top, self.place()))
        print("  copied")

    def copy_without_times(self, pause=None, order=None):
        self.copy()
        pause = pause or self.rng.choice([0.01, 10])
        order = order or self.rng.choice(["by name", "backwards", "shuffled"])
        files = sorted(filter(os.path.isfile, self.top.rglob("*")), reverse=order == "backwards")
        self.trainer.wait(600)
        for path in self.rng.sample(files, len(files)) if order == "shuffled" else files:
            self.trainer.wait(pause)
            os.utime(path, (self.trainer.now, self.trainer.now))
        print(f"    with new times, {pause} s apart,", order)
        for life in self.lives:
            life.running = False

    # ckptctl's moves.

    def pin(self):
        step = self.rng.choice(self.truth().loadable)
        if (outcome := self.call(ckptctl.pin, step)) == "done":
            self.pins.add(step)
        assert outcome == "done" or is_unfinished(outcome)

    def unpin(self):
        if self.pins:
            step = self.rng.choice(sorted(self.pins))
            assert self.call(ckptctl.unpin, step) == "done"
            self.pins.remove(step)

    def prune(self, trash=False, kill=None, **rules):
        before, everything = self.truth(), self.anywhere()
        if not rules:
            rules["keep_last"] = self.rng.randint(1, 3)
            if self.rng.random() < 0.3:
                rules["keep_step"] = (self.rng.choice(before.steps),)
        print("  rules", rules)
        stay = must_stay(before, rules, self.pins)
        options = {"trash": trash, "include_unlisted": self.rng.random() < 0.3, "kill": kill}
        outcome = self.call(ckptctl.prune, ckptctl.Policy(**rules), apply=True, **options)
        assert outcome in ("done", "killed") or is_unfinished(outcome)
        after = self.truth()
        assert not {file[0]: why for file, why in stay.items() if file not in after.files}
        assert not trash or self.anywhere() == everything
        if outcome == "done":
            assert all(after.of(step) in (before.of(step), set()) for step in before.resumable)

    def repair(self, to=None, kill=None):
        trainer, before, everything = self.trainer, self.truth(), self.anywhere()
        target, changes, state = (
            to or before.latest,
            self.changes(),
            (trainer.line, self.pointers()),
        )
        outcome = self.call(ckptctl.repair, to=to, apply=True, kill=kill)
        if isinstance(outcome, ckptctl.NoUsableCheckpoint) and not to:
            assert f"--to {target}" in str(outcome)  # whole weights go aside only when told to
            assert any(before.has(s, trainer.model) for s in before.steps if s > target)
            return self.repair(target, kill)
        assert outcome in ("done", "killed") or is_unfinished(outcome)
        assert self.anywhere() == everything
        assert to or self.truth().loadable == before.loadable
        assert outcome != "done" or trainer.would_load() == {target}
        self.before |= dict.fromkeys({*self.changes()} - {*changes}, state)
        if trainer.forgets and target in trainer.would_load():
            trainer.line = [step for step in trainer.line if step <= target]
        self.running = False
        return outcome

    def return_to(self, last, line):
        assert self.repair(last) == "done"
        self.trainer.line = [step for step in line if step <= last]

    def change_mind(self):
        """A repair goes too far back, and the next one returns."""
        truth, line = self.truth(), self.trainer.line
        step = self.rng.choice(truth.resumable[:-1] or truth.resumable)
        if self.repair(step) == "done" and self.trainer.forgets:
            self.check()
            self.rng.choice([self.move, self.copy_without_times])()
            self.return_to(truth.latest, line)
            self.check()
            self.train(1)

    def second_thoughts(self):
        if self.rng.random() < 0.5:
            self.prune(trash=True, kill=self.rng.choice([None, self.some_kill()]))
        else:
            self.repair(self.rng.choice(self.truth().resumable))
        self.check()
        self.rng.choice([self.undo, self.undo, self.empty_trash])(self.some_kill())

    def undo(self, kill=None, **options):
        before, everything, pointed = self.truth(), self.anywhere(), self.pointers()
        try:
            id = ckptctl.undo(self.root, **options, **self.settings).id
        except REFUSALS:
            id = None
        outcome = self.call(ckptctl.undo, apply=True, kill=kill, **options)
        assert outcome == "killed" or (outcome == "done") == bool(id)  # as the preview said
        assert self.anywhere() == everything
        after = self.truth()
        assert after.files >= before.files
        if id and id.endswith("trash"):
            is_older = after.attempt(after.latest) < before.attempt(before.latest)
            assert not is_older, "an old branch came back above a new one"
        if id in self.before and pointed != self.pointers() == self.before[id][1]:
            self.trainer.line = self.before[id][0]
        if "--partial" in str(outcome):
            self.undo(kill, **options, partial=True)
        self.running = False

    def empty_trash(self, kill=None):
        before = self.truth()
        pinned = {file for place in self.trash() for step in self.pins for file in place.of(step)}
        outcome = self.call(ckptctl.empty_trash, kill=kill)
        assert outcome in ("done", "killed") or is_unfinished(outcome)
        assert self.truth().files == before.files
        assert pinned <= self.anywhere()

    # What holds after each move.

    def check(self):
        truth, named = self.truth(), ckptctl.latest(self.root, **self.settings).step
        assert named == truth.latest, f"latest names {named}, not {truth.latest}"
        # These are what it would name next, were the later ones lost.
        runs = ckptctl.ls(self.root, **self.settings).runs
        (run,) = (run for run in runs if run.path == str(self.root))
        whole = [c.step for c in run.checkpoints if c.status == "consistent" and c.step <= named]
        assert sorted(whole) == truth.resumable, f"{whole} pass for {truth.resumable}"

    def way_out(self, commands=()):
        """On a copy: the commands, of those that messages name, after which `prune` works."""
        top, truth = shutil.copytree(self.top, self.place()), self.truth()
        root = top / self.root.relative_to(self.top)
        stay, options = must_stay(truth, {"keep_last": 1}, self.pins), ["--db", top.parent / "db"]
        message = ""
        for command, *words in commands:
            result = cli(command, root, *words, *options, code=None)
            message = result.stderr if result.exit_code else ""
        result = cli("prune", root, "--keep-last", 1, "--apply", *options, code=None)
        # Taking back a repair changes which saves are needed.
        if not any("-repair --apply" in " ".join(command) for command in commands):
            assert stay.keys() <= self.truth(root).files
        shutil.rmtree(top.parent)
        if result.exit_code == 0:
            return commands
        named = offers(message + result.stderr, root) if len(commands) < 2 else []
        order = 1 if self.lives[0].places % 2 else -1
        ways = (self.way_out((*commands, one)) for one in named[::order])
        return next((way for way in ways if way), None)

    def ends_well(self):
        """Keeping everything would pass every other check."""
        for command, *words in self.way_out():
            cli(command, self.root, *words, code=None)
        self.trainer.restart(ckptctl.latest(self.root, **self.settings).step)
        self.running = True
        self.train(4 + (max(self.trainer.losses) - self.trainer.step) // INTERVAL)
        last = self.trainer.step
        assert self.repair(last) == "done"
        assert self.call(ckptctl.prune, ckptctl.Policy(keep_last=1), apply=True) == "done"
        assert {last - INTERVAL} & {*self.truth().steps} <= self.pins

    def moves(self):
        rng, kill = self.rng, self.some_kill
        return [
            *[self.train] * 2,
            *[self.crash, self.roll_back, self.rot] * 2,
            *[self.move, self.copy, self.copy_without_times, self.copy_without_times],
            *[self.pin, self.unpin, self.change_mind],
            *[self.second_thoughts] * 3,
            *[lambda: self.prune(False, kill())] * 2,
            *[lambda: self.prune(True, kill())] * 2,
            lambda: self.repair(None, kill()),
            *[lambda: self.repair(rng.choice(self.truth().resumable), kill())] * 2,
            lambda: self.undo(kill()),
            *[lambda: self.undo(kill(), id=rng.choice(self.changes()[-4:] or ["1"]))] * 2,
            lambda: self.undo(give_up=True),
            lambda: self.empty_trash(kill()),
        ]
