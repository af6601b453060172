"""Which directory an adapter's recorded base is today.

The text was typed in a working directory that is gone, on a share that may have moved. All that
it could mean is kept, and a base is named only where one reading stands out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ckptctl import text
from ckptctl.lineage import spelling
from ckptctl.lineage.places import Places
from ckptctl.lineage.spelling import Spelling
from ckptctl.scan.adapters import Adapter


class Base(NamedTuple):
    sure: str | None = None  # it may be gone
    likely: tuple[str, ...] = ()  # where there is none: the longest matches
    possible: tuple[str, ...] = ()  # the others that are worth keeping
    hub: str | None = None


class _Match(NamedTuple):
    path: str
    tail: int  # how many of the recorded names it ends with
    near: int  # how many names it begins with as the adapter does
    anchored: bool  # what comes before that tail is a directory above the adapter
    there: bool


def resolve(adapter: Adapter, places: Places, adapter_runs: Collection[str]) -> Base:
    given, holder = spelling.parse(adapter.base or ""), places.real(adapter.holder)
    if given.hub and not given.names:
        return Base(hub=given.hub)
    if not given.names:  # `.` or `..`: the job ran in its base, and may have saved there too
        above = islice(text.ancestry(places.real(adapter.path)), 1, 4)
        return Base(possible=tuple(path for path in above if places.holds_model(path)))
    expected = _expected(adapter, given, places)
    matches = _matches(holder, given, places, expected)
    matches = [m for m in matches if m.path != places.real(adapter.path)]
    if given.hub:  # as in transformers, a directory of that very name comes first
        matches = [m for m in matches if m.there and m.tail == len(given.names)]
        if not matches or (expected and all(m.path != expected for m in matches)):
            return Base(possible=_paths(matches), hub=given.hub)
    exact = next((m for m in matches if given.exact and m.path == places.real(given.exact)), None)
    if exact and exact.there:
        # In a copy of the share, the adapter will want the base that was copied with it.
        copies = (m for m in matches if m.there and m.near > exact.near and m.tail > 1)
        return Base(exact.path, possible=_paths([*copies]))
    telling = [m for m in matches if m.tail > 1 or _tells_alone(m, given)]
    longest = _longest([m for m in telling if m.there])
    sure = _standing_out(given, longest, [m for m in telling if not m.there], expected, places)
    if sure and not sure.there and places.removal(sure.path):
        return Base(sure.path)
    others = _paths([m for m in telling if not m.there]) + _paths(longest)
    if not longest:
        namesakes = [*(m.path for m in matches), *_namesakes(given, places)]
        others += tuple(p for p in namesakes if p.rpartition("/")[0] not in adapter_runs)
    likely = () if sure else _paths(longest)
    taken = {sure and sure.path, *likely}
    return Base(
        sure and sure.path, likely, tuple(p for p in dict.fromkeys(others) if p not in taken)
    )


def _paths(matches: Sequence[_Match]) -> tuple[str, ...]:
    return tuple(match.path for match in matches)


def _longest(matches: Sequence[_Match]) -> list[_Match]:
    most = max((match.tail for match in matches), default=0)
    return [match for match in matches if match.tail == most]


def _tells_alone(match: _Match, given: Spelling) -> bool:
    """Every run has a `checkpoint-500`."""
    return not spelling.is_common(given.names[-1]) or (match.anchored and not given.names[1:])


def _standing_out(
    given: Spelling,
    longest: Sequence[_Match],
    gone: Sequence[_Match],
    expected: str | None,
    places: Places,
) -> _Match | None:
    """A place that has lost the save counts too: another team's run of that name is no base."""
    tail, near = max(((m.tail, m.near) for m in longest), default=(0, 0))
    rivals = [m for m in gone if m.tail >= tail and m.near >= near]
    for match in (m for m in (*longest, *rivals) if m.path == expected):
        return match
    best = _longest([*longest, *rivals])
    if len(best) != 1:
        return None
    match, whole = best[0], best[0].tail == len(given.names)
    if whole and (match.anchored or given.exact):
        return match
    distinct = not given.hub and not all(map(spelling.is_common, given.names[-match.tail :]))
    seen = bool(match.there or places.removal(match.path))
    if match.tail == 1:
        return match if match.anchored and match.there else None
    # That `output` here has no such step is no sign that it is the `output` of another machine.
    return match if match.anchored + distinct + seen >= 2 else None


def _expected(adapter: Adapter, given: Spelling, places: Places) -> str | None:
    """Where the base is if it has moved as the run has, by the run's own recorded directory."""
    output = spelling.parse(adapter.output or ".")
    count = spelling.tail(adapter.holder, output.names)
    old, top = output.names[: len(output.names) - count], spelling.without(adapter.holder, count)
    relative = given.plain and output.plain and not old
    if count and (relative or (given.exact and output.exact and given.names[: len(old)] == old)):
        return places.real("/".join([top, *given.names[len(old) :]]))
    return None


def _matches(holder: str, given: Spelling, places: Places, expected: str | None) -> list[_Match]:
    found: dict[str, _Match] = {}
    for path in (*_readings(holder, given, places), *filter(None, [expected])):
        real, tail = places.real(path), spelling.tail(path, given.names)
        if real in found and found[real].tail >= tail:
            continue
        there = places.holds_model(real) is not False
        if there or places.exists(real.rpartition("/")[0]) or places.in_present_run(real):
            anchored = f"{holder}/".startswith(f"{spelling.without(path, tail)}/")
            found[real] = _Match(real, tail, spelling.nearness(real, holder), anchored, there)
    return [*found.values()]


def _readings(holder: str, given: Spelling, places: Places) -> Iterator[str]:
    """As it is spelled, from each known run or model, and from each directory above the adapter."""
    if given.exact and places.storage(given.exact):
        yield given.exact
    tops = [top for top in text.ancestry(holder) if top != holder and not top.endswith(("/", ":"))]
    yield from places.endings(given.names)
    for n, name in enumerate(given.names[:1] if given.hub else given.names):
        starts = (path for top in tops if places.exists(path := f"{top}/{name}"))
        yield from ("/".join([start, *given.names[n + 1 :]]) for start in starts)


def _namesakes(given: Spelling, places: Places) -> Iterator[str]:
    """The saves of that name in any run, for a run that has been renamed."""
    for name in given.names[-3:]:
        if name == given.names[-1] or spelling.step(name) is not None:
            yield from map(places.real, places.members.get(name, ()))
