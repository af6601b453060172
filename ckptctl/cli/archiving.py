"""`archive` and `restore`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from ckptctl.cli import options
from ckptctl.cli.changing import run_fate
from ckptctl.cli.shell import calling, finish, print_json, say
from ckptctl.errors import InputError


def _parsed(pairs: Sequence[str], flag: str) -> dict[str, Any]:
    from ckptctl.storage import parse_options

    try:
        return parse_options(pairs)
    except InputError as error:
        raise InputError(str(error).replace("--storage-option", flag)) from None


@click.command()
@options.paths
@click.option("--to", metavar="URL", help="The archive: a directory or an fsspec URL.")
@click.option(
    "--to-option",
    "to_options",
    multiple=True,
    metavar="KEY=VALUE",
    help="Passed to fsspec for the archive alone. Repeatable.",
)
@click.option("--whole-run", is_flag=True, help="In place of rules: retire a run that has ended.")
@options.stack(options.keep_rules, options.where, options.apply)
@options.stack(options.riskier, options.grace, options.fate)
def archive(paths: tuple[str, ...], **given: Any) -> None:
    """Move what a policy does not keep to another store.

    Each copy is checked before its original goes, and `restore` brings it back. What always
    stays in a prune stays here too. Nothing changes without --apply.

    \b
    Example: ckptctl archive runs/ --to s3://cold/runs --keep-within 30d --apply
    """
    from ckptctl.api.archive import archive
    from ckptctl.views.terminal.archives import ARCHIVING

    given["to_options"] = _parsed(given["to_options"], "--to-option")
    run_fate(archive, paths, given, ["to", "to_options", "whole_run"], ARCHIVING)


@click.command()
@click.argument("path", metavar="RUN", type=click.Path(readable=False))
@click.argument("steps", metavar="[STEP]...", nargs=-1, type=options.STEP)
@click.option(
    "--from", "source", metavar="URL", help="The run's directory in the archive, if it has moved."
)
@click.option(
    "--from-option",
    "--to-option",
    "source_options",
    multiple=True,
    metavar="KEY=VALUE",
    help="Passed to fsspec for the archive alone. Repeatable.",
)
@options.stack(options.apply, options.stopped, options.writing)
def restore(path: str, steps: tuple[int, ...], apply: bool, **given: Any) -> None:
    """Bring archived checkpoints back: these steps, or all.

    Each file is checked against its recorded checksum. Nothing is overwritten, and the archive
    keeps its copy.
    """
    from ckptctl.api.archive import restore
    from ckptctl.views.terminal.archives import show_restore

    source, own = given.pop("source"), _parsed(given.pop("source_options"), "--from-option")
    with calling(given) as settings:
        result = restore(path, steps, apply=apply, source=source, source_options=own, **settings)
    print_json(result.to_json()) if given["as_json"] else show_restore(result)
    for failure in result.failures:
        say(f"error: {failure.message}")
    finish(result.exit_code)


COMMANDS = (archive, restore)
