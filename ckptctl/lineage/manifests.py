"""Launch manifests: `key=value` lines or JSON, and what a single launch says of the ranks."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptctl import text
from ckptctl.errors import InputError
from ckptctl.lineage import secrets, values
from ckptctl.model import Finding, Run

MOST_BYTES = 1 << 20
_DEEPEST = 20
_PAIR = re.compile(r"(?:export +|declare -x +)?([^\s=:#][^=:]{0,199}?)\s*(=|:(?=\s|$))\s*(.*)")
_LAUNCH_KEY = re.compile(
    r"((launch|train|run)_)?(commands?|cmds?)(_?line)?(_?\d+)?|launch(es)?|argv"
)
_LAUNCHER = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(?:run|launch)|accelerate launch"
    r"|mpirun|mpiexec|horovodrun|srun)(?=\s)"
)


class Manifest(NamedTuple):
    values: dict[str, Any]  # with secrets masked
    skipped: tuple[int, ...] = ()  # lines that are no key=value


def parse(content: str, where: str) -> Manifest:
    content = text.uncoloured(content)
    start = content.lstrip()
    is_json = start.startswith("{") or re.match(r'\[\s*[\[{"\]\d]', start)
    found, skipped = (_json(content, where), []) if is_json else _pairs(content)
    if not found:
        raise InputError(f"{where} holds no key=value line and no JSON key. Check the file.")
    return Manifest(secrets.masked(found), tuple(skipped))


def _json(content: str, where: str) -> dict[str, Any]:
    try:
        found = json.loads(content, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} starts like JSON and is not: {error}. Fix it.") from None
    if not isinstance(found, dict):
        raise InputError(f"{where} is a JSON list. A manifest is one object, for one run.")
    level: list[Any] = [found]
    for _ in range(_DEEPEST):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise InputError(f"{where} nests deeper than the limit of {_DEEPEST} levels. Flatten it.")
    return found


def _lines(content: str) -> Iterator[tuple[int, int, str]]:
    """Number, indentation and text. A backslash continues a line, as in a shell."""
    parts: list[str] = []
    first = indent = 0
    for number, raw in enumerate([*re.split(r"\r\n?|\n", content), ""], 1):
        line = raw.strip()
        if not parts:
            first, indent = number, len(raw) - len(raw.lstrip())
            if not line or line.startswith("#"):
                continue
        parts.append(line.removesuffix(" \\").rstrip())
        if not line.endswith(" \\"):
            yield first, indent, " ".join(parts).strip()
            parts = []


def _unquoted(value: str) -> str:
    quoted = re.fullmatch(r""""([^"]*)"|'([^']*)'""", value)
    return quoted[1] or quoted[2] or "" if quoted else value


def _pairs(content: str) -> tuple[dict[str, Any], list[int]]:
    """A block's lines, or the values of a repeated key, become a list."""
    found: dict[str, list[str]] = {}
    blocks, skipped = set(), []
    block, depth = None, 0
    for number, indent, line in _lines(content):
        if block is not None and (indent > depth or line.startswith("- ")):
            found[block].append(line.removeprefix("- "))
            continue
        block, pair = None, _PAIR.fullmatch(line)
        # Command lines that lost their indentation hold "=" too.
        if pair is None or re.search(r"\s-", pair[1]):
            skipped.append(number)
        elif pair[2] == ":" and pair[3] in ("", "|"):
            block, depth = pair[1], indent
            blocks.add(block)
            found.setdefault(block, [])
        else:
            found.setdefault(pair[1], []).append(_unquoted(pair[3]))
    return {
        key: items if key in blocks or len(set(items)) > 1 else items[0]
        for key, items in found.items()
    }, skipped


def launches(manifest: Mapping[str, Any]) -> list[str]:
    found: list[str] = []
    for key, value in manifest.items():
        if not _LAUNCH_KEY.fullmatch(values.plain(key)):
            continue
        items = value if isinstance(value, list) else [value]
        if len(items) > 1 and any(str(item).startswith("-") for item in items):
            items = [items]  # one command, as its arguments
        for item in items:
            line = shlex.join(map(str, item)) if isinstance(item, list) else str(item or "")
            found += filter(str.strip, line.replace("\\\n", " ").splitlines())
    return found


def _flag(command: str, names: str, default: str = "") -> str:
    given = set(re.findall(rf"""\s(?:{names})(?:=|\s+)["']?([^\s"']+)""", command))
    return default if not given else given.pop() if len(given) == 1 else ""


def processes(command: str) -> int | None:
    """How many a command starts, where it says so in plain numbers."""
    launchers = list(_LAUNCHER.finditer(command))
    # Under srun, torchrun's own flags still give the whole world.
    launchers = [m for m in launchers if m[1] != "srun"] or launchers
    if len(launchers) != 1:
        return None
    launcher = launchers[0][1]
    # What follows the script is the script's own.
    rest = re.split(r"\.(?:py|sh)\b|\spython[\d.]*\s", command[launchers[0].end() :])[0]
    if launcher.startswith("torch"):
        factors = [_flag(rest, "--nproc[-_]per[-_]node"), _flag(rest, "--nnodes", "1")]
    elif launcher.startswith("accelerate"):
        factors = [_flag(rest, "--num[-_]processes"), "1"]
    else:
        factors = [_flag(rest, "-np|-n|--np|--ntasks|--num-proc"), "1"]
    if not all(re.fullmatch(r"[1-9]\d{0,5}", factor) for factor in factors):
        return None
    return int(factors[0]) * int(factors[1])


def findings(run: Run, manifest: Mapping[str, Any]) -> list[Finding]:
    """With several launches, nothing says which one wrote the run."""
    commands = launches(manifest)
    started = processes(commands[0]) if len(commands) == 1 else None
    if started is None or not run.ranks or {*run.ranks, *run.absent_ranks} == {*range(started)}:
        return []
    message = (
        f"The manifest's launch starts {started:,} process{'es' if started > 1 else ''}, "
        f"and the run has {text.writers(run.ranks)}."
    )
    hint = (
        f"If the launch is right: ckptctl audit {text.quote(run.path)} --world-size {started}. "
        "If not, attach the right manifest."
    )
    return [Finding("launch-mismatch", "warning", message, hint)]
