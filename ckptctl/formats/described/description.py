"""A trainer's layout, as the user describes it in TOML."""

from __future__ import annotations

import difflib
import fnmatch
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, get_args

from ckptctl.errors import InputError
from ckptctl.formats import known
from ckptctl.model import Role

VERSION = 1
STEP, RANK = "{step}", "{rank}"
_KEYS = "version name save marker pointer pointer-holds parts skips-unfinished needed optional"
_HELP = "See docs/layouts.md."


@dataclass(frozen=True)
class Files:
    """The files of a save that one pattern names."""

    pattern: str
    role: Role
    needed: bool

    @property
    def hold_model(self) -> bool:
        return self.role in ("weights", "mixed")

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        # A `*` does not cross directories: `match` compares the depths.
        glob = fnmatch.translate(self.pattern.replace("[", "[[]").replace(RANK, "\0"))
        return re.compile(glob.replace("\0", "(?<![0-9])(?P<rank>[0-9]{1,5})(?![0-9])"))

    def match(self, name: str) -> re.Match[str] | None:
        return self._regex.match(name) if name.count("/") == self.pattern.count("/") else None


@dataclass(frozen=True)
class Description:
    name: str
    save: str  # the name of a save's directory, with `{step}`
    marker: str
    files: tuple[Files, ...]
    pointer: str | None = None
    pointer_holds_step: bool = False  # and not the save's name
    parts: tuple[str, ...] = ()  # directories that each hold a share of every checkpoint
    skips_unfinished: bool = False  # the trainer passes over a save that has no marker

    def files_of(self, name: str) -> Files | None:
        """The pattern that spells out most of a name decides, so `*.pt` takes only the rest."""
        fitting = (one for one in self.files if one.match(name))
        return max(
            fitting, key=lambda one: len(re.sub(r"[*?]|{rank}", "", one.pattern)), default=None
        )

    def step(self, name: str) -> int | None:
        before, _, after = self.save.partition(STEP)
        digits = name[len(before) : len(name) - len(after)]
        fits = name == before + digits + after and digits.isascii() and digits.isdecimal()
        return int(digits) if fits and len(digits) < 19 else None


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source

    def fail(self, what: str) -> NoReturn:
        raise InputError(f"{self._source}: {what}")

    def only(self, table: Mapping[str, Any], keys: Collection[str], where: str = "") -> None:
        for key in (key for key in table if key not in keys):
            close = difflib.get_close_matches(key, keys, 1)
            guess = f"Did you mean {close[0]}?" if close else f"It can have {', '.join(keys)}."
            self.fail(f"unknown key {key!r}{where}. {guess}")

    def path(self, key: str, value: object, example: str, nested: bool = False) -> str:
        if value is None:
            self.fail(f'{key} is missing. Add it, as in {key} = "{example}".')
        names = value.split("/") if isinstance(value, str) else [""]
        plain = all(n.isprintable() and n not in ("", ".", "..", ".ckptctl") for n in names)
        if not plain or (names[1:] and not nested) or len(str(value)) > 200:
            what = "a path inside a save" if nested else "one name, with no slash"
            self.fail(f'{key} must be {what}, such as "{example}", not {value!r}.')
        return str(value)

    def paths(self, key: str, value: object, example: str, nested: bool = False) -> list[str]:
        values = value if isinstance(value, list) else [value]
        return [*dict.fromkeys(self.path(key, one, example, nested) for one in values)]

    def files(self, table: Mapping[str, Any], key: str) -> list[Files]:
        roles = table.get(key, {})
        if not isinstance(roles, dict):
            self.fail(f"{key} must be a table. Start it with [{key}]. {_HELP}")
        self.only(roles, get_args(Role), f" in [{key}]")
        found = [
            Files(pattern, role, key == "needed")
            for role, patterns in roles.items()
            for pattern in self.paths(role, patterns, "model_{rank}.pt", nested=True)
        ]
        for pattern in (files.pattern for files in found):
            if {"{", "}"} & {*pattern.replace(RANK, "", 1)}:
                self.fail(f"{pattern!r} can have {RANK} once, and no other braces. Use * for more.")
            if "**" in pattern:
                self.fail(f'{pattern!r} cannot have **. Give each depth, as in "a/*" and "a/*/*".')
        return found


def parse(content: str, source: str) -> Description:
    read = _Reader(source)
    try:
        table = tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. Text needs quotes.") from None
    version = table.get("version", VERSION)
    if type(version) is not int or version != VERSION:
        read.fail(
            f"it has format version {version!r}, and this ckptctl reads {VERSION}. "
            "Upgrade ckptctl, or correct the version."
        )
    table = {key.replace("_", "-"): value for key, value in table.items()}
    read.only(table, _KEYS.split())

    name = read.path("name", table.get("name"), "my-trainer")
    taken = name == known.ALL or any(name == trainer.name for trainer in known.TRAINERS)
    if taken or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        why = "is taken" if taken else "must be up to 40 small letters, digits, - and _"
        read.fail(f"the name {name!r} {why}. Choose another.")
    save = read.path("save", table.get("save"), "step-{step}")
    if STEP not in save or {*"{}*"} & {*save.replace(STEP, "", 1)}:
        read.fail(f'save must have {STEP} once and be literal otherwise, as in "step-{STEP}".')
    marker = read.path("marker", table.get("marker"), "DONE", nested=True)
    if {*"{}*?"} & {*marker}:
        read.fail("marker must be one file, by its literal name: the last that a save writes.")
    files = (*read.files(table, "needed"), *read.files(table, "optional"))
    if not any(one.needed and one.hold_model for one in files):
        read.fail('nothing names the model. Add weights = ["FILE"] or mixed under [needed].')

    pointer = read.path("pointer", table["pointer"], "latest") if "pointer" in table else None
    holds, skips = table.get("pointer-holds", "name"), table.get("skips-unfinished", False)
    if holds not in ("name", "step") or ("pointer-holds" in table and not pointer):
        read.fail('pointer-holds is "name" or "step", and goes with pointer = "FILE".')
    if not isinstance(skips, bool) or (skips and pointer):
        read.fail("skips-unfinished is true or false, and only for a trainer with no pointer.")
    parts = tuple(read.paths("parts", table.get("parts", []), "actor"))
    return Description(name, save, marker, files, pointer, holds == "step", parts, skips)
