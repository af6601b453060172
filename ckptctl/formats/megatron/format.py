"""What a Megatron save needs, and which save its two pointers name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from ckptctl import text
from ckptctl.containers.reading import json_object, read_whole
from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.logs import ByTrainer
from ckptctl.formats.megatron import legacy, names, train_state
from ckptctl.formats.megatron.names import RELEASE, STATE_POINTER, TRACKER
from ckptctl.formats.megatron.train_state import Pointers
from ckptctl.formats.stepdirs import dist_checkpointing, distributed, neighbours, rank_directories
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.dist_checkpointing import COMMON, INTEGRITY, MARKER
from ckptctl.formats.stepdirs.draft import Draft, Notes, Steps
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.pointer import PointerFormat, number
from ckptctl.model import Checkpoint, Depth, Edit, Finding, Repair, Role, Run, Save
from ckptctl.storage import Listing, Tree

_OPTIMIZER = Piece("", "optimizer state", optimizer=True)
_NON_PERSISTENT, _ENERGON = "non_persistent", "energon"


class Megatron(PointerFormat):
    name = "megatron"
    logging = ByTrainer()
    pointer_name = TRACKER
    pointer_holds = "a step"
    if_no_pointer = "Megatron would start from scratch"
    if_bad_pointer = if_no_target = "Megatron cannot resume"

    def pointed_name(self, content: str) -> str | None:
        if content.strip() == RELEASE:
            return RELEASE
        return None if (step := number(content)) is None else names.directory(step)

    def pointer_content(self, name: str, step: int) -> str:
        return RELEASE if name == RELEASE else str(step)

    def role(self, name: str) -> Role | None:
        return names.role(name)

    def is_own_directory(self, name: str) -> bool:
        return names.is_own_directory(name)

    def resume_reads(self, folder: Folder, link: str) -> bool:
        return link != "tokenizer"

    def not_own(self, names: Iterable[str]) -> Iterable[str]:
        return (name for name in names if name != STATE_POINTER)

    def steps(self, listing: Listing, options: Options) -> Steps:
        """Training starts from a release at step 0. No pointer can name another spelling."""
        found = [s for s in super().steps(listing, options) if s[1] == names.directory(s[0])]
        return sorted([*found, (0, RELEASE)]) if RELEASE in listing.dirs else found

    def lone_step(self, tree: Tree, path: str) -> int | None:
        return self._step_in(text.name(path), Options())

    def recognises(self, tree: Tree, path: str) -> bool:
        return dist_checkpointing.wrote(tree, path) or legacy.wrote(tree, path)

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        """Names alone show nothing: other jobs have `iter_N/`, and most software has `release/`."""
        paths = [f"{path}/{name}" for name in saves]
        if TRACKER in tree.list(path).files:
            folders = (self.folder(tree, save, None, options) for save in paths)
            ours = any(self.recognises(tree, save) for save in reversed(paths)) or any(
                f.own or not (f.foreign or f.name == RELEASE) for f in folders
            )
        else:
            ours = dist_checkpointing.wrote_run(tree, path, saves) or any(
                legacy.wrote(tree, save) for save in reversed(paths)
            )
        return "files" if ours else None

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        site = super().detect(tree, path, options)
        return site if site and site.basis != "pointer" else None  # verl has the same pointer

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        own = [name for name in folder.names if names.role(name)]
        sharded = [name for name in own if dist_checkpointing.writes(name)]
        by_rank = [name for name in own if names.is_legacy(name)]
        if not sharded:
            by_rank = by_rank or [n for n in folder.directories if rank_directories.place(n)]
        if by_rank and not (MARKER in sharded and distributed.MARKER in sharded):
            legacy.describe(folder, [name for name in own if name not in sharded], tree, options)
        else:
            _describe_sharded(folder, [name for name in own if name not in by_rank], tree, options)
        if by_rank and any(map(distributed.writes, sharded)):
            folder.keep("it holds saves in two formats, and one may be your conversion", guess=True)
        _need_replicas(folder)
        # After the marker, the notes go first: alone, they would not show whose they are.
        folder.own[1:] = sorted(folder.own[1:], key=lambda name: names.role(name) != "side")
        later = [name for name in names.LATER_FILES if name in folder.own]
        folder.need(later)
        folder.scopes.add("later")
        folder.pieces.update(Piece("later", name) for name in later)
        if folder.optimizer:
            folder.pieces.add(_OPTIMIZER)
        elif folder.optimizer is False:
            folder.scopes.add(_OPTIMIZER.scope)
        if folder.name == RELEASE:
            folder.keep("it is the release, which jobs start from")
            folder.timed = False  # a converter wrote it, at any time
        elif folder.step == 0 and folder.optimizer is False:  # Bridge's release
            folder.keep("it looks like an imported model, which jobs start from", guess=True)

    def has_master_weights(self, path: str) -> bool:
        return "optim" in text.name(path)

    def point(self, draft: Draft, steps: Steps) -> None:
        super().point(draft, steps)
        if file := draft.tree.list(draft.path).files.get(STATE_POINTER):
            tracked = draft.pointer and text.name(draft.pointer)
            fault = None if tracked else draft.pointer_fault
            both = draft.own_notes = train_state.read(draft.tree, file, tracked, fault)
            if both.named:
                self.point_at(draft, both.named, STATE_POINTER)
            else:
                draft.pointer_fault = both.fault
                draft.over_limit = both.fault if both.raw is None else draft.over_limit

    def judge(self, draft: Draft) -> None:
        distributed.refuse_large(draft)
        super().judge(draft)
        for folder in draft.folders:
            if folder.name == RELEASE and folder.path != draft.pointer and draft.folders[1:]:
                folder.barred = "is a release, from which training would start again"
        if isinstance(draft.own_notes, Pointers):
            _report_pointers(draft, draft.own_notes)
        self._report_non_persistent(draft)
        _report_data_loader(draft)

    def compare(self, folders: list[Folder]) -> list[Finding]:
        def meant(folder: Folder, piece: Piece) -> bool | None:
            """A later version writes more files, and a converter writes fewer."""
            if piece.scope in ("", "grid"):
                return None
            before = saves[: saves.index(folder)]
            return None if any(piece in other.pieces for other in before) else False

        saves = [folder for folder in folders if folder.name != RELEASE]
        return neighbours.compare(saves, meant)

    def _report_non_persistent(self, draft: Draft) -> None:
        """It is a run of its own, which the job prefers when it is no older."""
        step, path = self.pointed_step(draft), f"{draft.path}/{_NON_PERSISTENT}"
        if draft.named or _NON_PERSISTENT not in draft.tree.list(draft.path).dirs:
            return
        if file := draft.tree.list(path).files.get(TRACKER):
            raw = draft.tree.storage.read(file.path, 0, 64) if file.size else b""
            other = number(raw.decode(errors="replace"))
            if other is not None and other >= (step or 0):
                message = (
                    f"With --non-persistent-ckpt-type global, Megatron would load step {other}"
                    f" from {_NON_PERSISTENT}/ instead."
                )
                hint = f"ckptctl latest {text.quote(path)}"
                draft.findings.append(Finding("unsafe-resume", "warning", message, hint))

    def inspect(self, inspection: Inspection) -> None:
        files = inspection.files
        if INTEGRITY in files:
            with inspection.about(INTEGRITY):
                json_object(read_whole(inspection.storage, files[INTEGRITY]))
        dist_checkpointing.inspect(inspection, "")
        archives = sorted(name for name in files if name.endswith(".pt") and name != COMMON)
        if inspection.read_archives(archives):
            inspection.distinct |= any(map(names.is_legacy, archives))

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.unjudged:
            return super().unchecked(save, depth)
        if save.no_optimizer and save.whole and save.step and not save.weights_only:
            return "Saves hold no optimizer state, so a resume needs --no-load-optim."
        if depth == Depth.data and save.files and not names.is_legacy(_first(save)):
            return super().unchecked(save, depth) or (
                ".metadata and run_config.yaml have no checksum, and a shard of the same size"
                " copied from another step would go unnoticed."
            )
        return super().unchecked(save, depth)

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        assert isinstance(run.detail, Notes)
        saves = [checkpoint.saves[0] for checkpoint in run.checkpoints]
        # A save that was copied here has no pointer, but its last files show that it was finished.
        last = {f"{save.path}/{name}" for save in saves for name in (MARKER, *names.LATER_FILES)}
        finished = any(file.size and file.path in last for save in saves for file in save.files)
        release = any(text.name(save.path) == RELEASE for save in saves)
        return None if run.detail.own_notes or finished or release else super().start_afresh(run)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        assert isinstance(run.detail, Notes)
        both, name = run.detail.own_notes, text.name(target.saves[0].path)
        if not isinstance(both, Pointers):
            return super().repair(run, target)

        def from_(pointed: str | None) -> Repair:
            series = replace(run.series[0], pointer=pointed and f"{run.path}/{pointed}")
            return PointerFormat.repair(self, replace(run, series=(series,)), target)

        # A version that knows only the text tracker may have saved since, so both give up saves.
        edits = from_(both.tracked).edits
        cut = max((from_(n).cut for n in (both.tracked, both.named) if n), key=len, default=None)
        if both.named != name:  # last: until then, the trainer's own pick stays what it was
            edits += (train_state.edit(run.path, both, target.saves[0]),)
        return Repair(edits, from_(None).cut if cut is None else cut)


def _first(save: Save) -> str:
    return save.files[0].path[len(save.path) + 1 :]


def _describe_sharded(folder: Folder, own: list[str], tree: Tree, options: Options) -> None:
    if dist_checkpointing.is_other_backend(folder, ""):
        folder.claim(own, MARKER)
        folder.need_marker(MARKER)
        folder.leave_unjudged("state in Zarr arrays")
        return
    found = dist_checkpointing.contents(folder, "", tree, options)
    # The formats `torch_dcp` and `fsdp_dtensor`.
    plain = bool(found and found.plain and not found.common and {MARKER, COMMON}.isdisjoint(own))
    folder.claim(own, distributed.MARKER if plain else MARKER)
    if not folder.names:
        folder.need_marker(MARKER)
    folder.finished = dist_checkpointing.need(folder, "", found, marked=not plain)
    folder.optimizer = found.optimizer if found else None


def _need_replicas(folder: Folder) -> None:
    """Files that each data-parallel rank writes. Nothing records how many there were.

    Expert parallelism deals the ranks out among the directories, so each has only some numbers.
    """
    series: dict[str, dict[int, str]] = {}
    scope = f"world {len(folder.ranks)}"
    folder.scopes.add(scope)
    for name in folder.own:
        if match := names.PER_REPLICA.fullmatch(text.name(name)):
            series.setdefault(match[1], {})[int(match[2])] = name
            folder.need([name])
            folder.pieces.add(Piece(scope, name))
    for stem, found in sorted(series.items()):
        directory, width = distributed.split(found[max(found)])[0], 3 if "dprank" in stem else 1
        gaps = (n for n in range(max(found)) if n not in found)
        folder.need([f"{directory}{stem}{n:0{width}d}.pt" for n in gaps])
        if "optimizer" in stem:
            folder.optimizer = True


def _report_data_loader(draft: Draft) -> None:
    """Bridge keeps its state beside the saves, and will not resume without it."""
    if draft.pointer and _ENERGON in draft.tree.list(draft.path).dirs:
        name, saved = text.name(draft.pointer), draft.tree.list(f"{draft.path}/{_ENERGON}").dirs
        if name not in saved and any(other.startswith(names.PREFIX) for other in saved):
            message = f"{_ENERGON}/ has no data loader state for {name}, which Bridge needs."
            hint = "Run `ckptctl repair` with `--to` and a step that has it."
            draft.findings.append(Finding("unsafe-resume", "warning", message, hint))


def _report_pointers(draft: Draft, both: Pointers) -> None:
    repair = f"ckptctl repair {text.quote(draft.path)}"
    if both.fault and not draft.needs_repair:
        draft.needs_repair = both.fault
        draft.findings.append(Finding("bad-state", "error", f"{both.fault}.", repair))
    if both.fault or both.tracked == both.named:
        return
    other = f"{TRACKER} names {both.tracked}"
    if not both.tracked:
        other = (both.tracker_fault or "").partition(", so ")[0]
    message = (
        f"{STATE_POINTER} names {both.named}, and {other}."
        " Versions of Megatron that write the first follow it, and older ones the second."
    )
    draft.findings.append(Finding("bad-state", "warning", message, repair))
    for folder in draft.folders:
        if folder.name == both.tracked:
            folder.keep(f"{TRACKER} names it")
