"""`best`, `last`, `final` and the like: they always stay, and one may be the resume point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ckptctl import text
from ckptctl.containers.signatures import SURE_SUFFIXES
from ckptctl.errors import StorageError
from ckptctl.formats.files import checking, proof, words
from ckptctl.formats.files.directory import Directory
from ckptctl.formats.files.names import SHARD_INDEX, Reading
from ckptctl.formats.files.recorded import UPDATES, Recorded
from ckptctl.formats.files.saves import Saved
from ckptctl.formats.singles.draft import FileSave
from ckptctl.formats.stepdirs.times import LONG
from ckptctl.model import Finding
from ckptctl.storage import Archived, is_denied

LIMIT = 50  # with more such names than this, they are many jobs' results
_SUFFIXES = (*SURE_SUFFIXES, ".pth.tar", ".zip", SHARD_INDEX)
_LOOKED_BACK = 8
_LATER = 10 * LONG  # a job may validate between writing a numbered save and its `last`


def job_of(reading: Reading) -> tuple[str, ...]:
    """`best_val_loss.pt` names no job."""
    return tuple(word for word in reading.job if word not in words.METRIC)


def gather(directory: Directory, readings: Iterable[Reading], phase: str) -> list[Saved]:
    """Files such as `latest_G.pth` and `latest_D.pth` are one save."""
    groups: dict[object, list[Reading]] = defaultdict(list)
    for reading in sorted(readings, key=_order):
        if not (reading.name.endswith(_SUFFIXES) or directory.recorded(reading)):
            continue  # such as a note named `latest`
        own = groups[key := (reading.special, reading.place, reading.metrics)]
        joins = not own or reading.parts or reading.piece
        (own if joins else groups[key, reading.name]).append(reading)
    found = []
    for own in groups.values():
        records = [directory.recorded(reading) for reading in own]
        whole = [(r, record) for r, record in zip(own, records, strict=True) if record]
        if any(record.foreign for _, record in whole) or _is_resume_part(own[0], records[0]):
            continue
        if len(whole) == len(own) and not any(directory.holds_state(r) for r in own):
            continue
        save = FileSave(f"{directory.path}/{own[0].name}", None, phase)
        for reading, record in zip(own, records, strict=True):
            directory.add(
                save, reading.name, "resume" if _is_resume_part(reading, record) else "mixed"
            )
            save.metrics |= reading.metrics
        save.keep(f"{save.name} always stays")
        if len(whole) == len(own) or _find_fault(directory, save):
            found.append(Saved(save, own))
    return sorted(found, key=lambda saved: (_rank(saved), saved.save.time or 0, saved.save.path))


def _find_fault(directory: Directory, save: FileSave) -> bool:
    """False if it cannot be read for some other reason than damage."""
    try:
        if not save.problem:
            verdict = checking.inspect(directory.tree.storage, save.checkpoint().saves[0])[1]
            save.problem, save.weights_harmed = verdict.problem, True
    except StorageError as error:
        if not (isinstance(error, Archived) or is_denied(error)):
            raise
    return save.problem is not None


def _order(reading: Reading) -> tuple[object, ...]:
    later = (words.RESUME_PARTS, words.AVERAGE_PARTS, words.HELPER_PARTS, words.PARTS)
    return *(bool(kind & reading.parts) for kind in later), reading.piece, reading.name


def _is_resume_part(reading: Reading, record: Recorded | None) -> bool:
    return bool(words.RESUME_PARTS & reading.parts) and not (record and record.model)


def _rank(saved: Saved) -> int:
    special = saved.readings[0].special
    return 0 if "best" in special else 1 if "final" in special else 2


def _counters(directory: Directory, saved: Saved) -> dict[str, int]:
    records = filter(None, map(directory.recorded, reversed(saved.readings)))
    return {key: value for record in records for key, value in record.counters.items()}


def _has_optimizer(directory: Directory, saved: Saved) -> bool:
    return any(record.optimizer for record in filter(None, map(directory.recorded, saved.readings)))


def _is_readable(directory: Directory, saved: Saved) -> bool:
    return not saved.save.problem and all(map(directory.recorded, saved.readings))


def alone(directory: Directory, found: list[Saved]) -> tuple[list[FileSave], list[Finding]]:
    """With no numbered save beside them, their own counts order them, or else their names."""
    whole = [saved for saved in found if _is_readable(directory, saved)]
    counters = [_counters(directory, saved) for saved in whole]
    shared = set.intersection(*map(set, counters)) - {UPDATES} if whole else set()
    key = min(shared, key=lambda key: ("epoch" in key, key), default=None)
    for saved, own in zip(whole, counters, strict=True):
        named = saved.readings[0]
        saved.save.step = own[key] if key else named.number if named.place else None
    if all(saved.save.step is not None for saved in whole):
        whole.sort(key=lambda saved: saved.save.step or 0)
    resumable = any(_has_optimizer(directory, saved) for saved in whole)
    for saved in whole if resumable else ():
        saved.save.weights_only = saved.save.no_optimizer = not _has_optimizer(directory, saved)
    broken = [saved for saved in found if saved not in whole]
    order = [*(s for s in broken if not _rank(s)), *whole, *(s for s in broken if _rank(s))]
    findings = []
    pick = next((s for s in reversed(whole) if not s.save.weights_only), None)
    if pick and not _rank(pick):
        message = f"{pick.save.name} is the best save, and training may have gone on past it."
        findings.append(Finding("unsafe-resume", "info", message))
    return [saved.save for saved in order], findings


def among(
    directory: Directory, numbered: Sequence[Saved], found: list[Saved]
) -> tuple[list[FileSave], list[Finding]]:
    """The numbered saves with these in their places.

    One that is no newer than they are goes first and has no step, so that it uses up no count of
    a keep rule, and is resumed from only when nothing else is left.
    """
    saves = [saved.save for saved in numbered]
    top = _top(directory, numbered) if found else None
    older, newer, last = list[FileSave](), list[FileSave](), list[FileSave]()
    unplaced, findings = list[FileSave](), []
    for saved in found:
        save = saved.save
        is_newer, step = _compare(directory, saved, top) if top else (None, None)
        if top and _is_readable(directory, saved):
            if is_newer is None and _alone_resumes(directory, saved, top):
                is_newer = True
            _compare_contents(directory, saved, top)
        if not _is_readable(directory, saved):
            (last if _rank(saved) else older).append(save)
        elif is_newer and step is not None:
            save.step, save.repeats = step, True  # so it is not held to the series' cadence
            newer.append(save)
        elif is_newer and _rank(saved):
            unplaced.append(save)
        else:
            older.append(save)
            other = top.save if top else saves[-1]
            if how := _doubt(saved, is_newer, saves):
                hint = f"To resume from it instead, give your job {text.quote(save.path)}"
                message = f"{save.name} {how} {other.name}."
                findings.append(Finding("unsafe-resume", "warning", message, hint))
    if top and (later := newer + unplaced):
        top.save.keep(f"it is the newest numbered save, and {later[-1].name} may be overwritten")
    for save in newer:
        saves.insert(sum((own.step or 0) < (save.step or 0) for own in saves), save)
    return [*older, *saves, *unplaced, *last], findings


def _alone_resumes(directory: Directory, saved: Saved, top: Saved) -> bool:
    """A job may number its weights, and keep one `checkpoint.pth` with all that it resumes from."""
    if _has_optimizer(directory, top) or not _has_optimizer(directory, saved):
        return False
    label = "step" if top.readings[0].epoch is None else "epoch"
    counts = (n for key, n in _counters(directory, saved).items() if label in key != UPDATES)
    behind = any(count < (top.save.step or 0) - 1 for count in counts)
    recent = (saved.save.time or 0) >= (top.save.time or 0) - LONG
    return bool(words.LAST & saved.readings[0].special) and recent and not behind


def steps(
    directory: Directory, numbered: Sequence[Saved], found: Sequence[Saved]
) -> dict[str, int | None]:
    """The step of each, as the numbered saves count, even if it is shown with none."""
    top = _top(directory, numbered) if found else None
    return {s.save.path: _compare(directory, s, top)[1] if top else s.save.step for s in found}


def _top(directory: Directory, numbered: Sequence[Saved]) -> Saved | None:
    recent = reversed(numbered[-_LOOKED_BACK:])
    return next((s for s in recent if _is_readable(directory, s) and not s.save.weights_only), None)


def _compare(directory: Directory, saved: Saved, top: Saved) -> tuple[bool | None, int | None]:
    """Whether it is newer than the newest numbered save, and its step as that one counts."""
    own, other, step = _counters(directory, saved), _counters(directory, top), top.save.step or 0
    named, lead = saved.readings[0], top.readings[0]
    if named.place and named.counts_like(lead):
        return named.place > lead.place, named.number if lead.number == step else named.epoch
    shared = sorted(own.keys() & other.keys(), key=lambda key: key == UPDATES)
    for key in shared:
        if proof.are_equal([(step, other[key])]):
            return own[key] > other[key], step + own[key] - other[key]
    ahead = [key for key in shared if own[key] > other[key]]
    for key in ahead or shared[-1:]:
        if other[key] and not own[key] * step % other[key]:
            return bool(ahead), own[key] * step // other[key] or None
    return bool(ahead) if shared else None, None


def _compare_contents(directory: Directory, saved: Saved, top: Saved) -> None:
    if _has_optimizer(directory, top) and not _has_optimizer(directory, saved):
        saved.save.weights_only = saved.save.no_optimizer = True
    elif len(saved.readings) < len(top.readings) and saved.readings[0].parts:
        saved.save.barred = f"has fewer files than {top.save.name}"


def _doubt(saved: Saved, is_newer: bool | None, numbered: Sequence[FileSave]) -> str | None:
    """Why a save that could not be placed after the numbered ones may still be the one wanted."""
    times, time = [own.time for own in numbered if own.time is not None], saved.save.time
    if is_newer:
        return "is newer than"
    if not (_rank(saved) and times and time) or saved.save.weights_only:
        return None
    if is_newer is False:  # as when another job has begun in this directory
        return "was written later, at no higher step, than" if time > max(times) + _LATER else None
    # Times that a copy has squeezed together say nothing.
    since = min(times) - LONG if max(times) - min(times) <= LONG else max(times) + 1
    return "records no step, and may be newer than" if time >= since else None
