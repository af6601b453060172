"""Which rows of a trial table belong to which runs."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ckptctl import text
from ckptctl.errors import InputError
from ckptctl.lineage import values
from ckptctl.lineage.tables import Table

_ROOTED = re.compile(r"/|[A-Za-z][\w+.-]+://")
_FILE = re.compile(r".+\.(jsonl?|[ct]sv|log|txt|ya?ml|toml|out|err|pth?|bin|safetensors|index)")
_KEY_NAME = re.compile(
    r"(.*_)?(u?u?id|name|run|trial|experiment|exp|job|(log|out|work)?dir|directory|folder|path)"
    r"|(run|trial|job|exp|experiment)(id|name)"
)
# Such a column names another trial's run, or an input.
_OTHERS = re.compile(
    r"(^|_)(parent|init|base|baseline|from|resume|restore|load|source|pretrained|teacher|data"
    r"|dataset)(_|$)"
)

Mounts = Sequence[tuple[str, str]]


class RowKey(NamedTuple):
    """One way to a row."""

    kind: Literal["name", "path"]  # directories anywhere in a run's path, or at its start
    value: str
    line: int


class RowMatch(NamedTuple):
    source: str
    line: int
    directory: str  # the one that the row names: the run, or one above it


class RowMatcher:
    def __init__(self, keys: Iterable[tuple[str, RowKey]]) -> None:
        """Each key comes with its table."""
        self._rows: dict[tuple[str, str], list[tuple[str, int]]] = {}
        for source, key in keys:
            self._rows.setdefault((key.kind, key.value), []).append((source, key.line))
        self._lengths = {value.count("/") + 1 for kind, value in self._rows if kind == "name"}

    def hits(self, *spellings: str) -> list[RowMatch]:
        """Each row once, for a run with these paths."""
        found: dict[tuple[str, int], str] = {}
        for path in spellings:
            parts = path.split("/")
            for end in range(1, len(parts) + 1):
                directory = "/".join(parts[:end])
                names = ("/".join(parts[end - n : end]) for n in self._lengths if n <= end)
                for key in (("path", directory), *(("name", name) for name in names)):
                    for row in self._rows.get(key, ()):
                        found.setdefault(row, directory)
        return [RowMatch(*row, directory) for row, directory in found.items()]


def mounts(given: Iterable[str] | Mapping[str, str]) -> Mounts:
    """`OLD=NEW` pairs, the longest first."""
    pairs = given.items() if isinstance(given, Mapping) else [m.partition("=")[::2] for m in given]
    for old, new in pairs:
        if not old or not new:
            raise InputError(f"--map {old!r} must be OLD=NEW, as in --map /mnt/proj=/data.")
    tidy = [(old.replace("\\", "/").rstrip("/"), new.rstrip("/")) for old, new in pairs]
    return sorted(tidy, key=lambda pair: -len(pair[0]))


def _place(cell: str, moved: Mounts) -> str:
    cell = cell.replace("\\", "/").removeprefix("file://")
    for old, new in moved:
        if f"{cell}/".startswith(f"{old}/"):
            cell = new + cell[len(old) :]
            break
    protocol, mark, rest = cell.rpartition("://")
    return protocol + mark + posixpath.normpath(rest)


def keys(table: Table, column: str, moved: Mounts) -> list[RowKey]:
    cells = {row.line: row.cells[column] for row in table.rows}
    distinct = {
        cell: _place(cell, moved) for cell in {*cells.values()} if not values.is_empty(cell)
    }
    places = {line: distinct[cell] for line, cell in cells.items() if cell in distinct}
    if not any("/" in place for place in distinct.values()):
        return [RowKey("name", place, line) for line, place in places.items()]
    # A trial's log or result file stands for its directory, if no other trial's is there too.
    folders = Counter(posixpath.dirname(place) for place in places.values())
    found = []
    for line, place in places.items():
        folder, name = posixpath.split(place)
        if folder.strip("/") and folders[folder] == 1 and _FILE.fullmatch(name):
            place = folder
        found.append(RowKey("path" if _ROOTED.match(place) else "name", place, line))
    return found


def _repeated(found: Sequence[RowKey]) -> list[RowKey]:
    counts = Counter(key.value for key in found)
    value = next((key.value for key in found if counts[key.value] > 1), None)
    return [key for key in found if key.value == value]


def _not_unique(
    where: str, column: str, twins: Sequence[RowKey], others: Sequence[str]
) -> InputError:
    instead = f", such as {text.some(others, 3)}" if others else ""
    return InputError(
        f"{where}: the column {column} is not unique: lines {text.some([k.line for k in twins])} "
        f"hold {twins[0].value[:80]!r}, so one trial's run would pass for another's. "
        f"Give --key a column that differs in every row{instead}."
    )


def choose(
    table: Table, key: str | None, moved: Mounts, runs: Sequence[Sequence[str]], where: str
) -> dict[str, list[RowKey]]:
    """The columns to join by, with their keys. `runs` holds each indexed run's spellings.

    Without a run to show which column is meant, all the likely ones are kept for later runs.
    """
    every = {column: keys(table, column, moved) for column in table.columns}

    def numeric(column: str) -> bool:
        return all(values.number(key.value) is not None for key in every[column])

    def named(column: str) -> bool:
        return bool(_KEY_NAME.fullmatch(values.plain(column).replace(".", "_")))

    def matched(column: str) -> int:
        matcher = RowMatcher(("", key) for key in every[column])
        return len({hit.line for run in runs for hit in matcher.hits(*run)})

    # A seed or a GPU count equals some directory's name by chance.
    possible = [
        column
        for column, found in every.items()
        if 2 * len(found) >= len(table.rows)
        and not _OTHERS.search(values.plain(column))
        and (named(column) or not numeric(column))
    ]
    possible.sort(key=lambda column: ("/" in every[column][0].value, numeric(column)))
    unique = [column for column in possible if not _repeated(every[column])]
    likely = [column for column in unique if named(column)]
    if key is not None:
        column = next((c for c in table.columns if values.plain(c) == values.plain(key)), None)
        if column is None or not every[column]:
            raise InputError(
                f"{where} has no {'value in the ' if column else ''}column {key!r}. "
                f"Give --key one of: {text.some(likely or table.columns, 8)}."
            )
        if twins := _repeated(every[column]):
            raise _not_unique(where, column, twins, likely)
        return {column: every[column]}

    # One row makes every column unique, the name of a folder of many runs included.
    scores = {column: matched(column) for column in (unique if table.rows[1:] else likely)}
    best = max(scores, key=lambda column: (scores[column], named(column)), default=None)
    if best is not None and scores[best] and (named(best) or 2 * scores[best] >= min(len(runs), 4)):
        return {best: every[best]}
    doubled = [column for column in possible if column not in unique and named(column)]
    for column in doubled:
        if not likely or (values.plain(column).endswith("id") and matched(column)):
            raise _not_unique(where, column, _repeated(every[column]), likely)
    chosen = [column for column in likely if not numeric(column)] or likely[:1] or unique[:1]
    if not chosen:
        raise InputError(
            f"{where} has no column that looks like a run's name or path and differs in every "
            f"row. Name one with --key; it has: {text.some(table.columns, 8)}."
        )
    return {column: every[column] for column in chosen[: len(chosen) if table.rows[1:] else 1]}
