"""Keep rules, as flags, as TOML and as the retention guide shows them."""

import re
import shlex

import pytest

from tests.jobs import DATA_BYTES, INDEX_BYTES, START, Job, write_bundle, write_series, write_state
from tests.support import ROOT, cli, cli_json

STEPS = [100, 200, 300, 400, 500]


def kept(path, *args):
    (run,) = cli_json("prune", path, *args)["runs"]
    return [item["step"] for item in run["keep"]]


@pytest.fixture
def run(tmp_path):
    return write_series(tmp_path / "run", STEPS)


def timelines():
    guide = (ROOT / "docs/retention.md").read_text()
    return re.findall(r"```timeline\nstep +(.*)\nhour +(.*)\n((?:.+\n)+?)```", guide)


def test_the_guide_has_its_timelines():
    assert len(timelines()) >= 3


@pytest.mark.parametrize(("steps", "hours", "rows"), timelines())
def test_the_guides_timelines(tmp_path, steps, hours, rows):
    monday = 1_724_025_600
    steps = [int(step) for step in steps.split()]
    write_series(tmp_path, steps, [monday + 3600 * float(hour) for hour in hours.split()])
    for row in rows.splitlines():
        marks, _, flags = row.partition("--")
        expected = [step for step, mark in zip(steps, marks.split(), strict=True) if mark == "K"]
        assert kept(tmp_path, *shlex.split(f"--{flags}")) == expected, row


@pytest.mark.parametrize(
    "args",
    [
        "",
        "--keep-last 0",
        "--keep-every -5",
        "--keep-last 1 --keep-last 5",
        "--keep-within PT",
        "--keep-within P4294967296D",
        "--keep-within P1M",
        "--keep-within 1M",
        "--keep-within 1200",
        "--keep-within 0h",
        "--keep-size 0",
        "--keep-size lots",
        "--keep-best 1",
        "--keep-best 1 --by loss",
        "--keep-best 1 --by loss --metrics absent.csv",
        "--keep-last 1 --by loss",
        "--keep-last 1 --grace soon",
        "--file-times",
    ],
)
def test_refused_policies(run, args):
    cli("prune", run, *args.split(), "--apply", code=2)
    assert len(list(run.glob("*.index"))) == 5


@pytest.mark.parametrize("duration", ["200s", "PT200S", "3m20s", "3 min 20 s"])
def test_durations(run, duration):
    assert kept(run, "--keep-within", duration) == [300, 400, 500]


def test_size(run):
    each = len(INDEX_BYTES) + len(DATA_BYTES)
    assert kept(run, "--keep-size", 3 * each) == [300, 400, 500]
    assert kept(run, "--keep-size", 3 * each - 1) == [400, 500]
    assert kept(run, "--keep-size", "1kB") == [500]
    assert kept(run, "--keep-size", "1kB", "--check", "state") == STEPS


def test_a_rule_keeps_what_it_cannot_judge(tmp_path):
    Job(tmp_path, ranks=0, timestamps=False).train(2000)
    for rule in (["--keep-within", "10m"], ["--keep-daily", 1]):
        assert len(kept(tmp_path, *rule)) == 4
    assert kept(tmp_path, "--keep-within", "10m", "--file-times") == [1500, 2000]
    write_bundle(tmp_path / "best")
    write_state(tmp_path, ["best", "ckpt-500", "ckpt-1000", "ckpt-1500", "ckpt-2000"])
    assert kept(tmp_path, "--keep-every", 1000) == [None, 1000, 2000]


def test_a_future_timestamp_ages_nothing(tmp_path):
    write_series(tmp_path, STEPS, [START + 100, START + 200, START + 300, START + 400, 9e9])
    assert kept(tmp_path, "--keep-within", "100s") == [300, 400, 500]
    assert kept(tmp_path, "--keep-daily", 1) == [400, 500]


def test_counting_rules_skip_the_broken(run):
    (run / "ckpt-400.index").write_bytes(b"")
    assert kept(run, "--keep-last", 2, "--grace", 0) == [300, 500]


