"""The command that shows where the bytes are."""

from __future__ import annotations

from typing import Any

import click

from ckptctl.cli import options
from ckptctl.cli.shell import calling, finish, print_json, say


@click.command()
@options.paths
@click.option(
    "--by",
    multiple=True,
    metavar="run|owner|kind|age",
    help="The table's rows. Default: run. Any other value is the metric of --keep-best.",
)
@options.stack(options.where, options.formats("csv", "prometheus"), options.show_all)
@options.keep_rules
@click.option("--to", metavar="URL", help="An archive, for the savings to name. It is not touched.")
@click.option(
    "--check",
    type=click.Choice(["files", "index"]),
    help="How deep the savings look: the listing, or each index. Default: index with keep rules.",
)
@options.stack(options.stopped, options.run_formats, options.common)
def du(paths: tuple[str, ...], show_all: bool, **given: Any) -> None:
    """Show where the bytes are, and what would free them.

    It counts every file under PATH, a hard-linked one once, and changes nothing. With keep
    rules it shows what prune, strip and archive would each free.

    \b
    Example: ckptctl du runs/ --by owner --where 'run.idle>90d'
    """
    from ckptctl.api.du import du
    from ckptctl.retention.policy import Policy

    by, given["by"] = _rows_and_metric(given["by"], bool(given["keep_best"]))
    form, own = options.take_format(given), {key: given.pop(key) for key in ("where", "to")}
    policies = options.take_policies(given)
    if not given["check"]:
        del given["check"]
    with calling(given) as settings:
        result = du(paths, None if policies == [Policy()] else policies, **own, **settings)
    if form == "json":
        print_json(result.to_json())
    elif form != "text":
        from ckptctl.views.usage_exports import csv, prometheus

        click.echo(csv(result, by) if form == "csv" else prometheus(result), nl=False)
    else:
        from ckptctl.views.terminal import usages

        usages.show(result, by, show_all)
        if result.savings and given["storage_options"] and not given["quiet"]:
            say("note: Add your --storage-option to these commands: it may hold a secret.")
    finish(5 if result.failures else 0, result.failures)


def _rows_and_metric(values: tuple[str, ...], keeps_best: bool) -> tuple[str, str | None]:
    rows = {value for value in values if value in ("run", "owner", "kind", "age")}
    metrics = {*values} - rows
    if metrics and not keeps_best:
        raise click.UsageError(f"--by must be run, owner, kind or age, not {min(metrics)!r}.")
    if len(rows) > 1 or len(metrics) > 1:
        raise click.UsageError("--by was given twice. Give it once.")
    return min(rows, default="run"), min(metrics, default=None)


# The keep rules bring a `--by` of their own, which the first one stands in for.
du.params.remove([param for param in du.params if param.name == "by"][1])
