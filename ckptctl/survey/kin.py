"""Look at every run and model under some paths, so that each can find its relatives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from ckptctl import text
from ckptctl.errors import CkptctlError, InputError, NothingSaved, NoUsableCheckpoint, StorageError
from ckptctl.lineage import assemble, evidence, recorded, run_paths, sampling, spelling
from ckptctl.lineage.assemble import Members
from ckptctl.lineage.graph import Lineage
from ckptctl.model import Depth
from ckptctl.scan import checks
from ckptctl.scan.discover import Finder, Found
from ckptctl.scan.load import Scan
from ckptctl.scan.models import Model
from ckptctl.session import Session
from ckptctl.storage import Storage
from ckptctl.survey import resolving
from ckptctl.survey.survey import AnalysedRun, analyse, surveys


def sample(session: Session, storage: Storage, scan: Scan | None, models: Iterable[Model]) -> None:
    """Unless the user asked for no more than a listing."""
    if session.options.depth >= Depth.index:
        sampling.update(session, storage, scan, models)


def add_run(members: Members, survey: AnalysedRun) -> None:
    scan = survey.scan
    members.runs[scan.run.path] = survey.origins
    members.models += [m for m in scan.passed_over.models if m.path != scan.run.path]


def add_models(
    session: Session, members: Members, storage: Storage, models: Sequence[Model]
) -> None:
    members.models += models
    members.adapters += (found := recorded.of_models(storage, models))
    recorded.remember_models(session, models, found)
    sample(session, storage, None, models)


def gather(session: Session, paths: Sequence[str]) -> Members:
    """Indexes and samples them. What cannot be read goes to `session.failures`."""
    members, before = Members(), len(session.finders)
    with suppress(NothingSaved, NoUsableCheckpoint):  # there may be models
        for survey in surveys(session, paths, shows_unread=True, events="none"):
            scan = survey.scan
            if not scan.records_error:
                evidence.index_links(session, survey.storage, scan.run.path, scan.records.lineage)
            sample(session, survey.storage, scan, scan.passed_over.models)
            add_run(members, survey)
    for finder in session.finders[before:]:
        add_models(session, members, finder.storage, finder.passed_over.models)
    return members


def add_if_related(session: Session, members: Members, survey: AnalysedRun) -> Lineage:
    """Returns the run's own lineage. Most runs have none, and need no second look."""
    storage, scan = survey.storage, survey.scan
    if models := scan.passed_over.models:
        sample(session, storage, scan, models)
    own = assemble.of_scan(session, storage, scan, survey.origins, None)
    if own.ancestors or own.descendants or models:
        add_run(members, survey)
    return own


def of_page(session: Session, members: Members) -> Lineage:
    """Once every run has been through `add_if_related`."""
    for finder in {finder.path: finder for finder in session.finders}.values():
        add_models(session, members, finder.storage, finder.passed_over.models)
    return assemble.of_folder(session, session.finders[-1].path, members)


def show(session: Session, path: str, step: int | None) -> Lineage:
    finder = session.finder(path)
    named = spelling.step(text.name(finder.path))
    for site in finder.at_top if step is None and named is not None else ():
        if site.part_of:  # a save stands for RUN@STEP
            return show(session, site.part_of, named)
    model = run_paths.model_at(finder)
    if step is None and not (finder.at_top or model) and (family := _of_folder(session, finder)):
        return family
    storage, root, found, _ = run_paths.place(session, path)
    if found is None:
        members = Members()
        add_models(session, members, storage, [model] if model else [])
        return assemble.of_records(session, storage, root, members, step)
    memory = session.recall(found.site)
    scan = checks.everything(found, session.options, memory.results())
    if scan.run.over_limit:
        raise InputError(scan.run.over_limit)
    with suppress(StorageError):  # which `audit` reports
        scan = resolving.look_around(session, found, scan)
    if scan.records_error:
        session.observer.warn(f"{scan.records_error} Its links and manifest are not shown.")
    else:
        evidence.index_links(session, storage, root, scan.records.lineage)
    survey = analyse(session, storage, scan, memory)
    sample(session, storage, scan, scan.passed_over.models)
    return assemble.of_scan(session, storage, scan, survey.origins, step)


def _of_folder(session: Session, finder: Finder) -> Lineage | None:
    """None where it holds no more than one run, for which it stands."""
    runs = [*islice((item for item in finder.walk() if isinstance(item, Found)), 2)]
    if not (runs[1:] or finder.passed_over.models):
        return None
    members, run = gather(session, [finder.path]), None
    for failure in session.failures:
        session.observer.warn(failure.message)
    with suppress(CkptctlError):
        run = finder.one().site.path
    return assemble.of_folder(session, finder.path, members, run if run in members.runs else None)
