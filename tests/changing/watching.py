"""Watch, in order, what a command does to local storage, and step in where a test chooses."""

import json
from contextlib import contextmanager
from unittest import mock

import ckptctl
from ckptctl.errors import StorageError
from ckptctl.records.lock import Lock
from ckptctl.storage.local import LocalStorage


def prune(run, last=1, **options):
    options = {"apply": True, "stopped": True, **options}
    return ckptctl.prune(run, ckptctl.Policy(keep_last=last), **options)


def repair(run, to=None, **options):
    return ckptctl.repair(run, to=to, **{"apply": True, "stopped": True, **options})


def undo(run, **options):
    return ckptctl.undo(run, **{"apply": True, "stopped": True, **options})


def records(run):
    return [json.loads(path.read_text()) for path in sorted(run.glob(".ckptctl/changes/*"))]


def stages(run):
    return [(record["kind"], record["stage"]) for record in records(run)]


def in_trash(run):
    return sorted(path.name for path in run.glob(".ckptctl/trash/**/*") if path.is_file())


@contextmanager
def watching(before=lambda action, what: None):
    """Yields a growing list of (action, stage or file name). `before` sees each, and may raise."""
    seen = []
    real = {name: getattr(LocalStorage, name) for name in ("write", "delete", "move", "replace")}
    confirm = Lock.confirm

    def note(action, what):
        before(action, what)
        seen.append((action, what.rpartition("/")[2]))

    def write(self, root, path, data):
        if "/.ckptctl/changes/" in path:
            note("record", json.loads(data)["stage"])
        real["write"](self, root, path, data)

    def delete(self, root, files):
        failed = {}
        for file in files:
            try:
                if "/.ckptctl/lock." not in file.path and "/.ckptctl/changes/" not in file.path:
                    note("delete", file.path)
                failed |= real["delete"](self, root, [file])
            except StorageError as error:
                failed[file.path] = str(error)
        return failed

    def move(self, root, source, target):
        note("move", source)
        real["move"](self, root, source, target)

    def replace(self, root, path, old, new):
        note("replace", path)
        real["replace"](self, root, path, old, new)

    def confirming(self):
        note("confirm", "")
        confirm(self)

    with (
        mock.patch.multiple(LocalStorage, write=write, delete=delete, move=move, replace=replace),
        mock.patch.object(Lock, "confirm", confirming),
    ):
        yield seen


def refusing(refused, ending="", error=StorageError):
    """Watch, and fail this action on each name that ends so."""

    def before(action, what):
        if action == refused and what.endswith(ending):
            raise error("Injected failure.")

    return watching(before)
