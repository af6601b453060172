"""Keep rules as the user gives them: as arguments, or as TOML with overrides."""

from __future__ import annotations

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any, Literal

from ckptctl import units
from ckptctl.errors import InputError

Section = Literal["prune", "strip", "archive"]  # a file's top level is prune's

# Sections and a table under `by` need no new version: a release that predates them refuses them.
VERSION = 1
ANY_FORMAT = "default"  # as a key of `by`
_SECTIONS: tuple[Section, ...] = ("strip", "archive")
_COUNTS = ("keep_last", "keep_every", "keep_hourly", "keep_daily", "keep_weekly", "keep_best")
_LISTS = {
    "exclude": 'patterns, as in exclude = ["old-*"]',
    "formats": 'names, as in formats = ["all"]',
}


def _flag(name: str) -> str:
    return name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Rules only keep, and one is enough. Raises InputError for a value that makes no sense."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_hourly: int | None = None
    keep_daily: int | None = None
    keep_weekly: int | None = None
    keep_within: str | timedelta | None = None
    keep_step: Sequence[int] = ()
    keep_size: str | int | None = None
    keep_best: int | None = None
    metrics: str | None = None  # a file, or a directory of logs; `{run}` stands for the run's path
    # NAME, NAME:min or NAME:max; or one of those for each format's name, and for `default`.
    by: str | Mapping[str, str] | None = None
    file_times: bool = False

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                quoted = " Leave out the quotes." if str(value).isdecimal() and value else ""
                raise InputError(
                    f"{_flag(name)} must be a whole number, 1 or more, not {value!r}.{quoted}"
                )
        steps = self.keep_step
        if not isinstance(steps, list | tuple) or any(type(s) is not int or s < 0 for s in steps):
            raise InputError(f"keep-step must be a list of steps, not {steps!r}.")
        if self.keep_within is not None:
            units.seconds(self.keep_within, "keep-within")
        if self.keep_size is not None:
            units.size(self.keep_size, "keep-size")
        for format, metric in self.by.items() if isinstance(self.by, Mapping) else ():
            if not (isinstance(format, str) and isinstance(metric, str) and metric):
                raise InputError(
                    f"by.{format} must be a metric's name, not {metric!r}. "
                    "If it is another rule, move it above [by]."
                )
        kinds = {"metrics": str | None, "by": str | Mapping | None, "file_times": bool}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{_flag(name)} cannot be {getattr(self, name)!r}.")
        if self.keep_best and not self.by:
            raise InputError("keep-best needs to know the metric: add --by NAME[:max].")
        if not self.keep_best and (self.by or self.metrics):
            raise InputError("metrics and by do nothing without keep-best: add --keep-best N.")

    @property
    def has_rule(self) -> bool:
        return any(getattr(self, f.name) for f in fields(self) if f.name.startswith("keep_"))

    def words(self) -> list[str]:
        """Each setting as its flag is spelled: `keep-last 3`."""
        words = []
        for name, value in ((f.name, getattr(self, f.name)) for f in fields(self)):
            for one in value if name == "keep_step" else [value] if value else ():
                words.append(_flag(name) if one is True else f"{_flag(name)} {one}")
        return words

    def for_format(self, format: str) -> Policy | None:
        """With one metric. None if it names none for this format."""
        if not isinstance(self.by, Mapping):
            return self
        metric = self.by.get(format) or self.by.get(ANY_FORMAT)
        return replace(self, by=metric) if metric else None

    @property
    def metric(self) -> tuple[str, bool]:
        """The name, and whether higher is better."""
        assert not isinstance(self.by, Mapping), "it depends on the format"
        column, colon, direction = (self.by or "").rpartition(":")
        if colon and direction.lower() in ("min", "max"):
            return column, direction.lower() == "max"
        return self.by or "", False


@dataclass(frozen=True)
class PolicyFile:
    name: str
    base: Policy
    overrides: tuple[tuple[str, Mapping[str, Any]], ...] = ()
    exclude: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    sections: Mapping[Section, PolicyFile] = field(default_factory=dict)
    to: str | None = None  # of [archive]
    to_options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # may hold secrets

    def matching(self, run: str) -> list[str]:
        return [pattern for pattern, _ in self.overrides if _matches(pattern, run)]

    def for_run(self, run: str) -> Policy:
        values = {k: v for p, own in self.overrides if _matches(p, run) for k, v in own.items()}
        return _apply(self.base, values, self.name)


