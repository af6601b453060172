"""PyTorch distributed checkpoints: `step-N/` with `.metadata` and `__R_K.distcp` shards."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.format import StepFormat, numbered
from ckptctl.storage import Listing

if TYPE_CHECKING:
    from ckptctl.formats.stepdirs.layout import Layout

# PyTorch leaves the name to the job. Bare numbers are left out: they are as often seeds.
_WORDS = ("step", "global_step", "checkpoint", "ckpt", "iter", "epoch")


class Dcp(StepFormat):
    name = "dcp"

    def steps(self, listing: Listing, options: Options) -> list[tuple[int, str]]:
        if options.step_pattern:
            return _matching(listing, options.step_pattern)
        spellings = {name.rstrip("0123456789") for name in listing.dirs if name.startswith(_WORDS)}
        if not spellings:
            return []
        # Numbers after different words do not compare, so a run has one spelling.
        for prefix in (word + mark for word in _WORDS for mark in ("-", "_", "=", "")):
            if prefix in spellings and (steps := numbered(listing, prefix)):
                return steps
        return []

    def might_be_save(self, listing: Listing) -> bool:
        return any(name in listing.files for name in (".metadata", "__0.metadata", "__0_0.distcp"))

    def layout(self) -> Layout:
        from ckptctl.formats.dcp.layout import DcpLayout

        return DcpLayout()


def _matching(listing: Listing, pattern: re.Pattern[str]) -> list[tuple[int, str]]:
    group = "step" if "step" in pattern.groupindex else min(pattern.groups, 1)
    steps = []
    for name in listing.dirs:
        match = pattern.search(name)
        digits = (match[group] or "") if match else ""
        if digits.isdecimal() and len(digits) < 19:
            steps.append((int(digits), name))
    return sorted(steps)
