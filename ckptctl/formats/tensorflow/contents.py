"""The saves and leftovers that one directory's listing shows."""

from __future__ import annotations

from ckptctl.formats.tensorflow import names
from ckptctl.model import File, Leftover, Problem, Role
from ckptctl.storage import Listing, Tree

_FOOTER_BYTES = 48
_USUAL = (["index", "data-00000-of-00001"], ["data-00000-of-00001", "index"])


class Contents:
    def __init__(self, listing: Listing, state_name: str = names.STATE) -> None:
        self.listing = listing
        self.bundles = names.bundles(listing.files)
        self._state_name = state_name

    def has(self, name: str) -> bool:
        return name in self.bundles or bool(self._v1(name))

    def _v1(self, name: str) -> list[str]:
        """The V1 format: one file named as the prefix, or shards named by a literal glob."""
        if name in self.listing.files:
            taken = name in (self._state_name, names.STATE) or names.bundles([name])
            return [] if taken else [name]
        if "?" not in name or not (match := names.V1_SHARDED.fullmatch(name)):
            return []
        shards = [f"{match[1]}-{i:05}-of-{match[2]}" for i in range(int(match[2]))]
        return [shard for shard in shards if shard in self.listing.files]

    def judge(self, name: str) -> tuple[tuple[File, ...], tuple[Role, ...], Problem | None]:
        """A save's files in the order of deletion, their roles, and the fault a listing shows."""
        if self.bundles.get(name) in _USUAL:  # tens of thousands of times in a run
            on_disk = self.listing.files
            index = on_disk[name + ".index"]
            if index.size >= _FOOTER_BYTES:
                return (index, on_disk[name + ".data-00000-of-00001"]), ("mixed", "mixed"), None
        files, problem = self._files(name)
        return files, roles(files), problem

    def _files(self, name: str) -> tuple[tuple[File, ...], Problem | None]:
        on_disk = self.listing.files
        suffixes = self.bundles.get(name, ())
        # Data goes last, so that whatever a killed prune leaves is still seen as a save.
        order = sorted(suffixes, key=lambda suffix: (suffix.startswith("data"), suffix))
        files = tuple(on_disk[f"{name}.{suffix}"] for suffix in order)
        if set(suffixes) <= {"meta"} and (single := self._v1(name)):
            whole = tuple(on_disk[part] for part in single)
            return whole + files, _v1_problem(name, whole)
        if not files:
            return (), Problem(f"{name} has no files")
        if "index" not in suffixes:
            return files, Problem(f"{name}.index is missing", unfinished=True)
        if files[0].size < _FOOTER_BYTES:
            state = f"is truncated to {files[0].size} bytes" if files[0].size else "is empty"
            return files, Problem(f"{name}.index {state}", unfinished=True)
        return files, _shard_problem(name, order)


def roles(files: tuple[File, ...]) -> tuple[Role, ...]:
    """A bundle holds the model and the optimizer alike. `.meta` is the graph."""
    return tuple(["side" if file.path.endswith(".meta") else "mixed" for file in files])


def _v1_problem(name: str, files: tuple[File, ...]) -> Problem | None:
    sharded = names.V1_SHARDED.fullmatch(name)
    if sharded and len(files) < int(sharded[2]):
        return Problem(f"{name} has {len(files)} of its {int(sharded[2])} files")
    return Problem(f"{name} is empty") if any(file.size == 0 for file in files) else None


def _shard_problem(name: str, suffixes: list[str]) -> Problem | None:
    # An overwrite with another shard count leaves the old set; only the index says which counts.
    sets: dict[int, set[int]] = {}
    for number, total in filter(None, map(names.shard, suffixes)):
        sets.setdefault(total, set()).add(number)
    if not sets:
        return Problem(f"{name}.data-* is missing")
    lacking = {total: set(range(total)) - found for total, found in sets.items()}
    total = min(lacking, key=lambda total: len(lacking[total]))
    if not lacking[total]:
        return None
    return Problem(f"{name}.data-{min(lacking[total]):05}-of-{total:05} is missing")


def leftovers(tree: Tree, listing: Listing) -> list[Leftover]:
    found = [
        Leftover(f"{listing.path}/{name}", (listing.files[name],))
        for name in listing.files
        if names.is_temporary(name) and name not in listing.links
    ]
    for name in listing.dirs:
        if names.may_be_staging(name) and name not in listing.links:
            inner = tree.list(f"{listing.path}/{name}")
            if not inner.dirs and not inner.links and names.is_staging(name, inner.files):
                found.append(Leftover(inner.path, tuple(inner.files.values()), (inner.path,)))
    return sorted(found, key=lambda leftover: leftover.path)
