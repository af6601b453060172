"""Frozen values to JSON and back, by their annotations. Nothing stored can name a class."""

from __future__ import annotations

import json
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

_ATOMS = (int, float, str, bool, NoneType)


def dumps(value: object) -> str:
    def as_list(own: Any) -> list[Any]:
        return [getattr(own, field.name) for field in fields(own)]

    return json.dumps(value, default=as_list, separators=(",", ":"))


def loads(kind: type[T], content: str) -> T:
    found: T = _restore(kind, json.loads(content))
    return found


@cache
def _parts(kind: type) -> list[Any]:
    return [*get_type_hints(kind).values()]


def _restore(kind: Any, value: Any) -> Any:
    if type(value) in _ATOMS:
        return value
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):  # with None
        return _restore(inner[0], value)
    if origin is tuple and inner[-1] is ...:
        return tuple([v if type(v) in _ATOMS else _restore(inner[0], v) for v in value])
    if origin is tuple:
        return tuple(map(_restore, inner, value))
    if is_dataclass(kind) or hasattr(kind, "_fields"):
        return kind(*map(_restore, _parts(kind), value))
    raise TypeError(f"{kind} cannot be restored")
