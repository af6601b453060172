"""The series in one directory, each with its `best` and `last`, in the order that they ended."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.signatures import SAVE_SUFFIXES
from ckptctl.formats.files import doubts, names, pointer, saves, series, special, words
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import Reading
from ckptctl.formats.files.saves import Saved
from ckptctl.formats.files.series import Series
from ckptctl.formats.singles.draft import Draft, FileSave
from ckptctl.model import Finding, Moment

_AT_ONCE = 2.0  # seconds: times this close come from a copy, and order nothing
_COMPARED = 20  # series


class Notes(NamedTuple):
    """A Run's `detail`."""

    special: Mapping[str, int | None]  # the paths of `best`, `last` and the like, with their steps
    pointer: pointer.Pointer | None


@dataclass
class Jobs:
    directory: Directory
    numbered: list[Series]
    special: list[Reading]
    aliases: list[Reading]  # links to a save beside them

    @property
    def directories(self) -> tuple[str, ...]:
        parts = (part for own in self.numbered for part in own)
        readings = [*(reading for part in parts for reading in part.readings), *self.special]
        return tuple(r.name for r in readings if r.name in self.directory.listing.dirs)

    def gather(self, draft: Draft) -> None:
        directory, thorough = self.directory, draft.options.for_prune
        found: Found = []
        doubted: list[Finding] = []
        for one in self.numbered:
            if saved := saves.of(directory, one, _phase(one), thorough):
                found.append((one[0].first, saved))
                doubted += _keep_if_doubted(one, saved, draft.past)
        found = _as_they_ended(found, draft.past)
        _keep_common_steps(found)
        steps: dict[str, int | None] = {}
        if not found:
            extra = special.gather(directory, self.special, "")
            draft.saves, draft.findings = special.alone(directory, extra)
            steps = special.steps(directory, (), extra)
        for first, numbered in found:
            own = [reading for reading in self.special if _owner(reading, found) is first]
            mine = special.gather(directory, own, numbered[0].save.phase)
            placed, findings = special.among(directory, numbered, mine)
            draft.saves += placed
            draft.findings += findings
            steps |= special.steps(directory, numbered, mine)
        if found:
            draft.findings += doubted
            draft.findings += _of_several([saved[-1].save for _, saved in found])
            draft.findings += self._of_aliases(found[-1][1])
        draft.side_by_side = True
        draft.detail = Notes(steps, named := pointer.read(draft))
        # `model_final.pth` may have the step of the last numbered save, and is then as good.
        if named and (path := f"{draft.path}/{named.names}") not in steps:
            owners = (s.path for s in draft.saves if any(f.path == path for f in s.files))
            draft.pointer = next(owners, path)

    def _of_aliases(self, numbered: Sequence[Saved]) -> Iterator[Finding]:
        """A job that resumes through `latest.pt` gets what that leads to."""
        older = {r.name for saved in numbered[:-1] for r in saved.readings}
        for alias in (alias for alias in self.aliases if alias.special & words.LAST):
            if (target := text.name(self.directory.listing.links[alias.name])) in older:
                link = text.printable(f"{alias.name} is a link to {target}")
                message = f"{link}, though {numbered[-1].save.name} is newer."
                hint = "Give your job the path that `ckptctl latest` prints."
                yield Finding("unsafe-resume", "warning", message, hint)


def find(directory: Directory) -> Jobs | None:
    readings, listing = directory.readings(), directory.listing
    home = directory.tree.storage.real(directory.path) if listing.links else ""
    beside = {n for n, target in listing.links.items() if target.rpartition("/")[0] == home}
    aliases = [r for r in readings if r.special and r.name in listing.links]
    aliases = [r for r in aliases if r.name in beside or r.name not in listing.files]
    own = [r for r in readings if r.special or (r.name in directory.shards and not r.place)]
    own = [r for r in own if r not in aliases] if len(own) <= special.LIMIT else []
    own = [r for r in own if r.name not in listing.dirs or directory.recorded(r)]
    numbered = series.find(directory, (r for r in readings if r.place and not r.special))
    if _is_one_save(directory, numbered) or not (numbered or _are_one_job(directory, own)):
        return None
    # Numbered files that are not read may be later saves than the best.
    unread = (r.name.endswith(SAVE_SUFFIXES) for r in readings if r.place and not r.special)
    if not numbered and any(unread) and all("best" in reading.special for reading in own):
        return None
    return Jobs(directory, numbered, own, aliases)


