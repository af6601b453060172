"""Every change can be finished, given up or taken back, and a refusal says how."""

import json
import os
import shutil

import pytest

import ckptctl
from ckptctl.storage import open_storage
from tests.changing.ends import APPLY, HIGHEST, dying, follow, job, resume, steps
from tests.jobs import START, codes, latest
from tests.lifetime.trainers import TRAINERS
from tests.support import cli, cli_json, in_ci, tree

every_format = pytest.mark.parametrize("format", TRAINERS)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "my run"


def trash(run, keep, code=0):
    return cli("prune", run, "--keep-last", keep, "--trash", *APPLY, code=code)


def refused(run, *args):
    """The message of an undo that changes nothing, not even a record."""

    def everything():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = everything()
    cli("undo", run, *args, code=5)
    message = cli("undo", run, *args, *APPLY, code=5).stderr
    assert everything() == before
    return message


def is_free(run):
    cli("repair", run, *APPLY)
    cli("prune", run, "--keep-last", 1, *APPLY)
    cli("empty-trash", run)
    return "unfinished" not in codes(run)


def restore_by_hand(source, run, step):
    for path in source.rglob("*"):
        if path.is_file() and str(step) in str(name := path.relative_to(source)):
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, run / name)


@every_format
def test_an_earlier_trash_is_reached_by_its_id(format, run):
    job(format, run)
    trash(run, 3)
    trash(run, 1)
    assert cli_json("undo", run, "--id", "00000001-trash", *APPLY)["steps"] == [500]
    assert (steps(run), latest(run)) == ([500, 2000], 2000)
    assert "undone already" in cli("undo", run, "--id", 1, code=2).stderr
    assert "ckptctl log" in cli("undo", run, "--id", "../x", code=2).stderr
    assert ckptctl.undo(run, apply=True).id == "00000002-trash"
    assert steps(run) == [500, 1000, 1500, 2000]
    cli("prune", run, "--keep-last", 3, "--include-unlisted", *APPLY)
    deleted = sorted(run.glob(".ckptctl/changes/*"))[-1].stem
    assert "for good" in cli("undo", run, "--id", deleted, code=2).stderr


@every_format
def test_a_repair_that_the_trainer_has_overtaken_hides_no_trash(format, run):
    trainer = job(format, run)
    trash(run, 3)
    cli("repair", run, "--to", 1000, *APPLY)
    resume(trainer, 1000)
    follow(refused(run), "To bring back step 500")
    assert (steps(run)[0], latest(run)) == (500, 1500)


@pytest.mark.parametrize("format", HIGHEST)
@pytest.mark.parametrize("went_on_from", [500, 2000], ids=["same-name", "new-name"])
def test_the_old_branch_comes_back_once_the_new_one_is_set_aside(format, went_on_from, run):
    trainer = job(format, run)
    before = tree(run)
    cli("repair", run, "--to", 500, *APPLY)
    resume(trainer, went_on_from)
    follow(refused(run), "To go back to the old branch")
    assert tree(run) == before


def test_the_first_releases_repair_is_overtaken_by_file_times(run):
    trainer = job("dcp", run)
    cli("repair", run, "--to", 500, *APPLY)
    [record] = run.glob(".ckptctl/changes/*")
    content = {**json.loads(record.read_text()), "resume_step": None, "time": trainer.now}
    record.write_text(json.dumps(content))
    cli("undo", run)
    resume(trainer, 2000)
    assert "step-2500" in refused(run)


@pytest.mark.parametrize("format", HIGHEST)
def test_the_trash_does_not_come_back_above_a_newer_branch(format, run):
    trainer = job(format, run)
    cli("prune", run, "--keep-last", 1, "--keep-step", 500, "--keep-step", 1000, "--trash", *APPLY)
    cli("repair", run, "--to", 500, *APPLY)
    resume(trainer, 500)
    assert "would load" in refused(run, "--id", 1)


