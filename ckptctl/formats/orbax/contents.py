"""One save: its items, the files that are Orbax's, and those that a resume needs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.containers.ocdbt import MANIFEST
from ckptctl.containers.reading import Damage
from ckptctl.formats.base import Options
from ckptctl.formats.orbax import names, notes, trees
from ckptctl.formats.orbax.names import AGGREGATE, COMMIT, MARKER, METRICS, TREE, inside
from ckptctl.formats.stepdirs.folder import Folder, Piece
from ckptctl.formats.stepdirs.layout import Layout
from ckptctl.model import Problem, Role
from ckptctl.storage import Archived, Tree

ITEMS = ""  # the scope of every piece that is an item
LISTED = "listed"  # the scope of a save that lists its items
_TREE_HANDLER = re.compile(r"orbax\..*\.((Base)?PyTree|Standard|Array)(Checkpoint)?Handler")
_JSON_HANDLER = re.compile(r"orbax\..*\.(Json|Metrics)(Checkpoint)?Handler")
_KEY_HANDLER = re.compile(r"orbax\..*\.(Jax|Numpy)RandomKeyCheckpointHandler")
# The user's copy of an item, or a step of a run further down. `critic_2` is an item.
_NO_ITEM = re.compile(
    r".*[._ -](bak|backup|copy|old|orig)[._ -]?[0-9]*"
    r"|(.*([. ]|(step|checkpoint|ckpt|epoch)[-_=]?))?[0-9]+",
    re.IGNORECASE,
)
_PER_PROCESS = re.compile(r"process_[0-9]{1,5}-of-([0-9]{1,5})\.json")  # Grain's iterators


def unlisted_items(tree: Tree, path: str) -> list[str]:
    """The items of a save that does not list them. "" is the save itself."""
    top = tree.list(path)
    if names.is_tree(top):
        return [""]
    found = []
    for name in sorted(top.dirs):
        if name != ".ckptctl" and not (_NO_ITEM.fullmatch(name) or names.TEMPORARY.search(name)):
            inner = tree.list_if_open(f"{path}/{name}")
            if names.is_tree(inner) or {*inner.files} - {COMMIT} in ({"metadata"}, {AGGREGATE}):
                found.append(name)
    return found


def is_gcs(path: str) -> bool:
    return path.startswith(("gs://", "gcs://"))


class Contents(Layout):
    """The layout of one save. Users name the items, so only the save can say which are Orbax's."""

    name = "orbax"

    def __init__(self, tree: Tree, path: str) -> None:
        self._tree, self._path = tree, path
        self.marker = notes.Marker()
        self._unread: Damage | Archived | None = None
        tree.preload(path)
        top = tree.list(path)
        if MARKER in top.files:
            try:
                self.marker = notes.marker(notes.read(tree.storage, top.files[MARKER]))
            except (Damage, Archived) as error:
                self._unread = error
        self._handlers = dict(self.marker.handlers or dict.fromkeys(unlisted_items(tree, path), ""))
        scored = "metrics" in top.dirs and "" not in self._handlers
        if scored and "metrics" in tree.list_if_open(f"{path}/metrics").files:
            self._handlers.setdefault("metrics", "")
        self._trees = {item: self._trees_of(item) for item in self._handlers}
        with_trees = [item for item, found in self._trees.items() if found]
        self._uses = names.uses(with_trees, self._handlers.keys() - with_trees)
        self._own: set[str] | None = None  # None until the save has been listed
        self._directories: set[str] = set()
        self._keys: list[str] = []  # the listing shows the loss of any of these

    def _trees_of(self, item: str) -> list[str]:
        listing = self._tree.list(f"{self._path}/{inside(item)}"[:-1])
        handler = self._handlers[item]
        if names.is_tree(listing) or _TREE_HANDLER.fullmatch(handler):
            return [item]
        if not handler:
            return [item] if AGGREGATE in listing.files else []
        below = sorted(listing.dirs) if item else []
        return [
            f"{item}/{name}"
            for name in below
            if names.is_tree(self._tree.list_if_open(f"{listing.path}/{name}"))
        ]

    def _use(self, name: str) -> names.Use | None:
        return self._uses.get("" if "" in self._uses else name.partition("/")[0])

    def role(self, name: str) -> Role | None:
        use, leaf = self._use(name), text.name(name)
        if name in names.AT_TOP or (use and leaf == COMMIT):
            return "side"
        known = name in self._own if self._own is not None else _looks_like_ours(name)
        return use.role if use and known else None

    def holds_model(self, name: str) -> bool:
        use = self._use(name)
        return bool(use and use.model and not names.is_note(name))

    def is_own_directory(self, name: str) -> bool:
        item, _, rest = name.partition("/")
        if "" in self._uses:
            item, rest = "", name
        plain = not rest or bool(names.TREE_DIRECTORY.fullmatch(rest))
        return (item in self._uses and plain) or name in self._directories

    def describe(self, folder: Folder, tree: Tree, options: Options) -> None:
        self._own = {name for name in names.AT_TOP if name in folder.names}
        by_item = defaultdict(list)
        for name in folder.names:
            by_item["" if "" in self._uses else name.partition("/")[0]].append(name)
        self._check_commit(folder)
        # The weights first: theirs is the worse fault, and the first found is the one reported.
        for item in sorted(self._uses, key=lambda item: (not self._uses[item].model, item)):
            self._describe_item(folder, item, by_item[item])
        held = [item for item, found in self._trees.items() if found]
        if held and not self.marker.handlers and all(map(names.is_optimizer_state, held)):
            folder.lack(Piece(ITEMS, "weights", weights=True), "only optimizer state")
        if self._unread:
            trees.report(folder, MARKER, self._unread)
        if MARKER in folder.names:
            folder.need([MARKER])
        if folder.problem:
            self._doubt(folder, folder.problem)

        # Orbax goes by the commit file on GCS only. Elsewhere it must fail on what is left.
        first = COMMIT if is_gcs(self._path) else next(iter(self._keys), MARKER)
        # What names the other files goes last, so that a killed prune can be finished.
        last = {TREE: 1, MARKER: 2}
        folder.own = sorted(self._own, key=lambda n: (n != first, last.get(text.name(n), 0), n))
        # Orbax takes even an empty directory for a step, so none may outlast its files.
        others = (*(folder.names.keys() - self._own), *folder.links, *folder.closed)
        self._directories = {*folder.directories} - _above(others) - {*folder.links}
        self._directories |= _above(self._own)
        folder.finished = bool(folder.own) and not (folder.problem and folder.problem.unfinished)
        if not self._uses and self.marker.committed and folder.user_files:
            folder.leave_unjudged("items that it does not list")
        elif not folder.own or not self._uses:
            what = "holds none of Orbax's items" if folder.names else "is an empty directory"
            folder.problem = Problem(f"{folder.name} {what}", unfinished=True)
            folder.finished = False
        folder.timestamp = self.marker.committed
        folder.metrics = dict(notes.numbers(self.marker.metrics))
        if self._uses:
            folder.scopes |= {ITEMS, LISTED} if self.marker.handlers else {ITEMS}
        if folder.optimizer is None and any(u.role == "weights" for u in self._uses.values()):
            folder.optimizer = False

    def _doubt(self, folder: Folder, problem: Problem) -> None:
        """What seems to be missing may be out of sight, or still to come."""
        if self.marker.begun_only:
            folder.problem = replace(problem, unfinished=True)
        for name in (*folder.closed, *folder.links):
            if self._use(name) and name not in folder.names:
                folder.keep(f"what it lacks may be in {text.printable(name)}")

    def _check_commit(self, folder: Folder) -> None:
        """Where directories are not renamed, a file says that a save has ended."""
        in_items = any(f"{item}/{COMMIT}" in folder.names for item in self._uses if item)
        needed = is_gcs(self._path) or ("://" in self._path and in_items)
        if COMMIT not in folder.names and (needed or (in_items and self.marker.begun_only)):
            copied = "" if in_items or self.marker.begun_only else ", or was copied from a disk"
            folder.fail(COMMIT, f"is missing: the save was not finished{copied}", unfinished=True)

    def _describe_item(self, folder: Folder, item: str, files: Sequence[str]) -> None:
        assert self._own is not None
        use, handler, label = self._uses[item], self._handlers[item], text.printable(item)
        self._own.update(name for name in files if text.name(name) == COMMIT)
        files = [name for name in files if text.name(name) != COMMIT]
        ours = bool(self._trees[item] or not handler or _JSON_HANDLER.fullmatch(handler))
        there = item in folder.directories or not item
        if item == "metrics" and not self._trees[item] and not there:
            return  # Orbax does without
        if not there or (item and ours and not files):
            folder.fail(item, "is missing" if not there else "is an empty directory")
            if use.optimizer:
                folder.optimizer = folder.optimizer or False
            elif use.model and any(
                u.model and i in folder.directories for i, u in self._others(item)
            ):
                folder.keep(f"it lacks {label}, and its other weights may be whole", guess=True)
            return
        if item and item != "metrics":
            # By its name alone, since it must be the same piece in every save.
            usual = names.uses([item, "params"], ())[item]
            folder.pieces.add(Piece(ITEMS, label, usual.optimizer, usual.role == "weights"))
        if use.optimizer:
            folder.optimizer = True
        for tree in self._trees[item]:
            at = inside(tree)
            below = [name[len(at) :] for name in files if name.startswith(at)]
            found = trees.describe(folder, self._tree.storage, at, below)
            self._own.update(found.own)
            self._keys += found.keys
        if self._trees[item] != [item]:
            nested = tuple(map(inside, self._trees[item]))
            self._describe_other(folder, item, [n for n in files if not n.startswith(nested)])

    def _others(self, item: str) -> Iterable[tuple[str, names.Use]]:
        return ((other, use) for other, use in self._uses.items() if other != item)

    def _describe_other(self, folder: Folder, item: str, files: Sequence[str]) -> None:
        """An item of JSON, or one that a handler of the user's wrote."""
        assert self._own is not None
        handler, at = self._handlers[item], inside(item)
        files = [name for name in files if name not in names.AT_TOP]
        plain = not handler or _JSON_HANDLER.fullmatch(handler)
        usual = [name for name in files if name == METRICS or text.name(name) == "metadata"]
        found = usual if plain and usual else [*usual, *(n for n in files if n.endswith(".json"))]
        counts = {int(m[1]) for n in found if (m := _PER_PROCESS.fullmatch(n[len(at) :]))}
        each = [f"{at}process_{rank}-of-{n}.json" for n in counts for rank in range(n)]
        if _KEY_HANDLER.fullmatch(handler):  # a tree, and JSON in a directory named after it
            each = [f"{tree}_metadata/metadata" for tree in self._trees[item]]
            if not each:
                folder.fail(item, "has lost its key")
        self._own.update(found)
        self._keys += each[:1] or (found if plain and len(files) == 1 else [])
        folder.need(each or found)
        if len(files) > len(found) and not (plain and found):
            kind = text.printable(handler.rpartition(".")[2])
            folder.leave_unjudged(f"files of {kind or 'an unknown handler'}")


def _above(files: Iterable[str]) -> set[str]:
    parents = {name.rpartition("/")[0] for name in files}
    return {directory for parent in parents for directory in text.ancestry(parent)}


def _looks_like_ours(name: str) -> bool:
    leaf = text.name(name)
    named = leaf in (TREE, MANIFEST, AGGREGATE, "metadata") or re.fullmatch("[0-9a-f]{32}", leaf)
    return bool(named or names.IN_ARRAY.fullmatch(leaf))
