"""What sampling for NaN adds to `latest` on healthy runs. Prints the rows for docs/sampling.md.

python -m benchmarks.sampling [--repeat N]
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median

from tests.containers import saves

# A fresh process, so that what sampling imports counts against it.
_TIMED = """
import json, sys, time
import ckptctl.formats.registry
from ckptctl.storage import LocalStorage

began = time.process_time()
from ckptctl.scan import sampling
spent, reads = time.process_time() - began, []
sample, read = sampling.sample, LocalStorage.read

def counted(*args):
    reads.append(len(raw := read(*args)))
    return raw

def timed(*args, **options):
    global spent
    began, LocalStorage.read = time.process_time(), counted
    result = sample(*args, **options)
    spent, LocalStorage.read = spent + time.process_time() - began, read
    assert result.state == "finite", result
    return result

sampling.sample = timed
sys.argv[:1] = ["ckptctl", "latest"]
try:
    import runpy
    runpy.run_module("ckptctl", run_name="__main__")
except SystemExit as end:
    assert not end.code and reads
print(json.dumps([time.process_time() - spent, spent, len(reads), sum(reads)]), flush=True)
"""
_NAMES = {"safetensors": "safetensors", "torch": "torch zip", "dcp": "DCP", "bundle": "TensorFlow"}
_BUFFER = {"queue": saves.nan(200, 200)}


def layouts() -> Iterator[tuple[str, Mapping[str, bytes]]]:
    for count, width in ((150, 128), (1500, 32), (20_000, 8)):
        model = saves.layers(-(-count // 3), width)
        for kind in saves.KINDS:
            yield f"{_NAMES[kind.__name__]}, {count:,} tensors", kind(model)
    model = saves.layers(12, 32)
    ranks = (saves.bundle(model, f"rank-{rank:03}/") for rank in range(256))
    yield "TensorFlow, 256 ranks", {name: raw for one in ranks for name, raw in one.items()}
    yield "DCP, 256 ranks", saves.dcp(saves.layers(256, 64), ranks=256)
    # These two are the exceptions that the page names.
    model = saves.layers(500, 32)
    yield "torch before 1.6, 1,500 tensors", _old_torch(model)
    yield "torch zip, 1,500 tensors and a NaN buffer", saves.torch(model | _BUFFER)


def _old_torch(tensors: Mapping[str, saves.Values]) -> dict[str, bytes]:
    value = {name: saves.tensor(key, one.shape) for key, (name, one) in enumerate(tensors.items())}
    head = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {})]
    head += saves.pickled(value), saves.pickled([*map(str, range(len(value)))])
    data = [(len(raw) // 4).to_bytes(8, "little") + raw for _, raw in tensors.values()]
    return {"checkpoint_1.pt": b"".join(head + data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    repeat = parser.parse_args().repeat
    print("| Save | `latest` without sampling | Sampling | Adds | Reads | Read |")
    print("|---|---|---|---|---|---|")
    for name, files in layouts():
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-c", _TIMED, saves.write(Path(scratch, "run"), files)]
            env = os.environ | {"CKPTCTL_DB": f"{scratch}/index.db"}
            run = partial(subprocess.check_output, command, env=env, stderr=subprocess.STDOUT)
            outputs = (run() for _ in range(repeat))
            rows = [json.loads(output.splitlines()[-1]) for output in outputs]
        rest, spent, reads, size = map(median, zip(*rows, strict=True))
        print(
            f"| {name} | {1000 * rest:,.0f} ms | {1000 * spent:.0f} ms | {spent / rest:.0%}"
            f" | {reads:.0f} | {size / 1000:,.0f} kB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
