"""Whether files with TensorFlow's names are TensorFlow's: other programs use those names too."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckptctl.containers import signatures
from ckptctl.formats.tensorflow import lfs, names
from ckptctl.formats.tensorflow.table import MAGIC
from ckptctl.storage import Archived, Listing, Missing, Storage

# A MetaGraphDef opens with its first or second field, in binary or as text.
_GRAPH_STARTS = (b"\x0a", b"\x12", b"meta_info_def", b"graph_def")
# A MessagePack map and its first key, as Flax saves. No text starts so.
_MESSAGE_PACK = re.compile(rb"(?:[\x81-\x8f]|\xde\0.)[\xa1-\xbf\xd9]", re.DOTALL)


def is_save(storage: Storage, listing: Listing, prefix: str, suffixes: Collection[str]) -> bool:
    """For a prefix that no state file vouches for. Only a shard's name is beyond doubt."""
    if any(map(names.shard, suffixes)):
        return True
    if "index" not in suffixes or not names.is_numbered(prefix):
        return False
    try:
        index = listing.files[f"{prefix}.index"]
        return storage.read(index.path, max(0, index.size - len(MAGIC))) == MAGIC
    except (Missing, Archived):
        return False


def is_graph(storage: Storage, path: str) -> bool:
    try:
        head = storage.read(path, 0, 64)
    except Archived:
        return True  # which keeps its save
    return not head or head.startswith(_GRAPH_STARTS) or lfs.is_pointer(head)


def is_series(storage: Storage, listing: Listing) -> bool:
    if names.STATE in listing.files:
        if any(name.endswith(".index") for name in listing.files):
            return True
        # Some jobs give the state file's name to a save of their own.
        head = storage.read(f"{listing.path}/{names.STATE}", 0, signatures.HEAD_BYTES)
        a_save = signatures.may_hold_tensors(head) or _MESSAGE_PACK.match(head)
        if lfs.is_pointer(head) or not a_save:
            return True
    elif names.STATE in listing.links and names.STATE not in listing.dirs:
        return True
    return any(is_save(storage, listing, *found) for found in names.bundles(listing.files).items())
