"""Write docs/commands.md from the commands' help. With --check, fail if it is not current."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from ckptctl.cli import main

PAGE = Path(__file__).parent.parent / "docs/commands.md"
HEAD = "# Commands\n\nGenerated from `--help` by `python scripts/generate_reference.py`.\n"


def sections(command: click.Command, parent: click.Context | None = None) -> Iterator[str]:
    settings = {**command.context_settings, "terminal_width": 100, "max_content_width": 100}
    context = click.Context(command, parent, command.name, **settings)
    yield f"\n## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from sections(command.commands[name], context)


if __name__ == "__main__":
    content = HEAD + "".join(sections(main))
    if "--check" not in sys.argv:
        PAGE.write_text(content)
    elif PAGE.read_text() != content:
        sys.exit(f"{PAGE} is not current. Run: python scripts/generate_reference.py")