@every_format
@pytest.mark.parametrize("how", ["restored", "saved-again", "lost"])
def test_what_cannot_come_back_stays_and_the_rest_returns(format, how, run, tmp_path):
    trainer = job(format, run)
    backup = shutil.copytree(run, tmp_path / "backup")
    trash(run, 1)
    if how == "lost":
        for name in trainer.names(1000):
            (run / ".ckptctl/trash/00000001-trash" / name).unlink()
    else:
        restore_by_hand(backup, run, 1000)
    for name in trainer.names(1000) if how == "saved-again" else ():
        os.utime(run / name, (START + 1001, START + 1001))
    follow(refused(run), "To bring back the rest")
    assert steps(run) == [500, *([] if how == "lost" else [1000]), 1500, 2000]
    if how != "lost":
        assert tree(run) == tree(backup)
        assert cli_json("empty-trash", run)["files"] == len(trainer.names(1000))
    assert is_free(run)


def test_an_undo_through_a_link_is_refused(run, tmp_path):
    job("tensorflow", run)
    trash(run, 1)
    (run / "iter_rank_01").rename(tmp_path / "elsewhere")
    (run / "iter_rank_01").symlink_to(tmp_path / "elsewhere")
    assert "iter_rank_01 is in the way" in refused(run)


@every_format
def test_a_save_in_two_trashes_comes_back_newest_first(format, run):
    job(format, run)
    before = steps(run), {k: v for k, v in tree(run).items() if not k.endswith("checkpoint")}
    with dying("move", 1):
        trash(run, 3, code=6)
    cli("repair", run, "--to", 1500, *APPLY)
    trash(run, 2)
    follow(refused(run, "--id", 1), "Undo that first")
    cli("undo", run, *APPLY)
    cli("undo", run, *APPLY)
    assert steps(run) == before[0] and before[1].items() <= tree(run).items()


def interrupt(change, format, run):
    if change == "undo-trash":
        trash(run, 2)
    elif change == "undo-repair":
        cli("repair", run, "--to", 1000, *APPLY)
    command = {
        "prune": ["prune", "--keep-last", 2],
        "trash": ["prune", "--keep-last", 2, "--trash"],
        "repair": ["repair", "--to", 1000],
    }.get(change, ["undo"])
    edits = change.endswith("repair") and format not in HIGHEST
    operation = "replace" if edits else "delete" if change == "prune" else "move"
    with dying(operation, int(not edits or format != "verl")):
        cli(*command, run, *APPLY, code=6)
    return command


@every_format
@pytest.mark.parametrize("change", ["prune", "trash", "repair", "undo-trash", "undo-repair"])
@pytest.mark.parametrize("between", in_ci(["nothing", "restore", "train"], ["train"]))
@pytest.mark.parametrize("way", ["finish", "give-up"])
def test_an_unfinished_change_ends_whatever_ran_between(
    format, change, between, way, run, tmp_path
):
    trainer = job(format, run)
    backup = shutil.copytree(run, tmp_path / "backup")
    command = interrupt(change, format, run)
    if between == "restore":
        for step in (500, 1000, 1500, 2000):
            restore_by_hand(backup, run, step)
    elif between == "train":
        resume(trainer, 1000, saves=3)

    before = tree(run)
    if way == "give-up":
        found = cli_json("audit", run, code=None)["runs"][0]["findings"]
        follow(next(f["hint"] for f in found if f["code"] == "unfinished"), "To leave things")
        assert tree(run) == before
    elif (again := cli(*command, run, *APPLY, code=None)).exit_code:
        assert (again.exit_code, command, tree(run)) == (5, ["undo"], before)
        assert between != "nothing"
        assert "--give-up" in cli("repair", run, *APPLY, code=5).stderr
        follow(again.stderr, "To leave things")
    assert "unfinished" not in codes(run)
    cli("repair", run, "--to", latest(run), *APPLY)
    assert is_free(run)


