"""What a verl save needs, and what its pointer and rotation mean for the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from ckptctl import text
from ckptctl.formats.base import Options
from ckptctl.formats.logs import ByTrainer
from ckptctl.formats.stepdirs import distributed, pretrained
from ckptctl.formats.stepdirs.checks import Broken, Inspection
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import inspect_by_suffix
from ckptctl.formats.stepdirs.pointer import PointerFormat, number
from ckptctl.formats.verl import backends, fsdp, names
from ckptctl.formats.verl.megatron_backend import UNKNOWN
from ckptctl.formats.verl.names import POINTER, PREFIX
from ckptctl.model import Depth, Edit, Finding, Leftover, Role, Run, Save, Verdict
from ckptctl.storage import Listing, Storage, Tree

_EXPORTS = (*(f"{directory}/" for directory in names.EXPORTS), names.EXPORT)


class Verl(PointerFormat):
    name = "verl"
    logging = ByTrainer()
    pointer_name = POINTER
    pointer_holds = "a step"
    if_no_pointer = if_no_target = "verl would start from scratch"
    if_bad_pointer = "verl cannot resume"

    def pointed_name(self, content: str) -> str | None:
        return None if (step := number(content)) is None else f"{PREFIX}{step}"

    def pointer_content(self, name: str, step: int) -> str:
        return str(step)

    def role(self, name: str) -> Role | None:
        return names.role(name)

    def holds_model(self, name: str) -> bool:
        """The model is the actor's. The other roles serve its training."""
        role, inner = names.split(name)
        return role in ("", "actor") and (
            not inner
            or inner.startswith("model_world_size_")
            or inner == names.PARTS[0]
            or names.role(name) in ("weights", "mixed")
        )

    def steps(self, listing: Listing, options: Options) -> Steps:
        # The pointer holds a number, so it can name no other spelling.
        return [item for item in super().steps(listing, options) if item[1] == f"{PREFIX}{item[0]}"]

    def recognises(self, tree: Tree, path: str) -> bool:
        listing = tree.list(path)
        if self.trainer.stripped_mark in listing.files:
            return True
        places = [listing, *(tree.list(f"{path}/{r}") for r in names.ROLES if r in listing.dirs)]
        if any(names.SHARD.fullmatch(name) for place in places for name in place.files):
            return True
        return names.MARKER in listing.files and (
            "actor" in listing.dirs or backends.titan_directory(path) in listing.dirs
        )

    def basis(
        self, tree: Tree, path: str, saves: Sequence[str], options: Options
    ) -> Literal["files", "names"] | None:
        basis = super().basis(tree, path, saves, options)
        folders = (self.folder(tree, f"{path}/{name}", None, options) for name in saves)
        if basis != "files" and POINTER in tree.list(path).files:
            return basis if all(folder.foreign for folder in folders) else "files"
        return basis

    def is_own_directory(self, name: str) -> bool:
        return names.is_own_directory(name)

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        grid = names.grid(folder.names)
        supervised = "" in grid or names.SUPERVISED_MARKER in folder.names
        marker = names.MARKER
        if supervised and marker not in folder.names:
            marker = names.SUPERVISED_MARKER
        roles = [""] if supervised else [role for role in names.ROLES if role in folder.directories]
        others = backends.find(folder, [r for r in roles if r not in grid], tree, options)
        folder.claim((n for n in folder.names if names.fsdp_role(n) or others.own(n)), marker)
        folder.need_marker(marker)
        folder.need([marker])
        unjudged = names.unjudged_roles(folder.user_files)
        if others.titan:
            roles = ["actor", *(role for role in roles if role != "actor")]
        elif not roles and not unjudged:
            folder.fail("actor", "is missing")
        elif roles and not supervised and "actor" not in roles:
            folder.barred = "has no actor/"
        folder.scopes.add("")
        folder.pieces.update(Piece("", f"{role}/") for role in roles if role)
        folder.optimizer = any("optim" in kinds for by in grid.values() for kinds in by.values())
        exports, marked = [], folder.finished
        for role in roles:
            from_export = False
            if role in grid:
                fsdp.need(folder, role, grid[role], tree.storage, options)
            elif others.judges(role):
                from_export = others.describe(folder, role, tree, options)
            elif role in unjudged or role in others.obstacles:
                folder.leave_unjudged(others.obstacles.get(role, UNKNOWN))
            elif marked and _exports(folder.own, role):
                folder.leave_unjudged("an exported model")
                folder.barred = "holds an exported model and no shards to resume from"
            else:
                folder.fail(names.join(role, "model_world_size_*"), "is missing")
            exports += [] if from_export else _exports(folder.own, role)
        if folder.weights_harmed and any(map(self.holds_model, exports)):
            folder.leave_unjudged("an exported model")
        if unjudged and not roles:
            folder.leave_unjudged(UNKNOWN)
        if supervised:
            _need_data(folder)

    def judge(self, draft: Draft) -> None:
        # The first release relied on no save of another backend, so it kept more of those before.
        for later, folder in pairwise(reversed(draft.folders)):
            folder.opt_in = folder.opt_in or later.opt_in
        _sort_out_rotated(draft)
        distributed.refuse_large(draft)
        if draft.pointer is None and draft.folders:
            backends.need_manifests(draft.folders[-1])
        super().judge(draft)

    def compare_current(self, folders: list[Folder]) -> list[Finding]:
        return self.compare(_bar_rotated(folders))

    def inspect(self, inspection: Inspection) -> None:
        files = inspection.files
        wanted = [name for name in files if names.DATA.fullmatch(name)]
        for role, worlds in names.grid(files).items():
            world = fsdp.world_of(
                worlds, files.get(names.join(role, names.CONFIG)), inspection.storage
            )
            for kind, ranks in worlds[world].items():
                wanted += [names.shard(role, kind, world, rank) for rank in ranks if rank < world]
        checksums = inspection.read_archives(sorted(wanted))
        inspection.distinct = checksums and any("model_world_size_" in name for name in wanted)
        backends.inspect(inspection)

    def resume_reads(self, folder: Folder, link: str) -> bool:
        role, inner = names.split(link)
        if not names.fsdp_role(link) and (names.role(link) or names.is_backend_directory(link)):
            # These names are the user's beside FSDP's shards, and beside the roles.
            beside = not role and any(name in folder.directories for name in names.ROLES)
            if beside or role in names.grid(folder.names):
                return False
        if not f"{inner}/".startswith(_EXPORTS):
            return True
        # The Megatron backend may have put its only weights there.
        return bool(folder.opt_in and folder.weights_harmed)

    def has_master_weights(self, path: str) -> bool:
        return path.endswith(".distcp") or text.name(path).startswith("distrib_optim")

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        """An export is a second copy of the weights, which may be whole when the shards are not."""
        verdict = super().check_index(storage, save)
        if verdict.problem is None or verdict.problem.spares_weights:
            return verdict
        inspection = Inspection(storage, save, self.holds_model)
        exports = [*_exports(inspection.files, "actor"), *_exports(inspection.files, "")]
        try:
            inspect_by_suffix(inspection, exports)
            inspection.need_tensors()
        except Broken:
            return verdict
        return verdict._replace(problem=replace(verdict.problem, spares_weights=bool(exports)))

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        """The other backends end a save with files of their own, which a copy keeps."""
        saves = (checkpoint.saves[0] for checkpoint in run.checkpoints)
        finished = any(s.opt_in and s.problem and not s.problem.unfinished for s in saves)
        return None if finished else super().start_afresh(run)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if save.no_optimizer and save.whole and not (save.weights_only or save.unjudged):
            return "Saves hold no optimizer state, so a resume starts a fresh optimizer."
        exported = any(pretrained.is_weights(text.name(file.path)) for file in save.files)
        if exported and depth > Depth.state and not save.unjudged:
            by_fsdp = any(names.SHARD.fullmatch(text.name(file.path)) for file in save.files)
            if by_fsdp or save.opt_in != backends.MEGATRON:
                return "Exported weights are not checked, since no resume reads them."
            return super().unchecked(save, depth) or (
                "Weights in huggingface/ are checked only if a resume reads them."
                if any("model/dist_ckpt/" in file.path for file in save.files)
                else None
            )
        return super().unchecked(save, depth)


