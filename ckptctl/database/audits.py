"""Each run's last audit, as JSON. Triggers drop it with any change to the run's other rows."""

from __future__ import annotations

from hashlib import blake2b
from typing import NamedTuple

from ckptctl.database.connection import Index


class Entry(NamedTuple):
    key: str  # of the options, and whatever else the content rests on
    content: str


def _seal(key: str, content: bytes) -> bytes:
    return blake2b(key.encode() + content, digest_size=16).hexdigest().encode()


def recall(index: Index, path: str, format: str, key: str) -> str | None:
    """Only what was stored under this key, to the letter."""
    query = """SELECT CAST(seal AS BLOB), CAST(content AS BLOB)
        FROM audits JOIN runs ON runs.id = run_id WHERE path = ? AND format = ?"""
    with index.reading():
        seal, content = index.sql.execute(query, [path, format]).fetchone() or (None, None)
    return content.decode() if content and seal == _seal(key, content) else None


def put(index: Index, run_id: int, entry: Entry) -> None:
    """The last write of the transaction that stores the run."""
    row = run_id, _seal(entry.key, entry.content.encode()).decode(), entry.content
    index.sql.execute("INSERT OR REPLACE INTO audits VALUES (?, ?, ?)", row)
