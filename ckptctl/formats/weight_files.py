"""The arrays in the files that hold a model, each read as what its first bytes say it is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest

from ckptctl import text
from ckptctl.containers.arrays import Array, CannotSample, NoFloats, ends_first
from ckptctl.containers.reading import Damage, Opened
from ckptctl.model import File
from ckptctl.storage import Listing, Storage

_GLANCE, _HEADER = 64 << 10, 4 << 10  # the bytes of a file's first read, for a sample or for all
_SMALL_SHARD = 32 << 10  # read whole for a sample
# What an index places tensors in, and what lies beside the weights and holds none.
_NOT_READ = re.compile(
    r"(?:\.distcp|\.data-[0-9]{5}-of-[0-9]{5}|\.json|\.pb|\.meta|\.txt|\.ya?ml|\.tmp|/common\.pt)$"
)
_DCP = re.compile(r"/(?:__[0-9]+)?\.metadata$")
_NUMBERS, _RANKS = re.compile(r"[0-9]+"), re.compile(r"rank_?[0-9_]+|__[0-9]+")
_EXPORTED = re.compile(
    r"((?:adapter_|pytorch_|diffusion_pytorch_|tf_)?model(?:\.\w+)?)"
    r"(?:-[0-9]+-of-[0-9]+)?\.(safetensors|bin|h5)"
)


def arrays(
    storage: Storage, files: Sequence[File], most_files: int | None = None, quick: bool = False
) -> list[Array]:
    """As `Format.find_arrays`."""
    held = _SMALL_SHARD if most_files else 0
    others = {f.path: Opened(storage, f, held) for f in files if _NOT_READ.search(f.path)}
    chosen = sorted(file for file in files if file.path not in others)
    if most_files is not None:
        chosen = _of_each_kind(chosen)[:most_files]
    read = partial(_of_file, storage, others, most_files is not None, quick)
    results = storage.each(read, chosen) if len(chosen) > 1 else [*map(read, chosen)]
    if found := _told_apart(chosen, [result or [] for result in results]):
        return found
    for file, result in zip(chosen, results, strict=True):
        if result is None:
            raise CannotSample(f"ckptctl does not read the values in {_label(file)}")
    raise NoFloats


def of_model(storage: Storage, listing: Listing) -> list[Array]:
    """Of an exported model or adapter, or a SavedModel. Raises CannotSample."""
    if "saved_model.pb" in listing.files and "variables" in listing.dirs:
        inner = storage.list(f"{listing.path}/variables").files
        return arrays(storage, [inner[name] for name in inner if name.startswith("variables.")])
    # A directory may hold one model several times over: as .bin too, or also in fp16.
    copies: dict[tuple[bool, int, str, str], list[str]] = {}
    for name in listing.files:
        if match := _EXPORTED.fullmatch(name):
            stem, suffix = match.groups()
            copies.setdefault((suffix != "safetensors", len(stem), stem, suffix), []).append(name)
    names = (
        copies[min(copies)] if copies else [n for n in listing.files if n.endswith(".safetensors")]
    )
    return arrays(storage, [listing.files[name] for name in names])


def _label(file: File) -> str:
    return text.printable(text.name(file.path))


def _of_each_kind(files: Sequence[File]) -> list[File]:
    """One of each kind of name before a second of any, and the larger kinds first."""
    kinds: dict[str, list[File]] = {}
    for file in files:
        kinds.setdefault(_NUMBERS.sub("", file.path[-80:]), []).append(file)
    ordered = sorted(kinds.values(), key=lambda kind: -max(file.size for file in kind))
    spread = [[kind[at] for at in ends_first(len(kind))] for kind in ordered]
    return [file for file in chain.from_iterable(zip_longest(*spread)) if file]


def _told_apart(files: Sequence[File], results: Sequence[list[Array]]) -> list[Array]:
    """Ranks share their tensors' names. Two networks in two files may do so by chance."""
    found = []
    owners: dict[str, str] = {}
    for file, result in zip(files, results, strict=True):
        owner = _RANKS.sub("", file.path)
        for array in result:
            clash = array.name and owners.setdefault(array.name, owner) != owner
            name = f"{text.name(file.path)}:{array.name}"
            found.append(array._replace(name=name) if clash else array)
    return found


def _of_file(
    storage: Storage, others: dict[str, Opened], sampling: bool, quick: bool, file: File
) -> list[Array] | None:
    """None for a kind that is not read. Each reader is imported only if it is needed."""

    def beside(name: str) -> Opened:
        if shard := others.get(f"{file.path.rpartition('/')[0]}/{name}"):
            return shard
        raise Damage("lists a shard that is missing")

    try:
        if file.path.endswith(".index"):
            from ckptctl.formats.tensorflow import arrays as bundle_arrays

            return bundle_arrays.find(storage, file, others, quick)
        if _DCP.search(file.path):
            from ckptctl.containers import dcp_arrays

            rough = sampling and file.size > (dcp_arrays.SHORT if quick else dcp_arrays.LONG)
            return (dcp_arrays.roughly if rough else dcp_arrays.find)(storage, file, beside)
        opened = Opened(storage, file, _GLANCE if sampling else _HEADER)
        head = opened.fetch(0, min(file.size, 32))
        if head[4:9] == b"\0\0\0\0{" or file.path.endswith(".safetensors"):
            from ckptctl.containers import safetensors_arrays

            return safetensors_arrays.find(opened, quick)
        if head.startswith(b"\x89HDF") or file.path.endswith(".keras"):
            from ckptctl.containers import keras_arrays

            return keras_arrays.find(opened, quick)
        from ckptctl.containers import torch_storages, zips

        if quick and (found := torch_storages.roughly(opened)):
            return found
        from ckptctl.containers import torch_arrays, torch_files

        is_zip = head.startswith(zips.LOCAL) and not file.path.endswith(".npz")
        return torch_arrays.find(opened) if is_zip or torch_files.is_old_format(head) else None
    except Damage as damage:
        raise CannotSample(f"{_label(file)} {damage}") from None
