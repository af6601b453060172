"""HDFS over WebHDFS, where fsspec's `mv` cannot replace a file and its `rmdir` does nothing."""

from __future__ import annotations

from ckptctl.model import File
from ckptctl.storage.generic import GenericStorage
from ckptctl.storage.generic_reading import Info


class WebHDFSStorage(GenericStorage):
    way_round = "Give the NameNode's own webhdfs:// address rather than a gateway's."

    def _file(self, path: str, info: Info) -> File:
        # fsspec's `modified` is a request for each file, and answers in local time.
        return super()._file(path, {**info, "mtime": info["modificationTime"] / 1000})

    def _mv(self, old: str, new: str) -> None:
        # `mv` passes no option on. A move has looked before that its target is free.
        self.open()._call("RENAME", "put", old, destination=new, renameoptions="OVERWRITE")

    def _rmdir(self, key: str) -> None:
        self.open().rm_file(key)  # not recursive, so the server refuses one that has filled

    def _inherit(self, old: Info, key: str) -> None:
        if "permission" in old:
            fs = self.open()
            new = fs.info(key)
            if (new["owner"], new["group"]) != (old["owner"], old["group"]):
                fs.chown(key, old["owner"], old["group"])
            fs.chmod(key, old["permission"])
