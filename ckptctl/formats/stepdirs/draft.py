"""A run of step directories while it is being judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Edit, Finding, Leftover, Save
from ckptctl.storage import Tree

Steps = Sequence[tuple[int, str]]  # directories' names, each after its step, lowest first


class Notes(NamedTuple):
    """A Run's `detail`."""

    strays: tuple[Save, ...]  # no saves, but the trainer would pick them once they were highest
    pointer_file: bytes | None
    edits: tuple[
        Edit, ...
    ] = ()  # of files on which the trainer would fail, whichever save it loads
    own_notes: object = None  # whatever else the format needs for a repair


@dataclass
class Draft:
    tree: Tree
    path: str
    options: Options
    folders: list[Folder] = field(default_factory=list)
    pointer: str | None = None
    named: bool = False  # `pointer` is the save that the user named, and not the trainer's pick
    pointer_fault: str | None = None
    findings: list[Finding] = field(default_factory=list)
    swept: list[Folder] = field(default_factory=list)  # the trainer removed them: no gap
    leftovers: list[Leftover] = field(default_factory=list)
    needs_repair: str | None = None
    over_limit: str | None = None
    strays: tuple[Save, ...] = ()
    pointer_file: bytes | None = None
    own_notes: object = None
    edits: list[Edit] = field(default_factory=list)
