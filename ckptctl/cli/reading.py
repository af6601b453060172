"""The commands that only read a run."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ckptctl import text
from ckptctl.cli import options
from ckptctl.cli.du import du
from ckptctl.cli.shell import calling, finish, print_json, say, say_skipped
from ckptctl.errors import CkptctlError, InputError

if TYPE_CHECKING:
    from ckptctl.api.audit import Audit


def _judge(result: Audit, fail_on: str) -> NoReturn:
    counted = ("error", "warning") if fail_on == "warning" else ("error",)
    found = any(run.count(severity) for run in result.runs for severity in counted)
    found = found or any(model.findings for model in result.models)
    found = found or (fail_on == "warning" and bool(result.unread))
    finish(5 if result.failures else int(found), result.failures)


@click.command()
@options.paths
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning"]),
    default="error",
    show_default=True,
    help="The least severity that exits 1.",
)
@click.option(
    "--max-age", metavar="AGE", help="Fail if the latest is older: 2h, or 3x save intervals."
)
@options.stack(options.where, options.formats("prometheus"), options.show_all)
@options.stack(options.check, options.stopped, options.scheduler, options.common)
def audit(
    paths: tuple[str, ...], fail_on: str, max_age: str | None, show_all: bool, **given: Any
) -> None:
    """Show what is wrong, across ranks, and where to resume."""
    from ckptctl.api.audit import audit

    form, where = options.take_format(given), given.pop("where")
    with calling(given) as settings:
        result = audit(paths, max_age=max_age, where=where, **settings)
    if form == "json":
        print_json(result.to_json())
    elif form == "prometheus":
        from ckptctl.views import exports

        click.echo(exports.prometheus(result), nl=False)
    else:
        from ckptctl.views.terminal import audits

        audits.show(result, show_all)
    for finding in () if form == "text" or given["quiet"] else result._outside:
        say(f"note: {finding.message}")
    _judge(result, fail_on)


@click.command()
@options.path
@click.option("--rank", type=options.STEP, metavar="N", help="Print this rank's prefix.")
@click.option("--step", "step_only", is_flag=True, help="Print the step instead.")
@options.stack(options.check, options.stopped, options.scheduler, options.run_formats)
@options.common
def latest(path: str, rank: int | None, step_only: bool, **given: Any) -> None:
    """Print the checkpoint to resume from.

    Only its prefix goes to stdout; what was skipped, and why, goes to stderr. Exit code 3 means
    that a fresh start is right, and 4 that it is not.
    """
    from ckptctl.api.latest import latest

    def empty(error: CkptctlError) -> dict[str, Any]:
        skipped = [{"step": s, "reason": r} for s, r in getattr(error, "skipped", ())]
        return {
            "step": None,
            "path": None,
            "ranks": {},
            "checked": given["check"],
            "skipped": skipped,
        }

    with calling(given, empty) as settings:
        result = latest(path, rank=rank, **settings)
    if not given["quiet"]:
        say_skipped(result.skipped)
    if given["as_json"]:
        print_json(result.to_json())
    elif not step_only:
        # A script needs the very bytes; a terminal must not act on them.
        click.echo(text.printable(result.path) if sys.stdout.isatty() else os.fsencode(result.path))
    elif result.step is None:
        raise InputError(f"The name {result.path} holds no step. Give one with --step-pattern.")
    else:
        click.echo(result.step)


@click.command()
@options.paths
@click.option("--gpus", type=int, metavar="N", help="The job's GPUs, to show stalls in GPU-hours.")
@click.option(
    "--save-time", metavar="TIME", help="How long a save holds the job up, to advise an interval."
)
@options.stack(options.formats("csv"), options.show_all)
@options.stack(options.check, options.stopped, options.scheduler, options.common)
def drift(
    paths: tuple[str, ...], gpus: int | None, save_time: str | None, show_all: bool, **given: Any
) -> None:
    """Show cadence, gaps, stalls, drift and skew between ranks.

    Times are the trainer's own, from its saves or its TensorBoard event files, or else file times.

    \b
    Example: ckptctl drift runs/bert --gpus 64 --save-time 30s
    """
    from ckptctl.api.drift import drift

    form = options.take_format(given)
    with calling(given) as settings:
        result = drift(paths, gpus=gpus, save_time=save_time, **settings)
    if form == "json":
        print_json(result.to_json())
    elif form == "csv":
        from ckptctl.views import exports

        click.echo(exports.drift_csv(result), nl=False)
    else:
        from ckptctl.views.terminal import cadences

        cadences.show(result, show_all)
    finish(5 if result.failures else 0, result.failures)


@click.command()
@options.optional_paths
@options.stack(options.where, options.by, options.metrics)
@options.stack(options.formats("csv"), options.show_all)
@options.stack(options.check, options.stopped, options.scheduler, options.common)
def ls(paths: tuple[str, ...], show_all: bool, **given: Any) -> None:
    """List checkpoints, or with no PATH the indexed runs."""
    from ckptctl.api.listing import indexed_runs, ls
    from ckptctl.views import exports
    from ckptctl.views.terminal import listings

    form, where = options.take_format(given), given.pop("where")
    by, metrics = given.pop("by"), given.pop("metrics")
    if not paths:
        if by or metrics:
            raise click.UsageError("Metrics are read from the runs. Give a PATH.")
        with calling(given) as settings:
            runs = indexed_runs(where=where, **settings)
        if form == "json":
            print_json({"runs": runs})
        elif form == "csv":
            click.echo(exports.indexed_csv(runs), nl=False)
        else:
            listings.show_indexed(runs)
        return
    with calling(given) as settings:
        result = ls(paths, where=where, by=by, metrics=metrics, **settings)
    if form == "json":
        print_json(result.to_json())
    elif form == "csv":
        click.echo(exports.ls_csv(result, bool(by)), nl=False)
    else:
        listings.show(result, show_all)
    finish(5 if result.failures else 0, result.failures)


@click.command()
@options.paths
@click.option("--forget", is_flag=True, help="Drop the runs under PATH from the index instead.")
@options.stack(options.check, options.stopped, options.scheduler, options.common)
def index(paths: tuple[str, ...], forget: bool, **given: Any) -> None:
    """Scan runs into the SQLite index."""
    from ckptctl.api import audit

    if forget:
        with calling(given) as settings:
            dropped = audit.forget(paths, **settings)
        message = f"Dropped {text.count(len(dropped), 'run')} from the index."
        print_json({"forgotten": dropped}) if given["as_json"] else click.echo(message)
        return
    with calling(given) as settings:
        result = audit.index(paths, **settings)
    if given["as_json"]:
        print_json(result.to_json())
    else:
        checkpoints = text.count(sum(run.checkpoints for run in result.runs), "checkpoint")
        click.echo(f"Indexed {text.count(len(result.runs), 'run')} with {checkpoints}.")
    finish(5 if result.failures else 0, result.failures)


@click.command()
@options.paths
@click.option("--step", type=options.STEP, metavar="N", help="Only this checkpoint.")
@options.stack(options.show_all, options.stopped, options.scheduler, options.common)
def verify(paths: tuple[str, ...], step: int | None, show_all: bool, **given: Any) -> None:
    """Check every byte against its checksum.

    If interrupted, it goes on where it stopped. It records the damage that it finds in the
    run, so that latest, repair and prune know of it on any machine.
    """
    from ckptctl.api.audit import verify

    with calling(given) as settings:
        result = verify(paths, step=step, **settings)
    if given["as_json"]:
        print_json(result.to_json())
    else:
        from ckptctl.views.terminal import audits

        audits.show(result, show_all) if step is None else audits.show_step(result, step)
    _judge(result, "error")


COMMANDS = (du, audit, latest, drift, ls, index, verify)
