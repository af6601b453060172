"""The real DeepSpeed, on two ranks, resumes from what `repair` and `prune` leave."""

import json
import subprocess
import sys

from tests.formats import engines as e
from tests.formats import helpers as h
from tests.support import FIXTURES, cli, cli_json, need


def train(*jobs, killed=False):
    """Starting takes far longer than training, so the same processes run every job."""
    command = [sys.executable, FIXTURES / "make_deepspeed_runs.py", *jobs]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert bool(done.returncode) == killed, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"resumed"')]


def test_deepspeed_resumes_after_a_repair_and_after_a_prune(tmp_path):
    need("torch", "deepspeed", "transformers", "accelerate")
    runs = {"zero3": tmp_path / "killed"}
    [unbroken] = train(
        f"zero3:{tmp_path}/unbroken:10", f"zero3:{runs['zero3']}:6:kill", killed=True
    )
    assert "rank_1" in h.problems(e.scan(runs["zero3"]))[6]
    (runs["zero3"] / "latest").write_text("global_step6")  # older versions did not wait for rank 1

    runs |= {name: e.copy(name, tmp_path) for name in ("zero2", "zero1-tags", "trainer-zero3")}
    h.cut(runs["zero2"] / "global_step6" / e.shard(1))
    h.remove(runs["zero1-tags"], "latest", "best", f"epoch3/{e.MODEL}")
    h.remove(runs["trainer-zero3"], f"checkpoint-6/global_step6/{e.shard(1)}")

    def resume(until):
        named = [cli_json("latest", path, "--check", "data")["step"] for path in runs.values()]
        results = train(*(f"{name}:{path}:{until}" for name, path in runs.items()))
        assert [result["resumed"] for result in results] == named
        return named, results[0]["weights"]

    for path in runs.values():
        cli("repair", path, "--apply", "--stopped")
    assert resume(8)[0] == [4] * len(runs)
    assert [len(e.prune(path)) for path in runs.values()] == [1] * len(runs)
    assert resume(10) == ([8] * len(runs), unbroken["weights"])
    cli("verify", *runs.values())
