"""Which directories form a TensorFlow run."""

from __future__ import annotations

from posixpath import split

from ckptctl.formats.base import Options, RunLocation
from ckptctl.formats.tensorflow import names
from ckptctl.formats.tensorflow.ownership import is_series
from ckptctl.storage import Listing, Tree

NAME = "tensorflow"


def _rank_directories(tree: Tree, listing: Listing, shared: bool, options: Options) -> list[str]:
    named = {
        name: rank for name in listing.dirs if (rank := names.rank_of(name, options.rank_pattern))
    }
    if not named:
        return []
    if not options.resume_only:
        tree.preload(listing.path)

    def holds_series(name: str) -> bool:
        path = f"{listing.path}/{name}"
        if options.resume_only and tree.stat(f"{path}/{names.STATE}"):
            return True
        return is_series(tree.storage, tree.list(path))

    order = sorted(named)
    real = {n for n, yes in zip(order, tree.storage.each(holds_series, order), strict=True) if yes}
    families = {named[name][0] for name in real}

    def vacant(name: str) -> bool:
        # A rank that never finished a save is still a rank that a resume needs.
        if named[name][0] in families:
            return True
        inner = tree.list(f"{listing.path}/{name}")
        bare = all(map(names.is_temporary, inner.files))
        staging = all(map(names.may_be_staging, inner.dirs))
        return shared and bare and staging and "rank" in name.lower()

    by_family: dict[str, list[str]] = {}
    for name in order:
        if name in real or vacant(name):
            by_family.setdefault(named[name][0], []).append(name)

    def are_ranks(family: list[str]) -> bool:
        numbers = [named[name][1] for name in family]
        return len(family) > 1 and bool(options.rank_pattern or names.look_like_ranks(numbers))

    if options.rank_pattern:  # the user's word makes one family of them all
        by_family = {"": [name for family in by_family.values() for name in family]}
    return [name for family in by_family.values() if shared or are_ranks(family) for name in family]


def detect(
    tree: Tree, path: str, options: Options, state_file: str | None = None
) -> RunLocation | None:
    listing = tree.list(path)
    shared = state_file is not None or is_series(tree.storage, listing)
    members = _rank_directories(tree, listing, shared, options)
    if not shared and not members:
        return None
    return RunLocation(path, NAME, tuple(members), state_file)


def detect_named(tree: Tree, path: str, is_file: bool, options: Options) -> RunLocation | None:
    directory, state_file = (split(path)[0], path) if is_file else (path, None)
    parent, name = split(directory)
    if names.rank_of(name, options.rank_pattern) and not parent.endswith(":"):
        own = detect(tree, directory, options)  # one with ranks of its own is no rank
        larger = None if own and own.members else detect(tree, parent, options)
        if larger and name in larger.members:
            return RunLocation(directory, NAME, (), state_file, part_of=parent)
    return detect(tree, directory, options, state_file) if is_file else None


def is_scratch(tree: Tree, parent: Listing, name: str) -> bool:
    """Directories that hold bundles and are not runs."""
    if name == "variables":
        return "saved_model.pb" in parent.files or "saved_model.pbtxt" in parent.files
    if names.may_be_staging(name):
        inner = tree.list(f"{parent.path}/{name}")
        return not inner.dirs and names.is_staging(name, inner.files)
    return names.is_throwaway(name)
