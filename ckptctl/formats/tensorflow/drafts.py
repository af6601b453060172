"""The working form of a series while its saves are matched with those of the others."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptctl.formats.tensorflow.entries import Place
from ckptctl.formats.tensorflow.state import Parsed
from ckptctl.model import Save


@dataclass(slots=True, eq=False)
class Item:
    save: Save
    stem: str
    step: int | None
    time: float | None  # on its own writer's clock
    ordered: bool  # a list gives its place
    phase: str = ""
    at: float | None = None  # on the run's clock
    barred: str | None = None
    beyond: bool = False  # unlisted, and above the pointer
    cut_after: str | None = None  # cut off by the repair that pointed at this path


@dataclass(frozen=True)
class StateFile:
    """One directory's state file as it was read."""

    path: str
    data: bytes | None  # None: absent, or refused unread
    parsed: Parsed | None  # None: absent
    places: tuple[Place, ...] = ()  # of each listed path, then of the pointer if there is one
    over_limit: bool = False

    @property
    def usable(self) -> bool:
        """Whether it names any save."""
        return bool(self.places)


@dataclass(eq=False)
class SeriesDraft:
    directory: str
    rank: int | None
    ledger: StateFile
    items: list[Item] = field(default_factory=list)  # the ordered ones first, in their order
    pointer: Item | None = None
    has_list: bool = False
    origin: float | None = None  # `last_preserved_timestamp`
    offset: float = 0.0
    other_pointers: tuple[str, ...] = ()
