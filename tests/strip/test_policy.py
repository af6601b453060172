"""One policy file for prune, strip and archive."""

import re

import pytest

from ckptctl.changes.policies import Policies
from ckptctl.errors import InputError
from ckptctl.retention.policy import Policy, parse
from ckptctl.session import Session
from tests.strip import helpers as s
from tests.support import ROOT, cli


def test_the_guides_file_keeps_a_few_resumable_and_strips_the_milestones(tmp_path):
    guide = (ROOT / "docs/retention.md").read_text()
    [content] = (b for b in re.findall(r"```toml\n(.*?)```", guide, re.DOTALL) if "[strip]" in b)
    content = content.replace("= 3", "= 1").replace("10000", "20").replace("50000", "20")
    (file := tmp_path / "p.toml").write_text(content)
    runs = [s.copy("trainer", tmp_path / "runs" / name) for name in ("a", "release/b")]
    for command in ("prune", "strip"):
        cli(command, tmp_path / "runs", "--policy", file, "--apply", "--db", tmp_path)
    assert [*map(s.statuses, runs)] == [["weights-only", "consistent"], ["consistent"] * 2]


def test_a_section_shares_only_what_says_which_runs_are_touched():
    file = parse(
        'keep-every = 5\nfile-times = true\nexclude = "old"\nformats = ["all"]\n'
        '[strip]\nkeep-last = 1\nexclude = "paper"\n[[override]]\nruns = "a"\nkeep-last = 9',
        "p",
    )
    own = file.sections["strip"]
    assert own.for_run("/a") == Policy(keep_last=1)
    assert file.for_run("/a").keep_last == 9
    assert (file.exclude, own.exclude, own.formats) == (("old",), ("old", "paper"), ("all",))


@pytest.mark.parametrize(
    ("command", "content", "said"),
    [("strip", "keep-last = 3", "no [strip]"), ("prune", "[strip]\nkeep-last = 1", "no keep rule")],
)
def test_no_fate_borrows_anothers_rules(command, content, said, tmp_path):
    run, flags = s.copy("trainer", tmp_path / "run"), ["--keep-last", 1] * (command == "strip")
    (file := tmp_path / "p.toml").write_text(content)
    assert said in cli(command, run, "--policy", file, *flags, "--apply", code=2).stderr


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("strip = true", r"with \[strip\]"),
        ("[[strip]]\nkeep-last = 1", r"with \[strip\]"),
        ("[stirp]\nkeep-last = 1", "Did you mean strip"),
        ("[prune]\nkeep-last = 1", "at the top"),
        ("[strip]\nkeep-last = 0", r"p, \[strip\]: keep-last"),
        ("[strip]\nversion = 1", "top level"),
        ("[strip]\nformats = ['all']", "top level"),
        ("[strip.archive]\nkeep-last = 1", "top level"),
        ("[strip.override]\nruns = 'a'", r"\[\[strip.override\]\]"),
        ("[strip]\nto = 'x'", r"under \[archive\]"),
        ("[[archive.override]]\nruns = 'a'\nto = 'x'", r"under \[archive\]"),
        ("[archive]\nto = 3", "path or a URL"),
        ("[archive]\nto-options = 'secret=x'", "must be a table"),
    ],
)
def test_a_mistake_in_a_section_is_named(content, said):
    with pytest.raises(InputError, match=said):
        parse(content, "p")


def test_a_relative_destination_starts_from_the_file_and_two_must_agree(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f'[archive]\nto = "{name}-cold"\nto-options = {{ k = 1 }}')
    with Session({}) as session:
        one = Policies(session, tmp_path / "a", "archive", rules_needed=False)
        assert one.destination() == (f"{tmp_path}/a-cold", {"k": 1})
        both = Policies(session, [tmp_path / "a", tmp_path / "b"], "archive", rules_needed=False)
        with pytest.raises(InputError, match="disagree"):
            both.destination()
