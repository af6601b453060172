"""The temporary directory of a save that was never renamed into place."""

from __future__ import annotations

import re

from ckptctl.formats.orbax import names
from ckptctl.model import Leftover
from ckptctl.storage import Tree

# Whatever is in the temporary directory of an item, and what Orbax puts beside those.
_OURS = re.compile(
    rf"[^/]+{names.TEMPORARY.pattern}/.*|(?:.*/)?(?:{'|'.join(map(re.escape, names.AT_TOP))}"
    rf"|{names.OCDBT.pattern}|{names.TREE_JSON.pattern}|{names.IN_ARRAY.pattern}"
    r"|checkpoint|metadata|metrics|data\.json|process_[0-9]+-of-[0-9]+\.json)(?:\.__lock)?",
    re.DOTALL,
)


def of(tree: Tree, path: str) -> Leftover:
    """Someone may have gone in to rescue a save, so only what Orbax writes is taken."""
    tree.preload(path)
    listings = list(tree.walk(path, pass_closed=True))
    files = [
        listing.files[name]
        for listing in listings
        for name in sorted(listing.files)
        if name not in listing.links and _OURS.fullmatch(f"{listing.path}/{name}"[len(path) + 1 :])
    ]
    directories = tuple(listing.path for listing in reversed(listings))
    return Leftover(path, tuple(files), directories, shows_life=True)
