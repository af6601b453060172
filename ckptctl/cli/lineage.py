"""`lineage`: where a checkpoint came from."""

from __future__ import annotations

from typing import Any

import click

from ckptctl.cli import options
from ckptctl.cli.shell import calling, finish, print_json

_PATH = click.Path(readable=False)


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder)
def lineage() -> None:
    """Where a checkpoint came from, and what came of it.

    `prune` keeps the steps that other runs are known to descend from.
    """


@lineage.command()
@click.argument("run", metavar="PATH[@STEP]", type=_PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["tree", "dot", "mermaid"]),
    default="tree",
    show_default=True,
    help="A tree to read, or a graph to draw.",
)
@options.stack(options.show_all, options.check, options.common)
def show(run: str, form: str, show_all: bool, **given: Any) -> None:
    """The family in a folder, or the relatives of one run or model.

    For a run, also its attempts and provenance; with @STEP, only what descends from that step.
    It samples the weights under PATH, unless --check is files or state. Relatives elsewhere are
    found through the index, so show or scan their folder first.
    """
    from ckptctl.api.lineage import show
    from ckptctl.views.terminal import graphs, lineages

    if given["as_json"] and form != "tree":
        raise click.UsageError(f"Give --json or --format {form}, not both.")
    empty: dict[str, Any] = {"ancestors": [], "descendants": [], "attempts": [], "provenance": {}}
    with calling(given, lambda _: empty) as settings:
        result = show(run, **settings)
    if given["as_json"]:
        print_json(result.to_json())
    elif form == "tree":
        lineages.show(result, show_all)
    else:
        click.echo(graphs.dot(result) if form == "dot" else graphs.mermaid(result))


@lineage.command()
@options.paths
@options.stack(options.show_all, options.common)
def scan(paths: tuple[str, ...], show_all: bool, **given: Any) -> None:
    """Find descent from the weights of runs and exported models.

    It stores a sample of each checkpoint in the index, at most 256 KB of reading, and compares all
    that the index has. A sample outlives its checkpoint, so scan before you prune.
    """
    from ckptctl.api.lineage import scan
    from ckptctl.views.terminal import samples

    with calling(given, lambda _: {"sampled": 0, "edges": []}) as settings:
        result = scan(paths, **settings)
    print_json(result.to_json()) if given["as_json"] else samples.show(result, paths, show_all)
    finish(5 if result.failures else 0, result.failures)


@lineage.command()
@click.argument("child", type=_PATH)
@click.argument("parent", metavar="PARENT@STEP", type=_PATH)
@options.writing
def link(child: str, parent: str, **given: Any) -> None:
    """Record that CHILD started from a step of PARENT.

    Both runs hold the record, so a prune on any machine keeps that step. Either may be an
    exported model, which takes no @STEP.

    \b
    Example: ckptctl lineage link runs/finetune runs/pretrain@3000
    """
    from ckptctl.api.lineage import link
    from ckptctl.views.terminal import lineages

    with calling(given, lambda _: {"linked": False}) as settings:
        result = link(child, parent, **settings)
    print_json(result.to_json()) if given["as_json"] else lineages.show_link(result)


@lineage.command()
@click.argument("child", type=_PATH)
@click.argument("parent", metavar="PARENT[@STEP]", type=_PATH)
@options.writing
def unlink(child: str, parent: str, **given: Any) -> None:
    """Take back a link. Either run may be gone."""
    from ckptctl.api.lineage import unlink
    from ckptctl.views.terminal import lineages

    with calling(given, lambda _: {"steps": []}) as settings:
        result = unlink(child, parent, **settings)
    print_json(result.to_json()) if given["as_json"] else lineages.show_unlink(result)


@lineage.command()
@click.argument("prefix", type=_PATH)
@options.common
def identify(prefix: str, **given: Any) -> None:
    """Which indexed run and step a copied checkpoint or an exported model is.

    PREFIX is what the trainer would load: a prefix, one of its files, or a directory. An export
    or a cast is found by its weights, once `lineage scan` has seen the run. The original may have
    been pruned since.
    """
    from ckptctl.api.lineage import identify
    from ckptctl.views.terminal import lineages

    with calling(given, lambda _: {"matches": []}) as settings:
        result = identify(prefix, **settings)
    print_json(result.to_json()) if given["as_json"] else lineages.show_identity(result)


@lineage.command()
@click.argument("run", type=_PATH)
@click.argument("file", type=_PATH)
@options.writing
def attach(run: str, file: str, **given: Any) -> None:
    """Store a launch manifest as a run's provenance.

    FILE holds key=value lines, or JSON. Secrets are masked before it is stored.
    """
    from ckptctl.api.lineage import attach
    from ckptctl.views.terminal import trials

    with calling(given, lambda _: {"provenance": {}}) as settings:
        result = attach(run, file, **settings)
    print_json(result.to_json()) if given["as_json"] else trials.show_attached(result)


@lineage.command("import")
@click.argument("file", type=_PATH)
@click.option("--key", metavar="COLUMN", help="The column that names each run. Default: detected.")
@click.option(
    "--map",
    "mounts",
    metavar="OLD=NEW",
    multiple=True,
    help="Read the table's path OLD as NEW. Repeatable.",
)
@click.option("--forget", is_flag=True, help="Drop what FILE gave from the index instead.")
@options.common
def import_(
    file: str, key: str | None, mounts: tuple[str, ...], forget: bool, **given: Any
) -> None:
    """Load a CSV of trials into the index, for --where.

    A row belongs to the runs in the directory that it names, by name or by path. The runs may
    be indexed before or after.
    """
    from ckptctl.api.lineage import forget_trials, import_trials
    from ckptctl.views.terminal import trials

    with calling(given) as settings:
        if forget:
            rows = forget_trials(file, **settings)
            return print_json({"forgotten": rows}) if given["as_json"] else trials.show_forgot(rows)
        result = import_trials(file, key=key, mounts=mounts, **settings)
    print_json(result.to_json()) if given["as_json"] else trials.show_import(result)


@lineage.command()
@click.option(
    "--where", metavar="KEY=VALUE", multiple=True, help="Only these; also != ~ < >. Repeatable."
)
@click.option(
    "--column", "columns", metavar="KEY", multiple=True, help="Show this column too. Repeatable."
)
@options.common
def trials(where: tuple[str, ...], columns: tuple[str, ...], **given: Any) -> None:
    """The imported trials, with their checkpoints and bytes.

    The figures are those of each run's last scan.
    """
    from ckptctl.api.lineage import trials
    from ckptctl.views.terminal import trials as view

    with calling(given) as settings:
        result = trials(where=where, **settings)
    print_json(result.to_json()) if given["as_json"] else view.show(result, columns)
