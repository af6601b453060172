"""The Trainer's `last-checkpoint/` and `tmp-checkpoint-N/`."""

import shutil

import pytest

from tests.formats import engines as e
from tests.formats import helpers as h
from tests.support import cli, cli_json, tree


def upload(top, step=40):
    save = shutil.copytree(h.RUNS / f"hf-1rank/checkpoint-{step}", top / "last-checkpoint")
    h.date(save, h.START)
    return save


def test_an_upload_is_found_from_its_repository(tmp_path):
    save = upload(tmp_path)
    assert (cli_json("latest", tmp_path)["step"], cli("latest", tmp_path).stdout) == (
        40,
        f"{save}\n",
    )
    assert list(h.holds(e.scan(tmp_path))) == [40]
    h.cut(save / "trainer_state.json")
    assert "trainer_state.json is truncated" in cli("latest", tmp_path, code=4).stderr


def test_a_job_that_died_in_its_first_save_goes_back_to_the_upload(tmp_path):
    save = upload(tmp_path)
    (tmp_path / "checkpoint-50").mkdir()
    cli("repair", tmp_path, "--apply", "--stopped")
    assert e.directories(tmp_path) == [save.name]


def test_no_repair_moves_an_upload(tmp_path):
    upload(tmp_path)
    (tmp_path / "checkpoint-10").mkdir()  # the Trainer would pick this, and nothing above it
    cli("repair", tmp_path, "--apply", "--stopped", code=4)


@pytest.mark.parametrize("step", [10, 40])
def test_beside_the_trainers_own_saves_an_upload_is_left_alone(step, tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    h.remove(path, "checkpoint-10", "checkpoint-40")
    upload(path, step)
    assert cli_json("latest", path)["step"] == 30
    assert "Not read" in cli("audit", path).stdout
    assert e.prune(path, "--include-doubtful") == ["checkpoint-30", "last-checkpoint"]


def test_an_upload_does_not_make_a_folder_ambiguous(tmp_path):
    path = h.copy("hf-1rank", tmp_path)
    upload(tmp_path / "hub")
    assert cli("latest", tmp_path).stdout.strip() == str(path / "checkpoint-40")


def staged(tmp_path, step, finished):
    path = h.copy("hf-1rank", tmp_path)
    save = (path / f"checkpoint-{step}").rename(path / f"tmp-checkpoint-{step}")
    if not finished:
        (save / "trainer_state.json").unlink()
    return path, save


@pytest.mark.parametrize(("step", "finished"), [(40, False), (20, True)])
def test_a_staged_save_is_a_leftover(step, finished, tmp_path):
    path, save = staged(tmp_path, step, finished)
    assert "leftover" in [f["code"] for f in cli_json("audit", path)["runs"][0]["findings"]]
    assert save.name in e.prune(path)
    e.prune(tmp_path, "--leftovers")
    assert save.exists()
    assert save.name not in e.prune(path, "--leftovers")


@pytest.mark.parametrize(
    "why", ["newest", "other ranks", "user's state", "link", "inner link", "unjudged"]
)
def test_a_staged_save_that_may_be_needed_is_unread_and_stays(why, tmp_path):
    path, save = staged(tmp_path, 40, finished=why == "newest")
    if why == "other ranks":
        shutil.copytree(h.RUNS / "hf-1rank/checkpoint-40", path / "checkpoint-40")
    elif why == "user's state":
        shutil.copy2(save / "optimizer.pt", save / "ema.pt")
    elif why == "link":
        save.symlink_to(save.rename(tmp_path / "elsewhere"))
    elif why == "inner link":
        (save / "config.json").symlink_to((save / "config.json").rename(tmp_path / "config.json"))
    elif why == "unjudged":
        (save / "optimizer.pt").rename(save / "optimizer.pt_0")
    before = tree(save)
    assert "Not read" in cli("audit", path).stdout
    e.prune(path, "--leftovers", "--include-doubtful")
    assert tree(save) == before


def test_a_staged_tag_is_no_run_of_its_own(tmp_path):
    path = e.copy("trainer-zero3", tmp_path)
    save = (path / "checkpoint-6").rename(path / "tmp-checkpoint-6")
    h.remove(save, "trainer_state.json", "rng_state_*")
    assert len(cli_json("audit", path)["runs"]) == 1
    h.remove(path, "checkpoint-*")
    cli("latest", path, code=4)


def test_a_staged_save_stays_while_the_later_ones_are_damaged(tmp_path):
    path, save = staged(tmp_path, 30, finished=True)
    h.cut(path / "checkpoint-40/optimizer.pt")
    assert save.name in e.prune(path, "--leftovers")
