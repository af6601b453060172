"""A policy or a metrics file that is misread deletes the wrong saves."""

import pytest

import ckptctl
from ckptctl import Policy
from ckptctl.errors import InputError
from ckptctl.retention import metrics, policy
from tests.jobs import write_series

BEST = 'keep-best = 1\nby = "loss"\nmetrics = "{}"\n'


def kept(run, policies):
    return [item.step for item in ckptctl.prune(run, policies).runs[0].keep]


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def test_file_times_spread_from_the_flag_to_a_file_and_never_from_a_file(tmp_path):
    run = write_series(tmp_path / "run", [1, 100, 200], times=())
    within = written(tmp_path / "within.toml", 'keep-within = "1s"')
    other = written(tmp_path / "other.toml", "keep-last = 1\nfile-times = true")
    assert kept(run, [within, Policy(keep_last=1)]) == kept(run, [within, other]) == [1, 100, 200]
    assert kept(run, [within, Policy(keep_last=1, file_times=True)]) == [200]


@pytest.mark.parametrize(("named", "best"), [("m.csv", 1), ("~/m.csv", 2), ("file://{}/m.csv", 2)])
def test_a_relative_metrics_path_starts_from_the_policy_file(named, best, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    written(tmp_path / "policies/m.csv", "step,loss\n1,1\n2,5\n3,5\n")
    written(tmp_path / "m.csv", "step,loss\n1,5\n2,1\n3,5\n")
    file = written(tmp_path / "policies/p.toml", BEST.format(named.format(tmp_path)))
    assert kept(write_series(tmp_path / "run", [1, 2, 3]), file) == [best, 3]


def test_a_run_that_no_rule_covers_is_refused(tmp_path):
    file = written(tmp_path / "p.toml", '[[override]]\nruns = "other"\nkeep-last = 1')
    with pytest.raises(InputError, match="no keep rule"):
        kept(write_series(tmp_path / "run", [1, 2]), file)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("big", True), ("big/", True), ("lab/b*", True), ("bi", False), ("big/more", False)],
)
def test_an_override_matches_whole_names(pattern, matches):
    file = policy.parse(f'keep-last = 1\n[[override]]\nruns = "{pattern}"\nkeep-last = 9', "p")
    assert file.for_run("/lab/big").keep_last == (9 if matches else 1)


def test_an_override_drops_only_the_rules_that_it_names():
    base = f"keep-last = 2\nkeep-step = 0\nfile-times = true\n{BEST.format('m.csv')}"
    own = "keep-best = false\nkeep-step = false\nfile-times = false"
    file = policy.parse(f'{base}[[override]]\nruns = "a"\n{own}', "p")
    assert file.for_run("/a") == Policy(keep_last=2)
    assert (file.for_run("/b").keep_step, file.for_run("/b").metric) == ([0], ("loss", False))


def test_one_exclude_needs_no_list():
    assert policy.parse('exclude = "old"', "p").exclude == ("old",)


@pytest.mark.parametrize("steps", [["100"], [-1], [1.5], "100", 100])
def test_a_step_to_keep_that_could_match_nothing_is_refused(steps):
    with pytest.raises(InputError, match="keep-step"):
        Policy(keep_step=steps)


@pytest.mark.parametrize(
    ("by", "metric"),
    [("a:b:max", ("a:b", True)), ("a:b", ("a:b", False)), ("max", ("max", False))],
)
def test_only_a_last_min_or_max_after_a_colon_is_a_direction(by, metric):
    assert Policy(keep_best=1, by=by).metric == metric


@pytest.mark.parametrize(
    "content",
    [
        "eval/step,Step,loss\n7,1,2\n",
        "a/b/step,loss\n1,2\n",
        "iter,Global Step,loss\n7,1,2\n",
        "step,loss\n1,9\n1,2\n#1,9\n2,N/A\nNone,3\n",
        '{"step": 1, "data": {"loss": 2, "step": 7}}\n',
        '{"step": 1, "loss": 2}\n\n{"step": 2}\n{"step": 3, "lo\n',
    ],
)
def test_a_value_goes_to_its_own_step(content):
    assert metrics.parse(content, "loss", "m") == {1: 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"step": 1, "acc": 2}\n', "no column"),
        ('{"step": 1, "lo\n', "no column"),
        ('{"step": 1, "lo\n{"step": 2, "loss": 2}\n', "not JSON"),
        ('{"step": 1, "loss": 2}\n[3]\n', "not a JSON object"),
    ],
)
def test_json_lines_that_cannot_be_trusted_are_refused(content, cause):
    with pytest.raises(InputError, match=cause):
        metrics.parse(content, "loss", "m")


def test_an_override_matches_a_name_that_looks_like_a_pattern():
    file = policy.parse('keep-last = 1\n[[override]]\nruns = "lr[0.1]"\nkeep-last = 9', "p")
    assert file.for_run("/lab/lr[0.1]").keep_last == 9
