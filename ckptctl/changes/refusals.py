"""What to say of the runs of a folder that a change left out, or left half done."""

from __future__ import annotations

import glob
from collections.abc import Sequence

from ckptctl import text
from ckptctl.session import Failure


def lines(failures: Sequence[Failure], policy: bool = True) -> list[str]:
    said = [
        f"Refused {one.path}: {one.message}" if one.refused else one.message for one in failures
    ]
    if refused := [one.path for one in failures if one.refused]:
        which = "one of them" if refused[1:] else "it"
        also = ", or add that to exclude in the policy" if policy else ""
        said.append(
            f"{text.count(len(refused), 'run')} refused, with nothing changed there. To leave "
            f"{which} out, pass --exclude {text.quote(glob.escape(refused[0]))}{also}."
        )
    return said
