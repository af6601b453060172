"""Audit, resume, prune and trace the checkpoints of training jobs.

The names here are the public interface; everything else is private. They load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptctl import lineage as lineage
    from ckptctl.api.archive import archive as archive
    from ckptctl.api.archive import restore as restore
    from ckptctl.api.audit import audit as audit
    from ckptctl.api.audit import index as index
    from ckptctl.api.audit import verify as verify
    from ckptctl.api.drift import drift as drift
    from ckptctl.api.du import du as du
    from ckptctl.api.latest import latest as latest
    from ckptctl.api.listing import ls as ls
    from ckptctl.api.log import log as log
    from ckptctl.api.pins import pin as pin
    from ckptctl.api.pins import unpin as unpin
    from ckptctl.api.prune import prune as prune
    from ckptctl.api.repair import empty_trash as empty_trash
    from ckptctl.api.repair import repair as repair
    from ckptctl.api.repair import undo as undo
    from ckptctl.api.report import report as report
    from ckptctl.api.strip import strip as strip
    from ckptctl.errors import CkptctlError as CkptctlError
    from ckptctl.errors import InputError as InputError
    from ckptctl.errors import NothingSaved as NothingSaved
    from ckptctl.errors import NoUsableCheckpoint as NoUsableCheckpoint
    from ckptctl.errors import StorageError as StorageError
    from ckptctl.errors import Unfinished as Unfinished
    from ckptctl.retention.policy import Policy as Policy

__version__ = "0.1.0"

_HOMES = {
    "api.archive": ("archive", "restore"),
    "api.audit": ("audit", "index", "verify"),
    "api.du": ("du",),
    "api.latest": ("latest",),
    "api.drift": ("drift",),
    "api.listing": ("ls",),
    "api.log": ("log",),
    "api.pins": ("pin", "unpin"),
    "api.prune": ("prune",),
    "api.repair": ("empty_trash", "repair", "undo"),
    "api.report": ("report",),
    "api.strip": ("strip",),
    "errors": (
        "CkptctlError",
        "InputError",
        "NothingSaved",
        "NoUsableCheckpoint",
        "StorageError",
        "Unfinished",
    ),
    "retention.policy": ("Policy",),
}
__all__ = ["lineage"]
__all__ += [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> object:
    if name == "lineage":
        return import_module("ckptctl.lineage")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ckptctl.{home}"), name)
    raise AttributeError(f"module 'ckptctl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
