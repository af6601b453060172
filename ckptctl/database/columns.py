"""What each column may hold. SQLite takes anything, and people edit the index by hand."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from typing import Any

from ckptctl.model import Depth

_LAST_TIME = 253_370_764_800  # the year 9999, past which no date can be printed
_REQUIRED = """id run_id position path format ranks phase status child parent source line name
    cells kind holder trail"""
_NUMBERS = """id run_id position step rank bytes listed outside estimated follows line latest_step
    checkpoints saves errors warnings step_interval"""
_TIMES = "origin latest_time timestamp time"
_TEXTS = """path format ranks checked phase status signature problem fingerprint part child parent
    source key digest name cells kind value holder base fault output trail"""
_TYPES: dict[str, set[type]] = {
    name: {kind} if name in _REQUIRED.split() else {kind, type(None)}
    for kind, names in (
        (int, _NUMBERS),
        (float, f"{_TIMES} seconds_per_step stalled_seconds"),
        (str, _TEXTS),
    )
    for name in names.split()
}


def _are_ranks(value: Any) -> bool:
    return isinstance(value, list) and all(type(rank) is int for rank in value)


def _is_problem(stored: str) -> bool:
    content = json.loads(stored)
    known = content["depth"] in Depth.__members__
    return known and isinstance(content["message"], str) and _are_ranks(content["ranks"])


def _is_trail(stored: str) -> bool:
    first, interval, rotated, output, resumed, saves, before = json.loads(stored)
    return (
        [type(first), type(interval or 0), type(rotated)] == [int, int, bool]
        and {type(output or ""), type(resumed or "")} == {str}
        and {(*map(type, save),) for save in saves} == {(int, str)}
        and {(*map(type, mark),) for mark in before} <= {(str, int, int, bool)}
    )


_VALUES: dict[str, Callable[[Any], bool]] = {
    "checked": Depth.__members__.__contains__,
    "problem": _is_problem,
    "trail": _is_trail,
    "ranks": lambda stored: _are_ranks(json.loads(stored)),
    "cells": lambda stored: all(isinstance(cell, str) for cell in json.loads(stored).values()),
    **dict.fromkeys(_TIMES.split(), lambda time: abs(time) < _LAST_TIME),
}


def are_sound(column: str, values: Collection[Any]) -> bool:
    """For a whole column at once, which costs little beside fetching it."""
    if column in _TYPES and not _TYPES[column].issuperset(map(type, values)):
        return False
    try:
        return column not in _VALUES or all(map(_VALUES[column], {*values} - {None}))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return False
