"""What `--exclude` leaves out of a search."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase


class Exclusion:
    """A pattern with no slash matches a name. Any other matches a path: a full one, or one that
    is relative to the PATH searched or to the working directory."""

    def __init__(self, patterns: Sequence[str], top: str) -> None:
        self.top = top.rstrip("/")
        self._names, self._relative, self._full = list[str](), list[str](), list[str]()
        for given in patterns:
            pattern = given.rstrip("/")
            # Whoever leaves out `old/*` means the run in `old` too.
            for form in {pattern, re.sub(r"(/\*+)+\Z", "", pattern)}:
                if form.startswith("/") or "://" in form:
                    self._full.append(form.removeprefix("file://"))
                elif "/" not in pattern:
                    self._names.append(form)
                else:
                    self._relative += {form, form.replace("/**/", "/")}
                    # From there, `*/scratch/*` could match a directory above PATH.
                    if not form.startswith("*"):
                        self._full.append(os.path.abspath(form))

    def __bool__(self) -> bool:
        return bool(self._names or self._relative or self._full)

    def matches(self, path: str) -> bool:
        """Whether a pattern names this very path."""
        if not self:
            return False
        below = path.removeprefix(f"{self.top}/")
        return (
            _any(path.rpartition("/")[2], self._names)
            or _any(path, self._full)
            or (below != path and any(_any(p, self._relative) for p in (below, f"./{below}")))
        )

    def covers(self, path: str) -> bool:
        """Whether a pattern names the path, or a directory between PATH and it."""
        while self and path.startswith(f"{self.top}/") and path != f"{self.top}/":
            if self.matches(path):
                return True
            path = path.rpartition("/")[0]
        return False


def _any(path: str, patterns: Sequence[str]) -> bool:
    return any(path == pattern or fnmatchcase(path, pattern) for pattern in patterns)
