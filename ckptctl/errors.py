"""One exception per exit code. A message names the file, the cause and the next step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CkptctlError(Exception):
    """Base of every error that ckptctl raises on purpose."""

    exit_code = 2


class InputError(CkptctlError):
    """Bad usage or input: no such path, a refused policy, input past a limit."""

    exit_code = 2


class NothingSaved(CkptctlError):
    """The path exists and nothing has been saved there: a fresh start is right."""

    exit_code = 3


class NoUsableCheckpoint(CkptctlError):
    """Saves exist and none is usable, or they may be of a format that is not read.

    `skipped` holds each step tried, with its reason, and `unread` each such file's path and bytes.
    """

    exit_code = 4

    def __init__(
        self,
        message: str,
        skipped: tuple[tuple[int | None, str], ...] = (),
        unread: Iterable[tuple[str, int]] = (),
    ) -> None:
        super().__init__(message)
        self.skipped = skipped
        self.unread = tuple(unread)


class StorageError(CkptctlError):
    """Storage failed, the run is locked, or records cannot be parsed. Nothing was changed."""

    exit_code = 5


class Unfinished(CkptctlError):
    """Done in part: a change did not finish, or some runs were changed and others refused."""

    exit_code = 6


@contextmanager
def in_memory(path: str) -> Iterator[None]:
    """Round the reading of a whole file. Running out of memory says nothing against the file."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"There is not enough memory to read {path}. Run the command with more: "
            "see `ulimit -v`, or the job's memory limit."
        ) from None
