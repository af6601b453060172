"""Today's commands, Python names and JSON include all of the first release's."""

import contextlib
import json
import shlex

import pytest

from tests.compatibility import interface
from tests.compatibility.release import recorded, unpack
from tests.support import cli

# Sentences for people may be reworded.
PROSE = {"message", "hint", "reason", "problem", "summary", "note", "error"}
LISTS_OF_PROSE = {"reasons", "notes"}


def differences(old, new, where):
    """What `new` has lost or changed. It may have more keys, and more findings."""
    key = where.rpartition(".")[2]
    if key in PROSE | LISTS_OF_PROSE and old:
        if type(new) is not type(old) or not new:
            yield f"{where} was {old!r}, and is {new!r}"
    elif key in LISTS_OF_PROSE | {"hint", "note"} and type(new) is type(old):
        return
    elif isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from differences(value, new[name], f"{where}.{name}")
            else:
                yield f"{where}.{name} is gone"
    elif key == "findings":
        for finding in old:
            if all(any(differences(finding, other, "")) for other in new):
                yield f"{where} had {finding}, and has {new}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{at}]")
    elif new != (pytest.approx(old, rel=1e-12) if isinstance(old, float) else old):
        yield f"{where} was {old!r}, and is {new!r}"


def test_every_command_flag_name_argument_and_field_is_still_there(tmp_path):
    assert sorted({*recorded("interface.json")} - {*interface.describe(unpack(tmp_path))}) == []


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """The release's answer and today's to each command, asked in the order that it was asked."""
    home, pairs = unpack(tmp_path_factory.mktemp("share")), {}
    with contextlib.chdir(home):
        for line, old in recorded("answers.json", home).items():
            result = cli(*shlex.split(line), "--json", "--db", home / "index.db", code=None)
            new = {"exit": result.exit_code, "json": json.loads(result.stdout or "null")}
            if line.startswith("report"):  # the size of the page
                old["json"]["bytes"] = (home / "report.html").stat().st_size
            pairs[line] = old, new
    return pairs


@pytest.mark.parametrize("line", recorded("answers.json"))
def test_the_exit_code_and_json_are_the_releases(line, answers):
    assert [*differences(*answers[line], "")] == []


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ({"step": 1}, {"step": 1, "more": 2}, True),
        ({"step": 1}, {"step": 2}, False),
        ({"step": None}, {}, False),
        ({"runs": [1]}, {"runs": [1, 2]}, False),
        ({"reason": "is cut"}, {"reason": "is truncated"}, True),
        ({"reason": "is cut"}, {"reason": None}, False),
        ({"reason": None}, {"reason": "is cut"}, False),
        ({"findings": [{"code": "a"}]}, {"findings": [{"code": "b"}, {"code": "a"}]}, True),
        ({"findings": [{"code": "a"}]}, {"findings": [{"code": "b"}]}, False),
    ],
)
def test_the_comparison_allows_additions_and_new_wording_only(old, new, same):
    assert any(differences(old, new, "")) is not same
