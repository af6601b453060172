"""From a path that the user typed to one save or model, and to all that the index has like it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ckptctl import text
from ckptctl.containers.arrays import CannotSample
from ckptctl.errors import CkptctlError, InputError, NoUsableCheckpoint
from ckptctl.formats import registry
from ckptctl.lineage import evidence, indexed_runs, sampling
from ckptctl.lineage.evidence import real
from ckptctl.lineage.weights import equal, overlap, stored
from ckptctl.lineage.weights.samples import Sample
from ckptctl.lineage.weights.stored import Entry
from ckptctl.model import Depth, Save
from ckptctl.records import links
from ckptctl.scan import load, models
from ckptctl.scan.discover import Finder, Found
from ckptctl.session import Path, Session
from ckptctl.storage import Storage, Tree
from ckptctl.tuples import Extras


class _Match(NamedTuple):
    run: str  # or an exported model
    step: int | None
    rank: int | None
    path: str
    status: str  # at the run's last scan: whole, broken, pruned, swept, or replaced


class Match(_Match, Extras):
    evidence: str = "content"  # or weights
    note: str = ""  # of weights: whether they were cast


class _Named(NamedTuple):
    format: str  # empty for an exported model
    save: Save
    weights: Sequence[Save]  # of its checkpoint, if it has a part in them


def _saves(session: Session, storage: Storage, directory: str) -> Iterator[_Named]:
    options = replace(session.options, depth=Depth.files)
    for site in Finder(storage, directory, options).at_top if storage.kind(directory) else ():
        for checkpoint in load.scan(Found(site, Tree(storage)), options).run.checkpoints:
            weights = sampling.with_weights(checkpoint)
            for save in (save for save in checkpoint.saves if save.files and not save.outside):
                yield _Named(site.format, save, weights if save in weights else ())


def _model(storage: Storage, directory: str) -> list[_Named]:
    model = (
        models.at(storage, storage.list(directory)) if storage.kind(directory) == "dir" else None
    )
    return [_Named("", model.as_save(), [model.as_save()])] if model else []


def _find(session: Session, storage: Storage, path: str) -> _Named:
    if storage.kind(path) == "dir":
        saves, model = list(_saves(session, storage, path)), _model(storage, path)
        # A run's directory with a final model is that model, as it is to `from_pretrained`.
        if len(saves) == 1 and (saves[0].save.path == path or not model):
            return saves[0]
    else:
        saves, directory = [], path.rpartition("/")[0] or "/"
        with suppress(InputError):
            saves = list(_saves(session, storage, directory))
        model = _model(storage, directory)
    for named in (*saves, *model):
        if path == named.save.path or any(path == file.path for file in named.save.files):
            return named
    if file := storage.kind(path) == "file" and not saves and storage.stat(path):
        loose = Save(path, 0, None, None, (file,))
        return _Named("", loose, [loose])
    there = f" Name one of: {text.some([one.save.path for one in saves], 3)}." if saves else ""
    raise InputError(f"{path} is not one checkpoint.{there or ' Give its prefix or directory.'}")


def _fingerprint(storage: Storage, named: _Named) -> str | None:
    save, checked = named.save, named.save.whole and named.format
    verdict = registry.get(named.format).check_index(storage, save) if checked else None
    problem = verdict.problem if verdict else save.problem
    if problem and not problem.spares_weights:
        raise NoUsableCheckpoint(
            f"{save.path} cannot be identified: {problem.message}. Copy it again."
        )
    return verdict.fingerprint if verdict and not problem else None


def _same_weights(session: Session, storage: Storage, here: str, sample: Sample) -> Iterator[Match]:
    known = evidence.Evidence(session)

    @cache
    def statuses(run: str, format: str) -> dict[str, str]:
        seen = known.remembered(run, format)
        return {save.path.removeprefix(f"{seen.path}/"): save.status for save in seen.saves}

    @cache
    def saves_now(run: str) -> dict[str, _Named]:
        found = (*_model(storage, run), *_saves(session, storage, run))
        return {named.save.path: named for named in found}

    def status(entry: Entry) -> str:
        """Other commands keep no samples up to date, so a path may have been reused since."""
        last = statuses(entry.run, entry.format).get(entry.path, "whole")
        if entry.status != "present" or last in ("pruned", "swept"):
            return "replaced" if entry.generation else "pruned" if last == "pruned" else "swept"
        with suppress(CkptctlError, CannotSample):
            if links.same_store(here, entry.run):
                if not (now := saves_now(entry.run).get(entry.location)) or not now.weights:
                    return "swept"
                if sampling.signature(now.format, now.weights) != entry.signature:
                    again = sampling.take(storage, now.format, now.weights)
                    return last if stored.digest(again) == entry.digest else "replaced"
        return last

    heads, casts = sample.heads(), overlap.casts_in(sample)
    for entry, other in stored.samples(session.index()):
        if any(heads & other.cast(precision).heads() for precision in casts):
            shared = overlap.between(sample, other)
            if shared.same:
                match = Match(entry.run, entry.step, None, entry.location, status(entry))
                yield match.plus(evidence="weights", note=equal.same_weights(shared))


def identify(session: Session, given: Path) -> tuple[str, str, list[Match]]:
    """The save's path, its fingerprint, and the matches: runs first, and the save itself last."""
    storage, path = session.open(given)
    named = _find(session, storage, path)
    path, fingerprint, index = named.save.path, _fingerprint(storage, named), session.index()
    matches = [
        Match(run, seen.step, seen.rank, seen.path, seen.status)
        for run, seen in (indexed_runs.matching(index, fingerprint) if fingerprint else ())
    ]
    try:
        if not named.weights:
            raise CannotSample("it holds none of its checkpoint's weights")
        if not fingerprint or stored.any_sample(index):
            sample = sampling.take(storage, named.format, named.weights)
            fingerprint = fingerprint or stored.digest(sample)
            # The fingerprint does not cover the weights in a safetensors file.
            known, own = evidence.Evidence(session), stored.digest(sample)
            matches = [
                match
                for match in matches
                if real(match.path) == real(path)
                or own in (known.digests(match.run, match.step) or {own})
            ]
            seen = {real(match.path) for match in matches}
            found = _same_weights(session, storage, path, sample)
            matches += [
                match for match in found if match.path not in seen or match.status == "replaced"
            ]
    except CannotSample as error:
        if not fingerprint:
            raise InputError(
                f"{path} cannot be identified: its files hold no checksums that tell it from "
                f"another save, and it cannot be sampled: {error}. If you know its origin, record "
                "it with `ckptctl lineage link`."
            ) from None
    assert fingerprint
    matches.sort(key=lambda match: (real(match.path) == real(path), match.path == match.run))
    return path, fingerprint, matches
