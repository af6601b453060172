"""Several runs at once: the same order, bounded memory, and a prompt end."""

import threading
from concurrent.futures import Executor, Future
from types import SimpleNamespace

import pytest

from ckptctl.errors import StorageError
from ckptctl.scan import overlap, workers
from ckptctl.storage import threads

PATIENCE = 20  # seconds, after which a test that would hang fails


class Listed:
    def __init__(self, size=1, overlaps=True):
        self.size, self.storage = size, SimpleNamespace(overlaps=overlaps)


def test_results_and_failures_keep_their_order_though_the_last_ends_first():
    failures, done = [], [threading.Event() for _ in range(5)]

    def tasks():
        for number in range(4):
            failures.append(f"before {number}")
            yield number, Listed()
        failures.append("after")
        done[4].set()
        raise StorageError("the search broke off")

    def scan(number, _):
        assert done[number + 1].wait(PATIENCE)
        done[number].set()
        return f"scan {number}"

    with pytest.raises(StorageError, match="broke off"):
        for _, result in overlap.scans(scan, tasks(), failures):
            failures.append(result)
    assert failures == [f"{w} {n}" for n in range(4) for w in ("before", "scan")] + ["after"]


SHARED = Listed()


@pytest.mark.parametrize(
    ("tree", "ahead", "held"),
    [
        (Listed, True, overlap.MOST_RUNS),
        (lambda: Listed(overlap.MOST_FILES // 3), True, 3),
        (lambda: Listed(overlap.MOST_FILES * 2), True, 1),
        (lambda: SHARED, True, 1),
        (lambda: Listed(overlaps=False), True, 0),
        (Listed, False, 0),
    ],
)
def test_how_far_it_looks_ahead(tree, ahead, held):
    drawn = []
    tasks = ((drawn.append(number) or number, tree()) for number in range(100))
    results = overlap.scans(lambda *_: None, tasks, [], ahead)
    assert max(len(drawn) - 1 - number for number, _ in results) == held


def test_an_interrupt_waits_for_no_read_and_starts_no_more():
    stuck, answered, ended, reads = threading.Event(), threading.Event(), threading.Event(), []

    def read(number):
        reads.append(number)
        stuck.set()
        assert answered.wait(PATIENCE)

    def scan(*_):
        try:
            threads.Threads().map(read, range(1000))
        finally:
            ended.set()

    def tasks():
        yield 0, Listed()
        assert stuck.wait(PATIENCE)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(overlap.scans(scan, tasks(), []))
    assert not ended.is_set()
    answered.set()
    assert ended.wait(PATIENCE) and len(reads) <= threads.WIDTH


class Deserted(Executor):
    def submit(self, *_):
        return Future()


def test_a_cluster_may_be_without_workers_for_a_while_and_is_given_up_once(monkeypatch):
    monkeypatch.setattr(workers, "_POLL_SECONDS", 2**-10)
    monkeypatch.setattr(workers, "PATIENCE", 3 * 2**-10)
    answers = [False, False, True, False, False, False, False]
    pool = workers.Workers(Deserted(), 1, "tcp://cluster", lambda: answers.pop(0))
    for left in (1, 0):
        with pytest.raises(StorageError, match="has had no worker"):
            list(pool.run(str, [1]))
        assert len(answers) == left
