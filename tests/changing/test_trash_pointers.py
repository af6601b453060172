"""`empty-trash` heeds the pointers that prune does."""

from tests.jobs import write_series
from tests.support import cli, cli_json


def test_a_second_state_files_pointer_keeps_the_trash(tmp_path):
    run = write_series(tmp_path / "run", [500, 1000, 1500])
    cli("prune", run, "--keep-last=1", "--trash", "--apply", "--stopped")
    (run / "checkpoint_best").write_text('model_checkpoint_path: "ckpt-500"\n')
    assert cli_json("empty-trash", run)["files"] == 0
    (run / "checkpoint_best").write_text('model_checkpoint_path: "ckpt-1500"\n')
    assert cli_json("empty-trash", run)["files"]
