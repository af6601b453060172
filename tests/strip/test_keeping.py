"""The rarer reasons for which resume state stays where it is."""

from dataclasses import replace

import fsspec
import pytest

from ckptctl.formats import registry
from ckptctl.model import File
from ckptctl.retention import stripping
from ckptctl.storage.local import LocalStorage
from tests.changing.values import saved
from tests.formats import helpers as h
from tests.strip import helpers as s
from tests.support import cli, tree


def test_a_damaged_save_and_one_stripped_by_hand_keep_what_they_have(tmp_path):
    run = s.copy("trainer", tmp_path / "run")
    h.remove(run, "checkpoint-10/optimizer.pt", "checkpoint-20/scheduler.pt")
    stripped, reasons = s.strip(run)
    assert stripped == [30] and "already" in reasons[10] and "damaged" in reasons[20]


def test_one_part_that_must_stay_whole_holds_back_the_others():
    checkpoint = saved(1)
    model, optimizer = File("/r/a/model", 1, 0, ""), File("/r/a/optimizer", 1, 0, "")
    split = checkpoint.saves[0]._replace(
        path="/r/a", files=(model, optimizer), roles=("weights", "resume")
    )
    mixed = split._replace(path="/r/b", files=(model,), roles=("mixed",))
    state = {"/r/a": [optimizer], "/r/b": []}
    assert not stripping.obstacle(replace(checkpoint, saves=(split,)), state)
    assert "share files" in stripping.obstacle(replace(checkpoint, saves=(split, mixed)), state)
    assert "not whole" in stripping.obstacle(
        replace(checkpoint, saves=(split,), complete=False), state
    )
    gone = mixed._replace(presence="pruned")
    assert "is gone" in stripping.obstacle(replace(checkpoint, saves=(split, gone)), state)


def test_a_step_that_lacks_a_whole_part_keeps_its_state(tmp_path):
    layout = tmp_path / "layout.toml"
    layout.write_text(
        'name = "mine"\nparts = ["actor", "critic"]\nsave = "it{step}"\nmarker = "done"\n'
        '[needed]\nweights = ["w.dat"]\nresume = ["moments.dat"]'
    )
    for save in ("actor/it1", "actor/it2", "actor/it3", "critic/it1", "critic/it3"):
        (tmp_path / "run" / save).mkdir(parents=True)
        for name in ("done", "w.dat", "moments.dat"):
            (tmp_path / "run" / save / name).write_text("x")
    h.date(tmp_path / "run", h.START)
    assert s.strip(tmp_path / "run", "--layout", layout)[0] == [1]


def test_a_loose_file_that_cannot_be_read_may_hold_weights(tmp_path):
    (path := tmp_path / "optim_1.pt").write_text("of no known kind")
    state = [h.STORAGE.stat(str(path))]
    assert [*registry.get("files").with_weights(h.STORAGE, saved(1).saves[0], state)] == state


@pytest.mark.parametrize("stuck", [0, 1])
def test_what_describes_a_file_stays_as_long_as_that_file(stuck, tmp_path, monkeypatch):
    run, real = s.copy("trainer-fsdp", tmp_path / "run"), LocalStorage.delete
    save = run / "checkpoint-10"
    before, shard = tree(save), str(sorted(save.glob("optimizer_0/*.distcp"))[stuck])

    def delete(self, root, files):
        failed = {file.path: "It is busy" for file in files if file.path == shard}
        return failed | real(self, root, [file for file in files if file.path != shard])

    monkeypatch.setattr(LocalStorage, "delete", delete)
    cli("strip", run, *s.STRIP, code=6)
    assert (save / "optimizer_0/.metadata").exists()
    assert stuck or tree(save) == before  # the first file stays, so nothing else went


def test_no_state_comes_back_without_its_optimizer(tmp_path):
    run = s.copy("trainer", tmp_path / "run")
    s.strip(run, "--trash")
    h.remove(run, ".ckptctl/trash/*/checkpoint-10/optimizer.pt")
    assert "optimizer.pt is gone" in cli("undo", run, "--apply", code=5).stderr


def test_on_a_store_no_state_comes_back_to_an_abandoned_save(tmp_path):
    run, url = s.copy("verl", tmp_path / "run"), f"memory://{tmp_path.name}/run"
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{url}/{file.relative_to(run)}": file.read_bytes() for file in h.files(run)})
    cli("repair", url, "--to", 30, "--apply", "--stopped")
    assert 40 in s.strip(url, "--trash", "--include-abandoned")[0]
    refusal = cli("undo", url, "--apply", code=5)
    assert "has abandoned" in refusal.stderr
    memory.rm(url, recursive=True)


def test_when_the_newest_is_lost_the_way_out_is_named(tmp_path):
    run = s.copy("trainer", tmp_path / "run")
    cli("pin", run, 10)
    s.strip(run, "--trash")
    h.remove(run, "checkpoint-40")
    assert "ckptctl repair" in cli("audit", run, code=1).stdout  # or it takes a fresh optimizer
    h.remove(run, "checkpoint-10")
    assert "ckptctl undo" in cli("latest", run, code=4).stderr
