"""The command as a shell meets it."""

import os
import pty
import random
import re
import subprocess
import sys

import pytest

import ckptctl
from ckptctl.scan import forking
from tests.jobs import Job, write_series
from tests.support import FIXTURES, ROOT, cli, cli_json

COMMAND = [sys.executable, "-m", "ckptctl"]
RUN = FIXTURES / "tf-runs/rollback"


def on_a_terminal(*args, **env):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", **env}
    process = subprocess.Popen([*COMMAND, *args], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    output = b""
    try:
        while chunk := os.read(ours, 65536):
            output += chunk
    except OSError:
        pass
    process.wait()
    os.close(ours)
    return output.decode()


def test_version():
    assert cli("--version").stdout == f"ckptctl {ckptctl.__version__}\n"


def test_every_public_name_loads():
    assert all(getattr(ckptctl, name) for name in ckptctl.__all__)
    assert callable(ckptctl.index) and callable(ckptctl.lineage.show)


def test_colour_and_progress_only_on_a_terminal():
    colour = re.compile(r"\x1b\[[\d;]*3[1-6]m")
    shown = on_a_terminal("verify", RUN)
    assert colour.search(shown) and "Verifying" in shown
    assert not colour.search(on_a_terminal("verify", RUN, NO_COLOR="1"))
    piped = subprocess.run([*COMMAND, "verify", RUN], capture_output=True, check=True)
    assert (piped.stderr, b"\x1b" in piped.stdout) == (b"", False)


def test_a_closed_pipe_and_an_ascii_locale():
    process = subprocess.Popen(
        [*COMMAND, "ls", FIXTURES / "rank-02"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert process.stderr.read() == b""
    process.wait()
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*COMMAND, "ls", FIXTURES / "tf-runs"], capture_output=True, env=env)
    assert (result.returncode, result.stderr) == (0, b"")


def test_shell_completion():
    env = {"_CKPTCTL_COMPLETE": "bash_complete", "COMP_WORDS": "ckptctl la", "COMP_CWORD": "1"}
    result = subprocess.run(COMMAND, env={**os.environ, **env}, capture_output=True, text=True)
    assert result.stdout == "plain,latest\n"


def test_latest_imports_only_what_it_needs():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "latest", RUN],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    heavy = {"tensorflow", "torch", "fsspec", "sqlite3", "rich", "pendulum", "jinja2", "numpy"}
    assert not imported & heavy


def test_a_name_that_is_not_utf8(tmp_path):
    run = write_series(tmp_path / os.fsdecode(b"caf\xe9"), [1, 2])
    assert cli("latest", run).stdout_bytes == os.fsencode(run) + b"/ckpt-2\n"
    assert "caf" in cli("audit", tmp_path).stdout
    cli("prune", tmp_path, "--keep-last", 1, "--apply")


def test_a_damaged_256_rank_audit_fits_on_one_screen(tmp_path, monkeypatch, private_index):
    job = Job(tmp_path, ranks=256).train(7000)
    rng = random.Random(0)
    for _ in range(40):
        job.file(rng.randrange(257), rng.randrange(4, 15) * 500).write_bytes(bytes(60))
    monkeypatch.chdir(tmp_path.parent)
    assert len(on_a_terminal("audit", "--quiet", tmp_path).splitlines()) <= 24

    # A run of this size is read in forked processes, which must change nothing.
    forked = cli_json("audit", tmp_path, "--db", f"{private_index}.a", code=1)
    monkeypatch.setattr(forking, "WORTH_FORKING", 10**9)
    assert cli_json("audit", tmp_path, "--db", f"{private_index}.b", code=1) == forked


def test_the_command_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/generate_reference.py", "--check"], check=True)


def test_every_finding_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "ckptctl").rglob("*.py"))
    used = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    documented = set(re.findall(r"^\| `([a-z-]+)`", (ROOT / "docs/findings.md").read_text(), re.M))
    assert used == documented


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


@pytest.mark.parametrize(
    ("state", "expected"), [("empty", ""), ("first", ""), ("whole", "ckpt-1"), ("broken", None)]
)
def test_the_slurm_recipe(tmp_path, state, expected):
    recipe = re.search(r"```bash\n(.*?)```", (ROOT / "docs/resume.md").read_text(), re.DOTALL)[1]
    run = tmp_path / "run"
    if state == "first":
        Job(run).save(1, only=[0])
    elif state != "empty":
        Job(run).train(1, every=1).save(2, only=[0])
    if state == "broken":
        (run / "ckpt-1.index").unlink()
    stand_ins = (
        f'srun() {{ echo "started $*"; }}; ckptctl() {{ {sys.executable} -m ckptctl "$@"; }}\n'
    )
    script = stand_ins + recipe.replace("/data/runs/electra", str(run)).replace("NTASKS", "RANKS")
    env = {**os.environ, "SLURM_RANKS": "2"}
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=env)
    assert ("started" in result.stdout) == (expected is not None)
    if expected:
        assert f'model_checkpoint_path: "{expected}"' in (run / "checkpoint").read_text()
