"""What the ckptctl that can be imported offers, as lines that a later version must keep.

The release ran this file to write fixtures/release-1/interface.json, so it imports no test.
"""

import inspect
import json
import sys
import typing
from collections.abc import Mapping
from pathlib import Path

import click

import ckptctl
from ckptctl.cli import main


def commands(command=main, name="ckptctl"):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    yield f"{name} requires {[option.opts[-1] for option in options if option.required]}"
    yield f"{name} requires {sum(argument.required for argument in arguments)} arguments"
    for position, argument in enumerate(arguments):
        yield f"{name} takes argument {position + 1}"
        if argument.nargs == -1:
            yield f"{name} takes argument {position + 1} many times"
    for option in options:
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}" if option.is_flag else f"{name} {flag} VALUE"
            yield from (f"{name} {flag} {value}" for value in getattr(option.type, "choices", ()))
            if option.multiple:
                yield f"{name} {flag} is repeatable"
    for word, below in getattr(command, "commands", {}).items():
        yield from commands(below, f"{name} {word}")


def names(module=ckptctl, home="ckptctl"):
    for word in module.__all__:
        value, name = getattr(module, word), f"{home}.{word}"
        yield name
        if inspect.ismodule(value):
            yield from names(value, name)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{name}.exit_code is {value.exit_code}"
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from _parameters(name, value)


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    yield f"{name} requires {[p.name for p in named if p.default is p.empty]}"
    for position, p in enumerate(named):
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name} takes {p.name} as argument {position + 1}"
        if p.kind is not p.POSITIONAL_ONLY:
            yield f"{name} takes {p.name}="
        if p.default is not p.empty:
            yield f"{name} has the default {p.name}={p.default!r}"
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            (settings,) = typing.get_args(typing.get_type_hints(function)[p.name])
            yield from (f"{name} takes {key}=" for key in settings.__annotations__)


def fields(name, value):
    """Each attribute that a result has, however deep, and whatever its class is now called."""
    if type(value).__module__.startswith("ckptctl"):
        inherited = dir(tuple) if isinstance(value, tuple) else ()
        if inherited:  # callers may unpack it
            yield f"{name} unpacks to {', '.join(value._fields)}"
        for field in dir(value):
            if not field.startswith("_") and field not in inherited:
                yield f"{name}.{field}"
                yield from fields(f"{name}.{field}", getattr(value, field))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from fields(f"{name}[]", item)
    elif isinstance(value, bool | int | str) and name.endswith("()"):
        yield f"{name} returns {type(value).__name__}"


def results(home):
    """Call every function on an unpacked share. This changes the share."""
    runs, lineage, last = home / "runs", ckptctl.lineage, ckptctl.Policy(keep_last=1)
    calls = [
        (ckptctl.audit, [runs, home / "corrupt"]),
        (ckptctl.verify, home / "corrupt"),
        (ckptctl.index, runs),
        (ckptctl.latest, home / "repaired/tensorflow"),
        (ckptctl.latest, runs / "crashed"),
        (ckptctl.ls, runs),
        (ckptctl.drift, runs),
        (ckptctl.prune, runs, last),
        (ckptctl.repair, runs / "crashed"),
        (ckptctl.undo, home / "trashed/tensorflow"),
        (ckptctl.empty_trash, home / "trashed/tensorflow"),
        (ckptctl.report, runs, home / "report.html"),
        (ckptctl.pin, runs / "pretrain", 1200),
        (ckptctl.unpin, runs / "pretrain", 1200),
        (lineage.show, runs / "pretrain"),
        (lineage.show, runs / "finetune"),
        (lineage.identify, home / "exported/model"),
        (lineage.attach, runs / "finetune", home / "launch.txt"),
        (lineage.link, runs / "rotated", runs / "pretrain", 1200),
        (lineage.unlink, runs / "rotated", runs / "pretrain"),
        (lineage.trials,),
        (lineage.import_trials, home / "trials.csv"),
        (lineage.forget_trials, home / "trials.csv"),
    ]
    for function, *arguments in calls:
        yield from fields(f"{function.__name__}()", function(*arguments, db=home / "index.db"))
    yield from fields("Policy()", last)


def describe(home):
    return sorted({*commands(), *names(), *results(home)})


if __name__ == "__main__":
    print(json.dumps(describe(Path(sys.argv[1])), indent=0))
