"""The commands that write in a run, and the log of what they did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ckptctl import text
from ckptctl.cli import options
from ckptctl.cli.shell import calling, finish, print_json, say

if TYPE_CHECKING:
    from ckptctl.api.prune import Prune
    from ckptctl.views.terminal.changes import Verbs

_INCLUDES = ("include_unlisted", "include_abandoned", "include_doubtful", "include_diverged")
_SHARED = ("apply", "where", "grace", *_INCLUDES)


def run_fate(
    function: Callable[..., Prune],
    paths: Sequence[str],
    given: dict[str, Any],
    own: Sequence[str],
    verbs: Verbs,
) -> None:
    """The body of prune, strip and archive. `own` names the options that only this one has."""
    from ckptctl.changes import refusals
    from ckptctl.views.terminal import changes

    policies, show_all = options.take_policies(given), given.pop("show_all")
    flags = {name: given.pop(name) for name in (*_SHARED, *own) if name in given}
    with calling(given, lambda _: {"applied": False, "runs": []}) as settings:
        result = function(paths, policies, **flags, **settings)
    if given["as_json"]:
        print_json(result.to_json())
    else:
        changes.show_fate(result, verbs, show_all)
    for line in refusals.lines(result.failures):
        say(f"error: {line}")
    finish(result.exit_code)


@click.command()
@options.stack(options.paths, options.keep_rules, options.where, options.apply)
@options.stack(options.trash, options.riskier)
@click.option("--leftovers", is_flag=True, help="Remove what interrupted saves left.")
@options.stack(options.grace, options.fate)
def prune(paths: tuple[str, ...], **given: Any) -> None:
    """Show what a policy removes, and with --apply remove it.

    Rules only keep, and one is enough. The latest checkpoint, anything newer, and pinned
    checkpoints always stay.

    \b
    Example: ckptctl prune runs/ --keep-last 3 --keep-every 10000 --apply
    """
    from ckptctl.api.prune import prune
    from ckptctl.views.terminal.changes import REMOVING, TRASHING

    verbs = TRASHING if given["trash"] else REMOVING
    run_fate(prune, paths, given, ["trash", "leftovers"], verbs)


@click.command()
@options.path
@click.option(
    "--to", type=options.STEP, metavar="STEP", help="Resume from this step, not the latest."
)
@click.option(
    "--allow-fresh-start",
    is_flag=True,
    help="If no save was ever finished, move the unfinished ones aside and exit 3.",
)
@options.stack(options.apply, options.check, options.stopped, options.scheduler, options.writing)
def repair(path: str, to: int | None, allow_fresh_start: bool, apply: bool, **given: Any) -> None:
    """Make the trainer's own resume load the latest checkpoint.

    It deletes no save, and `undo` takes it back. Whole weights move aside only with --to.
    """
    from ckptctl.api.repair import StartedAfresh, repair
    from ckptctl.views.terminal import changes

    def empty(error: Exception) -> dict[str, Any]:
        moved = error.result.to_json() if isinstance(error, StartedAfresh) else {}
        return {"applied": False, "step": None, **moved}

    with calling(given, empty) as settings:
        result = repair(path, to=to, allow_fresh_start=allow_fresh_start, apply=apply, **settings)
    print_json(result.to_json()) if given["as_json"] else changes.show_repair(result)


@click.command()
@options.path
@click.option("--id", metavar="ID", help="The change that log shows under this id, not the last.")
@click.option("--partial", is_flag=True, help="Leave in the trash the steps that cannot come back.")
@click.option("--give-up", is_flag=True, help="Close an unfinished change, and move nothing.")
@click.option("--include-doubtful", is_flag=True, help="Trust saves that changed after the repair.")
@options.stack(options.apply, options.stopped, options.writing)
def undo(path: str, **given: Any) -> None:
    """Take back the last repair, prune --trash or strip --trash.

    An undo that could not finish, or that the trainer has overtaken, is refused before it starts.
    """
    from ckptctl.api.repair import undo
    from ckptctl.views.terminal import changes

    own = ("id", "partial", "give_up", "include_doubtful", "apply")
    flags = {name: given.pop(name) for name in own}
    with calling(given, lambda _: {"applied": False}) as settings:
        result = undo(path, **flags, **settings)
    print_json(result.to_json()) if given["as_json"] else changes.show_undo(result)


@click.command("empty-trash")
@options.path
@click.option("--all-runs", is_flag=True, help="Of every run under PATH.")
@click.option("--older-than", metavar="DURATION", help="Only what was trashed longer ago: 7d.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.writing
def empty_trash(
    path: str, all_runs: bool, older_than: str | None, dry_run: bool, **given: Any
) -> None:
    """Delete for good what --trash and repair set aside."""
    from ckptctl.api.repair import empty_trash
    from ckptctl.views.terminal import changes

    with calling(given, lambda _: {"applied": False}) as settings:
        result = empty_trash(
            path, all_runs=all_runs, older_than=older_than, dry_run=dry_run, **settings
        )
    print_json(result.to_json()) if given["as_json"] else changes.show_empty_trash(result)


@click.command()
@options.path
@click.argument("step", type=options.STEP)
@click.option("--why", metavar="TEXT", default="", help="Shown wherever the pin keeps it.")
@options.writing
def pin(path: str, step: int, why: str, **given: Any) -> None:
    """Protect a checkpoint from pruning."""
    from ckptctl.api.pins import pin

    with calling(given, lambda _: {"pinned": False}) as settings:
        run = pin(path, step, why=why, **settings)
    if given["as_json"]:
        print_json({"path": run, "step": step, "pinned": True})
    else:
        click.echo(text.printable(f"Pinned step {step} of {run}."))


@click.command()
@options.path
@click.argument("step", type=options.STEP)
@options.writing
def unpin(path: str, step: int, **given: Any) -> None:
    """Remove a pin."""
    from ckptctl.api.pins import unpin

    with calling(given, lambda _: {"pinned": False}) as settings:
        removed = unpin(path, step, **settings)
    if given["as_json"]:
        print_json({"step": step, "pinned": False, "removed": removed})
    else:
        click.echo(f"Unpinned step {step}." if removed else f"Step {step} was not pinned.")


@click.command()
@options.paths
@click.option("--since", metavar="WHEN", help="A duration or a UTC date: 12h, 7d, 2025-03-01.")
@options.stack(options.show_all, options.common)
def log(paths: tuple[str, ...], since: str | None, show_all: bool, **given: Any) -> None:
    """Show what was changed, when, by whom and why.

    Each prune, strip, repair, undo, pin, unpin and emptied trash, oldest first. It changes no run.

    \b
    Example: ckptctl log runs/ --since 1d
    """
    from ckptctl.api.log import log
    from ckptctl.views.terminal import logs

    with calling(given) as settings:
        result = log(paths, since=since, **settings)
    print_json(result.to_json()) if given["as_json"] else logs.show(result, since, show_all)
    finish(max((failure.exit_code for failure in result.failures), default=0), result.failures)


COMMANDS = (prune, repair, undo, empty_trash, pin, unpin, log)
