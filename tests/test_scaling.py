"""No command's work is quadratic in ranks.

Work is counted in lines run, and in comparisons of ranks: `rank in some_tuple` is one line.
"""

import os
import sys
import threading
from dataclasses import replace

import pytest

import ckptctl
from ckptctl.analysis import overview
from tests.formats import helpers
from tests.jobs import Job
from tests.support import cli, in_ci

PACKAGE = os.path.dirname(ckptctl.__file__)


def lines_run(action):
    """By function, so that a small quadratic term cannot hide behind a large linear one."""
    counts = {}

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return None
        key = (code.co_filename, code.co_qualname)
        counts[key] = counts.get(key, 0) + 1
        return trace

    before = sys.gettrace(), threading.gettrace()
    sys.settrace(trace), threading.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before[0]), threading.settrace(before[1])
    return counts


def untidy_tensorflow(top, ranks):
    """Half the ranks miss a step, the job rolls back, and the last save is torn."""
    half = range(ranks // 2)
    job = Job(top / "run", ranks=ranks).train(500).save(1000, only=half).train(1500)
    return job.restart(500).train(1000).save(1500, only=half).root


def grown_tensorflow(top, ranks):
    return Job(top / "run", ranks=ranks).train(1000, only=range(ranks // 2)).train(2000).root


def widened(name, pattern, rename):
    def build(top, ranks):
        run = helpers.copy(name, top)
        for save in helpers.saves(run)[:-1]:  # the last keeps two ranks
            for file in [*save.glob(pattern)]:
                for rank in range(ranks):
                    if not (copy := file.with_name(rename(file.name, rank, ranks))).exists():
                        os.link(file, copy)
            for file in [*save.glob("*/*_size_2_*")]:
                file.unlink()
        return run

    return build


RUNS = {
    "untidy": untidy_tensorflow,
    "grown": grown_tensorflow,
    "trainer": widened("hf-2rank", "rng_state_0.pth", lambda _, rank, __: f"rng_state_{rank}.pth"),
    "verl": widened(
        "verl-ppo", "actor/*_rank_0.pt", lambda n, r, w: n.replace("2_rank_0", f"{w}_rank_{r}")
    ),
    "dcp": widened("dcp-per-rank", "__0[._]*", lambda n, r, _: n.replace("__0", f"__{r}")),
}


@pytest.mark.parametrize("kind", in_ci(RUNS, ["untidy", "trainer"]))
def test_four_times_the_ranks_is_about_four_times_the_work(tmp_path, kind):
    def work(ranks):
        (top := tmp_path / str(ranks)).mkdir()
        run, apply = RUNS[kind](top, ranks), ("--apply", "--stopped")
        commands = [
            ("latest",), ("latest", "--world-size", ranks // 4), ("audit",), ("ls",), ("drift",),
            ("audit", "--world-size", 2 * ranks), ("verify",), ("report", "-o", top / "r.html"),
            ("repair", *apply), ("prune", "--keep-last=1", "--trash", *apply), ("undo", *apply),
            ("prune", "--keep-last=1", "--trash", *apply), ("empty-trash",),
        ]  # fmt: skip
        db = ("--db", top / "index.db")
        return lines_run(lambda: [cli(c[0], run, *c[1:], *db, code=None) for c in commands])

    few, many = work(12), work(48)
    assert sum(many.values()) > 1.5 * sum(few.values())
    steep = {k: (few[k], n) for k, n in many.items() if n > 2000 and n > 8 * few.get(k, n)}
    assert not steep


class Rank(int):
    compared = 0
    __hash__ = int.__hash__

    def __eq__(self, other):
        Rank.compared += 1
        return int(self) == int(other)


def test_the_map_of_a_save_that_lacks_many_ranks(tmp_path):
    path = helpers.copy("hf-2rank", tmp_path)
    (path / "checkpoint-40/rng_state_999.pth").write_bytes(b"x")
    run = helpers.scan(path)
    last = run.checkpoints[-1]
    problem = replace(last.saves[0].problem, ranks=tuple(map(Rank, last.saves[0].problem.ranks)))
    last = replace(last, saves=(last.saves[0]._replace(problem=problem),))
    Rank.compared = 0
    rows = overview.draw(replace(run, checkpoints=(last,)), None).rows
    assert [(len(row.ranks), row.cells) for row in rows] == [(2, "w"), (997, "b"), (1, "w")]
    assert Rank.compared < 5000
