"""How the keys and cells of manifests and tables compare."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from ckptctl.lineage.secrets import MASK

_NO_VALUE = {"", "nan", "n/a", "<na>", "null", MASK}
_SPREADSHEET_GAP = re.compile(r"NA|#N/A|#[A-Z/0]+[!?]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?", re.IGNORECASE)


def folded(cell: str) -> str:
    """Without what a reader cannot see or does not mean: case, width, the kind of a space."""
    return unicodedata.normalize("NFKC", cell).casefold()


def plain(key: str) -> str:
    """`Failure Kind` and `failure_kind` are one key."""
    return re.sub(r"[\s_-]+", "_", folded(key).strip())


def is_empty(cell: str) -> bool:
    return cell.casefold() in _NO_VALUE or bool(_SPREADSHEET_GAP.fullmatch(cell))


def number(cell: str) -> Decimal | None:
    """Exact, so that two long ids never compare equal."""
    cell = cell.replace("\u2212", "-")
    return Decimal(cell) if _NUMBER.fullmatch(cell) else None


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Nested keys joined by dots, and a list as its key once for each item."""
    for key, value in values.items():
        for item in value if isinstance(value, list) and value else [value]:
            if isinstance(item, dict):
                yield from flat(item, f"{prefix}{key}.")
            else:
                yield prefix + key, "" if item in (None, []) else str(item)
