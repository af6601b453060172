"""Which formats a deletion may touch. An upgrade that reads more must not delete more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

from ckptctl import text
from ckptctl.formats import known
from ckptctl.formats.base import Options, RunLocation
from ckptctl.scan import choice
from ckptctl.scan.discover import Finder


class Consent:
    """`--formats` decides if it is given. Otherwise naming a run does, and then the policy."""

    def __init__(
        self,
        runs: Sequence[tuple[Finder, RunLocation]],
        options: Options,
        by_policy: Collection[str] | None = None,
    ) -> None:
        self._given = by_policy if options.formats is None else options.formats
        self._default = {*known.FIRST_READ, *(layout.name for layout in options.layouts)}
        self._left: dict[RunLocation, None] = {}
        self.named: dict[Finder, choice.Runs] = {}  # none where the PATH is a folder
        for finder, group in groupby(runs, lambda run: run[0]):
            inside = [site for _, site in group if site not in finder.at_top]
            self.named[finder] = choice.named(finder.at_top, inside, options)
        named = (site for sites in self.named.values() for site in sites)
        self._agreed = {(s.path, s.format) for s in named if options.formats is None}

    def opted_in(self, site: RunLocation) -> frozenset[str] | None:
        """The values of `Save.opt_in` that may go from this run. None: all of them."""
        if (site.path, site.format) in self._agreed or known.ALL in (self._given or ()):
            return None
        return frozenset(self._given or ())

    def allows(self, site: RunLocation) -> bool:
        """Remembers each refusal, for `note`."""
        formats = self._default if self._given is None else self._given
        if self.opted_in(site) is None or site.format in formats:
            return True
        self._left[site] = None
        return False

    def note(self) -> str | None:
        if not self._left:
            return None
        counts = Counter(site.format for site in self._left)
        runs = text.some([text.count(n, f"{name} run") for name, n in counts.most_common()], 10)
        paths = text.some([site.path for site in self._left], 3)
        return f"Left alone: {runs} ({paths}). To include every format, add --formats all."
