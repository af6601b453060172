"""An upgrade that reads more formats deletes nothing more, and changes no answer of `latest`."""

import shutil

import pytest

import ckptctl
from tests.formats import helpers as h
from tests.formats.trainers import SPECIMENS
from tests.support import FIXTURES, cli, cli_json, tree

PRUNE = ("prune", "--keep-last", 1, "--apply", "--stopped")
NAMES = ("lightning", "orbax", "trainer-deepspeed")
FILES = SPECIMENS["files"]


@pytest.fixture
def share(tmp_path):
    for name in NAMES:
        SPECIMENS[name].copy(tmp_path / "share" / name)
    h.copy("hf-1rank", tmp_path / "share")
    return tmp_path / "share"


def pruned(share):
    names = {name for name in NAMES if len(SPECIMENS[name].present(share / name)) == 1}
    return names | ({"hf"} if len(h.saves(share / "hf-1rank")) == 1 else set())


def policy(share, name, formats):
    (path := share.parent / name).write_text(f"keep-last = 1\nformats = {formats}")
    return "--policy", path


@pytest.mark.parametrize("one", SPECIMENS.values(), ids=SPECIMENS)
def test_a_folder_is_left_and_the_note_names_the_way(one, tmp_path):
    before = tree(one.copy(tmp_path / "share/run"))
    said = cli(*PRUNE, tmp_path / "share", "--leftovers", "--include-doubtful").output
    assert tree(tmp_path / "share/run") == before
    assert "--formats" in said and (one.opt_in or one.format) in said


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"hf"}),
        (["--formats", "all"], {"hf", *NAMES}),
        (["--formats", "Lightning, orbax"], {"lightning", "orbax"}),
        (["--formats", "huggingface"], {"hf"}),
        (["--formats", "huggingface", "--formats", "deepspeed"], {"hf", "trainer-deepspeed"}),
    ],
)
def test_the_formats_that_a_prune_of_a_folder_touches(options, expected, share):
    cli(*PRUNE, share, *options)
    assert pruned(share) == expected


def test_naming_a_run_is_consent_unless_the_option_says_otherwise(share):
    runs = sorted(share.iterdir())
    cli(*PRUNE, *runs, "--formats", "orbax")
    assert pruned(share) == {"orbax"}
    cli(*PRUNE, *runs, *policy(share, "a.toml", '"orbax"'))
    assert pruned(share) == {"hf", *NAMES}


def test_of_several_policies_each_only_keeps(share):
    everything = policy(share, "a.toml", '["all"]')
    two = policy(share, "b.toml", '["orbax", "lightning"]')
    cli(*PRUNE, share, *policy(share, "c.toml", '["huggingface"]'), *two, *everything)
    assert pruned(share) == set()
    cli(*PRUNE, share, *everything, *two)
    assert pruned(share) == {"lightning", "orbax"}
    ckptctl.prune(share, everything[1], formats=["huggingface"], apply=True, stopped=True)
    assert pruned(share) == {"lightning", "orbax", "hf"}


@pytest.mark.parametrize(
    ("formats", "said"), [('["lighting"]', "Choose from all,"), ("[]", "is empty"), ("7", "a list")]
)
def test_a_bad_list_of_formats_is_refused(formats, said, share):
    message = cli(*PRUNE, share, *policy(share, "a.toml", formats), code=2).stderr
    assert "a.toml" in message and said in message
    assert "'keras' is no format" in cli(*PRUNE, share, "--formats", "keras", code=2).stderr
    assert pruned(share) == set()


def test_the_trash_of_a_folder_is_emptied_as_it_is_pruned(share):
    said = cli(*PRUNE, share, "--formats", "orbax,huggingface", "--trash").output
    assert "--all-runs --formats all" in " ".join(said.split())
    first = cli_json("empty-trash", share, "--all-runs")
    second = cli_json("empty-trash", share, "--all-runs", "--formats", "all")
    assert (first["paths"], second["paths"]) == ([f"{share}/hf-1rank"], [f"{share}/orbax"])


def test_the_report_previews_what_a_prune_would_do(share, tmp_path):
    cli("report", share, "-o", tmp_path / "page.html", "--keep-last", 1)
    assert "leaves orbax runs" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", ["files", "lightning", "accelerate"])
@pytest.mark.parametrize("place", ["", "inner"])
def test_saves_beside_a_run_of_the_first_release_change_nothing(name, place, tmp_path):
    one = SPECIMENS[name]
    top = one.copy(tmp_path / "top")
    run = shutil.copytree(h.copy("hf-1rank", tmp_path), top / place, dirs_exist_ok=True)
    found = cli("latest", top)
    assert found.stdout.strip() == str(run / "checkpoint-40")
    assert cli_json("repair", top)["step"] == 40
    if place or one is not FILES:  # loose files in a run's own directory are only unread
        assert f"--formats {one.format}" in found.stderr
        assert cli_json("latest", top, "--formats", one.format)["step"] == one.steps[-1]
    cli(*PRUNE, top)
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-40"]
    assert one.present(top) == [*one.steps]


