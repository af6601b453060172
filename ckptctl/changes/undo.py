"""Take back a repair or a `prune --trash`, or give up an unfinished change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from ckptctl import text
from ckptctl.changes import authors, locking, logbook, obstacles, returning, unfinished
from ckptctl.changes.common import (
    LockedRun,
    begun,
    content,
    contents,
    is_copy_of,
    remove_directories,
    require_movable,
)
from ckptctl.changes.repair import drop_partial_copies
from ckptctl.changes.trashed import Trash
from ckptctl.errors import InputError, StorageError
from ckptctl.formats import registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.model import Depth, Edit, File, Save
from ckptctl.records import files, journal
from ckptctl.records.events import Event
from ckptctl.records.journal import Change, Entry
from ckptctl.scan import checks, discover, load
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree, directory_times

_OTHERS_SHOWN = 3


@dataclass(frozen=True)
class Undoing:
    change: Change
    moves: tuple[tuple[str, str], ...] = ()  # from the trash, to the run; markers last
    edits: tuple[Edit, ...] = ()
    bytes: int = 0
    notes: tuple[str, ...] = ()
    staying: frozenset[Entry] = frozenset()  # in the trash, after a partial undo
    repairs: tuple[Change, ...] = ()  # later ones, which now cover the saves that come back
    copies: tuple[File, ...] = ()  # that the change made, and that go again

    @property
    def steps(self) -> tuple[int | None, ...]:
        return tuple(dict.fromkeys(e.step for e in self.change.saves if e not in self.staying))


def _open_to_undo(change: Change) -> bool:
    return change.kind.can_be_undone and change.stage not in ("undone", "emptied")


def _took_files(change: Change) -> bool:
    return change.kind.removes_saves or change.kind.strips_saves


def _others(scan: Scan, change: Change | None) -> str:
    """The other trash that can come back, for the end of a refusal."""
    root = scan.run.path
    others = [c for c in scan.changes if c is not change and c.kind.removes_saves and c.saves]
    return "".join(
        f" To bring back {text.steps(e.step for e in c.saves)} from the trash: "
        f"{c.undo_command(root)}."
        for c in [*filter(_open_to_undo, reversed(others))][:_OTHERS_SHOWN]
    ).removesuffix(".")


def _named(scan: Scan, id: str) -> Change:
    for change in scan.records.changes:
        if id == change.name or (id and id.lstrip("0") == str(journal.number(change.name))):
            if change.format != scan.run.format:
                raise InputError(
                    f"{change.name} was a change to the {change.format} run here. "
                    f"Add --formats {change.format}."
                )
            return change
    root = text.quote(scan.run.path)
    raise InputError(f"{scan.run.path} has no prune or repair {id!r}. See: ckptctl log {root}")


def _choose(scan: Scan, id: str | None) -> Change:
    root = scan.run.path
    halfway = next((c for c in scan.changes if c.stage == "undoing"), None)
    undoable = [c for c in reversed(scan.changes) if c.kind.can_be_undone]
    last = next(iter(undoable), None)
    if last and last.stage == "emptied":  # a trash that was spared can be older
        last = next((c for c in undoable if _open_to_undo(c) and _took_files(c)), last)
    change = (halfway or last) if id is None else _named(scan, id)
    if change is not halfway:
        locking.require_records(scan)
    if change is None:
        cause = "it has no repair or prune --trash on record."
    elif _open_to_undo(change):
        return change
    elif not change.kind.can_be_undone:
        cause = f"{change.name} deleted for good."
        if change.shelf:
            cause = f"what {change.name} took comes back with `ckptctl restore`."
        elif change.kind.brings_back:
            cause = f"what {change.name} brought back goes again with `ckptctl archive`."
        cause += f" {change.ways_out(root)}." if change.unfinished else ""
    elif change.stage == "emptied":
        cause = f"the trash of {change.name} was emptied."
    else:
        cause = f"{change.name} has been undone already."
    raise InputError(f"Nothing can be undone in {root}: {cause}{_others(scan, change)}")


def _choose_unfinished(scan: Scan, id: str | None) -> Change:
    changes = scan.changes if id is None else [_named(scan, id)]
    # An undo first: it is what stops the other commands.
    for stage in ("undoing", "started"):
        for change in reversed(changes):
            if change.stage == stage:
                return change
    root, which = scan.run.path, "No change" if id is None else f"No change {id}"
    raise InputError(f"{which} is unfinished in {root}. See: ckptctl log {text.quote(root)}")


def _refusal(scan: Scan, change: Change, why: str, way_out: str) -> StorageError:
    root = scan.run.path
    if change.unfinished:
        way_out += f". To leave things as they are: {change.undo_command(root, '--give-up')}"
    others = _others(scan, change) if change.kind.sets_resume_point else ""
    return StorageError(
        f"{change.name} cannot be undone, and nothing was changed: {why}. "
        f"{way_out}{'.' if others else ''}{others}"
    )


def _way_back(scan: Scan, change: Change) -> str:
    """From a repair that has been overtaken to the saves that it gave up."""
    root = scan.run.path
    repair, step = f"ckptctl repair {text.quote(root)}", change.resume_step
    if any(entry.target for entry in change.saves) or not change.saves:
        return f"To resume from another checkpoint: {repair} --to STEP --apply"
    if change.stage != "undoing" and any(
        c.step == step and c.consistent for c in scan.run.checkpoints
    ):
        undo = change.undo_command(root)
        return f"To go back to the old branch: {repair} --to {step} --apply, then {undo}"
    return f"Its files are in {change.trash(root)}: move the new saves out of the run to undo it"


def _require_not_overtaken(scan: Scan, change: Change, rewritten: Sequence[str]) -> None:
    root, repairs = scan.run.path, change.kind.sets_resume_point
    for later, entry in obstacles.taken_since(scan, change):
        if _open_to_undo(later):
            why = f"{later.name} has taken {root}/{entry.path} since"
            raise _refusal(scan, change, why, f"Undo that first: {later.undo_command(root)}")
        if entry.target and _took_files(later):
            how = "stripped" if later.kind.strips_saves else "pruned"
            why = f"{root}/{entry.path} has been {how} since, and the old state needs it"
            raise _refusal(scan, change, why, _way_back(scan, change))
    if repairs and rewritten:
        why = f"{rewritten[0]} has been written since, and undoing would lose its entries"
        raise _refusal(scan, change, why, _way_back(scan, change))
    if repairs and (save := obstacles.saved_since(scan, change)):
        why = f"the trainer has saved {save.path} since"
        raise _refusal(scan, change, why, _way_back(scan, change))
    if repairs and (last := obstacles.superseded_by(scan, change)):
        first = f"Undo that first: {last.undo_command(root)}"
        way_out = first if _open_to_undo(last) else _way_back(scan, change)
        raise _refusal(scan, change, f"{last.name} has superseded it", way_out)
    if repairs and (save := obstacles.gone_on_to(scan, change)):
        why = f"the trainer has saved {save.path} since"
        raise _refusal(scan, change, why, _way_back(scan, change))


def _require_unwritten(scan: Scan, change: Change) -> None:
    if saves := obstacles.written_since(scan, change):
        which = saves[0].path
        which += f" (and {text.count(len(saves) - 1, 'other save')})" if saves[1:] else ""
        why = f"{which} has been written since, and would pass for a save of the old branch"
        anyway = change.undo_command(scan.run.path, "--include-doubtful")
        way_out = f"If it was only restored, copied or touched, and no job has run: {anyway}"
        raise _refusal(scan, change, why, f"{_way_back(scan, change)}. {way_out}")


def _spare_copies(
    storage: Storage, scan: Scan, change: Change, notes: list[str]
) -> tuple[File, ...]:
    """A copy goes only while its original holds the same bytes."""
    root, spare = scan.run.path, []
    for new, old in change.copies:
        if copy := storage.stat(f"{root}/{new}"):
            original = storage.stat(f"{root}/{old}")
            linked = storage.real(f"{root}/{old}") == storage.real(copy.path)
            linked |= copy.path in scan.links
            if original and not linked and is_copy_of(storage, copy, original):
                spare.append(copy)
                notes.append(f"{new}, the repair's copy of {old}, goes.")
            else:
                notes.append(f"{new} stays, since {old} is gone or has changed.")
    return tuple(spare)


def prepare(
    storage: Storage,
    scan: Scan,
    change: Change,
    apply: bool,
    live: bool,
    partial: bool,
    doubtful: bool,
) -> Undoing:
    root = scan.run.path
    edits, rewritten = [], []
    for edit in change.edits:
        path, now = f"{root}/{edit.path}", content(storage, root, edit.path)
        writable = storage.swaps or not live or change.kind.sets_resume_point
        if now == edit.after and writable:
            edits.append(Edit(path, edit.after, edit.before))
        elif now != edit.before:
            rewritten.append(path)
    _require_not_overtaken(scan, change, rewritten)
    if not doubtful:
        _require_unwritten(scan, change)

    trash = Trash(storage, root, change)
    blocked = [*obstacles.in_the_way(scan, trash)]
    ask_owner = f"Have its owner run: {change.undo_command(root)}"
    if blocked and change.kind.sets_resume_point:
        way_out = ask_owner if blocked[0].for_owner else _way_back(scan, change)
        raise _refusal(scan, change, blocked[0].why, way_out)
    if blocked and not partial:
        way_out = f"To bring back the rest: {change.undo_command(root, '--partial')}"
        raise _refusal(scan, change, blocked[0].why, way_out)
    if live and change.kind.sets_resume_point:
        raise StorageError(f"The job in {root} is live. Stop it, then pass --stopped.")
    for edit_back in edits if apply else ():  # a preview writes nothing, not even a probe
        if why := storage.try_rewrite(root, edit_back.path):
            raise _refusal(scan, change, f"{edit_back.path} cannot be rewritten: {why}", ask_owner)

    # A checkpoint comes back in all its series or in none.
    paths = {obstacle.path for obstacle in blocked}
    steps = {entry.step for path in paths if (entry := trash.owner(path))}
    staying = frozenset(entry for entry in change.saves if entry.step in steps)
    back = [path for path in trash.files if path not in paths and trash.owner(path) not in staying]
    # A file that is in both places goes first: if the two differ, nothing else has moved.
    doubled, markers = dict(trash.occupied()), {entry.marker for entry in change.saves}
    back.sort(key=lambda path: (path not in doubled, path in markers, path))

    notes = []
    if rewritten:
        changed = text.count(len(rewritten), "state file")
        notes.append(f"{changed} changed since or may be in use, so the saves come back unlisted.")
    if blocked:
        what = text.steps(steps) if steps else blocked[0].path
        notes.append(f"The trash keeps {what}: {blocked[0].why}.")
    present = obstacles.saves_present(scan)
    if lost := [e.step for e in change.saves if e.target and e.mtime and e.path not in present]:
        audit = f"ckptctl audit {text.quote(root)}"
        notes.append(f"Saves of {text.steps(lost)} have left the run since. See: {audit}")
    moves = tuple((f"{trash.path}/{path}", f"{root}/{path}") for path in back)
    require_movable(storage, [file.path for path in back if (file := trash.files[path])])
    size = sum(file.size for path in back if (file := trash.files[path]))
    copies = _spare_copies(storage, scan, change, notes)
    if change.kind.strips_saves and (mark := registry.get(scan.run.format).stripped_mark()):
        marks = [f"{root}/{entry.path}/{mark}" for entry in change.saves if entry not in staying]
        copies = tuple(filter(None, storage.each(storage.stat, marks)))
    undoing = Undoing(change, moves, tuple(edits), size, (), staying, copies=copies)
    if change.kind.removes_saves and registry.loads_highest(scan.run):
        top = max((step or 0 for step in undoing.steps), default=-1)
        if all(top > (c.step or 0) for c in scan.run.checkpoints) and back and undoing.steps:
            notes.append(f"The trainer will then load step {top}.")
    elif change.kind.removes_saves and returning.later_repairs(scan, change):
        coming = (entry for entry in change.saves if entry not in staying)
        repairs = (*returning.amended(storage, scan, trash, coming, present),)
        undoing = replace(undoing, repairs=repairs)
        if repairs:
            notes.append(f"The saves of the branch that {repairs[0].name} gave up stay abandoned.")
    return replace(undoing, notes=tuple(notes))


def find(finder: Finder) -> Found:
    """A run whose last saves are in its trash is known only by its records."""
    storage, path = finder.storage, finder.path
    if not finder.at_top and storage.kind(files.path(path)):
        trash = storage.kind(files.path(path, journal.TRASH))
        for change in journal.read(storage, path)[-1:]:
            if trash or change.unfinished or change.kind.starts_afresh:
                return Found(RunLocation(path, change.format), Tree(storage))
    return finder.one()


def run(
    session: Session,
    finder: Finder,
    id: str | None,
    apply: bool,
    partial: bool,
    give_up: bool,
    doubtful: bool,
) -> tuple[str, Undoing]:
    """The run's path, and what comes back."""
    storage, options = finder.storage, replace(session.options, depth=Depth.files)
    with locking.locked(session, find(finder), apply) as (found, lock):
        scan = checks.retry_if_files_vanish(found, options, lambda f: load.scan(f, options))
        locking.require_records(scan, undoing=True)
        if give_up:
            undoing = Undoing(_choose_unfinished(scan, id))
        else:
            live = apply and locking.may_be_live(session, scan)
            undoing = prepare(storage, scan, _choose(scan, id), apply, live, partial, doubtful)
        if lock:
            session.observer.start("Moving back", len(undoing.moves), "file")
            job = LockedRun(storage, scan, lock, authors.current(session), session.observer.advance)
            change = undoing.change
            if give_up:
                event = Event("give-up", job.author, of=(change.name,))
            else:
                event = Event("undo", job.author, undoing.steps, undoing.bytes, (change.name,))
            with logbook.entered(session, storage, job.root, event):
                drop_partial_copies(job, change)
                if give_up:
                    if change.stage == "undoing" and change.kind.removes_saves:
                        _redate_cuts(job, undoing, options)
                    unfinished.close(job, change)
                else:
                    carry_out(job, undoing, options)
    return scan.run.path, undoing


