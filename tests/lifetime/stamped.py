"""Trainers whose every file has bytes of its own, so that a file is known after any copy."""

import os
import re
import struct

from tests.lifetime import oracle, trainers
from tests.lifetime.trainers import Written
from tests.tensorflow import bundles


def digest(path):
    with open(path, "rb", buffering=0) as file:
        return hash(file.read())


def contents(top):
    """Each file's name and digest, less ckptctl's own directory."""
    found = set()
    for directory, below, names in os.walk(top):
        below[:] = [name for name in below if name != ".ckptctl"]
        for path in (f"{directory}/{name}" for name in names):
            found.add((path.removeprefix(f"{top}/"), digest(path)))
    return found


class Truth(oracle.Truth):
    listing = staticmethod(contents)

    def attempt(self, step):
        return max(file.attempt for file in self.written.values() if file.step == step)

    def is_in_line(self, step):
        """An undo can bring back a save of a step that a later attempt has saved too."""
        is_last = self.attempt(step) >= self.trainer.finished.get(step, 0)
        return super().is_in_line(step) and (is_last or not self.trainer.forgets)


def _rewrite(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class Stamped:
    """`checked` picks the files that have checksums."""

    def __init__(self, root, rng):
        super().__init__(root, rng)
        self.finished = {}  # the last attempt to save each step

    def extend_line(self):
        super().extend_line()
        self.finished[self.step] = self.attempt

    @property
    def serial(self):
        return self.attempt * 1000 + self.step // trainers.INTERVAL

    def note(self, name, cut=False):
        self.ledger[name, digest(self.root / name)] = Written(self.step, self.attempt, cut)

    def rot(self, name):
        """Change one byte, and neither size nor time."""
        path = self.root / name
        written, content = self.ledger[name, digest(path)], bytearray(path.read_bytes())
        content[content.index(b"\x80\x02") + 2 if content.startswith(b"PK") else 0] ^= 0x10
        _rewrite(path, content)
        self.ledger[name, digest(path)] = written._replace(cut=True)

    def wait(self, seconds):
        self.now += seconds

    def move_to(self, root):
        self.pointers = [root / path.relative_to(self.root) for path in self.pointers]
        self.root = root


class TensorFlow(Stamped, trainers.TensorFlow):
    checked = r"\.data-"

    def note(self, name, cut=False):
        weights = bundles.numeric(struct.pack("<4f", self.serial, 1, 2, 3))
        entries, data = bundles.layout({b"weights": weights})
        _rewrite(self.root / name, bundles.index(entries) if name.endswith(".index") else data)
        super().note(name, cut)

    def wait(self, seconds):
        self.job.now += seconds
        self.now = self.job.now

    def move_to(self, root):
        for manager in self.job.managers:
            manager.directory = root / manager.directory.relative_to(self.root)
        self.job.root = root
        super().move_to(root)


class Directories(Stamped):
    checked = r"\.(pt|pth|distcp)$"

    def content(self, name):
        content, stamp = super().content(name), struct.pack("<I", self.serial)
        if content.startswith(b"PK"):  # the date of a zip's first member
            return content[:10] + stamp + content[14:]
        if name.endswith(".safetensors"):
            return content[:-4] + stamp
        if name.endswith(".json"):
            return f"{self.serial:020b}".translate({48: " ", 49: "\t"}).encode() + content
        content, found = re.subn(rb"[0-9a-f]{8}(?=-[0-9a-f]{4}-)", stamp.hex().encode(), content)
        assert found, name  # the id of a DCP save
        return content


class HuggingFace(Directories, trainers.HuggingFace):
    pass


class Verl(Directories, trainers.Verl):
    pass


class Dcp(Directories, trainers.Dcp):
    pass


TRAINERS = {"tensorflow": TensorFlow, "huggingface": HuggingFace, "verl": Verl, "dcp": Dcp}
