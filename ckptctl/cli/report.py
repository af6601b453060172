"""The command that writes the HTML page."""

from __future__ import annotations

from typing import Any

import click

from ckptctl import text
from ckptctl.cli import options
from ckptctl.cli.shell import calling, print_json


@click.command()
@options.paths
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="The page to write: a path or a URL.",
)
@click.option(
    "--max-age", metavar="AGE", help="An error if the latest is older: 2h, or 3x save intervals."
)
@options.stack(options.keep_rules, options.run_formats, options.check, options.stopped)
@options.stack(options.scheduler, options.common)
def report(paths: tuple[str, ...], output: str, max_age: str | None, **given: Any) -> None:
    """Write one HTML page that works offline and can be mailed.

    It shows where the bytes are and how each run is doing, and with keep rules what each fate
    would free. Each run's metric is drawn over its steps: that of --by, or else the trainer's own
    or the loss. It changes no run, and exits 0 once the page is written, whatever the page says.

    \b
    Example: ckptctl report runs/ -o report.html --keep-last 3
    """
    from ckptctl.api.report import report
    from ckptctl.retention.policy import Policy

    # With no rule that uses them, these only say what to draw.
    drawn = {} if given["keep_best"] else {name: given[name] for name in ("by", "metrics")}
    given.update(dict.fromkeys(drawn))
    policies = options.take_policies(given)
    policy = None if policies == [Policy()] else policies
    with calling(given, lambda _: {"output": None, "runs": []}) as settings:
        result = report(paths, output, policy, max_age=max_age, **drawn, **settings)
    if given["as_json"]:
        print_json(result.to_json())
        return
    counts = {
        "with errors": sum(bool(run.count("error")) for run in result.runs),
        "unreadable": len(result.failures),
    }
    parts = [text.count(len(result.runs) + len(result.failures), "run")]
    parts += [f"{n:,} {what}" for what, n in counts.items() if n]
    summary = f"Wrote {result.output} ({text.size(result.bytes)}): {', '.join(parts)}."
    click.echo(text.printable(summary))
