"""Fuzz what reads logs: python -m tests.fuzz.events TARGET [libFuzzer's options]"""

import math
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.metrics"]):
    from ckptctl.metrics.axes import Mismatch
    from ckptctl.metrics.logs import Logs
    from ckptctl.metrics.places import LogFile

from ckptctl.errors import InputError
from ckptctl.model import Checkpoint, File, Run, Save
from tests.metrics.logs import RUNS, record, scalar


class Bytes:
    def __init__(self, data):
        self.data = data

    def stat(self, path):
        return File(path, len(self.data), 9.0, "")

    def read(self, _, start=0, end=None):
        return self.data[start:end]


def score(data, timed=True):
    for format in ("lightning", "files"):
        saves = (Save(f"/run/epoch{n}.pt", 0, None, n) for n in (1, 2, 4))
        checkpoints = (Checkpoint(s.step, (s,), time=2.0 * s.step, estimated=True) for s in saves)
        run, storage = Run("/run", format, (), tuple(checkpoints)), Bytes(data)
        logs = Logs(storage, run, [LogFile(storage.stat("/run/log"), "", True)], (), timed)
        for tag in {track.tag for track in logs.tracks("loss")[:3]}:
            every = logs.tracks(tag)
            with suppress(Mismatch):
                found = logs.scores([track for track in every if track.tag == tag], every)
                assert found.doubts.keys().isdisjoint(found.values)


def fuzz_events(data):
    """Past the checksums."""
    score(b"".join(map(record, data.split(BETWEEN))))


def fuzz_attempts(data):
    """Past protobuf too."""
    rows = struct.iter_unpack("4B", data[: len(data) // 4 * 4])
    tags, values = ("loss", "lr"), (0, 1, math.nan, math.inf)
    score(b"".join(scalar(tags[a % 2], b % 8, c / 8, values[d % 4]) for a, b, c, d in rows))


def fuzz_table(data):
    with suppress(InputError):
        score(data, timed=False)


def bodies(content):
    while content:
        length = int.from_bytes(content[:8], "little")
        yield content[12 : 12 + length]
        content = content[16 + length :]


BETWEEN = b"\xfe\xfd"
FILES = [path.read_bytes() for path in sorted(RUNS.rglob("*tfevents*"))]
TARGETS = {
    "file": (score, FILES),
    "events": (fuzz_events, [BETWEEN.join(bodies(content)) for content in FILES]),
    "attempts": (fuzz_attempts, [bytes([0, 1, 8, 0, 0, 2, 16, 1, 0, 1, 24, 1, 0, 4, 64, 1])]),
    "table": (fuzz_table, [path.read_bytes() for path in RUNS.rglob("metrics.csv")]),
}


def main(target, *options):
    function, seeds = TARGETS[target]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], "-timeout=20", "-rss_limit_mb=1024", *options, corpus], function
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
