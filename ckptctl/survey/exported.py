"""What an audit says of exported models, and of adapters that have lost their base."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from ckptctl import text
from ckptctl.analysis.findings import ordered
from ckptctl.lineage import indexed_records
from ckptctl.lineage.places import Places
from ckptctl.model import Finding
from ckptctl.scan.adapters import Adapter
from ckptctl.scan.discover import Finder
from ckptctl.scan.models import Model
from ckptctl.session import Session

if TYPE_CHECKING:  # it is slow to import, and most audits meet no model
    from ckptctl.lineage.recorded import Recorded


@dataclass(frozen=True)
class ExportedModel:
    path: str
    kind: str  # model, adapter or SavedModel
    bytes: int
    run: str | None = None  # in whose directory it lies
    findings: tuple[Finding, ...] = ()  # none in a run, which has them

    @classmethod
    def of(cls, model: Model, run: str | None = None) -> ExportedModel:
        return cls(model.path, model.kind, model.bytes, run)

    def to_json(self) -> dict[str, Any]:
        findings = [{**asdict(f), "ranks": [], "steps": []} for f in self.findings]
        return {**vars(self), "findings": findings}


def remember(session: Session, finders: Sequence[Finder]) -> None:
    """Once their walks are over: tell the index of the adapters in no run, and of those gone."""
    for finder in (finder for finder in finders if finder.passed_over.models):
        from ckptctl.lineage import recorded

        models = finder.passed_over.models
        found = recorded.of_models(finder.storage, models)
        recorded.remember_models(session, models, found)
        for adapter in (adapter for adapter in found if adapter.fault):
            session.observer.warn(f"{adapter.fault}, so that adapter's base is not known.")
    tops, places = {f.path for f in finders}, Places([(f.storage, f.path) for f in finders], {})
    for holder in session.try_index(indexed_records.holders) or ():
        if not tops.isdisjoint(text.ancestry(holder)) and places.exists(holder) is False:
            session.try_index(indexed_records.forget, holder)


def outside_runs(session: Session, known: Recorded) -> list[ExportedModel]:
    from ckptctl.lineage import recorded

    found: dict[str, ExportedModel] = {}
    for finder in session.finders:
        models = [model for model in finder.passed_over.models if model.path not in found]
        adapters = {a.holder: [a] for a in recorded.of_models(finder.storage, models)}
        for model in models:
            findings = with_missing_bases((), known, adapters.get(model.path, ()))
            found[model.path] = replace(ExportedModel.of(model), findings=findings)
    return [*found.values()]


def with_missing_bases(
    findings: Sequence[Finding], known: Recorded, adapters: Iterable[Adapter]
) -> tuple[Finding, ...]:
    more = [*_missing(known, adapters)]
    return tuple(ordered([*findings, *more]) if more else findings)


def _missing(known: Recorded, adapters: Iterable[Adapter]) -> Iterator[Finding]:
    """Only a save of a run that is there is known to be gone. Any other path may be unmounted."""
    for path, adapter in {known.base(a).sure: a for a in adapters if a.base}.items():
        places = known.places
        if path and places.holds_model(path) is False and places.in_present_run(path):
            cause, hint = _fate(places, path)
            message = f"The adapter {adapter.holder} cannot be loaded: its base, {path}, {cause}."
            yield Finding("missing-base", "error", message, hint)


def _fate(places: Places, path: str) -> tuple[str, str]:
    change, (run, step, *_) = places.removal(path), places.spot(path)
    if change and change.shelf:
        restore = f"ckptctl restore {text.quote(run)} {step} --apply"
        return f"is archived in {change.shelf.place}", restore
    if change and change.kind.can_be_undone and change.stage != "emptied":
        return "is in the trash", change.undo_command(run)
    left = "has no weights" if places.exists(path) else "is gone"
    hint = "Put a copy of it back, or name one as base_model_name_or_path in adapter_config.json."
    return f"was deleted (see ckptctl log {text.quote(run)})" if change else left, hint