def _redate_cuts(job: LockedRun, undoing: Undoing, options: Options) -> None:
    @cache
    def present() -> dict[str, Save]:
        found = discover.again(job.storage, job.scan.site, options)
        return obstacles.saves_present(load.scan(found, options))

    change = undoing.change
    repairs = [*{c.name: c for c in (*job.scan.changes, *undoing.repairs)}.values()]
    back = [entry for entry in change.saves if entry not in undoing.staying]
    if change.stage == "undoing":
        back = returning.not_saved_again(job.storage, repairs, back, present)
    for repair in returning.redated(repairs, back, present):
        job.record(repair)


def _redate_strips(job: LockedRun, undoing: Undoing, options: Options) -> None:
    """A store dates a file by its last move, so stripped saves would pass for new ones."""
    change = undoing.change
    back = {e.path: e.mtime or 0 for e in change.saves if not (e.target or e in undoing.staying)}
    strips = [c for c in job.scan.changes if c.kind.strips_saves and c.name < change.name]
    if not (job.storage.remote and strips and back) or change.kind.strips_saves:
        return
    found = discover.again(job.storage, job.scan.site, options)
    present = obstacles.saves_present(load.scan(found, options))

    def now(entry: Entry) -> Entry:
        save = present.get(entry.path) if entry.path in back else None
        same = save and save.weights_only and back[entry.path] <= (entry.mtime or 0)
        return entry._replace(mtime=save.mtime) if save and same else entry

    for strip in strips:
        if (saves := tuple(map(now, strip.saves))) != strip.saves:
            job.record(replace(strip, saves=saves))


