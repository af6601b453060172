"""`latest` looks at a few files of each older save, and answers as if it had looked at all."""

import os
import random
import shutil
from unittest import mock

import pytest

from ckptctl.formats.stepdirs import folder
from ckptctl.survey import skimming
from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.slow.disks import operations, paths
from tests.support import cli, cli_json

RANKS, FILES = 8, 25


def verl(run, saves=8):
    """Saved every ten minutes."""
    real = h.RUNS / "verl-ppo/global_step_50"
    for step in range(1, saves + 1):
        (actor := run / f"global_step_{step}/actor").mkdir(parents=True)
        shutil.copy(real / "data.pt", actor.parent)
        for kind in ("model", "optim", "extra_state"):
            for rank in range(RANKS):
                source = real / f"actor/{kind}_world_size_2_rank_0.pt"
                shutil.copy(source, actor / f"{kind}_world_size_{RANKS}_rank_{rank}.pt")
        h.date(actor.parent, h.START + 600 * step)
    (run / h.POINTER).write_text(str(saves))
    return run


def shard(run, step, kind="model"):
    return run / f"global_step_{step}/actor/{kind}_world_size_{RANKS}_rank_3.pt"


def answer(run):
    result = cli("latest", run, "--json", code=None)
    return result.exit_code, result.stdout, result.stderr


def as_in_full(run):
    found = answer(run)
    with mock.patch.object(skimming, "resolve", lambda *_: None):
        assert found == answer(run)
    return found


def looked_at(run):
    with operations("stat") as seen:
        cli("latest", run)
    return paths(seen, ".pt")


def test_the_marker_the_weights_and_the_state_of_one_rank_of_each_older_save(tmp_path):
    assert len({*looked_at(verl(tmp_path))}) == FILES + 7 * 3


def test_that_is_enough_to_warn_of_a_rollback(tmp_path):
    h.date(verl(tmp_path) / "global_step_3", h.START + 9000)
    assert "step 3 came after 5 steps" in as_in_full(tmp_path)[2]
    assert len({*looked_at(tmp_path)}) == FILES + 7 * 3


def test_and_of_one_that_was_killed_as_it_saved_an_older_step_again(tmp_path):
    for file in verl(tmp_path).glob("global_step_3/actor/model*"):
        os.utime(file, (h.START + 9000, h.START + 9000))
    said = as_in_full(tmp_path)[2]
    assert "step 3 came after 5 steps" in said and "parts of two attempts" in said


@pytest.mark.parametrize("step", [3, 7, 8])
def test_a_save_that_one_rank_wrote_again_does_not_move_the_point(step, tmp_path):
    os.utime(shard(verl(tmp_path), step), (h.START + 9000, h.START + 9000))
    found = answer(tmp_path)[:2]
    with mock.patch.object(skimming, "resolve", lambda *_: None):
        assert found == answer(tmp_path)[:2]


def test_nor_does_it_hide_that_the_newest_lacks_the_jobs_own_state(tmp_path):
    verl(tmp_path)
    state = min(h.RUNS.glob("dcp-2rank/**/.metadata")).parent
    for step in range(1, 8):
        own = shutil.copytree(state, tmp_path / f"global_step_{step}/ema")
        h.date(own, h.START + (9000 if step == 7 else 600 * step))
    os.utime(shard(tmp_path, 7), (h.START + 9000, h.START + 9000))
    as_in_full(tmp_path)
    assert cli_json("latest", tmp_path)["step"] == 7


@pytest.mark.parametrize("broken", [1, 2, 5])
@pytest.mark.parametrize("harm", [h.cut, os.unlink])
def test_an_older_save_is_checked_in_full_before_it_is_named(broken, harm, tmp_path):
    verl(tmp_path)
    for step in range(9 - broken, 9):
        harm(shard(tmp_path, step))
    shard(tmp_path, 8 - broken, "optim").write_bytes(b"")
    as_in_full(tmp_path)
    assert cli_json("latest", tmp_path)["step"] == 7 - broken
    assert (str(shard(tmp_path, 1)) in looked_at(tmp_path)) == (broken == 5 and harm is h.cut)


@pytest.mark.parametrize("empty", [[7], [6, 7]])
def test_broken_older_saves_do_not_excuse_what_the_newest_lacks(empty, tmp_path):
    verl(tmp_path)
    for step in (*empty, 8):
        h.remove(tmp_path / f"global_step_{step}/actor", "optim*")
    for step in empty:
        shard(tmp_path, step).write_bytes(b"")
    as_in_full(tmp_path)
    assert cli_json("latest", tmp_path)["step"] == empty[0] - 1


def test_saves_that_a_repair_put_in_order_stay_so(tmp_path):
    h.date(verl(tmp_path) / "global_step_3", h.START + 9000)
    os.utime(shard(tmp_path, 3), (h.START + 9005, h.START + 9005))
    cli("repair", tmp_path, "--to", 8, "--apply", "--stopped")
    assert as_in_full(tmp_path)[2] == ""


def test_a_finite_save_before_nan_ones_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "FEW_FILES", 0)
    run = shutil.copytree(h.FIXTURES / "nan-runs/hf-nan", tmp_path / "run")
    assert "NaN" in as_in_full(run)[2]


@pytest.mark.parametrize("name", ["verl-ppo", "dcp-2rank", "hf-2rank", *SPECIMENS])
def test_every_format_answers_as_after_a_full_look(name, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "FEW_FILES", 0)
    one, chance = SPECIMENS.get(name), random.Random(name)
    run = one.copy(tmp_path / "run") if one else h.copy(name, tmp_path)
    as_in_full(run)
    files = [file for file in h.files(run) if file.parent != run or (one and file.stat().st_size)]
    for file in chance.sample(files, 3):
        times = file.stat().st_mtime, file.stat().st_mtime
        file.write_bytes(file.read_bytes()[: chance.choice([0, 0, 9])])
        os.utime(file, times)
        as_in_full(run)
