"""Real TensorFlow resumes from a step that has been to S3 and back, and from an archive."""

import ckptctl
from tests.archive.helpers import KEEP_ONE, place
from tests.support import cli, tree
from tests.trainer.test_tensorflow import assert_at, trainer  # noqa: F401


def test_it_resumes_from_a_restored_step_and_in_an_archive(trainer, tmp_path, s3_store):  # noqa: F811
    run, cold, stopped = tmp_path / "run", tmp_path / "cold", {"apply": True, "stopped": True}
    trainer.run(run, saves=3)
    before = tree(run)
    ckptctl.archive(run, KEEP_ONE, to=s3_store.url, to_options=s3_store.options, **stopped)
    ckptctl.restore(run, **stopped)
    assert tree(run) == before
    cli("repair", run, "--to", 20, "--apply", "--stopped")
    assert_at(trainer.run(run, saves=2), 20)

    ckptctl.archive(run, to=cold, whole_run=True, **stopped)
    assert_at(trainer.run(place(cold)), 40)
    ckptctl.restore(run, [40], **stopped)
    assert_at(trainer.run(run, saves=1), 40)
    assert ckptctl.latest(run).step == 50
