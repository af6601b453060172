"""How the steps that a job logs stand to the numbers of its saves."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptctl.model import Checkpoint, Run
from ckptctl.storage import Tree

# Megatron and DeepSpeed draw some curves over samples or tokens, and Keras one over iterations.
_OTHER_AXIS = re.compile(r"[ _]vs[ _](samples|tokens|iterations)$|^Train/Samples/")


class Axis(NamedTuple):
    offset: int | None = None  # a save's number less its step in the log. None: 0 or 1
    sure: bool = False  # the trainer itself numbers both, so they count the same thing


class Logging:
    """By default the user's script numbers saves and events, and only the logs can show how."""

    table: str | None = None  # the name of a CSV that the trainer logs to, with the same steps
    record = "the trainer's record"  # where `Checkpoint.metrics` come from
    records_all = False  # its logs know nothing more of a save
    rough = False  # its values may be rounded, or carried over from an earlier save

    def axis(self, run: Run, folder: str, tag: str) -> Axis | None:
        """None for a tag whose steps count something else than the saves' numbers do."""
        return None if _OTHER_AXIS.search(tag) else Axis()

    def number(self, checkpoint: Checkpoint) -> int | None:
        """None where its number says nothing of when in the log it was saved."""
        return checkpoint.step

    def tag(self, recorded: str) -> str:
        """What event files call a metric of `Checkpoint.metrics`."""
        return recorded

    def save_steps(self, tree: Tree, run: Run) -> int | None:
        """How many steps apart the job was set to save, where a save records that."""
        return None

    def lags(self, tree: Tree, run: Run, name: str) -> bool:
        """Whether a save may be recorded and named with an earlier validation's value of this."""
        return False

    def monitor(self, tree: Tree, run: Run) -> str | None:
        """The metric by which the trainer chose its best save, as `--by` takes it."""
        return None

    def curve(self, tree: Tree, run: Run, name: str) -> Sequence[tuple[int, float]]:
        """A metric of `Checkpoint.metrics` at each step, where the record has its history."""
        return ()

    def value(self, tag: str, logged: float) -> float:
        """NaN for what the trainer logs in the place of NaN."""
        return logged

    def after_divergence(self, run: Run) -> Sequence[str]:
        """The paths of the saves whose recorded metrics show that training had turned to NaN."""
        return ()

    def in_name(self, checkpoint: Checkpoint) -> Mapping[str, float]:
        """The labelled values in its name."""
        from ckptctl.formats.naming import scores

        return scores.labelled(checkpoint.saves[0].path.rpartition("/")[2])


class ByTrainer(Logging):
    """The trainer numbers both."""

    def __init__(self, offset: int = 0) -> None:
        self._axis = Axis(offset, sure=True)

    def axis(self, run: Run, folder: str, tag: str) -> Axis | None:
        return super().axis(run, folder, tag) and self._axis


class MaybeKeras(Logging):
    """For formats that Keras's callbacks write, among others."""

    def axis(self, run: Run, folder: str, tag: str) -> Axis | None:
        if folder.rpartition("/")[2] in ("train", "validation"):
            if tag.startswith("batch_"):  # from 0 at each `fit`
                return None
            if tag.startswith("epoch_") and all(c.step != 0 for c in run.checkpoints):
                return Axis(1, sure=self.counts_epochs(run))
        return super().axis(run, folder, tag)

    def counts_epochs(self, run: Run) -> bool:
        return False
