"""The formats that installed packages add."""

from __future__ import annotations

from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, NamedTuple

from ckptctl.errors import InputError
from ckptctl.formats import known

if TYPE_CHECKING:
    from ckptctl.formats.described.description import Description

GROUP = "ckptctl.formats"


class Installed(NamedTuple):
    trainers: list[known.Trainer]
    layouts: list[Description]


@cache
def installed() -> Installed:
    """Each entry point names the text of a layout, or a row like those in `known`."""
    found, taken = Installed([], []), {known.ALL, *(trainer.name for trainer in known.TRAINERS)}
    for entry in entry_points(group=GROUP):
        package = entry.dist.name if entry.dist else entry.module
        source, fix = f"The format {entry.name} of {package}", "Upgrade or uninstall that package."
        try:
            value = entry.load()
        except Exception as error:  # anything at all: it is another's code
            raise InputError(f"{source} cannot be loaded: {error!r}. {fix}") from None
        if isinstance(value, str):
            from ckptctl.formats.described import description

            found.layouts.append(value := description.parse(value, source))
        elif isinstance(value, known.Trainer):
            found.trainers.append(value)
        else:
            raise InputError(f"{source} is neither the text of a layout nor a Trainer. {fix}")
        if value.name in taken:
            raise InputError(f"{source} has the name of another format, {value.name}. {fix}")
        taken.add(value.name)
    return found