def _exports(own: Iterable[str], role: str) -> list[str]:
    """The role's weights as `from_pretrained` loads them, which no resume reads."""
    places = tuple(names.join(role, directory) for directory in _EXPORTS)
    return [n for n in own if n.startswith(places) and pretrained.is_weights(text.name(n))]


def _need_data(folder: Folder) -> None:
    """The supervised trainer saves a data loader for each data-parallel rank."""
    found = [int(m[1]) for name in folder.own if (m := names.DATA.fullmatch(name)) and m[1]]
    wanted = [f"data_{rank}.pt" for rank in range(max(found, default=-1) + 1)]
    scope = f"world {len(folder.ranks)}"
    folder.need(wanted)
    folder.scopes.add(scope)
    folder.pieces.update(Piece(scope, name) for name in wanted)


def _is_rotated_away(folder: Folder) -> bool:
    own = folder.own[folder.stripped :]  # less the mark
    return (
        (names.MARKER in own or folder.stripped)
        and all(map(names.is_data, own))
        and not any(role in folder.directories for role in names.ROLES)
        and not (folder.hold or folder.unjudged)
    )


def _sort_out_rotated(draft: Draft) -> None:
    """Rotation removes the roles and leaves the rest. It never does so to the newest save."""
    saves: list[Folder] = []
    for folder in draft.folders:
        if (
            _is_rotated_away(folder)
            and folder.path != draft.pointer
            and folder is not draft.folders[-1]
        ):
            save = folder.save()
            draft.leftovers.append(
                Leftover(save.path, save.files, save.directories, opt_in=save.opt_in)
            )
            if saves:  # a restarted job forgets its older saves, and rotates only the new ones
                draft.swept.append(folder)
        else:
            saves.append(folder)
    draft.folders = saves


def _bar_rotated(folders: list[Folder]) -> list[Folder]:
    """Each role has its own rotation, so the oldest saves may have lost some. Returns the rest."""
    finished = [folder for folder in folders if folder.finished]
    newest = {piece for folder in finished[-1:] for piece in folder.pieces if not piece.scope}
    for folder in finished:
        lost = sorted(piece.label for piece in newest - folder.pieces)
        if not lost:
            break
        folder.barred = f"has no {lost[0]}, as after verl's own rotation"
        folders.remove(folder)
    return folders
