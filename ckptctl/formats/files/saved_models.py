"""A SavedModel: a graph, which is written last, and its variables in a TensorFlow bundle."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers import protobufs
from ckptctl.containers.reading import Damage
from ckptctl.errors import StorageError
from ckptctl.formats.base import Part
from ckptctl.formats.singles.draft import FileSave
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.model import Depth, Problem, Role, Save
from ckptctl.storage import Listing, Storage, Tree, is_denied

GRAPH, _VARIABLES = "saved_model.pb", "variables/variables"
_INDEX = f"{_VARIABLES}.index"
_SHARD = re.compile(rf"{_VARIABLES}\.data-[0-9]{{5}}-of-([0-9]{{5}})")
_KERAS = "keras_metadata.pb"
_FOR_USE = re.compile(r"(?i)(?<![a-z])(export|serv(ing|ed?\b)|release|deploy)")


class Work(NamedTuple):
    """A Part's spec: one of the bundle's own parts."""

    name: str
    part: Part


class _Names:
    def role(self, name: str) -> Role | None:
        if name in (GRAPH, _INDEX) or _SHARD.fullmatch(name):
            return "mixed"
        return "side" if name in (_KERAS, "fingerprint.pb") or name.startswith("assets/") else None

    def holds_model(self, name: str) -> bool:
        return self.role(name) == "mixed"

    def is_own_directory(self, name: str) -> bool:
        return name in ("variables", "assets")


def shows_in(tree: Tree, path: str) -> bool:
    try:
        listing = tree.list(path)
    except StorageError as error:
        if not is_denied(error):
            raise
        return False
    return GRAPH in listing.files and "variables" in listing.dirs


def add(save: FileSave, tree: Tree, parent: Listing, name: str) -> None:
    names = _Names()
    folder = Folder(tree, f"{parent.path}/{name}", save.step, names)
    folder.claim(filter(names.role, folder.names), GRAPH)
    folder.need_marker(GRAPH)
    counts = [int(match[1]) for own in folder.own if (match := _SHARD.fullmatch(own))]
    count = max([1, *counts])
    shards = [f"{_VARIABLES}.data-{n:05}-of-{count:05}" for n in range(count)]
    folder.need([GRAPH, _INDEX, *(shards if count == 1 else ())])  # of several, some may be empty
    for link in folder.dangling:
        folder.fail_for_link(link)
    folder.keep_if_linked(name in parent.links)
    found = folder.save()
    save.files |= zip(found.files, found.roles, strict=True)
    save.directories += found.directories
    save.user_files += found.user_files
    save.problem = save.problem or folder.problem
    save.weights_harmed |= folder.weights_harmed
    # A job's saves and its exports have the same files, so only a name can tell.
    save.like_export |= bool(_FOR_USE.search(f"{text.name(parent.path)}/{name}"))
    if folder.own and not folder.has_model:
        folder.keep("nothing shows that TensorFlow wrote its files", guess=True)
    if folder.hold:
        save.keep(folder.hold, folder.hold_is_guess)


def is_foreign(save: FileSave) -> bool:
    """The user's files under a save's name, as a prune leaves them."""
    return bool(save.directories and save.user_files and not save.files)


def bundles(save: Save) -> list[tuple[str, Save]]:
    """The name of each model in the save, and its variables as TensorFlow's reader takes them."""
    found = []
    for index in (file for file in save.files if file.path.endswith(f"/{_INDEX}")):
        prefix = index.path.removesuffix(".index")
        shards = [file for file in save.files if file.path.startswith(f"{prefix}.data-")]
        name = text.printable(text.name(prefix.removesuffix(f"/{_VARIABLES}")))
        found.append((name, Save(prefix, 0, None, save.step, (index, *shards))))
    return found


def placed(name: str, problem: Problem) -> Problem:
    return replace(problem, message=f"{name}/variables/{problem.message}")


def check_graphs(storage: Storage, save: Save) -> Problem | None:
    for file in save.files:
        directory, _, name = file.path.rpartition("/")
        try:
            if name in (GRAPH, _KERAS):
                protobufs.check(storage, file)
        except Damage as damage:
            return Problem(text.printable(f"{text.name(directory)}/{name} {damage}"), Depth.index)
    return None
