"""The samples in the index, and the edges that were last worked out from them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptctl import text
from ckptctl.database.connection import DamagedRow, Index
from ckptctl.lineage.graph import Edge
from ckptctl.lineage.weights.samples import SPOT_BYTES, Layout, Sample, Tensor


class Entry(NamedTuple):
    """What is known of a sample, less its values."""

    id: int | None
    run: str  # the real path of a run, or of a model outside one
    format: str  # empty for such a model
    path: str  # within `run`; empty for a model, and for the final model of a run
    series: str  # the phase and the job: steps compare only within one
    step: int | None
    signature: str
    status: str  # present; gone; or replaced, by other weights or another job
    generation: int = 0  # shared by what was replaced together
    digest: str = ""

    @property
    def location(self) -> str:
        return f"{self.run}/{self.path}" if self.path else self.run


class Stored(NamedTuple):
    entry: Entry
    sample: Sample


_ENTRY = ", ".join(Entry._fields)
_CURRENT = "status IN ('present', 'gone')"
_SAMPLED = "status != 'blank'"  # a blank row only says that those files are not worth reading again
_EDGE = "parent, child, step, evidence, guess, note, steps, margin, final_model"


def digest(sample: Sample) -> str:
    return hashlib.sha256(sample.layout.text.encode() + sample.raw).hexdigest()[:32]


def entries(index: Index, run: str, format: str) -> list[Entry]:
    query = f"SELECT {_ENTRY} FROM samples WHERE run = ? AND format = ? AND {_CURRENT}"
    return [Entry(*row) for row in index.rows(f"{query} ORDER BY id", [run, format], run)]


def digests(index: Index, run: str) -> dict[int | None, set[str]]:
    """Of a run's samples, by step."""
    found: dict[int | None, set[str]] = {}
    query = f"SELECT step, digest FROM samples WHERE run = ? AND {_CURRENT}"
    for step, own in index.rows(query, [run], run):
        found.setdefault(step, set()).add(own)
    return found


def blanks(index: Index, run: str) -> set[tuple[str, str]]:
    """The paths and signatures of the saves that were read and held nothing to sample."""
    query = "SELECT path, signature FROM samples WHERE run = ? AND status = 'blank'"
    return {*index.rows(query, [run], run)}


def add_blanks(index: Index, found: Iterable[Entry]) -> None:
    query = """INSERT INTO samples (run, format, path, signature, status, digest, related)
        VALUES (?, ?, ?, ?, 'blank', '', 1)"""
    with index.writing():
        index.sql.executemany(query, [(e.run, e.format, e.path, e.signature) for e in found])


def present(index: Index) -> list[tuple[str, str]]:
    """The runs and models that had weights at their last scan, with their formats."""
    return index.rows("SELECT DISTINCT run, format FROM samples WHERE status = 'present'")


def namesakes(index: Index, entry: Entry) -> list[str]:
    """The other runs that have the same weights under the same name."""
    query = """SELECT DISTINCT run FROM samples
        WHERE digest = ? AND path = ? AND format = ? AND run != ? LIMIT 20"""
    return [
        run for (run,) in index.rows(query, [entry.digest, entry.path, entry.format, entry.run])
    ]


def with_steps(index: Index) -> list[Entry]:
    """The saves of all runs, less those that were replaced."""
    query = f"SELECT {_ENTRY} FROM samples WHERE {_CURRENT} AND step IS NOT NULL"
    return [Entry(*row) for row in index.rows(query)]


def move(index: Index, old: str, new: str, format: str) -> None:
    query = "UPDATE samples SET run = ?, related = 0 WHERE run = ? AND format = ?"
    with index.writing():
        index.sql.execute(query, [new, old, format])


