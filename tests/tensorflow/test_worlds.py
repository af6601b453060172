import os

import pytest

from ckptctl.scan import load
from ckptctl.session import Session
from tests.jobs import SHARD, Job, codes, latest, steps_on_disk, write_series
from tests.support import FIXTURES, cli, cli_json, tree


def scan(path, **settings):
    with Session(settings) as session:
        return load.scan(session.finder(path).one(), session.options).run


def ranks(root, *steps):
    for rank, own in enumerate(steps):
        write_series(root / f"rank_{rank}", own)
    return root


def smaller(path):
    return [c.step for c in scan(path).checkpoints if c.smaller_world]


def test_checkpoints_from_before_the_world_grew_have_whole_weights(tmp_path):
    every = [500, 1000, 1500]
    run = scan(ranks(tmp_path, every, every, [1500], [1500]))
    assert [(c.weights_whole, c.consistent) for c in run.checkpoints] == [
        (True, False),
        (True, False),
        (True, True),
    ]


def test_a_world_that_shrank_and_grew_again_is_known_after_a_prune(tmp_path):
    ranks(tmp_path, [500, 1000, 1500, 2000], [500, 2000])
    assert smaller(tmp_path) == [1000, 1500]
    cli("prune", tmp_path, "--keep-step", 500, "--keep-step", 1500, "--apply")
    assert smaller(tmp_path) == [1500]


def test_a_lost_save_is_no_smaller_world(tmp_path):
    every = [500, 1000, 1500, 2000]
    assert smaller(ranks(tmp_path / "top", every, [500, 1500])) == []
    assert smaller(ranks(tmp_path / "middle", every, [1500, 2000], every)) == []
    write_series(tmp_path / "shared", every)
    assert smaller(ranks(tmp_path / "shared", [2000], [2000])) == []


def test_the_graph_is_a_side_file():
    (save,) = scan(FIXTURES / "tf-runs/v1-saver").checkpoints[-1].saves
    assert save.files[1].path.endswith(".meta")
    assert save.roles == ("mixed", "side", "mixed")


def test_every_file_has_a_role(tmp_path):
    (save,) = scan(write_series(tmp_path, [1])).checkpoints[0].saves
    assert save.roles == ("mixed", "mixed")


@pytest.mark.parametrize("size", [1, 3])
def test_ranks_past_the_world_size_that_were_still_saving_are_judged(tmp_path, size):
    job = Job(tmp_path, ranks=4).train(2000)
    os.truncate(job.file(4, 2000, SHARD), 10)
    world = ("--world-size", size)
    answer = cli("latest", tmp_path, "--step", *world)
    assert answer.stdout == "1500\n"
    assert f"--world-size is {size}" in answer.stderr
    assert "extra-ranks" in codes(tmp_path, *world)
    assert cli_json("repair", tmp_path, "--stopped", "--apply", *world)["step"] == 1500
    assert "1500" in (tmp_path / "iter_rank_03/checkpoint").read_text().splitlines()[0]


def test_a_prune_keeps_the_resume_point_of_ranks_past_the_world_size(tmp_path):
    job = Job(tmp_path, ranks=4).train(2000)
    for step in (1500, 2000):
        os.truncate(job.file(4, step, SHARD), 10)
    before = tree(tmp_path / "iter_rank_03")
    for _ in range(2):
        cli("prune", tmp_path, "--keep-last", 1, "--world-size", 1, "--apply")
        assert (steps_on_disk(tmp_path), latest(tmp_path)) == ([1000, 1500, 2000], 1000)
        assert tree(tmp_path / "iter_rank_03") == before


def test_a_prune_counts_the_damage_of_ranks_past_the_world_size(tmp_path):
    job = Job(tmp_path, ranks=4).train(2500)
    os.truncate(job.file(4, 2000, SHARD), 10)
    cli("prune", tmp_path, "--keep-last", 2, "--world-size", 1, "--apply")
    assert steps_on_disk(tmp_path) == [1500, 2000, 2500]


def test_a_prune_deletes_no_abandoned_save_of_ranks_past_the_world_size(tmp_path):
    job = Job(tmp_path, ranks=2).train(1500)
    cli("repair", tmp_path, "--to", 1000, "--stopped", "--apply")
    rules = ("--keep-last", 1, "--include-abandoned", "--include-unlisted", "--stopped")
    cli("prune", tmp_path, *rules, "--world-size", 1, "--apply")
    assert job.file(2, 1500).exists()


def test_a_rank_past_the_world_size_that_was_killed_in_a_save_is_judged(tmp_path):
    job = Job(tmp_path, ranks=4).train(1500).save(2000, only=[0, 1, 2, 3])
    assert latest(tmp_path, "--world-size", 1) == 1500
    # Nothing tells this from a job that shrank to three, so the user's word stands.
    answer = cli("latest", tmp_path, "--step", "--world-size", 3)
    assert (answer.stdout, "left out" in answer.stderr) == ("2000\n", True)
    staging = job.file(4, 2000, "_temp")
    staging.mkdir()
    (staging / "part-00000-of-00001.index").touch()
    assert latest(tmp_path, "--world-size", 3) == 1500


def test_a_rank_past_the_world_size_that_never_finished_a_save_is_missed(tmp_path):
    Job(tmp_path, ranks=3).save(500, only=[0, 1, 2])
    cli("latest", tmp_path, "--world-size", 1, code=4)


def test_ranks_past_the_world_size_that_stopped_earlier_are_left_alone(tmp_path):
    job = Job(tmp_path, ranks=4).train(1000).train(2500, only=[0, 1, 2])
    assert codes(tmp_path, "--world-size", 2) == []
    os.truncate(job.file(2, 2500, SHARD), 10)
    before = tree(tmp_path / "iter_rank_03")
    assert cli_json("repair", tmp_path, "--stopped", "--apply", "--world-size", 1)["step"] == 2000
    assert tree(tmp_path / "iter_rank_03") == before


def test_an_older_and_larger_attempt_that_went_further_is_left_alone(tmp_path):
    job = Job(tmp_path, ranks=4, keep=2).train(5000).restart(0)
    job.train(1500, only=[0, 1, 2])
    assert latest(tmp_path, "--world-size", 2) == 1500