@every_format
def test_a_later_repair_supersedes_an_unfinished_one(format, run):
    job(format, run)
    interrupt("repair", format, run)
    cli("prune", run, "--keep-step", 1000, "--trash", *APPLY)
    cli("empty-trash", run, code=5)
    cli("repair", run, "--to", 1000, *APPLY)
    assert latest(run) == 1000 and is_free(run)


def test_a_repair_that_was_given_up_before_it_began_cuts_nothing(run):
    trainer = job("verl", run)
    interrupt("repair", "verl", run)
    assert cli_json("undo", run, "--give-up")["gave_up"] == "repair"
    assert "unfinished" in codes(run)
    cli("undo", run, "--give-up", "--apply")
    cli("undo", run, "--give-up", code=2)
    (run / trainer.names(2000)[0]).unlink()
    assert latest(run) == 1500


def test_a_prune_that_was_given_up_does_not_excuse_a_later_loss(run):
    trainer = job("tensorflow", run)
    interrupt("prune", "tensorflow", run)
    cli("undo", run, "--give-up", "--apply")
    for name in trainer.names(1000):
        (run / name).unlink()
    statuses = {c["step"]: c["status"] for c in cli_json("ls", run)["runs"][0]["checkpoints"]}
    assert statuses[1000] == "broken"


@pytest.mark.parametrize("killed", ["trash", "undo"])
def test_a_move_that_stopped_between_its_copy_and_its_delete(killed, s3_store, run):
    job("dcp", run)
    url, options = s3_store.upload(run, "run"), (*APPLY, *s3_store.args)
    commands = {"trash": ["prune", url, "--keep-last", 1, "--trash"], "undo": ["undo", url]}
    storage = type(open_storage(url, s3_store.options)[0])
    real = storage.delete

    def delete(self, root, files):
        if "step-" in files[0].path:
            raise KeyboardInterrupt
        return real(self, root, files)

    for name, command in commands.items():
        if name == killed:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(storage, "delete", delete)
                cli(*command, *options, code=6)
        cli(*command, *options)
    assert s3_store.tree("run") == tree(run)


def scramble(run, trainer):
    """As a slow `cp -r` leaves it: in name order, so that step 500 comes last."""
    for number, step in enumerate(sorted(steps(run), key=str)):
        for name in trainer.names(step):
            os.utime(run / name, (START + 9000 + 120 * number,) * 2)


@every_format
def test_a_copy_is_pruned_once_the_user_names_its_last_step(format, run):
    scramble(run, job(format, run))
    if format != "tensorflow":  # whose lists give the order
        cli("repair", run, *APPLY)
        cli("prune", run, "--keep-last", 1, *APPLY)
        assert len(steps(run)) == 4
        assert "one branch" in cli("repair", run, "--to", 2000, "--apply").stdout
        cli("undo", run, *APPLY)
        assert "rollback" in codes(run)
    cli("repair", run, "--to", 2000, *APPLY)
    assert "Nothing to repair" in cli("repair", run, "--to", 2000, *APPLY).stdout
    run = run.rename(run.with_name("moved"))
    assert "rollback" not in codes(run)
    cli("prune", run, "--keep-last", 1, *APPLY)
    assert steps(run) == [2000]


@pytest.mark.parametrize("format", [*HIGHEST, "verl"])
def test_a_rollback_after_that_is_suspected_again(format, run):
    trainer = job(format, run)
    scramble(run, trainer)
    cli("repair", run, "--to", 2000, *APPLY)
    trainer.now += 20000
    resume(trainer, 500)
    assert "rollback" in codes(run)


def test_naming_the_step_of_verls_pointer_abandons_the_other_branch(run):
    resume(job("verl", run), 500)
    cli("repair", run, *APPLY)
    assert "rollback" in codes(run)
    assert cli_json("repair", run, "--to", 1000, *APPLY)["abandon"] == [1500, 2000]
    assert "rollback" not in codes(run)
    cli("prune", run, "--keep-last", 1, *APPLY)
    assert steps(run) == [1000, 1500, 2000]
    cli("prune", run, "--keep-last", 1, "--include-abandoned", *APPLY)
    assert steps(run) == [1000]
