"""A run is copied, moved and damaged, and both its job and ckptctl are killed, in any order.

After each move nothing needed is lost, `latest` is the truth, and two commands that the messages
name are enough for `prune` to work. A failure prints the moves that led to it. EXAMPLES sets the
number of lives for each format and each of its surroundings.
"""

import logging
import os
import random

import pytest

from tests.lifetime.rough import RoughLife
from tests.lifetime.stamped import TRAINERS
from tests.lifetime.surroundings import Surroundings
from tests.support import in_ci

# One life more where a repair leaves the saves that it abandons in the run.
LIVES = [
    (format, seed)
    for format, trainer in TRAINERS.items()
    for seed in range(int(os.environ.get("EXAMPLES", in_ci(2 + trainer.forgets, 1))))
]
ELSEWHERE = [
    (format, where, seed)
    for seed in range(int(os.environ.get("EXAMPLES", 0)))
    for format in TRAINERS
    for where in ("dated", "nested", "dated+nested")
] or [(format, "dated+nested", 1) for format in in_ci(TRAINERS, ["dcp"])]


@pytest.fixture(autouse=True)
def quiet_and_quick(caplog, monkeypatch):
    caplog.set_level(logging.ERROR, "ckptctl")  # its warnings would bury the moves
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize(("format", "seed"), LIVES)
def test_the_promises_hold_through_a_rough_life(format, seed, tmp_path):
    life = RoughLife(format, tmp_path, random.Random(f"{format} {seed}"), careful=seed % 3 > 0)
    life.train(4)
    moves = life.moves()
    for move in life.rng.sample(moves, len(moves)):
        move()
        life.check()
        assert life.way_out() is not None
    life.ends_well()


@pytest.mark.parametrize(("format", "where", "seed"), ELSEWHERE)
def test_they_hold_on_a_store_and_below_another_run(format, where, seed, tmp_path, monkeypatch):
    rng, kinds = random.Random(f"{format} {where} {seed}"), dict.fromkeys(where.split("+"), True)
    Surroundings(format, tmp_path, rng, monkeypatch, careful=seed % 3 < 2, **kinds).live()