def carry_out(job: LockedRun, undoing: Undoing, options: Options) -> None:
    storage, root, change = job.storage, job.root, undoing.change
    for repair in undoing.repairs:  # first, so that no kill leaves a save back and not cut off
        job.record(repair)
    job.record(replace(change, stage="undoing"))
    stripped = (f"{root}/{entry.path}" for entry in change.saves if change.kind.strips_saves)
    with (
        begun("undo", root, f"To give it up: {change.undo_command(root, '--give-up')}"),
        directory_times.kept(storage, root, stripped),
    ):
        for source, target in undoing.moves:
            job.lock.confirm()
            storage.move(root, source, target)
            job.progress(1)
        for directory in change.directories:
            storage.make_directory(root, f"{root}/{directory}")
        for edit in undoing.edits:
            job.lock.confirm()
            storage.replace(root, edit.path, edit.before, edit.after)
        for path, cause in storage.delete(root, undoing.copies).items() if undoing.copies else ():
            raise StorageError(f"Cannot delete {path}: {cause}.")
        if change.kind.removes_saves:
            _redate_cuts(job, undoing, options)
        _redate_strips(job, undoing, options)
        remove_directories(job, contents(storage, change.trash(root))[2])
        if undoing.staying:
            rest = change.only(entry for entry in change.saves if entry in undoing.staying)
            job.record(replace(rest, stage="finished", edits=()))
        else:
            job.record(replace(change, stage="undone"))
