"""The one kind of directory in which nothing of ours may appear, even for a moment.

With automatic naming, Accelerate takes every entry beside its saves for one, and its loader and
its rotation fail on a name with no digits. Its run is the directory above, so this only stops a
command that has no such directory to go to: for a link's target, a copy, or another run there.
An empty `checkpoints` shows no trainer yet, and any job may be linked there at its launch.
"""

from __future__ import annotations

import math
import re

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.records import files
from ckptctl.storage import Storage, is_denied

_FOLDER, _PREFIX, _SIGN = "checkpoints", "checkpoint_", "random_states_"
_EARLY = re.compile(rf"{_PREFIX}[1-9]?[0-9]")  # a first save, as automatic naming spells it
_PROBED = 5  # saves from each end
_STRIDE = 50  # numbers that are all this far apart are a job's own steps, and no count of saves


def require(storage: Storage, root: str, is_run: bool = True) -> None:
    """Call before the first write in `root`. If it is no run yet, its saves' names must tell."""
    real = storage.real(root)
    has_saves = _has_automatic_saves(storage, root)
    if not (has_saves or _FOLDER in (text.name(root), text.name(real))):
        return
    listing = storage.list(root)
    names = {*listing.files, *listing.dirs, *listing.links} - {files.DIRECTORY}
    begun = not is_run and names and names <= {*filter(_EARLY.fullmatch, listing.dirs)}
    if not (has_saves or begun):
        return
    # Then it is no automatic folder, or one that fails already. A hidden name may be litter.
    if any(re.fullmatch(r"[^.0-9][^0-9]*", name) for name in names) and not _is_link(root, real):
        return
    if storage.list(files.path(root)).dirs:  # records from before, which must stay in reach
        return
    project = real.removesuffix(f"/{_FOLDER}")
    if project != real and project and not project.endswith("/"):
        way_out = f"Name its project instead: {text.quote(project)}."
    else:
        way_out = f"Use {real}/{_FOLDER} for the saves, and point any link there."
    if project == real or not has_saves:
        way_out += (
            " If no job with automatic naming saves here, put a file such as README in "
            f"{real}, and name that directory."
        )
    raise StorageError(
        f"ckptctl writes nothing in {root}: Accelerate's automatic naming would fail on its lock "
        f"and records there. {way_out}"
    )


def warning(root: str) -> str | None:
    """For a record in a directory that holds no run yet."""
    if text.name(root) != _FOLDER:
        return None
    return (
        f"Accelerate's automatic naming would fail on {files.DIRECTORY}/ in {root}. For such a "
        "job, move that up into the project, and name the project from now on."
    )


def _is_link(root: str, real: str) -> bool:
    """A project's link to its saves, where a repair would swap one odd name for ours."""
    return text.name(root) == _FOLDER != text.name(real)


def _has_automatic_saves(storage: Storage, root: str) -> bool:
    names = (name for name in storage.list(root, _PREFIX).dirs if name[len(_PREFIX) :].isdecimal())
    saves = sorted(names, key=lambda name: (len(name), name), reverse=True)
    # Every number divides 0, which is the first save after each resume.
    numbers = [number for name in saves if (number := int(name[len(_PREFIX) :]))]
    if numbers[1:] and math.gcd(*numbers) >= _STRIDE:
        return False
    for name in dict.fromkeys(saves[:_PROBED] + saves[-_PROBED:]):
        try:
            if storage.list(f"{root}/{name}", _SIGN).files:
                return True
        except StorageError as error:
            if not is_denied(error):
                raise
    return False
