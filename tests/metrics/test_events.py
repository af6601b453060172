"""The reader of event files."""

import json
import math
import subprocess
import sys
import tracemalloc

import pytest

from ckptctl.metrics import events, tracks
from ckptctl.metrics.events import EventReader
from ckptctl.metrics.places import LogFile
from ckptctl.storage import open_storage
from tests.metrics.logs import RUNS, record, scalar
from tests.support import FIXTURES, SHARED, need

RECORDS = [scalar("loss", step, 100.0 + step, 0.5) for step in range(1, 5)]
WHOLE = b"".join(RECORDS)
PEER = """
import json, sys
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray
for path in sys.argv[1:]:
    print(json.dumps([
        (value.tag, event.step, event.wall_time, float(make_ndarray(value.tensor)))
        for event in EventFileLoader(path).Load()
        for value in event.summary.value
        if value.metadata.plugin_data.plugin_name == "scalars" and value.tag != "bfloat16"
    ]))
"""


def reader(path):
    storage, location = open_storage(str(path), None)
    return EventReader(storage, storage.stat(location))


def read(tmp_path, content):
    (tmp_path / "e").write_bytes(content)
    found = reader(tmp_path / "e")
    return [step for _, step, _, _ in found], found.damaged


def test_the_scalars_equal_those_of_tensorboards_reader():
    need("tensorboard")
    paths = [p for top in (FIXTURES, SHARED / "samples") for p in top.rglob("*tfevents*")]
    alone = "import sys; sys.modules['tensorflow'] = None\n"  # it takes seconds to import
    lines = subprocess.check_output([sys.executable, "-c", alone + PEER, *paths], text=True)
    assert len(paths) > 10
    for path, line in zip(paths, lines.splitlines(), strict=True):
        assert json.dumps([one for one in reader(path) if one[0] != "bfloat16"]) == line, path


def test_each_encoding_is_read_and_no_other_summary():
    found = {s[0]: (s[1], s[3]) for path in (RUNS / "encodings").iterdir() for s in reader(path)}
    assert found == {
        **{"simple": (1, 0.25), "float_val": (2, 0.25), "double_val": (3, 0.1)},
        **{"content": (0, 0.25)},
        **dict.fromkeys(["float16", "bfloat16", "int32", "int64"], (7, 3)),
    }


@pytest.mark.parametrize("chunk", [13, 50, events.CHUNK])
def test_a_cut_loses_only_the_cut_record_and_is_no_damage(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "CHUNK", chunk)
    for end in range(len(WHOLE) + 1):
        assert read(tmp_path, WHOLE[:end]) == ([*range(1, end // len(RECORDS[0]) + 1)], 0)
    assert read(tmp_path, WHOLE + bytes(5000)) == ([1, 2, 3, 4], 0)


@pytest.mark.parametrize("chunk", [13, events.CHUNK])
def test_a_flipped_byte_loses_one_record_and_is_counted(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "CHUNK", chunk)
    for at in range(len(WHOLE)):
        content = WHOLE[:at] + bytes([WHOLE[at] ^ 0x10]) + WHOLE[at + 1 :]
        lost = at // len(RECORDS[0]) + 1
        assert read(tmp_path, content) == ([n for n in (1, 2, 3, 4) if n != lost], 1), at


def test_records_after_a_hole_are_found(tmp_path):
    assert read(tmp_path, RECORDS[0] + bytes(3_000_000) + RECORDS[1]) == ([1, 2], 1)
    assert read(tmp_path, RECORDS[0] + record(b"\xff") + RECORDS[1]) == ([1, 2], 1)


def test_the_search_for_a_record_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "SEARCH_LIMIT", 1000)
    assert read(tmp_path, b"x" * 100_000 + WHOLE) == ([], 1)


def test_a_huge_record_is_not_read(tmp_path):
    head = (length := 1 << 30).to_bytes(8, "little")
    with (tmp_path / "e").open("wb") as file:
        file.write(RECORDS[0] + head + events.checksum(head).to_bytes(4, "little"))
        file.seek(length + 4, 1)
        file.write(RECORDS[1])
    tracemalloc.start()
    steps = [step for _, step, _, _ in reader(tmp_path / "e")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == [1, 2] and peak < 20 << 20


def test_a_long_curve_is_thinned_and_keeps_what_stands_out():
    odd = {777: 9.0, 12_345: -9.0, 20_001: math.nan}
    scalars = (("loss", n, float(n), odd.get(n, 1 / n)) for n in range(1, 30_001))
    [track] = tracks.summarize(LogFile(None, "", True), scalars, {15_000}, lambda _: True)
    steps = [step for step, _, _ in track.points]
    assert len(steps) <= tracks.POINTS and steps == sorted(steps)
    assert {1, 30_000, *odd} <= {*steps} and track.at[15_000].value == 1 / 15_000
