"""How the keys and cells of manifests and tables compare."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from ckptctl.analysis.lineage.secrets import MASK

_NO_VALUE = {"", "nan", "n/a", "#n/a", "<na>", "null", MASK}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,4})?", re.IGNORECASE)


def plain(key: str) -> str:
    """`Failure Kind` and `failure_kind` are one key."""
    return re.sub(r"[\s_-]+", "_", key.strip().casefold())


def is_empty(cell: str) -> bool:
    return cell.casefold() in _NO_VALUE or cell == "NA"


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
