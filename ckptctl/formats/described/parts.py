"""Directories that each hold a share of every checkpoint, as the series of one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.model import Checkpoint, Problem, Run, Save


def joined(path: str, parts: Sequence[Run]) -> Run:
    names = [text.printable(text.name(part.path)) for part in parts]
    by_name: list[dict[str, Checkpoint]] = [
        {text.name(c.saves[0].path): c for c in part.checkpoints} for part in parts
    ]

    def saves(name: str, step: int | None) -> Iterator[Save]:
        for n, part in enumerate(parts):
            if name in by_name[n]:
                save = by_name[n][name].saves[0]
            else:
                # It may be a part that the job has yet to write.
                gone = Problem(f"{text.printable(name)} is missing", unfinished=True)
                save = Save(f"{part.path}/{name}", n, None, step, problem=gone, has_model=False)
            fault = save.problem
            fault = fault and replace(fault, message=f"{names[n]}/{fault.message}")
            yield save._replace(series=n, problem=fault)

    checkpoints = []
    for name in {name: None for part in by_name for name in part}:
        own = [part[name] for part in by_name if name in part]
        cut = any(c.cut for c in own)
        checkpoints.append(
            replace(
                own[0],
                saves=tuple(_holding_weights([*saves(name, own[0].step)])),
                time=max((c.time for c in own if c.time is not None), default=None),
                abandoned=cut,
                cut=cut,
                barred=next((c.barred for c in own if c.barred), None),
            )
        )
    return replace(
        parts[0],
        path=path,
        series=tuple(
            replace(
                part.series[0],
                pointer_fault=(fault := part.series[0].pointer_fault) and f"{name}/{fault}",
            )
            for name, part in zip(names, parts, strict=True)
        ),
        checkpoints=tuple(sorted(checkpoints, key=lambda checkpoint: checkpoint.step or 0)),
        findings=tuple(
            replace(finding, message=f"In {name}: {finding.message}")
            for name, part in zip(names, parts, strict=True)
            for finding in part.findings
        ),
        needs_repair=next((part.needs_repair for part in parts if part.needs_repair), None),
        over_limit=next((part.over_limit for part in parts if part.over_limit), None),
    )


def _holding_weights(saves: Sequence[Save]) -> Iterator[Save]:
    """People delete a critic and keep its actor. No keep rule would count what is left."""
    lost = [save for save in saves if not save.files]
    for save in saves:
        if lost and save.weights_whole and not save.hold:
            reason = "its weights are whole in one part, and another part is gone"
            save = save._replace(hold=reason, hold_is_guess=True)
        yield save


def share(run: Run, n: int) -> Run:
    """One part, as the run now stands."""
    own = (replace(c, saves=(c.saves[n],)) for c in run.checkpoints if c.saves[n:])
    return replace(run, path=run.series[n].path, series=(run.series[n],), checkpoints=tuple(own))