CSV = "step,loss\n100,0.5\n200,0.25\n400,0.75\n500,nan\n"


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace(".", ",").encode(),
        b"Run 7, by caf\xe9\n\n Step , Loss \n100,0.5\n\n200.0,2.5e-1\n,\n400,0.75\n",
        b'"global_step","acc","loss"\n100,1,"0.5"\n200,1,0.9\n200,1,0.25\n300,1,\n400,1,0.75\n',
        b'{"step":100,"loss":0.5}\n{"step":200,"loss":0.25}\n{"step":300,"lr":1}\n'
        b'{"step":400,"loss":0.75}\n{"step":500,"lo',
    ],
)
def test_best_from_metrics_as_people_save_them(run, tmp_path, content):
    (tmp_path / "m").write_bytes(content)
    args = ("--keep-best", 1, "--metrics", tmp_path / "m", "--by")
    assert kept(run, *args, "loss") == [200, 300, 500]
    assert kept(run, *args, "loss:max") == [300, 400, 500]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,acc\n100,1\n", "no column 'loss'"),
        ("epoch,loss\n1,1\n", "named step"),
        ("step,loss,loss\n100,1,2\n", "2 columns"),
        ("step,loss\n100,low\n", "line 2"),
        ("step,loss\n100,0,5\n", "more cells"),
        ("step;loss\n100;1,234\n", "decimals or thousands"),
        ('{"step": 100\n{"step": 200}\n', "line 1"),
        ("", "named step"),
    ],
)
def test_metrics_that_refuse_the_prune(run, tmp_path, content, cause):
    (tmp_path / "m.csv").write_text(content)
    args = ("--keep-best", 1, "--metrics", tmp_path / "m.csv", "--by", "loss")
    message = cli("prune", run, *args, code=2).stderr
    assert cause in message and "m.csv" in message


def test_each_run_needs_its_own_metrics(tmp_path):
    for name, best in (("a", 100), ("b", 200)):
        write_series(tmp_path / name, [100, 200, 300])
        rows = "".join(f"{step},{abs(step - best)}\n" for step in (100, 200, 300))
        (tmp_path / name / "m.csv").write_text("step,loss\n" + rows)
    args = ("prune", tmp_path, "--keep-best", 1, "--by", "loss", "--metrics")
    cli(*args, tmp_path / "a/m.csv", code=2)
    runs = cli_json(*args, "{run}/m.csv")["runs"]
    assert [[k["step"] for k in run["keep"]] for run in runs] == [[100, 300], [200, 300]]


def test_a_policy_file_with_overrides(tmp_path):
    for name in ("main", "sweep-1"):
        write_series(tmp_path / name / "checkpoints", STEPS)
    policy = tmp_path / "policy.toml"
    text = 'keep-last = 2\nkeep_every = 200\n[[override]]\nruns = "sweep-*"\nkeep-every = false\n'
    policy.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert kept(tmp_path / "main", "--policy", policy) == [200, 400, 500]
    assert kept(tmp_path / "sweep-1/checkpoints", "--policy", policy) == [400, 500]
    assert kept(tmp_path / "sweep-1", "--policy", policy, "--keep-step", 100) == [100, 400, 500]


def test_the_guides_policy_file_is_valid(run, tmp_path):
    guide = (ROOT / "docs/retention.md").read_text()
    (tmp_path / "p.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    assert kept(run, "--policy", tmp_path / "p.toml") == [300, 400, 500]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("keep-lsat = 3", "Did you mean keep-last?"),
        ("keep-last = 0", "1 or more"),
        ("keep-last = true", "1 or more"),
        ("keep-last = 1.5", "1 or more"),
        ("keep-within = 7", "duration"),
        ("keep-within = 7d", "not valid TOML"),
        ('keep-step = "5"', "list of steps"),
        ("version = 2\nkeep-last = 1", "Upgrade"),
        ("keep-last = 1\n[[override]]\nkeep-last = 2", "which runs"),
        ('keep-last = 1\n[[override]]\nruns = "x"\nkeep = 2', "unknown key"),
        ('[[override]]\nruns = "other"\nkeep-last = 2', "no keep rule"),
        ("", "no keep rule"),
    ],
)
def test_refused_policy_files(run, tmp_path, content, cause):
    (tmp_path / "p.toml").write_text(content)
    assert cause in cli("prune", run, "--policy", tmp_path / "p.toml", code=2).stderr
