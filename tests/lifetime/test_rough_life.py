"""A run is copied, moved and damaged, and both its job and ckptctl are killed, in any order.

After each move nothing needed is lost, `latest` is the truth, and two commands that the messages
name are enough for `prune` to work. A failure prints the moves that led to it. EXAMPLES sets the
number of lives for each format.
"""

import logging
import os
import random

import pytest

from tests.lifetime.rough import RoughLife
from tests.lifetime.stamped import TRAINERS

MOVES = 24


@pytest.fixture(autouse=True)
def quiet_and_quick(caplog, monkeypatch):
    caplog.set_level(logging.ERROR, "ckptctl")  # its warnings would bury the moves
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 4))))
@pytest.mark.parametrize("format", TRAINERS)
def test_the_promises_hold_through_a_rough_life(format, seed, tmp_path):
    life = RoughLife(format, tmp_path, random.Random(f"{format} {seed}"), careful=seed % 2)
    life.train(4)
    for _ in range(MOVES):
        life.rng.choice(life.moves())()
        life.check()
        assert life.way_out() is not None
    life.ends_well()
