"""What passes between a command and the shell: errors, messages, JSON and exit codes."""

from __future__ import annotations

import atexit
import gc
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ckptctl import text
from ckptctl.errors import CkptctlError, NothingSaved, NoUsableCheckpoint, StorageError

if TYPE_CHECKING:
    from ckptctl.cli.progress import Bar
    from ckptctl.session import Failure, Settings

_INTERRUPTED = 130
_SKIPPED_SHOWN = 5
_COMMAND = "ckptctl.command"


def say(message: str) -> None:
    click.echo(text.printable(message), err=True)


def say_skipped(skipped: Iterable[tuple[int | None, str]]) -> None:
    items = list(skipped)
    for step, reason in items[:_SKIPPED_SHOWN]:
        say(f"Skipped {text.steps([step])}: {reason}.")
    if len(items) > _SKIPPED_SHOWN:
        say(f"Skipped {len(items) - _SKIPPED_SHOWN:,} more; --json lists them.")


def print_json(content: object) -> None:
    import json

    click.echo(json.dumps(content, indent=2 if sys.stdout.isatty() else None))


def finish(code: int, failures: Iterable[Failure] = ()) -> NoReturn:
    for failure in failures:
        say(f"error: {failure.message}")
    raise click.exceptions.Exit(code)


class Commands(click.Group):
    """The one place where errors become exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_COMMAND] = ["ckptctl", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # A scan builds a million objects with no cycles, which the collector would keep walking.
        gc.set_threshold(2_000_000, 20, 20)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except CkptctlError as error:
            say_skipped(getattr(error, "skipped", ()))
            say(str(error) if isinstance(error, NothingSaved) else f"error: {error}")
            finish(error.exit_code)
        except MemoryError:
            say("error: Out of memory. Run the command again with more, or on fewer runs at once.")
            finish(StorageError.exit_code)
        except KeyboardInterrupt:
            say("Interrupted.")
            finish(_INTERRUPTED)


class _Observer:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: Bar | None = None

    def start(self, what: str, total: int | None, unit: str) -> None:
        # While a bar is up, an older rich stands in for stderr and denies being a terminal.
        if self._bar or (not self._quiet and sys.stderr.isatty()):
            from ckptctl.cli.progress import Bar

            self._bar = self._bar or Bar()
            self._bar.start(what, total, unit)

    def advance(self, amount: int) -> None:
        if self._bar:
            self._bar.advance(amount)

    def warn(self, message: str) -> None:
        if self._bar:
            self._bar.say(f"note: {message}")
        elif not self._quiet:
            say(f"note: {message}")

    def close(self) -> None:
        if self._bar:
            self._bar.close()


@contextmanager
def calling(
    given: Mapping[str, Any], empty: Callable[[CkptctlError], dict[str, Any]] | None = None
) -> Iterator[Settings]:
    """Turn the shared options into settings. `empty` is the JSON for exit codes 3 and 4."""
    from ckptctl.storage import parse_options

    settings: Any = {k: v for k, v in given.items() if k not in ("as_json", "quiet")}
    settings["storage_options"] = parse_options(settings.get("storage_options", ()))
    settings["fork"] = True  # this process is ours alone
    settings["command"] = click.get_current_context().meta.get(_COMMAND)
    observer = settings["observer"] = _Observer(given.get("quiet", False))
    try:
        yield settings
    except (NothingSaved, NoUsableCheckpoint) as error:
        if given.get("as_json"):
            unread = [{"path": p, "bytes": size} for p, size in getattr(error, "unread", ())]
            content = empty(error) if empty else {"runs": []}
            print_json({**content, "unread": unread, "error": str(error)})
        raise
    finally:
        observer.close()
