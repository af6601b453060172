"""The one kind of directory in which nothing of ours may appear, even for a moment.

With automatic naming, Accelerate takes every entry beside its saves for one, and its loader and
its rotation fail on a name with no digits. Its run is the directory above, so this only stops a
command that has no such directory to go to: for a link's target, a copy, or another run there.
"""

from __future__ import annotations

import math
import re

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.records import files, journal
from ckptctl.storage import Storage, is_denied

_FOLDER, _PREFIX, _SIGN = "checkpoints", "checkpoint_", "random_states_"
_PROBED = 5  # saves from each end
_STRIDE = 50  # numbers that are all this far apart are a job's own steps, and no count of saves


def require(storage: Storage, root: str) -> None:
    """Call before the first write in `root`."""
    if not (_has_automatic_saves(storage, root) or _had_them(storage, root)):
        return
    listing = storage.list(root)
    # Then it is no automatic folder, or one that fails already. A hidden name may be litter.
    if any(re.fullmatch(r"[^.0-9][^0-9]*", name) for name in (*listing.files, *listing.dirs)):
        return
    if storage.list(files.path(root)).dirs:  # records from before, which must stay in reach
        return
    real = storage.real(root)
    project = real.removesuffix(f"/{_FOLDER}")
    if project != real and project and not project.endswith("/"):
        way_out = f"Name its project instead: {text.quote(project)}."
    else:
        way_out = (
            f"Move the saves into {real}/{_FOLDER}, and point any link there. If no job with "
            "automatic naming uses this directory, put a file such as README in it instead."
        )
    raise StorageError(
        f"ckptctl writes nothing in {root}: Accelerate's automatic naming would fail on its lock "
        f"and records there. {way_out}"
    )


def _has_automatic_saves(storage: Storage, root: str) -> bool:
    names = (name for name in storage.list(root, _PREFIX).dirs if name[len(_PREFIX) :].isdecimal())
    saves = sorted(names, key=lambda name: (len(name), name), reverse=True)
    if saves[1:] and math.gcd(*(int(name[len(_PREFIX) :]) for name in saves)) >= _STRIDE:
        return False
    for name in dict.fromkeys(saves[:_PROBED] + saves[-_PROBED:]):
        try:
            if storage.list(f"{root}/{name}", _SIGN).files:
                return True
        except StorageError as error:
            if not is_denied(error):
                raise
    return False


def _had_them(storage: Storage, root: str) -> bool:
    """A fresh start leaves the folder empty, and the job is about to save there again."""
    project, _, name = storage.real(root).rpartition("/")
    if name != _FOLDER or not project or project.endswith("/"):
        return False
    try:
        changes = journal.read(storage, project)
    except StorageError:  # the run above reports it
        return False
    return any(e.path.startswith(f"{_FOLDER}/{_PREFIX}") for c in changes for e in c.saves)
