"""TensorFlow: a `checkpoint` state file in each series' directory, and V2 bundles.

Each command imports only its part: an audit of an unchanged run needs none beyond `discovery`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ckptctl.formats.base import Format, Options, Part, PlainSeries, RunLocation
from ckptctl.formats.logs import MaybeKeras
from ckptctl.formats.tensorflow import bundle, discovery
from ckptctl.formats.tensorflow.names import not_own, role
from ckptctl.model import (
    Checkpoint,
    Cut,
    Depth,
    Edit,
    Listed,
    Moment,
    Problem,
    Repair,
    Role,
    Run,
    Save,
    Verdict,
)
from ckptctl.storage import Listing, Storage, Tree


class TensorFlow(Format):
    name = discovery.NAME
    logging = MaybeKeras()
    names_tell_roles = True
    check_can_keep = False

    def detect(self, tree: Tree, path: str, options: Options) -> RunLocation | None:
        return discovery.detect(tree, path, options)

    def detect_named(
        self, tree: Tree, path: str, is_file: bool, options: Options
    ) -> RunLocation | None:
        return discovery.detect_named(tree, path, is_file, options)

    def is_scratch(self, tree: Tree, parent: Listing, name: str) -> bool:
        return discovery.is_scratch(tree, parent, name)

    def may_be_series(self, name: str) -> bool:
        return any(map(str.isdigit, name))  # --rank-pattern can make a rank of any number

    def not_own(self, names: Iterable[str]) -> Iterable[str]:
        return not_own(names)

    def role_by_name(self, name: str) -> Role | None:
        return role(name)

    def load(
        self,
        tree: Tree,
        site: RunLocation,
        options: Options,
        cut: Mapping[str, Cut],
        past: Sequence[Moment] = (),
    ) -> Run:
        from ckptctl.formats.tensorflow import loading

        return loading.load(tree, site, options, cut, past)

    def rank_series(self, site: RunLocation, options: Options) -> Sequence[tuple[int, str]]:
        from ckptctl.formats.tensorflow import loading, twins

        return twins.eligible(loading.ranked(site, options), options)

    def plain_series(
        self, tree: Tree, rank: int, directory: str, options: Options
    ) -> PlainSeries | None:
        from ckptctl.formats.tensorflow import twins

        return twins.plain(tree, rank, directory, options)

    def peek(self, tree: Tree, site: RunLocation, options: Options) -> Run | None:
        from ckptctl.formats.tensorflow import loading

        return loading.peek(tree, site, options)

    def check_index(self, storage: Storage, save: Save) -> Verdict:
        return bundle.check_index(storage, save)

    def data_parts(self, storage: Storage, save: Save) -> Sequence[Part]:
        from ckptctl.formats.tensorflow import tensors

        return () if bundle.is_v1(save) else tensors.data_parts(storage, save)

    def check_part(
        self, storage: Storage, save: Save, part: Part, progress: Callable[[int], None]
    ) -> Problem | None:
        from ckptctl.formats.tensorflow import tensors

        return tensors.check_part(storage, save, part, progress)

    def unchecked(self, save: Save, depth: Depth) -> str | None:
        if depth >= Depth.index and bundle.is_v1(save):
            return "Saves in TensorFlow's V1 format were checked by their listing only."
        return bundle.unchecked(save) if depth >= Depth.index and save.files else None

    def after_prune(self, run: Run, gone: Collection[str]) -> Sequence[Edit]:
        from ckptctl.formats.tensorflow import edits

        return edits.after_prune(run, gone)

    def listed(self, run: Run, saves: Collection[str]) -> Sequence[Listed]:
        from ckptctl.formats.tensorflow import relisting

        return relisting.listed(run, saves)

    def relist(self, content: bytes | None, entries: Sequence[Listed], point: bool) -> bytes | None:
        from ckptctl.formats.tensorflow import relisting

        return relisting.relist(content, entries, point)

    def may_hold_model(self, storage: Storage, checkpoint: Checkpoint) -> bool:
        saves = checkpoint.saves
        return any(s.rank is None for s in saves) or any(
            bundle.has_floats(storage, s) for s in saves
        )

    def start_afresh(self, run: Run) -> Sequence[Edit] | None:
        from ckptctl.formats.tensorflow import edits

        return edits.start_afresh(run)

    def repair(self, run: Run, target: Checkpoint) -> Repair:
        from ckptctl.formats.tensorflow import edits

        return edits.repair(run, target)
