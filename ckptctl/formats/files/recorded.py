"""What a file says of itself: whether it holds a model, and how far training had come."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ckptctl.containers import hdf5, hdf5_values, keras_zip, pickles, safetensors, torch_files, zips
from ckptctl.containers.pickles import Call, Tensor
from ckptctl.containers.reading import Damage, Reader, TooLarge, json_object
from ckptctl.errors import StorageError
from ckptctl.formats import known
from ckptctl.formats.singles import contents
from ckptctl.formats.stepdirs import checks
from ckptctl.model import File
from ckptctl.storage import Archived, Missing, Storage, Tree, is_denied

UPDATES = "optimizer steps"  # the optimizer's own count, which no job chooses the name of

_DEPTH, _NODES = 4, 2000  # of the dicts that are looked into
_COUNTER = re.compile(
    r"(?:(?:global|train|training|total|current|cur|last|start|next|num|n|ss)_?)?"
    r"(?:epoch|(?:step|iter|iteration|itr|it|update|episode)s?)(?:_?(?:num|idx|count|id))?"
)
_IDENTITY = re.compile(r"(?:fold|seed|rank|shard|layer|split|task)(?:_?(?:id|idx|index))?")
_MODEL_KEY = re.compile(r"(?:.*_)?(?:model|state_dict|net|network|generator)(?:_state)?")
_PARAMETER = re.compile(r"(?:.*[./])?(?:weights?|bias|kernel|params|[wb]\d?)")
_NOTES = ("meta", "metadata", "metrics", "state", "trainer", "trainer_state", "extra_state")
_SETTINGS = ("args", "config", "cfg", "opt", "hparams")
_KERAS_NAMES = re.compile(rb"keras_version|layer_names|model_weights\0|layers\0+(?:\w+\0+)*vars\0")
_ITERATIONS = [
    [re.compile(part) for part in path.split(b"/")]
    for path in (b"optimizer/vars/0", b"optimizer_weights/.*/iter(ation)?(:0)?")
]


@dataclass(frozen=True)
class Recorded:
    model: bool = False
    optimizer: bool = False
    tensors: bool = True  # of any kind
    keras: bool = False
    foreign: bool = False  # another format reads such files
    vague: bool = False  # only a word such as `weights` or `net` shows a model
    shapes: int = 0  # a hash of the names and shapes of its weights
    counters: Mapping[str, int] = field(default_factory=dict)
    identities: frozenset[int] = frozenset()  # its fold, seed or rank
    metrics: Mapping[str, float] = field(default_factory=dict)


# Detection and loading ask about the same files, during one look at storage.
_seen: WeakKeyDictionary[Tree, dict[File, Recorded | None]] = WeakKeyDictionary()


def of(tree: Tree, path: str) -> Recorded | None:
    """None for a file that is damaged, out of reach, or no container that is known."""
    seen = _seen.setdefault(tree, {})
    try:
        file = tree.stat(path)
        if file and file not in seen:
            seen[file] = read(tree.storage, file)
    except StorageError as error:
        if not (isinstance(error, Missing | Archived) or is_denied(error)):
            raise
        return None
    return seen[file] if file else None


def read(storage: Storage, file: File) -> Recorded | None:
    try:
        match contents.kind(storage, file):
            case "zip":
                return _of_zip(storage, file)
            case "old torch":
                return _of_torch(torch_files.read(storage, file), None)
            case "safetensors":
                return _of_safetensors(safetensors.check(storage, file))
            case "hdf5":
                hdf5.check(storage, file)
                return _of_hdf5(Reader(storage, file.path, file.size, ahead=16 << 10), 0, file)
    except TooLarge:
        return Recorded()
    except Damage:
        pass
    return None


def _of_zip(storage: Storage, file: File) -> Recorded:
    reader = Reader(storage, file.path, file.size, ahead=16 << 10)
    members = zips.members(reader, 0, file.size)
    named = {member.name: member for member in members}
    if any(name.partition(b"/")[2] == b"data.pkl" for name in named):
        return _of_torch(torch_files.read(storage, file), checks.may_hold_tensors(members))
    if file.path.endswith(".keras"):
        keras_zip.check(storage, file)
        weights = named.get(b"model.weights.h5")
        if weights and weights.method == zips.STORED:
            return _of_hdf5(reader, zips.data_start(reader, weights), file)
        return Recorded(model=True)
    model = b"policy.pth" in named  # Stable-Baselines
    saves = any(name.endswith((b".pt", b".pth", b".safetensors", b".h5")) for name in named)
    return Recorded(model=model, tensors=saves)


def _of_hdf5(reader: Reader, start: int, file: File) -> Recorded:
    head = reader.read(start, min(start + (16 << 10), file.size))
    if not (file.path.endswith((".keras", ".weights.h5")) or _KERAS_NAMES.search(head)):
        return Recorded()
    counts = (hdf5_values.integer(reader, start, path) for path in _ITERATIONS)
    count = next((count for count in counts if count is not None), None)
    counters = {UPDATES: count} if count and count > 0 else {}
    return Recorded(model=True, optimizer=count is not None, keras=True, counters=counters)


def _of_safetensors(header: safetensors.Header) -> Recorded:
    entries = json_object(header.raw)
    notes = entries.pop("__metadata__", None)
    counters = {
        key: int(value)
        for key, value in (notes.items() if isinstance(notes, dict) else ())
        if _COUNTER.fullmatch(key) and re.fullmatch(r"[0-9]{1,18}", str(value))
    }
    model = _are_parameters([*header.tensors])
    shapes = _hash({(key, str(_items(entry).get("shape"))) for key, entry in entries.items()})
    vague, tensors = not _are_layers([*header.tensors]), header.data_bytes > 0
    return Recorded(model=model, tensors=tensors, vague=vague, shapes=shapes, counters=counters)


def _hash(shapes: Collection[tuple[str, object]]) -> int:
    """Of parameters only, since a buffer may grow from save to save."""
    own = frozenset(pair for pair in shapes if _PARAMETER.fullmatch(pair[0][-200:]))
    return hash(own) if own else 0


def _are_parameters(keys: list[str]) -> bool:
    """Samples can have a `weight` too, among other things."""
    fitting = [key for key in keys if _PARAMETER.fullmatch(key[-200:])]
    return bool(fitting) and (len(fitting) == len(keys) or any("." in key for key in fitting))


def _are_layers(keys: list[str]) -> bool:
    """`fc.weight`, or a `bias` beside a `weight`. Attention maps and samples have `weights` too."""
    fitting = [key for key in keys if _PARAMETER.fullmatch(key[-200:])]
    named = any("." in key or "/" in key for key in fitting)
    return named or (len(keys) == len(fitting) > 1 and "bias" in keys)


def _items(node: object) -> dict[Any, Any]:
    if isinstance(node, Call):
        return node.items or (node.state if isinstance(node.state, dict) else {})
    return node if isinstance(node, dict) else {}


def _keys(node: object) -> list[str]:
    """Those of its tensors."""
    return [k for k, v in _items(node).items() if isinstance(k, str) and isinstance(v, Tensor)]


def _dicts(top: object) -> Iterator[dict[Any, Any]]:
    level, seen = [top], set[int]()
    for _ in range(_DEPTH):
        below: list[object] = []
        for node in level:
            if id(node) not in seen and len(seen) < _NODES:
                seen.add(id(node))
                yield (items := _items(node))
                inside = node if isinstance(node, list | tuple) else items.values()
                below += (n for n in inside if isinstance(n, dict | list | tuple | Call))
        level = below


def _of_torch(file: torch_files.TorchFile, tensors: bool | None) -> Recorded:
    top = _items(file.value)
    model = isinstance(file.value, Call) and file.value.name.startswith("__torch__.")
    optimizer, counters, shapes = False, dict[str, int](), set[tuple[str, object]]()
    sure = model
    for items in _dicts(file.value):
        keys = _keys(items)
        model = model or "_parameters" in items or _are_parameters(keys)
        sure = sure or "_parameters" in items or _are_layers(keys)
        shapes.update((key, items[key].shape) for key in keys)
        if "param_groups" in items:
            optimizer, first = True, next(iter(_items(items.get("state")).values()), None)
            if count := _count(file.scalar(_items(first).get("step"))):
                counters.setdefault(UPDATES, count)
    notes = [top, *(_items(top.get(key)) for key in _NOTES)]
    identities = {
        value
        for items in (*notes, *(_items(top.get(key)) for key in _SETTINGS))
        for key, value in items.items()
        if isinstance(key, str) and isinstance(value, int) and _IDENTITY.fullmatch(key.lower())
    }
    metrics = dict[str, float]()
    for items in notes:
        for key, value in items.items():
            name = key.lower() if isinstance(key, str) and len(key) < 100 else ""
            if _MODEL_KEY.fullmatch(name) and not re.search("optim|sched|scaler", name):
                holds = isinstance(value, dict | Call) and _has_tensors(value)
                sure = sure or (holds and ("state" in name or _are_parameters(_keys(value))))
                model = model or holds
            elif _COUNTER.fullmatch(name):
                if (count := _count(file.scalar(value))) is not None:
                    counters.setdefault(name, count)
            elif name and isinstance(value, float):
                metrics.setdefault(key, value)
    if tensors is None:
        tensors = _has_tensors(file.value)
    foreign = any(key in top for key in known.PICKLE_KEYS)
    return Recorded(
        model and tensors,
        optimizer,
        tensors,
        foreign=foreign,
        vague=not sure,
        shapes=_hash(shapes),
        counters=counters,
        identities=frozenset(identities),
        metrics=metrics,
    )


def _has_tensors(node: object) -> bool:
    return next(pickles.tensors(node), None) is not None


def _count(value: float | None) -> int | None:
    """Ultralytics writes -1 once training is over."""
    whole = value is not None and 0 <= value < 1 << 62 and value == int(value)
    return int(value or 0) if whole else None
