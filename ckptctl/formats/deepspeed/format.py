"""What `latest` and the tags beside it mean for each other."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ckptctl import text
from ckptctl.formats import known, registry
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.deepspeed import partners, tags, tracker
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.engine import names, state
from ckptctl.formats.stepdirs.engine.names import POINTER, UNIVERSAL_POINTER, is_beside
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.layout import Layout
from ckptctl.formats.stepdirs.pointer import PointerFormat
from ckptctl.model import Checkpoint, Depth, Finding, Repair, Role, Run, Save
from ckptctl.storage import Archived, Listing, Tree

_LONGEST_PATH = 4096
_ELSEWHERE = "which is not a directory beside it"


class DeepSpeed(PointerFormat):
    name = "deepspeed"
    pointer_name = POINTER
    pointer_holds = "a tag"
    if_no_pointer = "DeepSpeed would start from scratch"
    if_bad_pointer = if_no_target = "DeepSpeed cannot resume"

    def role(self, name: str) -> Role | None:
        return names.role(name)

    def not_own(self, names: Iterable[str]) -> Iterable[str]:
        return (name for name in names if not is_beside(name) and name != UNIVERSAL_POINTER)

    def steps(self, listing: Listing, options: Options) -> Steps:
        return tags.default(listing)

    def saves(self, tree: Tree, path: str, options: Options) -> Steps:
        return tags.steps(tree, path)

    def recognises(self, tree: Tree, path: str) -> bool:
        return tags.holds_state(tree, path)

    def lone_step(self, tree: Tree, path: str) -> int | None:
        return tags.recorded(tree, path)

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        """No step is read for this. A file named `latest` alone could be anyone's."""
        usual = [name for _, name in tags.default(tree.list(path))]
        free = tags.free_form(tree, path)
        basis = "files" if free else usual and self.basis(tree, path, usual, options)
        if not basis or self._is_anothers(tree, path):
            return None
        if not options.resume_only:
            tree.preload(path)
            usual = self.less_foreign(tree, path, usual, options)
        return RunLocation(path, self.name, (*usual, *free), basis=basis)

    @property
    def _hosts(self) -> list[known.Trainer]:
        return [known.named(name) for name in self.trainer.yields_to]

    def _is_anothers(self, tree: Tree, path: str) -> bool:
        """Trainers that run on DeepSpeed put a tag in each save, and one beside them at the end."""
        listing = tree.list(path)
        for other in self._hosts:
            inside = (f"{path}/{name}" for name in listing.dirs if name.startswith(other.prefixes))
            if other.shows_in(listing) or any(other.shows_in(tree.list(at)) for at in inside):
                return True
            # A save that its trainer has yet to finish and rename.
            named = path[-1].isdigit() and path.rstrip("0123456789").endswith(other.prefixes)
            host = registry.get(other.name) if named else None
            if isinstance(host, Layout) and host.recognises(tree, path):
                return True
        return False

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        parent, _, name = path.rpartition("/")
        if is_file or not self.recognises(tree, path):
            return super().detect_named(tree, path, is_file, options)
        inside = tuple(sorted(tree.list(path).dirs))
        if not parent or parent.endswith("/"):
            return RunLocation(path, self.name, inside)
        run = self.detect(tree, parent, options)
        if run and name in run.members:
            return replace(run, path=path, members=inside, part_of=parent)
        # As a run of its own, a part of another trainer's save would take pins that nothing obeys.
        if any(other.shows_in(tree.list(parent)) for other in self._hosts):
            return None
        return RunLocation(path, self.name, inside)

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        usual = all(map(names.DEFAULT_TAG.fullmatch, site.members))
        return super().peek(tree, site, options) if usual else None

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        if folder.step == tags.UNKNOWN:
            folder.step = None
        engine = state.State(folder, "", tree.storage, options)
        folder.claim(engine.tag.names, engine.tag.marker)
        folder.need_marker(engine.tag.marker)
        if engine.unjudged:
            folder.leave_unjudged(engine.unjudged)
        elif folder.own:
            engine.require(engine.needs())
        else:
            folder.need([engine.tag.marker])

    def pointed_name(self, content: str) -> str | None:
        """DeepSpeed joins it to the run's path, so it may be a path too."""
        name = content.strip()
        if not name or not name.isprintable() or len(name) > _LONGEST_PATH:
            return None
        name = posixpath.normpath(name)
        return name if "/" in name else super().pointed_name(name)

    def point_at(self, draft: Draft, name: str, source: str) -> None:
        storage = draft.tree.storage
        if "/" in name:
            target = name if name.startswith("/") else f"{draft.path}/{name}"
            parent, _, leaf = target.rpartition("/")
            if storage.remote or storage.real(parent or "/") != storage.real(draft.path):
                draft.pointer_fault = f"{source} names {text.printable(name)}, {_ELSEWHERE}"
                return
            name = leaf
        super().point_at(draft, tags.alias(draft.tree, draft.path, name) or name, source)

    def judge(self, draft: Draft) -> None:
        storage, pointer = draft.tree.storage, draft.pointer
        whole = [folder for folder in draft.folders if folder.ranks and not folder.problem]
        # The newest gives the run its ranks, which a resume point does not depend on.
        newest = [] if draft.options.resume_only else whole[-1:]
        for folder in {*state.unlike_a_neighbour(whole), *newest}:
            engine = state.State(folder, "", storage, draft.options)
            engine.require(engine.needs(confirm=True))
        # While the pointer is compared with them, saves with no step stand just above the last.
        stepless, reached = [folder for folder in draft.folders if folder.step is None], 0
        for folder in draft.folders:
            reached = folder.step = reached + 1 if folder.step is None else folder.step
        draft.folders.sort(key=lambda f: (f.step, f.path == pointer, not f.unjudged))
        super().judge(draft)
        draft.folders.sort(key=lambda folder: folder.step is None)  # the pointer's, if it is no tag
        for folder in stepless:
            folder.step = None
        if (draft.pointer_fault or "").endswith(_ELSEWHERE):
            for folder in draft.folders:
                folder.barred = "may be older than the save that latest names"
        elif draft.pointer_file is None and not draft.named:
            for folder in draft.folders[-1:]:  # the first save ends with the pointer
                folder.problem = folder.problem and replace(folder.problem, unfinished=True)

    def pointed_step(self, draft: Draft) -> int | None:
        """A directory that holds no tag says nothing of how far the job got."""
        if any(f.path == draft.pointer and f.step is None for f in draft.folders):
            return max(folder.step or 0 for folder in draft.folders)
        return super().pointed_step(draft)

    def annotate(self, draft: Draft) -> None:
        tags.keep_those_of_no_series(draft.folders, draft.pointer)
        tracker.annotate(draft)
        partners.annotate(draft)
        self._heed_universal(draft)

    def _heed_universal(self, draft: Draft) -> None:
        file = draft.tree.list(draft.path).files.get(UNIVERSAL_POINTER)
        if file is None or not file.size:
            return
        name = None
        with suppress(Archived):
            raw = draft.tree.storage.read(file.path, 0, _LONGEST_PATH)
            name = text.name(self.pointed_name(raw.decode(errors="replace")) or "")
            name = tags.alias(draft.tree, draft.path, name) or name
        for folder in draft.folders:
            if name in (text.name(folder.path), None):
                folder.keep(f"{UNIVERSAL_POINTER} {'names' if name else 'may name'} it")
            if name and folder.path == draft.pointer != f"{draft.path}/{name}":
                engine = state.State(folder, "", draft.tree.storage, draft.options)
                if engine.record.universal:
                    draft.findings.append(_loads_universal(name, folder))

    def inspect(self, inspection: Inspection) -> None:
        state.inspect(inspection, "")

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        return super().unchecked(save, depth) or state.unchecked(save, depth)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        repair, pointer = super().repair(run, target), run.series[0].pointer
        old, new = pointer and text.name(pointer), text.name(target.saves[0].path)
        edits = repair.edits
        if edits and not all(names.DEFAULT_TAG.fullmatch(tag) for tag in (old, new) if tag):
            summary = text.printable(f"pointer {old or 'none'} -> {new}")
            edits = (replace(edits[0], summary=summary),)
        return replace(repair, edits=(*tracker.edits(run, new, moved=bool(edits)), *edits))


def _loads_universal(name: str, newest: Folder) -> Finding:
    return Finding(
        "unsafe-resume",
        "warning",
        f"The job that saved {newest.name} set load_universal. With that setting a restart"
        f" follows {UNIVERSAL_POINTER}, and goes back to {text.printable(name)}.",
        f"Turn load_universal off, so that DeepSpeed follows {POINTER}.",
    )
