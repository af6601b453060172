"""Fuzz a reader with atheris: python -m tests.fuzz.harness TARGET [libFuzzer's options]

For example, `python -m tests.fuzz.harness index -max_total_time=120`.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckptctl.formats", "google.protobuf"]):
    from ckptctl.formats.naming import steps
    from ckptctl.formats.tensorflow import state, state_text, table
    from tests.tensorflow import bundles as make
    from tests.tensorflow import test_bundle, test_state

SEPARATOR = b"\xfe\xfe"


def check_message(message):
    assert message.isprintable() or not message.isascii(), message
    assert len(message) < 2500, message


def fuzz_state(data):
    parsed = state.parse(data)
    assert parsed.fault or parsed.state.pointer
    check_message(parsed.fault or "")
    if fast := state.parse_plain(data):
        assert b"\\" * 65 in data or state_text.read(data) == (tuple(vars(fast).values()), None)
    if parsed.state and parsed.state.pointer and b"\\" * 20 not in data:
        written = state.render(parsed.state)
        assert state.render(state.parse(written).state) == written


def fuzz_steps(data):
    names = data.decode("utf-8", "surrogateescape").split(" ")
    for name, (stem, step) in zip(names, steps.read_steps(names), strict=True):
        assert len(stem) <= len(name)
        assert step is None or (0 <= step < 1 << 63 and str(step) in name)


def check_bundle(index, shard):
    if problem := make.Memory.of(index, shard).problem():
        check_message(problem.message)


def fuzz_index(data):
    """The first byte says what the rest is: a whole file, or blocks to give good checksums."""
    mode, rest = (data or b"\0")[0] % 4, data[1:]
    if mode == 0:
        index = rest
    elif mode == 3:
        index = make.table([make.block(test_bundle.HEADER)], handles=rest.split(SEPARATOR))
    else:
        index = make.table(rest.split(SEPARATOR), kind=mode - 1)
    check_bundle(index, test_bundle.SHARD)


def fuzz_data(data):
    """A shard, then the entries that describe it."""
    shard, *values = data.split(SEPARATOR)
    rows = [(b"%03d" % number, value) for number, value in enumerate(values)]
    check_bundle(make.table([make.block(test_bundle.HEADER + rows)]), shard)


def state_seeds():
    faulty = test_state.READ_WITH_FAULT | test_state.UNREADABLE
    return [*test_state.ACCEPTED.values(), *(data for data, _ in faulty.values())]


def steps_seeds():
    return [
        b"ckpt-1 ckpt-p2-0 0.9m_100-100 m_epoch1-5 m-rank-3",
        b"w.03-1.5.ckpt w.04--1e-3.ckpt m_ep1_step5 m_ep2_step9 m_acc9 m_1 m_2 m_3",
        b"m-2019-11-13-10-30 m-20191113 m_1700000000-5 m-Nov-13-2019",
    ]


def index_seeds():
    blocks = [
        make.block(make.records(test_bundle.ENTRIES)),
        make.block(next(table.blocks(test_bundle.SLICED.read_bytes()))),
    ]
    return [
        *(b"\0" + index for index in test_bundle.LIES.values() if len(index) < 1000),
        *(b"\1" + block for block in blocks),
        *(b"\2" + bytes(make.cramjam.snappy.compress_raw(block)) for block in blocks),
        b"\3" + make.varint(0, 13),
    ]


def data_seeds():
    values = [value for _, value in make.records(test_bundle.ENTRIES)[1:]]
    return [SEPARATOR.join([test_bundle.SHARD, *values[start:]]) for start in range(len(values))]


TARGETS = {
    "state": (fuzz_state, state_seeds),
    "steps": (fuzz_steps, steps_seeds),
    "index": (fuzz_index, index_seeds),
    "data": (fuzz_data, data_seeds),
}


def main(target, *options):
    function, seeds = TARGETS[target]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=4096"]
        atheris.Setup([sys.argv[0], *limits, *options, corpus], function)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
