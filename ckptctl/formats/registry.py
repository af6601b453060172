"""The formats, and which of them owns a directory."""

from __future__ import annotations

from ckptctl.formats.base import Format, Options, RunLocation
from ckptctl.formats.dcp import Dcp
from ckptctl.formats.huggingface import HuggingFace
from ckptctl.formats.tensorflow import TensorFlow
from ckptctl.formats.verl import Verl
from ckptctl.storage import Listing, Tree

# TensorFlow comes last: it takes any file that the user names for a state file.
_FORMATS: dict[str, Format] = {f.name: f for f in (Verl(), HuggingFace(), Dcp(), TensorFlow())}
NAMES = tuple(_FORMATS)


def get(name: str) -> Format:
    return _FORMATS[name]


def detect(tree: Tree, path: str, options: Options) -> list[RunLocation]:
    """The runs whose top is this directory."""
    found = (fmt.detect(tree, path, options) for fmt in _FORMATS.values())
    return [location for location in found if location]


def detect_named(tree: Tree, path: str, is_file: bool, options: Options) -> RunLocation | None:
    """The run for a path that the user named, if it is a state file or a part of a run."""
    found = (fmt.detect_named(tree, path, is_file, options) for fmt in _FORMATS.values())
    return next(filter(None, found), None)


def is_scratch(tree: Tree, parent: Listing, name: str) -> bool:
    """Whether a subdirectory holds a trainer's files and yet no run."""
    return any(fmt.is_scratch(tree, parent, name) for fmt in _FORMATS.values())
