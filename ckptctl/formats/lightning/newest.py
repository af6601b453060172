"""For `latest` in a long run: read the pickles of the files that may decide, and of no others."""

from __future__ import annotations

from collections.abc import Mapping
from heapq import nlargest

from ckptctl.formats.lightning import jobs, names, records, saves
from ckptctl.formats.lightning.records import Reading
from ckptctl.formats.lightning.saves import Ckpt
from ckptctl.storage import Listing, Tree

FEW = 8  # files, of which all are read
_STEPS = 3


def only(tree: Tree, path: str, found: Mapping[str, Listing]) -> list[Ckpt] | None:
    """None unless the highest, the newest and the `last` files are whole saves of one job."""
    if len(found) <= FEW:
        return None
    files = {name: saves.file_of(name, listing) for name, listing in found.items()}
    known = {
        name: Reading(step=step, marked=True)
        for name in files
        if (step := names.step(name)) is not None and names.is_default(name)
    }
    rest = [name for name in files if name not in known]
    glances = tree.storage.each(lambda name: records.glance(tree.storage, files[name]), rest)
    known |= {name: seen for name, seen in zip(rest, glances, strict=True) if seen.marked}
    steps = {name: reading.step or 0 for name, reading in known.items()}
    newest = max(files, key=lambda name: files[name].mtime)
    # A second job may show only by another file of a step that the first has too.
    clashed = nlargest(1, (step for name, step in steps.items() if names.version(name)))
    telling = {*nlargest(_STEPS, {*steps.values()}), *clashed, steps.get(newest)}
    given = {
        name: reading
        for name, reading in known.items()
        if steps[name] not in telling and not names.is_last(name)
    }
    result = [*saves.from_files(tree, path, found, given)]
    read = [save for save in result if save.relative not in given]
    plain = all(
        save.record and save.own and not (save.problem or save.weights_only) for save in read
    )
    return result if plain and not jobs.split(read, None)[1:] else None
