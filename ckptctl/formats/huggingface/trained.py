"""Whether a save's gathered copy has every weight that its engine trained.

A job may train more than it exports: a projector beside an adapter, or a value head. Names change
on the way out, so the tensors' sizes are compared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod

from ckptctl.containers import pickles, safetensors, torch_files
from ckptctl.containers.pickles import Call
from ckptctl.containers.reading import Damage, json_object
from ckptctl.errors import in_memory
from ckptctl.formats.huggingface import gathered, on_deepspeed
from ckptctl.formats.stepdirs.engine.names import Tag
from ckptctl.formats.stepdirs.engine.state import below
from ckptctl.model import File, Save
from ckptctl.storage import Archived, Missing, Storage

_MOST_DIMENSIONS = 16


def only_in_engine(storage: Storage, save: Save, state: Sequence[File]) -> Iterator[File]:
    """Those of `state` that may hold weights which the copy lacks."""
    files = {file.path[len(save.path) + 1 :]: file for file in (*save.files, *save.also_checked)}
    for name in on_deepspeed.tags(files):
        tag = Tag(below(f"{name}/", files))
        weights = (n for n in tag.names if tag.partitioned or not n.endswith("optim_states.pt"))
        going = {files[f"{name}/{n}"] for n in weights}.intersection(state)
        first = next(iter(tag.first_models().values()), None)
        if going and not (first and _copied(storage, files[f"{name}/{first}"], files)):
            yield from going


def _copied(storage: Storage, model: File, files: Mapping[str, File]) -> bool:
    with suppress(Damage, Archived, Missing), in_memory(model.path):
        record = _table(torch_files.read(storage, model).value)
        trained = _sizes(_trained(record))
        copy = Counter[int]()
        for name in gathered.judge(storage, files).files:
            copy += _sizes(_exported(storage, files[name])) if name in files else Counter()
        # A frozen layer often has the very size of a head that was trained on top of it.
        frozen = _sizes(_shapes(record.get("frozen_param_shapes")))
        copy -= frozen | (_sizes(_module(record)) - trained)
        lacking, other = (sum(rest.elements()) for rest in (trained - copy, copy - trained))
        # An export may split or fuse tensors. Then little but buffers is left over.
        return bool(trained) and (not lacking or lacking <= other <= lacking + lacking // 100)
    return False


def _trained(record: Mapping[object, object]) -> list[object]:
    """Without ZeRO nothing says which were trained, so all of them count."""
    groups = record.get("param_shapes")
    return _module(record) if groups is None else _shapes(groups)


def _module(record: Mapping[object, object]) -> list[object]:
    tied = {(t.key, t.offset): t.shape for t in pickles.tensors(record.get("module"))}
    return [*tied.values()]


def _shapes(groups: object) -> list[object]:
    distinct = {id(group): group for group in (groups if isinstance(groups, list) else [groups])}
    shapes = (shape for group in distinct.values() for shape in _table(group).values())
    return [s.args[0] if isinstance(s, Call) and s.args else s for s in shapes]


def _exported(storage: Storage, file: File) -> list[object]:
    if not file.path.endswith(".safetensors"):
        return [tensor.shape for tensor in pickles.tensors(torch_files.read(storage, file).value)]
    header = safetensors.check(storage, file)
    entries = json_object(header.raw)
    return [entries[name].get("shape") for name in header.tensors]


def _table(node: object) -> dict[object, object]:
    return node.items if isinstance(node, Call) else node if isinstance(node, dict) else {}


def _sizes(shapes: Sequence[object]) -> Counter[int]:
    sizes = Counter[int]()
    for shape in shapes:
        if not isinstance(shape, list | tuple) or len(shape) > _MOST_DIMENSIONS:
            raise Damage("has a tensor with no shape")
        if not all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
            raise Damage("has a tensor of an impossible shape")
        sizes[prod(shape)] += 1
    del sizes[0]
    return sizes
