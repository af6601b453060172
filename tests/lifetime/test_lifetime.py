"""A job saves, crashes and rolls back, and its run is tidied by ckptctl and by hand, in any order.

A failure prints the moves that led to it. EXAMPLES sets the number of lives for each format.
"""

import logging
import os
import random
import shutil
from contextlib import suppress

import pytest

import ckptctl
from tests.lifetime.oracle import Truth, listing, must_stay
from tests.lifetime.trainers import INTERVAL, TRAINERS
from tests.support import in_ci, tree

MOVES = 20
REFUSALS = (ckptctl.NoUsableCheckpoint, ckptctl.NothingSaved, ckptctl.StorageError)
DAMAGE = {"broken-save", "no-data", "gap"}


class Life:
    def __init__(self, format, home, rng):
        self.root, self.metrics, self.rng = home / "run", home / "metrics.csv", rng
        self.trainer = TRAINERS[format](self.root, rng)
        self.own_metrics = format == "huggingface"
        self.settings = {**self.trainer.settings, "db": home / "index.db"}
        self.pins, self.notes = set(), set()
        self.lines = []  # the job's history before each repair that `undo` may take back
        self.train(3)
        self.save_size = self.truth().size(INTERVAL)

    def truth(self):
        return Truth(self.trainer)

    def trash(self):
        return [Truth(self.trainer, top) for top in sorted(self.root.glob(".ckptctl/trash/*"))]

    def anywhere(self):
        return {file for place in (self.truth(), *self.trash()) for file in place.files}

    def call(self, command, *args, **options):
        print(" ", command.__name__, *(arg for arg in args if isinstance(arg, int)), options)
        return command(self.root, *args, **options, **self.settings)

    def codes(self):
        (run,) = ckptctl.audit(self.root, **self.settings).runs
        return {finding.code for finding in run.findings}

    # The job's moves.

    def train(self, saves=None):
        for _ in range(saves or self.rng.randint(1, 4)):
            self.trainer.save()
            print("  saved", self.trainer.step)

    def crash(self):
        self.trainer.save(crash=True)
        print("  died saving", self.trainer.step)
        self.check()
        if self.rng.random() < 0.5:
            self.repair()
        self.restart()

    def roll_back(self):
        step = self.rng.choice(self.truth().resumable)
        if self.rng.random() < 0.5:
            self.repair(step)
        self.restart(step)

    def restart(self, step=None):
        self.trainer.restart(step or self.truth().latest or 0)
        print("  restarted from", self.trainer.step)

    # A person's moves.

    def add_notes(self):
        step = self.rng.choice(self.truth().resumable)
        name = f"notes-{len(self.notes)}.txt"
        path = (self.root / self.trainer.names(step)[-1]).with_name(name)
        path.write_text("mine")
        os.utime(path, (self.trainer.now, self.trainer.now))
        self.notes.add(name)
        print("  wrote", name, "at", step)

    def remove(self, names):
        print("  rm", *names)
        for name in names:
            (self.root / name).unlink(missing_ok=True)

    def free_space(self):
        """The same files, such as the optimizer's, from a stretch of saves."""
        steps, pattern = self.truth().steps, self.rng.choice(self.trainer.by_hand)
        start = self.rng.randrange(len(steps))
        for step in steps[start : start + self.rng.randint(1, 4)]:
            self.remove(self.trainer.named(step, pattern))
        self.restart()

    def thin_out(self):
        """From all saves but the newest. Then a prune, while the rules still reach them."""
        self.train(4)
        pattern = self.rng.choice(self.trainer.by_hand)
        for step in self.truth().resumable[:-1]:
            self.remove(self.trainer.named(step, pattern))
        self.check()
        self.prune()

    def remove_a_file(self):
        step = self.rng.choice(self.truth().steps)
        self.remove([self.rng.choice(self.trainer.named(step, self.trainer.needed))])
        self.restart()

    def remove_save(self, step):
        self.remove(self.trainer.names(step))
        top = self.root / self.trainer.names(step)[0].partition("/")[0]
        if top.is_dir() and not listing(top):
            shutil.rmtree(top)

    def remove_saves(self):
        steps = self.truth().steps
        newest = steps[-self.rng.randint(1, 3) :]
        for step in newest if self.rng.random() < 0.3 else [self.rng.choice(steps)]:
            self.remove_save(step)
        self.restart()

    def remove_a_pointer(self):
        if not self.trainer.pointers:
            return
        before = self.truth()
        self.remove([self.rng.choice(self.trainer.pointers).relative_to(self.root)])
        # Nothing else tells of a rollback, so an abandoned step may pass for the newest.
        with suppress(ckptctl.NoUsableCheckpoint):
            step = self.call(ckptctl.latest).step
            assert step in before.loadable and step >= before.latest
        with pytest.raises(REFUSALS):
            self.call(ckptctl.prune, ckptctl.Policy(keep_last=1), apply=True)
        assert self.truth().files == before.files
        self.repair(before.latest, undoable=False)
        self.restart()

    # ckptctl's moves.

    def pin(self):
        truth = self.truth()
        step = self.rng.choice([s for s in truth.steps if truth.has(s, self.trainer.weights)])
        self.call(ckptctl.pin, step)
        self.pins.add(step)

    def unpin(self):
        if self.pins:
            step = self.rng.choice(sorted(self.pins))
            assert self.call(ckptctl.unpin, step)
            self.pins.remove(step)

    def some_rules(self):
        choices = {
            "keep_last": range(1, 5),
            "keep_best": range(1, 4),
            "keep_every": [1000, 1700],
            "keep_hourly": range(1, 4),
            "keep_within": ["1200s"],
            "keep_size": [f"{int(self.save_size * saves)}B" for saves in (1.5, 3.5)],
            "keep_step": [(step,) for step in self.trainer.losses],
        }
        names = self.rng.sample([*choices], self.rng.choice([1, 1, 2, 3]))
        return {name: self.rng.choice(choices[name]) for name in names}

    def policy(self, rules):
        more = {"file_times": not self.trainer.timestamps}
        if "keep_best" in rules:
            more["by"] = "eval_loss"
            if not self.own_metrics or self.rng.random() < 0.5:
                rows = [f"{step},{loss}\n" for step, loss in self.trainer.losses.items()]
                self.metrics.write_text("step,eval_loss\n" + "".join(rows))
                more["metrics"] = str(self.metrics)
        return ckptctl.Policy(**rules, **more)

    def prune(self):
        rules, trash = self.some_rules(), self.rng.random() < 0.5
        options = {"apply": True, "trash": trash, "leftovers": self.rng.random() < 0.3}
        options["include_unlisted"] = self.rng.random() < 0.3
        policy, before, everything = self.policy(rules), self.truth(), self.anywhere()
        stay, content = must_stay(before, rules, self.pins), tree(self.root)
        print("  prune", rules, options)
        if before.latest is None:
            with pytest.raises(REFUSALS):
                ckptctl.prune(self.root, policy, **options, **self.settings)
            assert tree(self.root) == content
            return
        codes = self.codes()
        ckptctl.prune(self.root, policy, **options, **self.settings)
        after = self.truth()
        print("  left", after.steps)
        assert not {
            name: why for (name, when), why in stay.items() if (name, when) not in after.files
        }
        assert all(after.of(step) in (before.of(step), set()) for step in before.resumable)
        assert not trash or self.anywhere() == everything
        assert self.codes() & DAMAGE <= codes
        # A save that stayed as a precaution, for another's sake, may follow that one.
        if "mixed-attempts" not in codes and not any(map(before.lacks, before.steps)):
            ckptctl.prune(self.root, policy, **options, **self.settings)
            assert self.truth().files == after.files
        if trash and after.files != before.files and self.rng.random() < 0.3:
            self.call(ckptctl.undo, apply=True)
            assert tree(self.root) == content

    def repair(self, to=None, undoable=True):
        before, everything, content = self.truth(), self.anywhere(), tree(self.root)
        if before.latest is None:
            with pytest.raises(REFUSALS):
                self.call(ckptctl.repair, apply=True)
            assert tree(self.root) == content
            return
        target = to or before.latest
        try:
            result = self.call(ckptctl.repair, to=to, apply=True)
        except ckptctl.NoUsableCheckpoint:  # a job's final weights go aside only when told to
            assert not to and tree(self.root) == content
            above = [step for step in before.steps if step > target]
            assert any(before.ends_with_weights(step) for step in above)
            return self.repair(target)
        assert result.step == target
        assert self.trainer.would_load() == {target}
        assert self.anywhere() == everything
        assert to or self.truth().loadable == before.loadable
        if result.rewrite or result.move_aside or result.abandon:
            self.lines.append(self.trainer.line if undoable else None)
        if self.trainer.forgets:
            self.trainer.line = [step for step in self.trainer.line if step <= target]

    def undo(self):
        before, everything, content = self.truth(), self.anywhere(), tree(self.root)
        try:
            if self.lines[-1:] == [None] and self.call(ckptctl.undo).change == "repair":
                return  # it would take the pointer away again
            undone = self.call(ckptctl.undo, apply=True).change
        except (ckptctl.InputError, *REFUSALS) as refusal:
            print("  refused:", refusal)
            assert tree(self.root) == content
            return
        assert self.anywhere() == everything
        assert self.truth().files >= before.files
        if undone == "repair":
            line = self.lines.pop()
            if self.trainer.forgets:
                self.trainer.line = line
        self.restart()

    def empty_trash(self):
        before, trash = self.truth(), self.trash()
        pinned = {file for place in trash for step in self.pins for file in place.of(step)}
        with suppress(*([] if before.files else REFUSALS)):
            self.call(ckptctl.empty_trash)
        assert self.truth().files == before.files
        assert pinned <= self.anywhere()
        if not before.loadable and any(place.loadable for place in trash):
            assert any(place.loadable for place in self.trash())

    def check(self):
        truth = self.truth()
        try:
            named = ckptctl.latest(self.root, **self.settings).step
        except ckptctl.NoUsableCheckpoint:
            named = None
        except ckptctl.NothingSaved:
            named = None
            assert not truth.files and not any(place.loadable for place in self.trash())
        if named and named > (truth.latest or 0) and truth.passes_for_whole(named):
            self.remove_save(named)  # the files cannot show the truth, so a person settles it
            return self.check()
        assert named == truth.latest
        assert {path.name for path in self.root.rglob("notes-*")} == self.notes

    def ends_well(self):
        """Keeping everything would pass every other check."""
        self.train(5 + (max(self.trainer.losses) - self.trainer.step) // INTERVAL)
        last = self.trainer.step
        self.repair(last)
        self.call(ckptctl.prune, ckptctl.Policy(keep_last=1), apply=True)
        assert {last - 2 * INTERVAL} & {*self.truth().steps} <= self.pins


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", in_ci(8, 2)))))
@pytest.mark.parametrize("by_hand", [False, True], ids=["tidy", "by-hand"])
@pytest.mark.parametrize("format", TRAINERS)
def test_the_promises_hold_through_a_life(format, by_hand, seed, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "ckptctl")  # its warnings would bury the moves
    life = Life(format, tmp_path, random.Random(f"{format} {by_hand} {seed}"))
    always = [life.train, life.prune, life.undo, life.empty_trash]
    moves = [*always, life.train, life.train, life.prune, life.prune, life.crash, life.crash]
    moves += [life.roll_back, life.pin, life.unpin, life.add_notes]
    if by_hand:
        moves += [life.free_space, life.thin_out, life.remove_a_file, life.remove_saves]
        moves += [life.thin_out, life.remove_a_pointer]
    for _ in range(MOVES):
        life.rng.choice(moves if life.truth().latest else always)()
        life.check()
    life.ends_well()
