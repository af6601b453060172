"""Judging one tag: by its listing, and at `index` by its headers.

Only the model states record how many ranks saved, and walking their pickle is slow. So the listing
is believed where it leaves no doubt, and `inspect` confirms it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from ckptctl import text
from ckptctl.containers.reading import Damage, TooLarge
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.checks import Inspection
from ckptctl.formats.stepdirs.engine import names, record
from ckptctl.formats.stepdirs.engine.names import Needs, Tag
from ckptctl.formats.stepdirs.engine.record import Record
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.model import Depth, Role, Save
from ckptctl.storage import Archived, Storage

_UNJUDGED = {"zero": "a universal checkpoint", "offloaded_tensors": "state offloaded to NVMe"}
_STALE = "is left from a save with more model-parallel ranks; DeepSpeed fails until it is removed"
_OPTIMIZER = Piece("tag", "optimizer state", optimizer=True)


def below(prefix: str, files: Iterable[str]) -> list[str]:
    return [name[len(prefix) :] for name in files if name.startswith(prefix)]


def _records(tag: Tag, read: Callable[[str], Record | None]) -> dict[int, Record]:
    """The first that can be read, and the other slices' if they have layers of their own."""
    found: dict[int, Record] = {}
    for part, name in tag.first_models().items():
        first = next(iter(found.values()), None)
        if first and not ((first.pipeline or tag.experts) and part < (first.slices or 0)):
            break
        if one := read(name):
            found[part] = one
    return found


class State:
    """The tag whose files in `folder` begin with `prefix`."""

    def __init__(self, folder: Folder, prefix: str, storage: Storage, options: Options) -> None:
        self._folder, self._prefix, self._storage, self._options = folder, prefix, storage, options
        self.tag = Tag(below(prefix, folder.names))
        self.too_large = False

    @cached_property
    def _records(self) -> dict[int, Record]:
        def read(name: str) -> Record | None:
            try:
                return record.read(self._storage, self._folder.file(self._prefix + name))
            except (Damage, Archived) as error:  # `index` reports it
                self.too_large |= isinstance(error, TooLarge)
                return None

        return _records(self.tag, read) if self._options.depth > Depth.state else {}

    @property
    def record(self) -> Record:
        return next(iter(self._records.values()), Record())

    @property
    def unjudged(self) -> str | None:
        for name, what in _UNJUDGED.items():
            if self._prefix + name in self._folder.directories:
                return what
        return "model states of two ZeRO stages" if self.tag.two_stages else None

    def needs(self, world: int = 0, confirm: bool = False) -> Needs:
        """`world` is the number of ranks that other files of the save suggest."""
        folder, tag = self._folder, self.tag
        needs = tag.needs({})
        plain = tag.shards and not tag.two_precisions and world in (0, needs.world)
        if plain and not (confirm or self._options.world_size or needs.too_many):
            files = [self._prefix + name for name in needs.files]
            if all(name in folder.names and folder.file(name).size for name in files):
                return needs
        return tag.needs(self._records, world)

    def require(self, needs: Needs, role: Role | None = None) -> None:
        """`role` is that of every file, where the weights are also somewhere else."""
        folder, prefix = self._folder, self._prefix
        folder.roles |= {prefix + n: role or needs.role(n) for n in (*self.tag.names, *needs.files)}
        if needs.too_many or self.too_large:
            folder.leave_unjudged("more state than ckptctl's limits allow")
            return
        # Weights first, so that the worse fault is the one reported.
        for weights in (True, False):
            for ranked in (False, True):
                files = {
                    prefix + name: rank or 0
                    for name, rank in needs.files.items()
                    if (rank is not None, needs.role(name) != "resume") == (ranked, weights)
                }
                folder.need([*files], [*files.values()] if ranked else ())
        if needs.in_the_way:
            _refuse(folder, prefix + needs.in_the_way)
        folder.optimizer = needs.optimizer
        folder.ranks = tuple(range(needs.world))
        given = self._options.world_size
        if given and self.record.replicas and not needs.fits(given):
            have = text.count(needs.world, "rank")
            folder.barred = f"was saved by {have}, so {given} cannot load it"
        self._add_pieces(needs)

    def _add_pieces(self, needs: Needs) -> None:
        """What no record lists, so that only other saves of the same shape show it missing."""
        folder, scope = self._folder, f"{needs.slices} slices"
        if needs.optimizer is not None:
            folder.scopes.update((scope, _OPTIMIZER.scope))
        if needs.optimizer:
            folder.pieces.add(_OPTIMIZER)
        for name in needs.files.keys() & self.tag.names:
            if name.startswith("expp_") or name.endswith("-model_states.pt"):
                layer = needs.role(name) == "weights"
                folder.pieces.add(Piece(scope, name, optimizer=not layer, weights=layer))


