"""Event files and runs, written without a trainer."""

import os
import struct
from pathlib import Path

from ckptctl.metrics.events import checksum
from ckptctl.metrics.generated.event_pb2 import Event
from tests.files import helpers
from tests.support import FIXTURES, cli_json

RUNS = FIXTURES / "event-runs"
START = 1_700_000_000.0
COPIED = START + 1e6
WEIGHTS = helpers.saved(helpers.WEIGHTS)


def record(body):
    head = struct.pack("<Q", len(body))
    return head + struct.pack("<I", checksum(head)) + body + struct.pack("<I", checksum(body))


def scalar(tag, step, time, value):
    event = Event(wall_time=time, step=step)
    event.summary.value.add(tag=tag.encode(), simple_value=value)
    return record(event.SerializeToString())


def write_events(directory, rows, opened=None):
    """`rows` are (tag, step, seconds since START, value). The file is dated by the last."""
    opened = START + (rows[0][2] - 1 if opened is None else opened)
    path = Path(directory, f"events.out.tfevents.{opened:.0f}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    scalars = (scalar(tag, step, START + time, value) for tag, step, time, value in rows)
    path.write_bytes(record(Event(wall_time=opened).SerializeToString()) + b"".join(scalars))
    os.utime(path, (START + rows[-1][2],) * 2)
    return path


def log(directory, values, tag="val_loss", first=1, at=0):
    """One value for each step from `first`, 100 s apart from `at`."""
    rows = [(tag, first + n, at + 100 * (n + 1), value) for n, value in enumerate(values)]
    return write_events(directory, rows, opened=at)


def save(run, numbers, at=0, name="epoch_{}.pt"):
    """Each just after the entry that `log` gives it."""
    run.mkdir(parents=True, exist_ok=True)
    for n, number in enumerate(numbers):
        (path := run / name.format(number)).write_bytes(WEIGHTS)
        os.utime(path, (START + at + 100 * (n + 1) + 2,) * 2)
    return run


def as_copied(top, time=COPIED):
    for path in top.rglob("*"):
        os.utime(path, (time, time))
    return top


def values(run, name="val_loss", *options):
    """By step."""
    [listed] = [r for r in cli_json("ls", run, "--by", name, *options)["runs"] if r["metric"]][:1]
    return {c["step"]: c["metric"] and round(c["metric"], 4) for c in listed["checkpoints"]}


def kept(run, name="val_loss", *options):
    plan = cli_json("prune", run, "--keep-best", 1, "--by", name, *options)["runs"][0]
    return [item["step"] for item in plan["keep"]]
