"""The float tensors of a distributed checkpoint. Each block is a torch zip inside a shard."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ckptctl.containers import arrays, dcp_metadata, zips
from ckptctl.containers.arrays import Array, Shape
from ckptctl.containers.dcp_metadata import LIMIT, Metadata
from ckptctl.containers.reading import Damage, Opened, Source, read_whole
from ckptctl.containers.torch_storages import FLOAT_STORAGE
from ckptctl.containers.zips import Span
from ckptctl.model import File

SHORT, LONG = 8 << 10, 2 << 20  # bytes of metadata that take about 5 ms to walk, and a second
_FIRST_BYTES = 2 << 10  # a block's pickle and its first values
_WRAPPING = 1500  # about so many of a block's bytes are not values
_NOT_AS_LISTED = "has a block that is not as its metadata says"

Shards = Callable[[str], Opened]  # by name, or Damage
Places = Sequence[tuple[str, tuple[str, Span]]]

# Large metadata takes seconds to parse, and a sample follows the check that has just done so.
_recent: deque[tuple[File, Places]] = deque(maxlen=16)


def remember(file: File, metadata: Metadata) -> Places:
    names = arrays.few(sorted(metadata.tensors)) if metadata.has_floats else ()
    places = [(name, metadata.tensors[name]) for name in names]
    _recent.append((file, places))
    return places


def roughly(storage: Source, file: File, shards: Shards) -> list[Array]:
    """One block each of some tensors."""
    places = next((places for known, places in _recent.copy() if known == file), None)
    if places is None:
        places = remember(file, dcp_metadata.parse(read_whole(storage, file, LIMIT)))
    return [
        arrays.rough(name, max(at.end - at.start - _WRAPPING, 64), _Block(shards(shard), at).stored)
        for name, (shard, at) in places
    ]


def find(storage: Source, file: File, shards: Shards) -> list[Array]:
    from ckptctl.containers import pickles
    from ckptctl.containers.torch_arrays import attributes

    def size(node: object) -> Shape | None:
        return (
            arrays.as_shape(node.args[0]) if isinstance(node, pickles.Call) and node.args else None
        )

    metadata = attributes(pickles.walk(read_whole(storage, file, LIMIT)))
    tensors, stored = metadata.get("state_dict_metadata"), metadata.get("storage_data")
    if not isinstance(tensors, dict) or not isinstance(stored, dict):
        raise Damage("is corrupt: it does not say where the items are stored")
    places = {}
    for index, place in stored.items():
        if isinstance(name := attributes(index).get("fqn"), str) and name in tensors:
            places[name, size(attributes(index).get("offset"))] = attributes(place)
    found, seen = [], set()
    for name, entry in tensors.items():
        own = attributes(entry)
        shape, chunks, properties = size(own.get("size")), own.get("chunks"), own.get("properties")
        match properties.state if isinstance(properties, pickles.Call) else None:
            case (pickles.Name(kind), *_) | {"dtype": pickles.Name(kind)}:
                dtype = kind.rpartition(".")[2]
            case _:
                continue
        if dtype not in arrays.WIDTHS or shape is None or not isinstance(chunks, list):
            continue
        if id(chunks) in seen:  # a small file could name one long list any number of times
            raise Damage("is corrupt: its tensors share their blocks")
        seen.add(id(chunks))
        for chunk in map(attributes, chunks):
            origin, extent = size(chunk.get("offsets")), size(chunk.get("sizes"))
            if origin is None or extent is None or not arrays.fits(shape, origin, extent):
                continue
            match places.get((name, origin)):
                case {"transform_descriptors": [_, *_]}:
                    raise Damage("lists blocks that are compressed or encrypted")
                case {"relative_path": str(shard), "offset": int(at), "length": int(length)}:
                    block = _Block(shards(shard), Span(at, at + length), dtype, extent)
                    whole = arrays.plain(name, dtype, shape, block.in_order, 0)
                    found.append(whole._replace(origin=origin, extent=extent, stored=block.stored))
    return found


class _Block:
    """Nothing is read until its values are."""

    def __init__(self, shard: Opened, span: Span, dtype: str = "", extent: Shape = ()) -> None:
        self._shard, self._span, self._dtype, self._extent = shard, span, dtype, extent
        self._read: tuple[bytes, int, int] | None = None

    def _first(self) -> tuple[bytes, int, int]:
        """Its first bytes, and where in them its pickle and its values begin."""
        if self._read:  # not `cached_property`, whose one lock would queue every block's read
            return self._read
        start, end, _ = self._span
        head = self._shard.fetch(start, min(start + _FIRST_BYTES, end))
        starts: dict[bytes, int] = {}
        for name, at in zips.leading(head):
            starts.setdefault(name.partition(b"/")[2], at)
        if b"data.pkl" not in starts or b"data/0" not in starts:
            raise Damage("has a block that is not what torch.save writes")
        self._read = head, starts[b"data.pkl"], starts[b"data/0"]
        return self._read

    def stored(self, start: int, end: int) -> bytes:
        """Bytes of its storage. A rough size may reach past that, and is cut at the block's end."""
        head, _, base = self._first()
        if self._dtype and self._span.start + base + end > self._span.end:
            raise Damage(_NOT_AS_LISTED)
        if not self._dtype and not FLOAT_STORAGE.search(head, 0, base):
            return bytes(end - start)  # a negative integer would look like NaN
        if base + end <= len(head):
            return head[base + start : base + end]
        base += self._span.start
        return self._shard.fetch(base + start, min(base + end, self._span.end))

    def _view(self) -> Array:
        from ckptctl.containers import pickles, torch_arrays

        head, pickled, base = self._first()
        match pickles.Walk(head, pickled).value:
            case pickles.Tensor(self._dtype, "0", _, self._extent) as tensor:
                room = self._span.end - self._span.start - base
                if array := torch_arrays.view(tensor, self.stored, 0, room):
                    return array
        raise Damage(_NOT_AS_LISTED)

    def in_order(self, start: int, end: int) -> bytes:
        """Bytes of its values in row-major order, however they are stored."""
        view = self._view()
        return view.raw(start // view.width, (end - start) // view.width)
