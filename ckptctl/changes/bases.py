"""The saves that adapters need. Every adapter under the user's paths counts, selected or not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ckptctl import text
from ckptctl.errors import StorageError
from ckptctl.lineage import indexed_records, secrets, spelling
from ckptctl.lineage.bases import Base
from ckptctl.lineage.recorded import Recorded
from ckptctl.model import Run
from ckptctl.records import DIRECTORY, journal
from ckptctl.retention.facts import Need, Trashed
from ckptctl.scan import adapters, models
from ckptctl.scan.adapters import Adapter
from ckptctl.scan.discover import Finder, Found
from ckptctl.session import Session
from ckptctl.storage import Storage, Tree

_NO_ADAPTERS = ("tensorflow", "orbax")  # whose saves are many files, or deep trees
_NAMED = 3  # a base may have thousands of adapters


class _Want(NamedTuple):
    adapters: list[Adapter]
    sure: bool
    firm: bool  # no option lifts it


class Bases:
    """Show it each run, then each finder once its walk is over. Then ask for `needs`."""

    def __init__(self, session: Session, recorded: Recorded) -> None:
        self._session, self._recorded = session, recorded
        self._by_run: dict[str, list[Adapter]] = {}

    def add_run(self, found: Found) -> None:
        site, tree = found
        paths: list[str] = []
        if site.format not in _NO_ADAPTERS:
            with suppress(StorageError):  # its own turn reports that
                top = tree.list(site.path)
                inside = (name for name in site.members if name.partition("/")[0] in top.dirs)
                paths += adapters.below(tree, (f"{site.path}/{name}" for name in inside))
                paths += [site.path] if models.has_adapter(top) else []
        own = adapters.read(tree.storage, dict.fromkeys(paths, site.top))
        self._recorded.show({site.path: site.members}, own)
        if own:
            self._by_run[site.top] = own

    def remember(self, run: Run) -> None:
        """Before a change, which may take the run's last adapter to an archive."""
        if own := self._by_run.get(run.path):
            self._session.try_index(indexed_records.set_adapters, run.path, run.format, own)

    def add_rest(self, finder: Finder) -> None:
        rest, storage = finder.passed_over, finder.storage
        trash = (f"{path}/{DIRECTORY}/{journal.TRASH}" for path in finder.with_records)
        paths = [*rest.adapters, *adapters.below(Tree(storage), [*rest.left_out, *trash])]
        holders = {path: _holder(path) for path in paths}
        places = dict.fromkeys(model.path for model in rest.models)
        self._recorded.show(places, adapters.read(storage, holders))
        self._recorded.searched.add(storage.real(finder.path))

    @cached_property
    def _unknown(self) -> list[Adapter]:
        found = [adapter for adapter in self._recorded.adapters if adapter.fault]
        for adapter in found[:_NAMED]:
            self._session.observer.warn(
                f"{adapter.fault}, so that adapter's base is not known, and every save that could "
                "be it stays. Mend or remove the file, or pass --include-doubtful."
            )
        return found

    @cached_property
    def _wanted(self) -> dict[str, dict[str, list[_Want]]]:
        """By each directory above the base, and then by the base."""
        alike: dict[Base, list[Adapter]] = {}
        for adapter in (adapter for adapter in self._recorded.adapters if adapter.base):
            alike.setdefault(self._recorded.base(adapter), []).append(adapter)
        wants: dict[str, list[_Want]] = {}
        for base, own in alike.items():
            for path in filter(None, (base.sure, *base.likely, *base.possible)):
                sure = path == base.sure
                want = _Want(own, sure, sure or path in base.likely)
                linked = self._recorded.places.linked_from(path) if want.firm else ()
                for place in (path, *linked):
                    wants.setdefault(place, []).append(want)
        found: dict[str, dict[str, list[_Want]]] = {}
        for path in wants:
            for above in text.ancestry(path):
                found.setdefault(above, {})[path] = wants[path]
        return found

    def needs(self, storage: Storage, run: Run, trash: Sequence[Trashed]) -> dict[str, list[Need]]:
        """By the path of each directory in the run that an adapter may be loaded onto."""
        root, found = storage.real(run.path), dict[str, list[Need]]()
        for path, wants in self._wanted.get(root, {}).items():
            if path != root:
                found[run.path + path[len(root) :]] = [*self._reasons(run, wants)]
            elif not self._recorded.places.holds_model(root):
                # `from_pretrained(run, subfolder=save)` records the run alone.
                vague = [_Want(want.adapters, False, False) for want in wants if want.sure]
                for place in _could_be_bases(run, trash):
                    found.setdefault(place, []).extend(self._reasons(run, vague))
        for adapter in self._unknown[:1]:
            reason = f"may be the base of {adapter.path}, whose configuration cannot be read"
            for place in _could_be_bases(run, trash):
                found.setdefault(place, []).append(Need(reason, guess=True))
        return found

    def _reasons(self, run: Run, wants: list[_Want]) -> Iterator[Need]:
        wants = sorted(wants, key=lambda want: (not want.sure, not want.firm))
        for (adapter, *more), sure, firm in wants[:_NAMED]:
            gone = self._recorded.places.exists(adapter.holder) is False
            remark = ", which has moved or is gone (index it again, or see index --forget)" * gone
            remark += f", and of {text.some([a.holder for a in more], 2)}" if more else ""
            how = "recorded" if sure else f"recorded as {secrets.in_text(adapter.base or '')}"
            where = adapter.path if adapter.holder == run.path else adapter.holder
            what = f"{'base' if sure else 'may be the base'} of the adapter {where}"
            yield Need(f"{what} ({how}){remark}", guess=not firm)


def _holder(path: str) -> str:
    """Where no search for runs went, a save's name shows its run."""
    return path.rpartition("/")[0] if spelling.step(text.name(path)) is not None else path


def _could_be_bases(run: Run, trash: Sequence[Trashed]) -> list[str]:
    """`from_pretrained` needs the model's own configuration."""
    saves = (save for c in run.checkpoints for save in c.saves if save.directories)
    paths = [file.path for save in saves for file in save.files]
    paths += [path for trashed in trash for path in trashed.origins]
    return [path.rpartition("/")[0] for path in paths if path.endswith("/config.json")]