def _is_one_save(directory: Directory, numbered: Sequence[Series]) -> bool:
    """`epoch_3/checkpoint.pt` is a save among its siblings, and no run."""
    places = {place for own in numbered for part in own for place in part.places}
    named = names.read(text.name(directory.path))
    if not (named and named.place and named.basis != "bare" and len(places) < 2):
        return False
    return not named.job and places <= {named.place}


def _are_one_job(directory: Directory, readings: Sequence[Reading]) -> bool:
    """Not so `best_fold0.pt` and `best_fold1.pt`, or `best_0.pt` and `best_1.pt`."""
    if len({special.job_of(reading) for reading in readings}) != 1:
        return False
    numbers = {r.number for r in readings if r.place and r.basis in ("habit", "bare")}
    if 1 < len(numbers) >= max(numbers):
        return False
    records = [record for reading in readings if (record := directory.recorded(reading))]
    return any(r.model for r in records) and not any(r.foreign for r in records)


def _phase(own: Series) -> str:
    return text.printable(own[0].first.pattern.replace("#", "*"))


Found = list[tuple[Reading, list[Saved]]]


def _as_they_ended(found: Found, past: Sequence[Moment]) -> Found:
    """Saves that a repair moved aside count, or it would hand the resume to another job."""

    def ended(item: tuple[Reading, list[Saved]]) -> float:
        gone = (moment.time for moment in past if moment.phase == item[1][0].save.phase)
        return max(time or 0 for time in (*gone, *(saved.save.time for saved in item[1])))

    late = max(map(ended, found), default=0.0) - _AT_ONCE
    return sorted(found, key=lambda i: (min(ended(i), late), i[1][-1].save.step, i[0].pattern))


def _keep_common_steps(found: Found) -> None:
    """Two series may be parts of one save under unknown names, and a kill came between them."""
    for (first, own), (other, short) in permutations(found[-_COMPARED:], 2):
        letters = [[w for w in r.job if not w[0].isdigit()] for r in (first, other)]
        if own[1:] and own[-2].save.step == short[-1].save.step and letters[0] != letters[1]:
            own[-2].save.keep(f"it may go together with {short[-1].save.name}", guess=True)


def _owner(reading: Reading, found: Found) -> Reading | None:
    """The series of the same job, or the only one there is."""
    job = special.job_of(reading)
    owners = [first for first, _ in found if special.job_of(first) == job]
    return owners[-1] if owners else found[0][0] if not job and len(found) == 1 else None


def _keep_if_doubted(own: Series, found: Sequence[Saved], past: Sequence[Moment]) -> list[Finding]:
    phase = _phase(own)
    other = doubts.of(own, [moment.step for moment in past if moment.phase == phase])
    if not other or len(found) == 1:
        return []
    for saved in found:
        saved.save.keep(f"the files named {phase} may be {other}", guess=True)
    message = f"The files named {phase} are read as one job's saves, but may be {other}."
    hint = "If they are saves, say so with --step-pattern. Until then, prune keeps them."
    return [Finding("unsafe-resume", "warning" if own[0].guessed else "info", message, hint)]


def _of_several(ends: Sequence[FileSave]) -> Iterator[Finding]:
    if ends[1:]:
        yield Finding(
            "mixed-jobs",
            "warning",
            f"The directory holds {len(ends)} series, which end in "
            f"{text.some([save.name for save in reversed(ends)], 4)}. "
            f"The resume point is taken from {ends[-1].phase}, which was written last.",
            "Keep rules count in each series apart. To resume another, give your job its file.",
        )
