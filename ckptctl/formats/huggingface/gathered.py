"""Whether the weights that `save_pretrained` left beside an engine's state are the whole model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ckptctl.containers import pickles, safetensors, torch_files
from ckptctl.containers.reading import Damage, TooLarge, json_object
from ckptctl.errors import in_memory
from ckptctl.formats.huggingface import headers, names
from ckptctl.formats.stepdirs import pretrained
from ckptctl.model import File
from ckptctl.storage import Archived, Storage


class Copy(NamedTuple):
    whole: bool = False
    files: tuple[str, ...] = ()
    fault: tuple[str, str] | None = None  # a file, and what is wrong with it


def judge(storage: Storage, files: Mapping[str, File]) -> Copy:
    """ZeRO-3 leaves empty tensors where it gathered none. That is no damage, and no model."""
    first = next(iter(names.weights(files)), None)
    if first is None:
        shard = next(filter(None, map(pretrained.SHARD.fullmatch, files)), None)
        return Copy(fault=(pretrained.INDEXES[shard[3]], "is missing") if shard else None)
    if first in pretrained.ADAPTERS and "adapter_config.json" not in files:
        return Copy(fault=("adapter_config.json", "is missing"))
    expected: dict[str, list[str]] = {first: []}
    if first in pretrained.INDEXES.values():
        try:
            expected = headers.shards_of(storage, files[first])
        except Damage as damage:
            return Copy(fault=(first, str(damage)))
        except Archived:
            return Copy()

    def read(name: str) -> Copy:
        try:
            if name not in files:
                raise Damage("is missing")
            with in_memory(files[name].path):
                return Copy(_is_filled(storage, files[name], expected[name]))
        except (TooLarge, Archived):
            return Copy()
        except Damage as damage:
            return Copy(fault=(name, str(damage)))

    found = storage.each(read, sorted(expected))
    fault = next((copy.fault for copy in found if copy.fault), None)
    return Copy(all(copy.whole for copy in found), tuple(sorted(expected)), fault)


def _is_filled(storage: Storage, file: File, expected: list[str]) -> bool:
    if not file.size:
        raise Damage("is empty")
    if not file.path.endswith(".safetensors"):
        shapes = [t.shape for t in pickles.tensors(torch_files.read(storage, file).value)]
        return bool(shapes) and all(map(all, shapes))
    header = safetensors.check(storage, file)
    if any(tensor not in header.tensors for tensor in expected):
        raise Damage("lacks tensors that the index places in it")
    entries = json_object(header.raw)
    spans = (entries[tensor]["data_offsets"] for tensor in header.tensors)
    return header.data_bytes > 0 and all(start < end for start, end in spans)
