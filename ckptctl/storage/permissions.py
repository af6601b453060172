"""Who may use what we create on a disk: those who may use the run, whatever the umask."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from ckptctl.storage.base import parts_below

_NOBODY = 65534


def _is_real(number: int, kind: str) -> bool:
    """A container shows ids that it does not map as nobody's, which it may map to a stranger."""
    if number == _NOBODY:
        with suppress(OSError), open(f"/proc/self/{kind}_map") as mapped:
            return mapped.read().split() == ["0", "0", "4294967295"]
    return True


def _copy(fd: int, like: os.stat_result, mode: int) -> None:
    """As much as is allowed: a colleague may give the group and not the owner."""
    now = os.fstat(fd)
    if now.st_gid != like.st_gid and _is_real(like.st_gid, "gid"):
        with suppress(OSError):
            os.chown(fd, -1, like.st_gid)
    if stat.S_IMODE(now.st_mode) != mode:  # a needless chmod can clear an inherited setgid bit
        with suppress(OSError):
            os.chmod(fd, mode)
    if now.st_uid != like.st_uid and _is_real(like.st_uid, "uid"):
        with suppress(OSError):
            os.chown(fd, like.st_uid, -1)


def make_directory(parent: int, name: str, like: os.stat_result | None = None) -> None:
    """With the rights of the directory that it stands for, or else of its parent."""
    like = like or os.fstat(parent)
    with suppress(FileExistsError):
        os.mkdir(name, like.st_mode & 0o777 | stat.S_IRWXU, dir_fd=parent)
        with suppress(OSError):
            if os.stat(name, dir_fd=parent).st_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(name, stat.S_IRWXU, dir_fd=parent)  # a umask can shut out even us
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            _copy(fd, like, stat.S_IMODE(like.st_mode) | stat.S_IRWXU)
        finally:
            os.close(fd)


def counterparts(root: str, source: str, target: str) -> dict[int, os.stat_result]:
    """By depth in `target`, the directories of `source` that it repeats, as the trash does."""
    old, new = parts_below(root, source), parts_below(root, target)
    found = {}
    for up in range(2, min(len(old), len(new)) + 1):
        if old[-up] != new[-up]:
            break
        found[len(new) - up] = os.lstat("/".join([root, *old[: 1 - up]]))
    return found


def share(file: int, directory: int) -> None:
    """A new file takes after its directory. In a sticky one, each user's files are their own."""
    like = os.fstat(directory)
    _copy(file, like, like.st_mode & (0o644 if like.st_mode & stat.S_ISVTX else 0o666) | 0o600)


def imitate(file: int, original: os.stat_result) -> None:
    """A copy is open to no one who could not read its original."""
    _copy(file, original, stat.S_IMODE(original.st_mode))


def may_read(info: os.stat_result) -> bool:
    """By the mode alone. Root is as nobody on most network disks, so it gets no exception."""
    if info.st_uid == os.geteuid():
        return bool(info.st_mode & stat.S_IRUSR)
    in_group = info.st_gid == os.getegid() or info.st_gid in os.getgroups()
    return bool(info.st_mode & (stat.S_IRGRP if in_group else stat.S_IROTH))


def may_change(path: str) -> bool:
    try:
        info, parent = os.stat(path), os.stat(os.path.dirname(path))
    except OSError as error:  # any other fault is for the change itself to report
        return not isinstance(error, PermissionError)
    if stat.S_ISDIR(info.st_mode):
        return os.access(path, os.R_OK | os.W_OK | os.X_OK, effective_ids=True)
    # A rewritten file is a new one, and only root can give it away.
    user = os.geteuid()
    is_root = user == 0 and _is_real(info.st_uid, "uid")
    return may_change(os.path.dirname(path)) and (is_root or user in _heirs(info, parent))


def has_other_rights_inside(path: str) -> bool:
    rights = set()
    for parent, names, _ in os.walk(path):
        for directory in (parent, *(f"{parent}/{name}" for name in names)):
            with suppress(OSError):  # then its parent is closed, and differs
                if stat.S_ISDIR((info := os.lstat(directory)).st_mode):
                    rights.add((info.st_uid, info.st_gid, info.st_mode))
    return len(rights) > 1


def _heirs(old: os.stat_result, directory: os.stat_result) -> tuple[int, int]:
    """The run's owner may take back a colleague's file, if the group can still write it then."""
    return old.st_uid, directory.st_uid if old.st_mode & stat.S_IWGRP else old.st_uid


def keep(file: int, old: os.stat_result, directory: int) -> None:
    """Give a file the rights of the one that it replaces, or raise if someone would lose theirs."""
    _copy(file, old, stat.S_IMODE(old.st_mode))
    new = os.fstat(file)
    if new.st_uid not in _heirs(old, os.fstat(directory)):
        raise OSError(errno.EPERM, "only its owner or root can keep its owner")
    if new.st_gid != old.st_gid and old.st_mode & 0o044 == 0o040:
        way_round = "join the group, or set the directory's setgid bit with chmod g+s"
        raise OSError(errno.EPERM, f"its group {old.st_gid} cannot be kept from here ({way_round})")


def try_keep(directory: int, name: str, probe: str) -> str | None:
    """Why a new file cannot take the place of `name`."""
    try:
        old = os.stat(name, dir_fd=directory)
        file = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=directory)
        try:
            keep(file, old, directory)
        finally:
            os.close(file)
            os.unlink(probe, dir_fd=directory)
    except FileNotFoundError:  # there are no rights to keep
        if not os.access(".", os.W_OK, dir_fd=directory, effective_ids=True):
            return "its directory is closed to this user"
    except PermissionError as error:
        return error.strerror
    return None
