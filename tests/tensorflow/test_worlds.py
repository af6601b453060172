from ckptctl.scan import load
from ckptctl.session import Session
from tests.jobs import write_series
from tests.support import FIXTURES, cli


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
    assert save.bytes_by_role()["side"] == save.files[1].size
    assert save.roles == ("mixed", "side", "mixed")
