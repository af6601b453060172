"""Which roles of a save the Megatron backend or the torchtitan engine wrote, and what they need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckptctl import text
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import dist_checkpointing, distributed
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.verl import megatron_backend, names
from ckptctl.formats.verl.megatron_backend import Outcome
from ckptctl.storage import Tree

# What `--formats` must name for a prune to delete their saves, which the first release kept.
MEGATRON, TITAN = "megatron", "verl"


class Backends(NamedTuple):
    megatron: set[str]  # roles
    titan: str | None  # the directory that stands for the actor, with its slash
    obstacles: dict[str, str]  # by role: what cannot be judged

    def own(self, name: str) -> bool:
        if self.titan and name.startswith(self.titan):
            return names.is_titan(name)
        return names.split(name)[0] in self.megatron and bool(names.megatron_role(name))

    def judges(self, role: str) -> bool:
        return role in self.megatron or (role == "actor" and self.titan is not None)

    def describe(self, folder: Folder, role: str, tree: Tree, options: Options) -> bool:
        """True if a resume reads the role's weights from its export."""
        if self.titan and role == "actor":
            found = dist_checkpointing.contents(folder, self.titan, tree, options)
            finished = dist_checkpointing.need(folder, self.titan, found, marked=False)
            outcome = Outcome(None, finished, found.optimizer if found else None)
            folder.opt_in = folder.opt_in or TITAN
        else:
            outcome = megatron_backend.describe(folder, role, tree, options)
            folder.opt_in = MEGATRON
        # With `async_save`, data.pt comes first, and says nothing of the shards.
        folder.finished &= outcome.finished
        if outcome.marker in folder.own and role in ("", "actor"):
            folder.own.sort(key=lambda name: name != outcome.marker)
        scope = f"{role} not FSDP"
        if outcome.optimizer is not None:
            folder.scopes.add(scope)
        if outcome.optimizer:
            folder.pieces.add(Piece(scope, f"optimizer state of the {role or 'model'}", True))
        if not folder.optimizer and outcome.optimizer is not False:
            folder.optimizer = outcome.optimizer
        return outcome.from_export


def titan_directory(save: str) -> str:
    return f"step-{text.name(save).removeprefix(names.PREFIX)}"


def find(folder: Folder, roles: Sequence[str], tree: Tree, options: Options) -> Backends:
    """`roles`: those that have no FSDP shards."""
    shown = names.megatron_roles(folder.names).intersection(roles) if roles else set()
    if folder.stripped:  # its export may be all that is left of a role
        exports = (names.split(name) for name in folder.names if names.fsdp_role(name) == "weights")
        shown |= {role for role, inner in exports if inner.startswith("huggingface/")} & {*roles}
    obstacles = {
        role: what
        for role in shown
        if (what := megatron_backend.obstacle(folder, role, tree, options))
    }
    titan = f"{titan_directory(folder.path)}/"
    if titan[:-1] not in folder.directories or "" in roles:
        return Backends(shown - obstacles.keys(), None, obstacles)
    files = [name for name in folder.names if name.startswith(titan) and names.is_titan(name)]
    per_rank = any(distributed.RANK_METADATA.fullmatch(text.name(name)) for name in files)
    actor = any(name.startswith("actor/") for name in (*folder.names, *folder.links))
    alone = bool(files) and not (per_rank or actor or "" in names.grid(folder.names))
    return Backends(shown - obstacles.keys(), titan if alone else None, obstacles)


def need_manifests(folder: Folder) -> None:
    """With no pointer, only these show that no part is yet to come. A migrated save has none."""
    bases = {n.partition(part)[0] for n in folder.own for part in names.SPLIT if part in n}
    last = names.PARTS[-1] + dist_checkpointing.MARKER  # the parts are finished in order
    for name in sorted(base + names.MANIFEST for base in bases if base + last not in folder.names):
        if name not in folder.names:
            folder.fail(name, "is missing", unfinished=True)
            folder.finished = False


def inspect(inspection: Inspection) -> None:
    for role in sorted(names.megatron_roles(inspection.files), key=lambda role: role != "actor"):
        megatron_backend.inspect(inspection, role)
    for name in distributed.metadata_files([*filter(names.is_titan, inspection.files)]):
        distributed.inspect(inspection, name)
