"""Exported models and adapters: weights that are no save of any run. Nothing deletes one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.model import File, Role, Save
from ckptctl.storage import Listing, Storage

Kind = Literal["model", "adapter", "SavedModel"]

ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", "params.json", ADAPTER_CONFIG)
_GRAPH = "saved_model.pb"
_WEIGHTS = re.compile(
    r"(adapter_model|model|(diffusion_)?pytorch_model|tf_model|flax_model|consolidated)"
    r"(\.\w+)?(-\d+-of-\d+)?(\.\w+)?\.(safetensors|bin|h5|msgpack)"
)
_INDEX = re.compile(r".*\.(safetensors|bin|h5|msgpack)\.index(\.\w+)?\.json")
_VARIABLES = re.compile(r"variables\.(index|data-\d{5}-of-\d{5})")
# A bare number of ten digits is a time, as exporters name their versions.
_LIKE_A_SAVE = re.compile(r"(?i)(checkpoint|ckpt|(global_)?step|iter|epoch)s?[-_=]?\d+|\d{1,9}")
_LIKE_SAVES = re.compile(r"(?i)checkpoint|ckpt|snapshot|backup|(?<![a-z])(step|iter|epoch)")


class Model(NamedTuple):
    """A directory with a configuration and weights, or a SavedModel."""

    path: str
    kind: Kind
    weights: tuple[File, ...]
    side: tuple[File, ...]  # its configuration, and the index of its shards

    @property
    def files(self) -> tuple[File, ...]:
        return self.weights + self.side

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def format(self) -> str:
        """The one whose reader takes `as_save()`."""
        return "files" if self.kind == "SavedModel" else "huggingface"

    @property
    def may_be_save(self) -> bool:
        """A job's own loop may write one of these for each step, and resume from the last."""
        above, _, name = self.path.rpartition("/")
        if self.kind == "SavedModel" and name.isdecimal():  # as TensorFlow Serving wants a version
            return bool(_LIKE_A_SAVE.fullmatch(name) and _LIKE_SAVES.search(text.name(above)))
        return bool(_LIKE_A_SAVE.fullmatch(name))

    def as_save(self) -> Save:
        roles: list[Role] = ["weights" for _ in self.weights]
        roles += ["side" for _ in self.side]
        return Save(self.path, 0, None, None, self.files, directories=(self.path,), roles=(*roles,))


def at(storage: Storage, listing: Listing) -> Model | None:
    """The model whose directory this is, by the names alone. A save of a run may fit too."""
    with suppress(StorageError):  # then its files are only unread
        if _GRAPH in listing.files and "variables" in listing.dirs:
            inner = storage.list(f"{listing.path}/variables")
            variables = _files(inner, filter(_VARIABLES.fullmatch, inner.files))
            return Model(listing.path, "SavedModel", (listing.files[_GRAPH], *variables), ())
        if configs := [name for name in _CONFIGS if name in listing.files]:
            return _pretrained(listing, configs)
    return None


def has_adapter(listing: Listing) -> bool:
    """Its configuration may be a link that leads nowhere, as in a copy of a hub's cache."""
    return ADAPTER_CONFIG in listing.files or ADAPTER_CONFIG in listing.dangling


def _pretrained(listing: Listing, configs: list[str]) -> Model | None:
    indexes = [*filter(_INDEX.fullmatch, listing.files)]
    # An index may list shards under any name.
    suffixes = tuple(f".{name.partition('.index')[0].rpartition('.')[2]}" for name in indexes)
    shards = (n for n in listing.files if n.endswith(suffixes) and re.search(r"\d-of-\d", n))
    names = {*filter(_WEIGHTS.fullmatch, listing.files), *shards}
    if not names:
        return None
    adapter = ADAPTER_CONFIG in configs and any(name.startswith("adapter_") for name in names)
    kind: Kind = "adapter" if adapter else "model"
    return Model(listing.path, kind, _files(listing, names), _files(listing, configs + indexes))


def _files(listing: Listing, names: Iterable[str]) -> tuple[File, ...]:
    return tuple(listing.files[name] for name in sorted(names))


def others(files: Iterable[File], models: Iterable[Model]) -> tuple[File, ...]:
    """The unread files that these models do not account for."""
    known = {file.path for model in models if not model.may_be_save for file in model.files}
    return tuple(file for file in files if file.path not in known)
