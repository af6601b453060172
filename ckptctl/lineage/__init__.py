"""Where a run came from: the evidence, the graph, manifests and trial tables.

The names here are public, and load on first use. The modules are private.
"""

# ruff: noqa: F405

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptctl.api.lineage import *  # noqa: F403

__all__ = [
    "Lineage",
    "attach",
    "forget_trials",
    "identify",
    "import_trials",
    "link",
    "of_survey",
    "scan",
    "show",
    "trials",
    "unlink",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'ckptctl.lineage' has no attribute {name!r}")
        return getattr(import_module("ckptctl.api.lineage"), name)

    def __dir__() -> list[str]:
        return __all__
