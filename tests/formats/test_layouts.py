"""`--layout`: the two documented descriptions, and what else a description can say."""

import shutil

import pytest

from tests.formats import helpers as h
from tests.support import FIXTURES, ROOT, cli, cli_json, tree

TITAN = ("--layout", ROOT / "docs/layouts/torchtitan.toml")
RLHF = ("--layout", ROOT / "docs/layouts/openrlhf.toml")
ARCHIVE = h.RUNS / "hf-1rank/checkpoint-10/optimizer.pt"
NOW = ("--apply", "--stopped")
SIMPLE = """
name = "mine"
save = "save_{step}_ok"
marker = "DONE"
%s
[needed]
weights = "net/part-*.pt"
resume = ["adam.pt", "notes.json"]
"""


@pytest.fixture
def titan(tmp_path):
    run = shutil.copytree(FIXTURES / "layout-runs/torchtitan", tmp_path / "run")
    for save in h.saves(run):
        h.date(save, h.START + 60 * h.step_of(save))
    return run


@pytest.fixture
def rlhf(tmp_path):
    for part in "_actor", "_critic":
        for step in 2, 4, 6:
            save = tmp_path / f"run/{part}/global_step{step}"
            save.mkdir(parents=True)
            for rank in 0, 1:
                shutil.copy(ARCHIVE, save / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
                shutil.copy(ARCHIVE, save / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            h.date(save, h.START + 60 * step)
        (tmp_path / f"run/{part}/latest").write_text("global_step6")
    return tmp_path / "run"


def simple(tmp_path, more=""):
    for step in 1, 2, 3:
        save = tmp_path / f"run/save_00{step}_ok"
        (save / "net").mkdir(parents=True)
        for name in "net/part-a.pt", "net/part-b.pt", "adam.pt":
            shutil.copy(ARCHIVE, save / name)
        (save / "notes.json").write_text("[1, 2]")
        (save / "DONE").touch()
        h.date(save, h.START + 60 * step)
    (tmp_path / "mine.toml").write_text(SIMPLE % more)
    return tmp_path / "run", ("--layout", tmp_path / "mine.toml")


def step(run, *options):
    return cli_json("latest", run, *options)["step"]


def statuses(run, *options):
    [listed] = cli_json("ls", run, *options)["runs"]
    return {c["step"]: c["status"] for c in listed["checkpoints"]}


def test_torchtitans_saves_are_unread_until_they_are_described(titan, monkeypatch):
    assert cli_json("latest", titan, code=4)["unread"]
    [run] = cli_json("verify", titan, *TITAN)["runs"]
    assert (run["format"], run["latest"]["step"], run["findings"]) == ("torchtitan", 40, [])
    monkeypatch.setenv("CKPTCTL_LAYOUT", str(TITAN[1]))
    assert step(titan) == 40


@pytest.mark.parametrize("harm", [h.cut, lambda f: h.rewrite(f, b""), lambda f: f.unlink()])
@pytest.mark.parametrize(
    "name", ["metadata.pkl", "model_0.pt", "model_1.pt", "optimizer_1.pt", "dataloader_0.pt"]
)
def test_a_harmed_file_is_named_and_its_save_is_passed_over(titan, name, harm):
    harm(titan / "step-40" / name)
    found = cli_json("latest", titan, *TITAN)
    assert found["step"] == 30 and name in found["skipped"][0]["reason"]


@pytest.mark.parametrize("pattern", ["*_1.pt", "dataloader_*"])
def test_the_saves_beside_one_show_what_it_has_lost(titan, pattern):
    h.remove(titan / "step-40", pattern)
    assert step(titan, *TITAN) == 30


def test_a_save_without_its_top_rank_does_not_count_as_weights(titan):
    h.remove(titan / "step-30", "*_1.pt")
    h.remove(titan / "step-20", "optimizer_*")
    assert statuses(titan, *TITAN) == {
        10: "consistent", 20: "weights-only", 30: "broken", 40: "consistent"
    }  # fmt: skip
    [plan] = cli_json("prune", titan, "--keep-last", 2, *TITAN)["runs"]
    assert [item["step"] for item in plan["remove"]] == [30]


def test_another_world_size_is_no_resume_point(titan):
    assert step(titan, *TITAN, "--world-size", 2) == 40
    cli("latest", titan, *TITAN, "--world-size", 4, code=4)


def test_only_a_trainer_that_skips_unfinished_saves_needs_no_repair(titan, tmp_path):
    (titan / "step-40/metadata.pkl").unlink()
    plain = tmp_path / "plain.toml"
    plain.write_text(TITAN[1].read_text().replace("skips-unfinished = true", ""))
    assert "would not resume" not in cli("latest", titan, *TITAN).stderr
    assert "would load step 40" in cli("latest", titan, "--layout", plain).stderr


def test_every_change_works_and_leaves_files_that_are_not_described(titan):
    (titan / "step-10/notes.txt").write_text("mine")
    h.cut(titan / "step-40/model_1.pt")
    before = tree(titan)
    cli("repair", titan, *TITAN, *NOW)
    cli("prune", titan.parent, *TITAN, "--keep-last", 1, "--trash", *NOW)
    assert {name.partition("/")[0] for name in tree(titan)} == {"step-10", "step-30"}
    assert (titan / "step-10/notes.txt").exists()
    assert "--layout" in cli("undo", titan, *NOW, code=2).stderr
    for _ in range(2):
        cli("undo", titan, *TITAN, *NOW)
    assert tree(titan) == before


def test_a_built_in_format_keeps_its_own_runs(tmp_path):
    run = h.copy("hf-best", tmp_path)
    (layout := tmp_path / "loose.toml").write_text(
        'name = "loose"\nsave = "checkpoint-{step}"\nmarker = "trainer_state.json"\n'
        'needed.weights = "model.safetensors"'
    )
    for path in run, run / "checkpoint-10":
        runs = cli_json("audit", path, "--layout", layout)["runs"]
        assert [one["format"] for one in runs] == ["huggingface"]


def test_directories_that_only_have_the_name_are_not_claimed(tmp_path):
    (tmp_path / "step-5").mkdir()
    shutil.copy(ARCHIVE, tmp_path / "step-5/other.pt")
    assert cli_json("audit", tmp_path, *TITAN, code=4)["runs"] == []


def test_parts_resume_together_and_keep_records_out_of_the_trainers_rotation(rlhf):
    [run] = cli_json("verify", rlhf, *RLHF)["runs"]
    assert (run["format"], run["latest"]["step"]) == ("openrlhf", 6)
    assert [found["code"] for found in run["findings"]] == ["unchecked"]  # they hold no floats
    shutil.rmtree(rlhf / "_critic/global_step6")
    (rlhf / "_critic/latest").write_text("global_step4")
    found = cli("latest", rlhf, *RLHF)
    assert found.stdout.strip() == str(rlhf / "_actor/global_step4")
    assert "_critic/global_step6 is missing" in found.stderr
    assert "_actor would load step 6" in found.stderr
    cli("repair", rlhf, *RLHF, *NOW)
    assert (rlhf / "_actor/latest").read_text() == "global_step4"
    cli("prune", rlhf, *RLHF, "--keep-last", 1, *NOW)
    assert sorted(str(p.relative_to(rlhf)) for p in rlhf.glob("_*/*")) == [
        "_actor/global_step4", "_actor/global_step6", "_actor/latest",
        "_critic/global_step4", "_critic/latest",
    ]  # fmt: skip


def test_an_actor_whose_critic_was_deleted_stays(rlhf):
    shutil.rmtree(rlhf / "_critic/global_step2")
    prune = ("prune", rlhf, *RLHF, "--keep-last", 2)
    assert cli_json(*prune)["runs"][0]["remove"] == []
    assert len(cli_json(*prune, "--include-doubtful")["runs"][0]["remove"]) == 1


def test_one_part_is_read_alone_and_never_pruned_alone(rlhf):
    assert cli_json("audit", rlhf / "_critic", *RLHF)["runs"][0]["latest"]["step"] == 6
    assert "only a part" in cli("prune", rlhf / "_critic", *RLHF, "--keep-last", 1, code=2).stderr


@pytest.mark.parametrize("name", ["net/part-b.pt", "notes.json", "DONE"])
def test_wildcards_subdirectories_and_an_empty_marker(name, tmp_path):
    run, layout = simple(tmp_path)
    assert step(run, *layout) == 3
    file = run / "save_003_ok" / name
    h.cut(file) if name.endswith(".json") else file.unlink()
    assert step(run, *layout) == 2
    cli("prune", run, *layout, "--keep-last", 1, *NOW)
    assert not (run / "save_001_ok").exists()


def test_a_pointer_that_holds_a_step(tmp_path):
    run, layout = simple(tmp_path, 'pointer = "tracker"\npointer-holds = "step"')
    (run / "tracker").write_text("2\n")
    assert cli("latest", run, *layout).stdout.strip() == str(run / "save_002_ok")
    cli("repair", run, *layout, "--to", 1, *NOW)
    assert (run / "tracker").read_text() == "1"
    assert statuses(run, *layout) == {1: "consistent", 2: "abandoned", 3: "abandoned"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_as_windows_saves_it(encoding, tmp_path):
    run, layout = simple(tmp_path)
    layout[1].write_text(SIMPLE % "", encoding, newline="\r\n")
    assert step(run, *layout) == 3


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"mine"', "mine", "not valid TOML"),
        ('"mine"', '"dcp"', "is taken"),
        ('"mine"', '"My Own"', "small letters"),
        ("name =", "version = 2\nname =", "Upgrade ckptctl"),
        ("marker =", "markers =", "Did you mean marker?"),
        ('marker = "DONE"', "", "marker is missing"),
        ('"DONE"', '"*.done"', "literal name"),
        ("{step}", "N", "must have {step} once"),
        ("save_{step}", "a/{step}", "no slash"),
        ("net/part", "../part", "a path inside a save"),
        ("net/part", "/part", "a path inside a save"),
        ("net/part-*.pt", "net/**", "cannot have **"),
        ("part-*", "{step}", "no other braces"),
        ("weights =", "side =", "nothing names the model"),
        ("weights =", "wieghts =", "Did you mean weights?"),
        ("[needed]", "[[needed]]", "must be a table"),
        ('"adam.pt"', "7", "not 7"),
        ("name =", 'pointer-holds = "step"\nname =', "goes with pointer"),
        ("name =", 'skips-unfinished = "yes"\nname =', "true or false"),
    ],
)
def test_a_bad_description_is_refused_with_its_name_and_the_cause(old, new, said, tmp_path):
    (layout := tmp_path / "mine.toml").write_text((SIMPLE % "").replace(old, new))
    message = cli("audit", tmp_path, "--layout", layout, code=2).stderr
    assert str(layout) in message and said in message


def test_two_descriptions_cannot_share_a_name(tmp_path):
    run, layout = simple(tmp_path)
    (other := tmp_path / "other.toml").write_text(SIMPLE % 'pointer = "latest"')
    assert "another layout is named" in cli("ls", run, *layout, "--layout", other, code=2).stderr


def test_a_mistake_in_the_names_of_files_is_no_fresh_start(tmp_path):
    (layout := tmp_path / "mine.toml").write_text(SIMPLE % 'pointer = "newest"')
    (save := tmp_path / "a/save_1_ok").mkdir(parents=True)
    (save / "net.dat").write_text("1")
    (lost := tmp_path / "b").mkdir()
    (lost / "newest").write_text("save_1_ok")
    for run in save.parent, lost:
        assert "the model of mine" in cli("latest", run, "--layout", layout, code=4).stderr


@pytest.mark.parametrize(
    ("holds", "content", "said"),
    [
        ("name", "2\n", 'pointer-holds = "step"'),
        ("step", "save_002_ok", 'pointer-holds = "name"'),
        ("name", "/runs/a/save_002_ok/", "holds a path"),
    ],
)
def test_a_pointer_unlike_its_description_is_not_rewritten(holds, content, said, tmp_path):
    run, layout = simple(tmp_path, f'pointer = "newest"\npointer-holds = "{holds}"')
    (run / "newest").write_text(content)
    assert said in cli("latest", run, *layout, code=2).stderr
    cli("repair", run, *layout, *NOW, code=2)
    assert (run / "newest").read_text() == content


def test_a_pointer_that_is_a_link(tmp_path):
    run, layout = simple(tmp_path, 'pointer = "newest"')
    (run / "newest").symlink_to("save_002_ok")
    assert step(run, *layout) == 2
    cli("prune", run, *layout, "--keep-last", 1, *NOW)
    assert sorted(path.name for path in run.glob("save*")) == ["save_002_ok", "save_003_ok"]
    h.cut(run / "save_002_ok/adam.pt")
    assert "symbolic link" in cli("repair", run, *layout, "--to", 3, *NOW, code=5).stderr


def test_a_wide_pattern_takes_only_what_the_others_leave(tmp_path):
    run, layout = simple(tmp_path)
    content = (SIMPLE % "").replace('"net/part-*.pt"', '["net/*", "*.pt"]')
    layout[1].write_text(content.replace("adam.pt", "adam*.pt"))
    for save in run.iterdir():
        shutil.copy2(save / "adam.pt", save / "head.pt")
    assert step(run, *layout) == 3
    layout[1].write_text((SIMPLE % "").replace("net/part-*.pt", "net"))
    assert 'describe it as "net/*"' in cli("latest", run, *layout, code=4).stderr


def test_a_loose_description_does_not_take_orbaxs_runs(tmp_path):
    (layout := tmp_path / "loose.toml").write_text(
        'name = "loose"\nsave = "{step}"\nmarker = "DONE"\nneeded.mixed = "*"'
    )
    assert step(FIXTURES / "orbax-runs/separate", "--layout", layout) == 30


def test_a_described_run_that_is_named_is_the_answer_whatever_is_inside(titan):
    inner = h.copy("hf-1rank", titan)
    assert cli("latest", titan, *TITAN).stdout.strip() == str(titan / "step-40")
    cli("prune", titan, *TITAN, "--keep-last", 1, *NOW)
    assert len(h.saves(inner)) == 4 and len([*titan.glob("step-*")]) == 1