def write(
    index: Index, changed: Iterable[Entry], new: Iterable[Stored], touched: Iterable[Entry] = ()
) -> None:
    """`touched` have other files and the same sample, so no edge changes."""
    marks, run = ", ".join("?" * len(Entry._fields)), index.sql.execute
    with index.writing():
        for entry in changed:
            query = f"UPDATE samples SET ({_ENTRY}, related) = ({marks}, 0) WHERE id = ?"
            run(query, [*entry, entry.id])
        for entry in touched:
            run("UPDATE samples SET signature = ? WHERE id = ?", [entry.signature, entry.id])
        for entry, sample in new:
            tensors = sample.layout.text
            layout = hashlib.sha256(tensors.encode()).hexdigest()[:16]
            run("INSERT OR REPLACE INTO sample_layouts VALUES (?, ?)", [layout, tensors])
            run(
                "INSERT OR REPLACE INTO sample_values VALUES (?, ?, ?)",
                [entry.digest, layout, sample.raw],
            )
            # Another process may have sampled it meanwhile.
            run(
                f"""INSERT INTO samples ({_ENTRY}, related) SELECT {marks}, 0
                WHERE NOT EXISTS (SELECT 1 FROM samples WHERE run = ? AND format = ? AND path = ?
                    AND +digest = ? AND status = 'present')""",
                [*entry, entry.run, entry.format, entry.path, entry.digest],
            )


def _damaged(index: Index, run: object) -> DamagedRow:
    return DamagedRow(
        f"The index {index.path} has a damaged sample. Run `ckptctl index --forget "
        f"{text.quote(str(run))}`, and `ckptctl lineage scan` again."
    )


def _layout(stored: str) -> Layout | None:
    try:
        layout = Layout(Tensor(n, tuple(s), k, kind) for n, s, k, kind in json.loads(stored))
    except (ValueError, TypeError, RecursionError):
        return None
    return layout if layout.matrices and all(layout.places) else None


def samples(index: Index, ids: Collection[int | None] | None = None) -> list[Stored]:
    """Those with these ids, or all."""
    where, values = f"WHERE {_SAMPLED}", []
    if ids is not None:
        where, values = "WHERE id IN (SELECT value FROM json_each(?))", [json.dumps([*ids])]
    tables = "samples LEFT JOIN sample_values USING (digest)"
    rows = index.rows(f"SELECT {_ENTRY}, layout, spots FROM {tables} {where} ORDER BY id", values)
    query = "SELECT * FROM sample_layouts WHERE digest IN (SELECT value FROM json_each(?))"
    used = json.dumps([*{str(row[-2]) for row in rows}])
    layouts = {key: _layout(tensors) for key, tensors in index.rows(query, [used])}
    found = []
    for *fields, key, raw in rows:
        entry, layout = Entry(*fields), layouts.get(key)
        sound = layout and isinstance(raw, bytes) and len(raw) == layout.spots * SPOT_BYTES
        if not (layout and sound and digest(sample := Sample(layout, raw)) == entry.digest):
            raise _damaged(index, entry.run)
        found.append(Stored(entry, sample))
    return found


def _edge(row: Sequence[Any]) -> Edge:
    parent, child, step, evidence, guess, note, steps, margin, final = row
    if evidence not in ("weights", "similar"):
        raise ValueError(evidence)
    steps, margin = tuple(map(int, json.loads(steps))), margin and float(margin)
    edge = Edge(parent, child, step, evidence, bool(guess), str(note))
    return replace(edge, steps=steps, margin=margin, final_model=bool(final))


def _row(edge: Edge) -> list[object]:
    fields = vars(edge) | {"steps": json.dumps(edge.steps)}
    return [fields[name] for name in _EDGE.split(", ")]


def edges(index: Index) -> list[Edge] | None:
    """None if they must be worked out again: a sample has changed, or a row is damaged."""
    if index.rows("SELECT 1 FROM samples WHERE NOT related LIMIT 1"):
        return None
    try:
        return [_edge(row) for row in index.rows(f"SELECT {_EDGE} FROM sample_edges")]
    except (DamagedRow, ValueError, TypeError, OverflowError):
        return None


def set_edges(index: Index, found: Iterable[Edge], of: Sequence[Entry]) -> None:
    """Does nothing if another process has changed the samples since `of` was read."""
    with index.writing():
        if index.rows(f"SELECT {_ENTRY} FROM samples WHERE {_SAMPLED} ORDER BY id") == [*of]:
            index.sql.execute("DELETE FROM sample_edges")
            query = f"INSERT INTO sample_edges ({_EDGE}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
            index.sql.executemany(query, map(_row, found))
            index.sql.execute("UPDATE samples SET related = 1 WHERE NOT related")


def any_sample(index: Index) -> bool:
    return bool(index.rows("SELECT 1 FROM samples LIMIT 1"))
