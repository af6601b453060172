"""What every storage does. No method expands a pattern, and none caches a listing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from ckptctl.errors import StorageError
from ckptctl.model import File

T = TypeVar("T")
R = TypeVar("R")
Stamp = tuple[int, float, str]  # a file's size, time and version

CHANGED = "it has changed since the plan was made"  # as the cause of a delete's failure


class Missing(StorageError):
    """The store answered that there is no such file. Any other failure is a StorageError."""


class Conflict(StorageError):
    """A file is not as the caller last saw it, and was left alone."""


class DiskFull(StorageError):
    """No space or quota is left."""


class Denied(StorageError):
    """A server that let this user in refuses them one path."""


class Archived(StorageError):
    """The file is in an archive tier: it is there, and cannot be read or copied."""


def archived(path: str) -> Archived:
    return Archived(
        f"{path} is in an archive tier, so it cannot be read or moved. Bring it back to an online "
        "tier with the store's own tools, then run the command again."
    )


def unconfirmed(path: str) -> StorageError:
    return StorageError(
        f"{path} does not hold what was just written to it. Check that no job is writing there "
        "and that the store keeps what it is sent, then run the command again."
    )


def is_denied(error: StorageError) -> bool:
    """The path is closed to this user. The storage itself works."""
    return isinstance(error, Denied) or isinstance(error.__cause__, PermissionError)


class LazyFiles(Mapping[str, File]):
    """Files whose sizes are looked up on demand."""

    @abstractmethod
    def stamps(self, names: Sequence[str]) -> list[Stamp]: ...


@dataclass(frozen=True)
class Listing:
    """The names directly inside one directory."""

    path: str
    files: Mapping[str, File]  # a look-up may stat, and raise Missing; `in` never does
    dirs: Collection[str] = ()
    links: Mapping[str, str] = field(default_factory=dict)  # symbolic links and real targets
    archived: Collection[str] = ()  # the files that are in an archive tier
    maybe_archived: Collection[str] = ()  # and those of which only `is_archived` can tell

    def stamps(self, names: Sequence[str]) -> list[Stamp]:
        """Of many files at once, which is quicker than looking each up."""
        if isinstance(self.files, LazyFiles):
            return self.files.stamps(names)
        return [self.files[name][1:] for name in names]

    @property
    def dangling(self) -> list[str]:
        """The links that lead to no file and no directory."""
        return [name for name in self.links if name not in self.files and name not in self.dirs]


class Storage(ABC):
    """Paths are full ones, with no trailing slash: `/runs/a` or `s3://bucket/runs/a`.

    Methods that take `root` refuse to act outside it or through a symbolic link below it.
    Instances can be pickled, so that workers can read.
    """

    remote = False  # each operation is a request
    overlaps = False  # operations make one wait, and `each` does several at once
    lists_flat = False  # `list_flat` works
    swaps = False  # `replace` is a true compare-and-swap
    resolves_links = True  # `real` knows where a symbolic link leads
    undated: float | None = None  # the time that it gives a file for which the store tells none

    @abstractmethod
    def kind(self, path: str) -> Literal["file", "dir"] | None:
        """None only when nothing is there."""

    @abstractmethod
    def stat(self, path: str) -> File | None:
        """None when there is no regular file."""

    @abstractmethod
    def list(self, path: str, prefix: str = "") -> Listing:
        """List a directory, or the names in it that start with `prefix`. Empty if it is absent."""

    def list_tree(self, path: str) -> dict[str, Listing]:
        """Every directory at and under `path`, where one flat listing is the cheap way."""
        return {}

    def list_flat(self, path: str, most: int) -> dict[str, Listing]:
        """`list_tree` by one flat listing. Empty if that would have `most` files or more."""
        return {}

    @abstractmethod
    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """The bytes in [start, end): fewer only where the file ends."""

    def seems_readable(self, path: str) -> bool:
        """Of a file that has been looked up: nothing shows that a read of it would be refused."""
        return False

    def is_archived(self, path: str) -> bool:
        """Whether the file is in an archive tier, even if a copy is on loan for reading."""
        return False

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> Sequence[R]:
        """Map in order, several at once where that hides latency."""
        return [function(item) for item in items]

    def real(self, path: str) -> str:
        """The path with symbolic links resolved."""
        return path

    @abstractmethod
    def write(self, root: str, path: str, data: bytes) -> None:
        """Create or replace one of our own files atomically, with its directories.

        Like `replace`, it returns only once the content has been read back.
        """

    def export(self, path: str, data: bytes) -> None:
        """Write a file that the user asked for, outside any run: their umask applies."""
        self.write(path.rpartition("/")[0] or "/", path, data)

    def may_change(self, path: str) -> bool:
        """False if this user seems unable to rewrite this file, or cannot fill this directory."""
        return True

    def try_rewrite(self, root: str, path: str) -> str | None:
        """Why `replace` would be refused, found with a file that is made and removed again.

        Only a real file shows whose it will be: a mount may give them all one owner.
        """
        return None

    def must_move_whole(self, path: str) -> bool:
        """Whether a directory holds one that a move by files could not enter, or would open up.

        `move` takes such a directory.
        """
        return False

    def mark(self, root: str, path: str, data: bytes) -> None:
        """Create or freshen a file whose name is what matters: a full disk may lose `data`."""
        self.write(root, path, data)

    @abstractmethod
    def replace(self, root: str, path: str, before: bytes | None, after: bytes | None) -> None:
        """Swap a file's content atomically, keeping mode and owner. None is no file.

        Raises Conflict unless it holds `before`.
        """

    @abstractmethod
    def changed(self, root: str, files: Sequence[File]) -> set[str]:
        """The paths among `files` that now hold something else. A missing one has not changed."""

    @abstractmethod
    def delete(self, root: str, files: Sequence[File]) -> dict[str, str]:
        """Delete exactly these files, and return the cause for each one that stays.

        One that is already gone is done.
        """

    @abstractmethod
    def move(self, root: str, source: str, target: str) -> None:
        """Move one file or symbolic link. Safe to repeat after a kill.

        Raises Conflict rather than overwrite other content, and Missing if neither exists.
        Where a move is a copy, that is checked before the original goes.
        """

    def copy(self, root: str, file: File, target: str) -> File:
        """Copy a file to a new name, and check the copy. Raises Conflict if the name is taken."""
        raise StorageError(f"{file.path} cannot be copied on this storage.")

    @abstractmethod
    def remove_directory(self, root: str, path: str) -> None:
        """Remove a directory, or its marker object, if it is empty. Otherwise do nothing."""

    def make_directory(self, root: str, path: str) -> None:  # noqa: B027
        """Create a directory and its parents, where the store has directories."""

    def directory_time(self, path: str) -> float | None:
        """When a name in a directory last came or went. None where the store does not say."""
        return None

    def free_bytes(self, path: str) -> int | None:
        """None where the store has no such figure."""
        return None

    def keeps_versions(self, path: str) -> bool:
        """Whether a deleted file is known to go on taking space."""
        return False


def parts_below(root: str, path: str) -> list[str]:
    """The names that lead from `root` down to `path`."""
    base = root.rstrip("/") + "/"
    parts = path[len(base) :].split("/")
    if not path.startswith(base) or "" in parts or "." in parts or ".." in parts:
        raise StorageError(f"{path} is not inside the run {root}, so it was left alone.")
    return parts
