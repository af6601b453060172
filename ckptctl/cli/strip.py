"""`strip`."""

from __future__ import annotations

from typing import Any

import click

from ckptctl.cli import options
from ckptctl.cli.changing import run_fate


@click.command()
@options.stack(options.paths, options.keep_rules, options.where, options.apply, options.trash)
@options.stack(options.riskier, options.grace, options.fate)
def strip(paths: tuple[str, ...], **given: Any) -> None:
    """Delete the optimizer state of older checkpoints, and keep their weights.

    Shows the plan until --apply. What the rules keep stays resumable, and so does whatever a
    prune always leaves. The rest stays as weights-only. No file is rewritten, so a save whose
    weights and optimizer share files stays whole.

    \b
    Example: ckptctl strip runs/ --keep-last 2 --apply
    """
    from ckptctl.api.strip import strip
    from ckptctl.views.terminal.changes import Verbs

    run_fate(strip, paths, given, ["trash"], Verbs("strip", "strip", "Stripped", " unchanged"))