def _refuse(folder: Folder, stale: str) -> None:
    harmed = folder.weights_harmed
    folder.fail(stale, _STALE)
    folder.weights_harmed = harmed
    folder.keep(f"it may be whole without {stale}", guess=True)


def unlike_a_neighbour(folders: Sequence[Folder]) -> list[Folder]:
    """Saves whose listings show another number of ranks than one beside them."""
    pairs = [(a, b) for a, b in pairwise(folders) if a.ranks != b.ranks]
    return list(dict.fromkeys(folder for pair in pairs for folder in pair))


def inspect(inspection: Inspection, prefix: str, role: Role | None = None) -> Record:
    """Check the files that a load reads, and not those that an earlier save of the tag left."""
    tag = Tag(below(prefix, inspection.files))
    damage: dict[str, str] = {}

    def read(name: str) -> Record | None:
        try:
            with suppress(TooLarge):
                return record.read(inspection.storage, inspection.file(prefix + name))
        except Damage as error:
            damage[name] = str(error)
        return None

    records = _records(tag, read)
    needs = tag.needs(records)
    inspection.roles |= {prefix + n: role or needs.role(n) for n in (*tag.names, *needs.files)}
    there = {*tag.names}
    wanted = tag.names if inspection.save.unjudged or needs.too_many else [*needs.files]
    for name in wanted:
        # The lack of an optimizer is the listing's to judge: it may be by design.
        spared = inspection.save.weights_only and name.endswith("optim_states.pt")
        if name in damage:
            inspection.fail(prefix + name, damage[name])
        elif name not in there and not spared:
            inspection.fail(prefix + name, "is missing")
    read_now = [prefix + name for name in wanted if name in there and name not in damage]
    inspection.distinct |= inspection.read_archives(read_now) and bool(read_now)
    shards = {name for (_, part, _), name in tag.shards.items() if not part}
    _compare_ranks(inspection, [name for name in read_now if name[len(prefix) :] in shards])
    if needs.in_the_way:
        inspection.roles[prefix + needs.in_the_way] = "resume"
        inspection.fail(prefix + needs.in_the_way, _STALE)
    return next(iter(records.values()), Record())


def _compare_ranks(inspection: Inspection, shards: list[str]) -> None:
    """A tag is saved again in place, and DeepSpeed loads whatever mixture a kill leaves.

    That would show between the files that were written first and last.
    """
    if not shards[1:] or inspection.faults:
        return
    oldest, *_, newest = sorted(shards, key=lambda name: inspection.file(name).mtime)
    with suppress(Damage):  # not knowing is no fault, and `data` compares the checksums
        old, new = (
            record.updates(inspection.storage, inspection.file(n)) for n in (oldest, newest)
        )
        if old and new and old != new:
            what = f"is of optimizer step {old:.0f}, and {text.name(newest)} of step {new:.0f}"
            inspection.fail(oldest, what)


def unchecked(save: Save, depth: Depth) -> str | None:
    files = [text.name(file.path) for file in save.files]
    if depth == Depth.state or not any(map(names.role, files)):
        return None
    tag = Tag(files)
    if (tag.layers or tag.experts) and not (tag.shards or save.weights_only):
        return (
            "Without ZeRO nothing lists a pipeline's layers or the experts' optimizer files,"
            " so a file that is gone from every save would go unnoticed."
        )
    if depth == Depth.files and tag.shards:
        return "Only --check index is sure to see that the files of the highest ranks are gone."
    if depth == Depth.data and tag.shards:
        return "No checksum spans files, so a file from another step may go unnoticed."
    return None
