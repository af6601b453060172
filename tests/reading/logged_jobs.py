"""Made-up Trainer jobs, for times that a real one would take days to log."""

import json
import os
import shutil
import struct

from ckptctl.metrics.events import checksum
from ckptctl.metrics.generated.event_pb2 import Event
from tests.jobs import START
from tests.support import FIXTURES


def write_events(folder, scalars, writer="host"):
    """`scalars` holds (tag, step, wall time, value)."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{len([*folder.iterdir()])}.{writer}"
    with path.open("wb") as file:
        for tag, step, time, value in scalars:
            summary = {"value": [{"tag": tag.encode(), "simple_value": value}]}
            record = Event(wall_time=time, step=step, summary=summary).SerializeToString()
            for part in (struct.pack("<Q", len(record)), record):
                file.write(part + struct.pack("<I", checksum(part)))
    return path


class LoggedJob:
    """A step takes a second, and every tenth is logged."""

    def __init__(self, path, start=START):
        self.path, self.now = path, start

    def launch(self, first, last, pauses=None, wait=0, evaluates=(), every=10, writer="host"):
        """`pauses` come after the step, and an evaluation after its pause."""
        scalars, self.now = [], self.now + wait
        for step in range(first + every, last + 1, every):
            self.now += every
            scalars.append(("train/loss", step, self.now, 1 / step))
            self.now += (pauses or {}).get(step, 0)
            if step in evaluates:
                scalars.append(("eval/loss", step, self.now + 1, 1 / step))
        write_events(self.path / "runs/job", scalars, writer)
        return self

    def saves(self, *steps, times=None, **state):
        """All with one file time, as after a copy, unless `times` says otherwise."""
        for n, step in enumerate(steps):
            save = self.path / f"checkpoint-{step}"
            shutil.copytree(FIXTURES / "paused-runs/trainer/checkpoint-120", save)
            own = {"global_step": step, "log_history": [{"step": 1, "lr": 1.0}], **state}
            (save / "trainer_state.json").write_text(json.dumps(own))
            for file in save.iterdir():
                os.utime(file, (times[n] if times else START,) * 2)
        return self.path
