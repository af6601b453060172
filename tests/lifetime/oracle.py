"""What is true of a simulated run, and what must stay. It uses nothing of ckptctl."""

import os
from pathlib import Path


def listing(top):
    """Each file's name and time, less ckptctl's own directory."""
    found = set()
    for directory, below, names in os.walk(top):
        below[:] = [name for name in below if name != ".ckptctl"]
        for path in (f"{directory}/{name}" for name in names):
            found.add((path.removeprefix(f"{top}/"), os.stat(path).st_mtime_ns))
    return found


class Truth:
    """The trainer's files in one directory, as it is now: the run, or one change's trash."""

    listing = staticmethod(listing)

    def __init__(self, trainer, top=None):
        self.trainer, self.top = trainer, Path(top or trainer.root)
        self.files = self.listing(self.top) & trainer.ledger.keys()
        self.written = {name: trainer.ledger[name, when] for name, when in self.files}
        self.steps = sorted({file.step for file in self.written.values()})
        self.loadable = [step for step in self.steps if self.has(step, trainer.needed)]
        self.resumable = [step for step in self.loadable if self.is_in_line(step)]
        self.latest = max(self.resumable, default=None)

    def is_in_line(self, step):
        return step in self.trainer.line

    def has(self, step, pattern):
        files = [self.written.get(name) for name in self.trainer.named(step, pattern)]
        if not all(file and not file.cut for file in files):
            return False
        # Only a trainer's timestamps show that two attempts wrote one step.
        return not self.trainer.timestamps or len({file.attempt for file in files}) == 1

    def lacks(self, step):
        return [kind for kind in self.trainer.optional if not self.of(step, kind)]

    def ends_with_weights(self, step):
        """It looks like the finished save of a job that wrote no optimizer."""
        marker = self.trainer.names(step)[-1]
        whole = self.has(step, self.trainer.model) and marker in self.written
        return whole and not self.of(step, "optim")

    def passes_for_whole(self, step):
        """The two limits that the docs admit, where the files cannot show the truth."""
        trainer = self.trainer
        if trainer.timestamps:  # in a list of one save, another attempt looks like a wrong clock
            lone = any(file.read_text().count("_paths") == 1 for file in trainer.pointers)
            return lone and len(self.of(step)) == len(trainer.names(step))
        # Saves in a row that lack the same optional files look like a change of settings.
        lacks = self.lacks(step)
        absent = {name for kind in lacks for name in trainer.named(step, kind)}
        rest = {*trainer.named(step, trainer.needed)} - absent
        earlier = [other for other in self.steps if other < step]
        beside = earlier[-1:] + [other for other in self.steps if other > step][:1]
        if not lacks or step not in trainer.line or (earlier and {*beside} <= {*self.loadable}):
            return False
        return all(name in self.written and not self.written[name].cut for name in rest)

    def of(self, step, pattern="."):
        names = self.trainer.named(step, pattern)
        return {file for file in self.files if file[0] in names}

    def time(self, step):
        return max(when for _, when in self.of(step)) / 1e9

    def size(self, step):
        return sum((self.top / name).stat().st_size for name, _ in self.of(step))


def must_stay(truth, rules, pins):
    """The files that no prune by these rules may remove, each with a reason."""
    trainer = truth.trainer
    steps = dict.fromkeys(pins, "pinned")
    steps |= {step: "at or above the latest" for step in truth.steps if step >= (truth.latest or 0)}
    steps |= dict.fromkeys(rules.get("keep_step", ()), "keep_step")
    stay = {file: why for step, why in steps.items() for file in truth.of(step)}
    if truth.latest is None:
        return stay
    older = [step for step in truth.steps if truth.is_in_line(step) and step <= truth.latest]
    weights = [step for step in older if truth.has(step, trainer.weights)]
    # With part of its weights, such as an actor and no critic, a save may count or not.
    rivals = [step for step in older if truth.has(step, trainer.model)]
    for rule, value in rules.items():
        # These two are about weights, so they need not count a second time.
        if rule not in ("keep_best", "keep_every"):
            for step in _chosen(rule, value, truth.resumable, truth):
                stay |= dict.fromkeys(truth.of(step), f"{rule} among those that resume")
        for step in {*_chosen(rule, value, rivals, truth)} & {*weights}:
            stay |= dict.fromkeys(truth.of(step, trainer.weights), f"{rule} among whole weights")
    return stay


def _chosen(rule, value, steps, truth):
    """The rules as docs/retention.md words them. `steps` is in rising order."""
    match rule:
        case "keep_last":
            return steps[-value:]
        case "keep_best":
            return sorted(steps, key=truth.trainer.losses.get)[:value]
        case "keep_every":
            return {step // value: step for step in reversed(steps) if step >= value}.values()
        case "keep_hourly":
            hours = {truth.time(step) // 3600: step for step in steps}
            return [hours[hour] for hour in sorted(hours)[-value:]]
        case "keep_within":
            since = truth.time(truth.latest) - int(value.removesuffix("s"))
            return [step for step in steps if truth.time(step) >= since]
        case "keep_size":
            sizes = [truth.size(step) for step in steps]
            return [step for at, step in enumerate(steps) if sum(sizes[at:]) <= int(value[:-1])]
        case "keep_step":
            return []
    raise ValueError(rule)
