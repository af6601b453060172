"""Runs that real Orbax wrote, ways to change them, and OCDBT files made by hand."""

import json
import shutil
import struct
from pathlib import Path

import cramjam
import google_crc32c

from ckptctl.containers import ocdbt
from ckptctl.containers.reading import Damage
from tests.formats.helpers import START, date, rewrite
from tests.support import FIXTURES, cli, cli_json

RUNS = FIXTURES / "orbax-runs"
MARKER, COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"
MANIFEST, NODE = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
DATA = "d/" + "0" * 32


def copy(name, target):
    run = Path(shutil.copytree(RUNS / name, Path(target) / name))
    date(run, START)
    return run


def steps(run):
    found = (path for path in run.iterdir() if path.name[-1].isdigit())
    return sorted(found, key=lambda path: int(path.name.rpartition("_")[2]))


def edit(path, **changes):
    rewrite(path, json.dumps(json.loads(path.read_text()) | changes).encode())


def unmark(run):
    """As an older Orbax wrote it on a disk."""
    for path in [*run.rglob(MARKER), *run.rglob(COMMIT)]:
        path.unlink()


def latest(run, *options):
    return cli_json("latest", run, *options)["step"]


def statuses(run, *options):
    [listed] = cli_json("ls", run, *options)["runs"]
    return {c["step"]: c["status"] for c in listed["checkpoints"]}


def findings(run, *options, command="audit"):
    [audited] = cli_json(command, run, *options, code=None)["runs"]
    return {finding["code"]: finding["message"] for finding in audited["findings"]}


def prune(run, *options):
    """The numbered directories that are left."""
    cli("prune", run, "--keep-last", 1, "--stopped", "--apply", *options)
    return [int(path.name.rpartition("_")[2]) for path in steps(run)]


def read_store(files):
    """`files` has the bytes of each file."""

    def size_of(name):
        if name not in files:
            raise Damage("is missing")
        return len(files[name])

    return ocdbt.read(size_of, lambda ranges: [files[n][a:b] for n, a, b in ranges]).values


def files_of(directory):
    found = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in found}


def data_file(item):
    """The largest file that holds chunks of an item."""
    values = read_store(files_of(item)).values()
    paths = [item / value.name for value in values if isinstance(value, ocdbt.Range)]
    return max(paths, key=lambda path: path.stat().st_size)


def varints(*numbers):
    out = bytearray()
    for number in numbers:
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
    return bytes(out)


def zstd(data):
    return bytes(cramjam.zstd.compress(data, level=1))


def wrap(magic, body, version=0, compression=0):
    raw = magic + struct.pack("<Q", len(body) + 18) + bytes([version, compression]) + body
    return raw + struct.pack("<I", google_crc32c.value(raw))


def file_table(name=DATA):
    return varints(1, len(name), 0) + name.encode()


def manifest(start, length, height=0, name=DATA, kind=0):
    config = bytes(16) + varints(kind, 1024, 1000, 4, 0)
    return wrap(MANIFEST, config + file_table(name) + varints(1, 1, height, 0, start, length))


def leaf(key=b"k", value=b"v"):
    return varints(0, 0, 1, len(key)) + key + varints(len(value), 0) + value


def branch(height, start, length, children=1):
    columns = [0] * (children - 1) + [0] * children * 3 + [start] * children + [length] * children
    return bytes([height]) + file_table() + varints(children, *columns)


def store(*nodes, height=0):
    """The last node is the root."""
    data = b"".join(nodes)
    root = manifest(len(data) - len(nodes[-1]), len(nodes[-1]), height)
    return {"manifest.ocdbt": root, DATA: data}