def _matches(pattern: str, run: str) -> bool:
    """Whole names anywhere in the path, so that the answer never depends on the PATH given."""
    wanted, names = pattern.rstrip("/").split("/"), run.split("/")
    return any(
        all(n == w or fnmatchcase(n, w) for n, w in zip(names[start:], wanted, strict=False))
        for start in range(len(names) - len(wanted) + 1)
    )


def _values(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    known = [f.name for f in fields(Policy)]
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            if name in ("to", "to_options"):
                raise InputError(f"{where} cannot have {key}. Move it directly under [archive].")
            if name == "prune":
                raise InputError(f"{where}: prune's rules go at the top, with no [prune] above.")
            others = ["override", "version", *_LISTS, *_SECTIONS]
            close = difflib.get_close_matches(name, [*known, *others], 1)
            if close == [name]:
                raise InputError(f"{where} cannot have {key}. Move it to the top level.")
            guess = f"Did you mean {_flag(close[0])}?" if close else "See docs/retention.md."
            raise InputError(f"{where}: unknown key {key!r}. {guess}")
        if name in values:
            raise InputError(f"{where}: {_flag(name)} is given twice. Remove one.")
        if value is False and name != "file_times":  # an override's way to drop a rule
            value = () if name == "keep_step" else None
        values[name] = [value] if name == "keep_step" and type(value) is int else value
    return values


def _apply(base: Policy, values: Mapping[str, Any], where: str) -> Policy:
    if values.get("keep_best", 1) is None:
        values = {**values, "by": None, "metrics": None}
    try:
        return replace(base, **values)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _list(value: object, key: str, where: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) and item for item in items):
        raise InputError(f"{where}: {key} must be a list of {_LISTS[key]}.")
    return tuple(items)


def parse(content: str, name: str) -> PolicyFile:
    try:
        table = tomllib.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{name} is not valid TOML: {error}. Text needs quotes: "6h".') from None
    version = table.pop("version", VERSION)
    if type(version) is not int or version < VERSION:
        quoted = ", with no quotes" if isinstance(version, str) else ""
        raise InputError(
            f"{name}: version cannot be {version!r}. Write version = {VERSION}{quoted}."
        )
    if version > VERSION:
        raise InputError(
            f"{name} has format version {version!r}, and this ckptctl reads {VERSION}. "
            "Upgrade ckptctl, or correct the version."
        )
    tables = {section: table.pop(section) for section in _SECTIONS if section in table}
    top = _rules(table, name, name, "override")
    sections = {section: _section(section, own, top) for section, own in tables.items()}
    return replace(top, sections=sections)


def _section(section: Section, table: object, top: PolicyFile) -> PolicyFile:
    """It shares no rule with the top level, only what says which runs are touched at all."""
    where = f"{top.name}, [{section}]"
    if not isinstance(table, dict):
        raise InputError(f"{top.name}: start the rules of {section} with [{section}].")
    if "formats" in table:
        raise InputError(f"{where} cannot have formats. Move it to the top level.")
    to, options = None, {}
    if section == "archive":
        to, options = table.pop("to", None), table.pop("to-options", {})
        if to is not None and not (isinstance(to, str) and to):
            raise InputError(f'{where}: to must be a path or a URL, as in to = "s3://cold/runs".')
        if not isinstance(options, dict):
            raise InputError(f'{where}: to-options must be a table, as in {{ profile = "cold" }}.')
    own = _rules(table, top.name, where, f"{section}.override")
    exclude = top.exclude + own.exclude
    return replace(own, exclude=exclude, formats=top.formats, to=to, to_options=options)


def _rules(table: dict[str, Any], name: str, where: str, heading: str) -> PolicyFile:
    tables = table.pop("override", [])
    if table.get("formats") == []:
        raise InputError(f"{where}: formats is empty, so nothing could go. Name one, or remove it.")
    exclude, formats = (_list(table.pop(key, []), key, where) for key in _LISTS)
    base = _apply(Policy(), _values(table, where), where)
    if not isinstance(tables, list) or not all(isinstance(item, dict) for item in tables):
        raise InputError(f"{name}: start each override with [[{heading}]], in double brackets.")
    overrides = []
    for number, override in enumerate(tables, 1):
        where, pattern = f"{name}, {heading} {number}", override.pop("runs", None)
        if not isinstance(pattern, str) or not pattern.strip("/"):
            raise InputError(f'{where} does not say which runs it is for. Add runs = "PATTERN".')
        for key in (key for key in _LISTS if key in override):
            raise InputError(f"{where} cannot have {key}. Move it above the first [[{heading}]].")
        values = _values(override, where)
        _apply(base, values, where)
        overrides.append((pattern, values))
    return PolicyFile(name, base, tuple(overrides), exclude, formats)
