"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

STEP = click.IntRange(min=0)
_PATH = click.Path(readable=False)  # for shell completion; storage judges it, since it may be a URL


def stack(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


path = click.argument("path", type=_PATH)
paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=_PATH)
optional_paths = click.argument("paths", metavar="[PATH]...", nargs=-1, type=_PATH)

check = click.option(
    "--check",
    type=click.Choice(["state", "files", "index", "data"]),
    default="index",
    show_default=True,
    help="How deep to look: state files, the listing, each index, or every byte.",
)
stopped = click.option(
    "--stopped", is_flag=True, help="The job has ended, however recent its saves."
)
lock_wait = click.option(
    "--lock-wait", metavar="DURATION", help="Wait this long for another command's lock: 30s, 5m."
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Spread the reading over this Dask cluster."
)
apply = click.option("--apply", is_flag=True, help="Carry it out. Without this, nothing changes.")
show_all = click.option("--all", "show_all", is_flag=True, help="Show everything, however long.")

where = click.option(
    "--where",
    multiple=True,
    metavar="KEY=VALUE",
    help="Only runs that match, by provenance or by run.idle, run.size, run.owner, run.format or"
    " run.path; also !=, ~, < and >. Repeatable.",
)


def formats(*extra: str) -> Callable[[F], F]:
    choices = click.Choice(["text", "json", *extra])
    return click.option("--format", "form", type=choices, help="How to print the result.")


def take_format(given: dict[str, Any]) -> str:
    """Remove `--format` from `given`. `--json` is short for `--format json`."""
    form = given.pop("form") or ("json" if given["as_json"] else "text")
    if given["as_json"] and form != "json":
        raise click.UsageError(f"--json and --format {form} disagree. Give one of them.")
    given["as_json"] = form == "json"
    return str(form)


layout = stack(
    click.option("--world-size", type=int, metavar="N", help="The job has ranks 0 to N-1."),
    click.option("--rank-pattern", metavar="REGEX", help="Its group captures the rank in a name."),
    click.option("--step-pattern", metavar="REGEX", help="Its group captures the step in a name."),
    click.option(
        "--layout",
        type=_PATH,
        metavar="FILE",
        multiple=True,
        envvar="CKPTCTL_LAYOUT",
        help="A trainer's own layout, in TOML. Repeatable. Default: $CKPTCTL_LAYOUT.",
    ),
)
common = stack(
    layout,
    click.option(
        "--exclude",
        multiple=True,
        metavar="GLOB",
        help="Leave matching names or paths out of the search. Repeatable.",
    ),
    click.option(
        "--storage-option",
        "storage_options",
        multiple=True,
        metavar="KEY=VALUE",
        help="Passed to fsspec. Repeatable.",
    ),
    click.option(
        "--db",
        type=_PATH,
        metavar="FILE",
        help="The index. Default: $CKPTCTL_DB, else in your data directory.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    click.option("-q", "--quiet", is_flag=True, help="No progress and no notes on stderr."),
)

run_formats = click.option(
    "--formats",
    multiple=True,
    metavar="NAME,...",
    help="Act on runs of these formats, or of all. In a folder, deletions otherwise touch only"
    " tensorflow, verl, dcp and huggingface runs.",
)
writing = stack(run_formats, lock_wait, common)  # for the commands that take a run's lock

trash = click.option("--trash", is_flag=True, help="Move into the run's trash instead of deleting.")
riskier = stack(
    click.option("--include-unlisted", is_flag=True, help="Also take saves no state file lists."),
    click.option(
        "--include-abandoned", is_flag=True, help="Also take abandoned saves above the latest."
    ),
    click.option("--include-doubtful", is_flag=True, help="Also take saves kept only on a guess."),
    click.option("--include-diverged", is_flag=True, help="Also take saves with NaN weights."),
)
grace = click.option(
    "--grace",
    metavar="DURATION",
    default="1h",
    show_default=True,
    help="Unlisted or unfinished saves and leftovers stay until this old.",
)
fate = stack(show_all, check, stopped, scheduler, writing)  # of prune, strip and archive


def _count(name: str, help: str, metavar: str = "N") -> Callable[[F], F]:
    return click.option(name, type=int, metavar=metavar, multiple=True, callback=_once, help=help)


def _once(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Click keeps the last of a repeated option, which would silently drop a rule."""
    if len(set(values)) > 1:
        raise click.BadParameter("given twice. Give it once.")
    return values[0] if values else None


def _text(name: str, metavar: str, help: str) -> Callable[[F], F]:
    return click.option(name, metavar=metavar, multiple=True, callback=_once, help=help)


by = _text("--by", "NAME[:max]", "The metric, such as val_loss. Lower is better, unless :max.")
metrics = _text(
    "--metrics",
    "PATH",
    "Where the metric is, if not with the run: a CSV, JSON or JSON Lines file, or event files. "
    "{run} is the run's path.",
)
keep_rules = stack(
    _count("--keep-last", "Keep the newest N."),
    _count("--keep-every", "Keep one for each multiple of STEPS.", "STEPS"),
    _count("--keep-hourly", "Keep the newest of each of the last N UTC hours that have one."),
    _count("--keep-daily", "The same for days."),
    _count("--keep-weekly", "The same for weeks."),
    _text("--keep-within", "DURATION", "Keep those saved this soon before the latest: 6h, 7d."),
    click.option(
        "--keep-step", type=STEP, metavar="STEP", multiple=True, help="Keep this step. Repeatable."
    ),
    _text("--keep-size", "SIZE", "Keep the newest that fit in SIZE: 500GB, 2TiB."),
    _count("--keep-best", "Keep the best N by a metric."),
    by,
    metrics,
    click.option("--file-times", is_flag=True, help="Let file times stand in for timestamps."),
    click.option("--policy", type=_PATH, metavar="FILE", multiple=True, help="Keep rules in TOML."),
)


def take_policies(given: dict[str, Any]) -> list[Any]:
    """Remove the `keep_rules` options from `given`, and return them as policies."""
    from dataclasses import fields

    from ckptctl.retention.policy import Policy

    flags = Policy(**{field.name: given.pop(field.name) for field in fields(Policy)})
    return [flags, *given.pop("policy")]
