"""The command line. Each command imports its work when it runs, so that `latest` starts fast."""

from __future__ import annotations

import click

from ckptctl import __version__
from ckptctl.cli import archiving, changing, lineage, reading, report, strip
from ckptctl.cli.shell import Commands

_EXIT_CODES = """\b
Exit codes:
  0  done; no error found
  1  audit or verify found an error
  2  bad usage or input
  3  nothing has been saved there: a fresh start is right
  4  saves exist and none is usable
  5  storage failed or the run is locked; nothing was changed
  6  done in part: a change did not finish, or some runs were refused"""


@click.group(
    "ckptctl",
    cls=Commands,
    epilog=_EXIT_CODES,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="ckptctl", message="%(prog)s %(version)s")
def main() -> None:
    """Audit, resume, prune and trace the checkpoints of training jobs.

    PATH is a run, a folder of runs or a state file, on a disk or at an fsspec URL.
    """


for _command in (
    *reading.COMMANDS,
    *changing.COMMANDS,
    *archiving.COMMANDS,
    lineage.lineage,
    report.report,
):
    main.add_command(_command)
main.add_command(strip.strip)