def test_latest_in_a_folder_with_one_run_of_the_first_release(share):
    shutil.rmtree(share / "trainer-deepspeed")
    assert cli_json("latest", share)["step"] == 40
    assert cli_json("latest", share, "--formats", "orbax")["step"] == 30
    assert "only runs of" in cli("latest", share, "--formats", "verl", code=2).stderr
    shutil.rmtree(share / "hf-1rank")
    assert "holds 2 runs" in cli("latest", share, code=2).stderr


def test_loose_files_do_not_make_a_folder_a_named_run(tmp_path):
    top = FILES.copy(tmp_path / "top")
    shutil.copytree(FIXTURES / "orbax-runs/separate", top / "inner")
    before = tree(top)
    cli(*PRUNE, top)
    assert tree(top) == before
    cli(*PRUNE, top, "--formats", "all")
    assert (FILES.present(top), SPECIMENS["orbax"].present(top / "inner")) == ([3], [30])


def test_what_a_repair_set_aside_of_deepspeed_stays_in_a_folders_trash(share):
    cli("repair", share / "trainer-deepspeed", "--to", 4, "--apply", "--stopped")
    kept = cli("empty-trash", share, "--all-runs")
    assert "--formats has deepspeed" in kept.stderr
    assert cli_json("empty-trash", share, "--all-runs", "--formats", "all")["bytes"] > 0


@pytest.mark.parametrize("name", ["orbax", "deepspeed", "megatron"])
def test_a_run_of_the_first_release_inside_a_newly_read_one_stays_the_answer(name, tmp_path):
    top = SPECIMENS[name].copy(tmp_path / "top")
    run = h.copy("hf-1rank", top)
    found = cli("latest", top)
    assert found.stdout.strip() == str(run / "checkpoint-40")
    assert f"--formats {name}" in found.stderr
    assert cli_json("latest", top, "--formats", name)["step"] == SPECIMENS[name].steps[-1]


def test_a_stray_file_at_the_top_hides_no_run(tmp_path):
    one = SPECIMENS["lightning"]
    run = one.copy(tmp_path / "top/run")
    shutil.copy2(min(run.glob("epoch*")), tmp_path / "top/pretrained.ckpt")
    assert "holds 2 runs" in cli("latest", run.parent, code=2).stderr
    cli(*PRUNE, run.parent, "--formats", "lightning")
    assert one.present(run) == [one.steps[-1]]


def test_a_series_at_the_top_is_the_answer_but_no_consent(tmp_path):
    one = SPECIMENS["lightning"]
    top = one.copy(tmp_path / "top")
    SPECIMENS["orbax"].copy(top / "inner")
    assert cli_json("latest", top)["step"] == one.steps[-1]
    cli(*PRUNE, top)
    assert one.present(top) == [*one.steps]


def test_a_named_run_is_pruned_without_the_run_inside_it(tmp_path):
    top = SPECIMENS["orbax"].copy(tmp_path / "orbax")
    inner = SPECIMENS["orbax"].copy(top / "best")
    cli(*PRUNE, top, "--formats", "all")
    assert [len(SPECIMENS["orbax"].present(run)) > 1 for run in (top, inner)] == [False, True]


def test_two_runs_in_one_directory_do_not_call_each_other_unread(tmp_path):
    top = SPECIMENS["lightning"].copy(tmp_path / "top")
    shutil.copytree(h.copy("hf-1rank", tmp_path), top, dirs_exist_ok=True)
    assert ckptctl.audit(top).unread == ()
    assert "--formats lightning" in cli("undo", top, code=2).stderr


def test_the_hint_empties_what_needed_consent(share):
    said = cli(*PRUNE, share, "--formats", "huggingface,deepspeed", "--trash", "--all").output
    assert "--all-runs --formats all" in " ".join(said.split())


def test_an_uploaded_save_at_the_top_leaves_a_folder_what_it_was(tmp_path):
    run = h.copy("hf-1rank", tmp_path / "top")
    shutil.copytree(h.RUNS / "hf-1rank/checkpoint-10", run.parent / "last-checkpoint")
    assert cli("latest", run.parent).stdout.strip() == str(run / "checkpoint-40")
    cli(*PRUNE, run.parent)
    assert len(h.saves(run)) == 1


def test_a_folders_prune_counts_the_runs_that_it_changes_and_names_a_stray_once(share):
    (share / "export.onnx").write_bytes(b"x")
    done = cli("prune", share, "--keep-last", 1)
    assert "in 1 of 2 runs" in done.stdout and done.stderr.count("export.onnx") == 1
