"""SFTP. fsspec's `info` follows a symbolic link without saying so, so links are asked for here."""

from __future__ import annotations

import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptctl.errors import StorageError
from ckptctl.storage.base import Denied, Listing
from ckptctl.storage.generic import GenericStorage
from ckptctl.storage.generic_reading import Info
from ckptctl.storage.tree import Tree

_MOST_LINKS = 40  # on one path, as in Linux


class SFTPStorage(GenericStorage):
    way_round = "Run ckptctl on the server itself."

    def __init__(self, filesystem: Any, url: str, options: Mapping[str, object]) -> None:
        super().__init__(filesystem, url, options)
        self.resolves_links = True

    def _error(self, action: str, path: str, error: Exception) -> StorageError:
        found = super()._error(action, path, error)
        denied = isinstance(error, PermissionError) and action != "open"
        return Denied(str(found)) if denied else found

    def list_tree(self, path: str) -> dict[str, Listing]:
        return {listing.path: listing for listing in Tree(self).walk(path, pass_closed=True)}

    def must_move_whole(self, path: str) -> bool:
        rights = set()
        try:
            for listing in Tree(self).walk(path):
                with self._doing("read", listing.path):
                    if info := self._info(listing.path):
                        rights.add((info["uid"], info["gid"], info["mode"]))
        except Denied:
            return True
        return len(rights) > 1

    def remove_directory(self, root: str, path: str) -> None:
        try:
            super().remove_directory(root, path)
        except StorageError:
            # In the trash, another user's stays. A server may show it as empty and give no cause.
            # In the run, a trainer would take one that stays for a save.
            if not path.startswith(f"{root}/.ckptctl/") or self.kind(root) != "dir":
                raise

    def _mode(self, key: str) -> int:
        """Of the link itself, if it is one. 0 when nothing is there."""
        try:
            return int(self.open().ftp.lstat(key).st_mode)
        except FileNotFoundError:
            return 0

    def _shows_link(self, key: str) -> bool:
        with suppress(PermissionError):  # a closed place is taken as written, as by `realpath`
            return stat.S_ISLNK(self._mode(key))
        return False

    def _info(self, path: str) -> Info | None:
        mode = self._mode(self._key(path))
        link = stat.S_ISLNK(mode)
        if not mode or (link and stat.S_ISLNK(self._mode(self._key(self.real(path))))):  # a loop
            return None
        info = super()._info(path)
        return info and {**info, "islink": link, "mode": mode}

    def _exists(self, path: str) -> bool:
        return bool(self._mode(self._key(path)))

    def real(self, path: str) -> str:
        protocol, _, rest = path.partition("://")
        if not self._url.startswith(host := f"{protocol}://{rest.partition('/')[0]}"):
            return path
        # A name at a time: some servers' own REALPATH only tidies the text.
        done, waiting, links = "", path[len(host) :].split("/"), 0
        with self._doing("read", path):
            while waiting:
                name = waiting.pop(0)
                if name in ("", ".", ".."):
                    done = done.rpartition("/")[0] if name == ".." else done
                elif links < _MOST_LINKS and self._shows_link(f"{done}/{name}"):
                    target = self.open().ftp.readlink(f"{done}/{name}")
                    done, links = "" if target.startswith("/") else done, links + 1
                    waiting[:0] = target.split("/")
                else:
                    done = f"{done}/{name}"
        return host + done

    def _inherit(self, old: Info, key: str) -> None:
        if old:
            ftp = self.open().ftp
            new = ftp.stat(key)
            if (new.st_uid, new.st_gid) != (old["uid"], old["gid"]):
                ftp.chown(key, old["uid"], old["gid"])
            ftp.chmod(key, stat.S_IMODE(old["mode"]))
