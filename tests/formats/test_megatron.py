"""What a Megatron save needs, in each of its formats."""

import os
import shutil

import pytest

from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import distributed
from ckptctl.model import Depth
from ckptctl.storage import LocalStorage, Tree
from tests.formats import helpers as h
from tests.formats import megatron_runs as m
from tests.support import cli, cli_json

NEWEST = "iter_0000006"
ARCHIVE = h.RUNS / "verl-ppo/global_step_50/data.pt"
every_run = pytest.mark.parametrize("name", ["torch-dist", "train-state", "legacy"])


def formats(path):
    return [site.format for site in registry.detect(Tree(h.STORAGE), str(path), Options())]


@every_run
def test_what_megatron_wrote_is_whole_and_all_its_own(name):
    run = m.scan(m.RUNS / name, Depth.data)
    assert (run.format, h.latest(run), h.problems(run), h.holds(run)) == ("megatron", 6, {}, {})
    [save] = run.checkpoints[-1].saves
    assert sorted(file.path for file in save.files) == [*map(str, h.files(m.RUNS / name / NEWEST))]
    assert cli_json("audit", m.RUNS / name)["unread"] == []
    check = registry.get("megatron").check_index
    assert len({check(h.STORAGE, c.saves[0]).fingerprint for c in run.checkpoints} - {None}) == 3


@every_run
@pytest.mark.parametrize("damage", m.DAMAGES)
def test_each_file_is_needed(name, damage, tmp_path):
    path = m.copy(name, tmp_path)
    for file in h.files(path / NEWEST):
        if damage is h.cut and file.suffix == ".yaml":
            continue
        data = file.read_bytes()
        damage(file)
        run = m.scan(path, Depth.index if damage is h.cut else Depth.files)
        assert (h.latest(run), list(h.problems(run))) == (4, [6]), file
        assert file.name in h.problems(run)[6]
        spared = file.name in ("distrib_optim.pt", "run_config.yaml", "train_state.pt")
        assert h.at(run, 6).weights_whole == spared, file
        file.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("torch-dist", "common.pt"),
        ("torch-dist", "__1_*"),
        ("train-state", "metadata.json"),
        ("legacy", "mp_rank_01_*"),
        ("legacy", "mp_rank_*_001"),
        ("legacy", "*/distrib_optim.pt"),
    ],
)
def test_a_save_shows_by_itself_what_it_lacks(name, gone, tmp_path):
    path = m.copy(name, tmp_path)
    h.remove(path, "iter_000000[24]", f"{NEWEST}/{gone}")
    assert list(h.problems(m.scan(path, Depth.files))) == [6]


@every_run
def test_every_stage_of_a_deletion_is_seen_and_disturbs_no_other_save(name, tmp_path):
    path = m.copy(name, tmp_path)
    [save] = h.at(m.scan(path), 4).saves
    for target in [*(file.path for file in save.files), *save.directories[:-1]]:
        os.rmdir(target) if os.path.isdir(target) else os.unlink(target)
        run = m.scan(path, Depth.files)
        assert [c.step for c in run.checkpoints if not c.consistent] == [4]
        assert not h.at(run, 4).weights_whole and (h.holds(run), h.codes(run)) == ({}, [])


@pytest.mark.parametrize("name", ["torch-dist", "legacy"])
def test_only_data_sees_a_flipped_byte(name, tmp_path):
    path = m.copy(name, tmp_path)
    for file in (f for f in h.files(path / NEWEST) if f.suffix in (".pt", ".distcp")):
        data = file.read_bytes()
        h.rot(file)
        assert h.problems(m.scan(path)) == {}
        assert file.name in h.problems(m.scan(path, Depth.data))[6]
        h.rewrite(file, data)


@every_run
def test_one_save_of_a_kind_is_read_for_the_listing(name, monkeypatch):
    read, real = set(), LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda s, p, *a: read.add(p) or real(s, p, *a))
    m.scan(m.RUNS / name, Depth.files)
    assert len([p for p in read if p.endswith(("/.metadata", "/model_optim_rng.pt"))]) == 1


@pytest.mark.parametrize(
    ("ranks", "args"),
    [
        (["00", "01"], {"model_parallel_size": 2}),
        (["00_000", "00_001"], {"tensor_model_parallel_size": 1, "expert_model_parallel_size": 2}),
        (
            ["00_000", "01_001", "00_002", "01_003"],
            {
                "tensor_model_parallel_size": 2,
                "expert_model_parallel_size": 4,
                "expert_tensor_parallel_size": 1,
            },
        ),
        (
            ["00_000_000", "00_000_001", "00_001_000", "00_001_001"],
            {
                "tensor_model_parallel_size": 1,
                "pipeline_model_parallel_size": 2,
                "expert_model_parallel_size": 2,
            },
        ),
    ],
)
def test_the_args_give_the_grid(ranks, args, tmp_path):
    path = m.legacy_run(tmp_path, ranks, **args)
    assert h.problems(m.scan(path)) == {}
    assert h.latest(m.scan(path, world_size=2 * len(ranks))) == 6
    assert h.latest(m.scan(path, world_size=len(ranks) + 1)) is None
    h.remove(path, f"*/mp_rank_{ranks[-1]}")
    assert list(h.problems(m.scan(path))) == [2, 4, 6]


@pytest.mark.parametrize(
    "args",
    [
        {},
        {"tensor_model_parallel_size": 1 << 70},
        {"tensor_model_parallel_size": 99_999, "pipeline_model_parallel_size": 99_999},
        {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2},  # its source's
    ],
)
@pytest.mark.parametrize("rank", ["01", "02"])
def test_without_usable_args_the_names_and_the_other_saves_give_it(args, rank, tmp_path):
    path = m.legacy_run(tmp_path, ["00", "01", "02"], **args)
    assert h.problems(m.scan(path)) == {}
    h.remove(path, f"{NEWEST}/mp_rank_{rank}")
    assert list(h.problems(m.scan(path))) == [6]


def test_a_grid_past_the_limit_is_kept(tmp_path):
    path = m.legacy_run(tmp_path, ["00_000_000", "99_999_999"])
    assert all(checkpoint.unjudged for checkpoint in m.scan(path).checkpoints)


def test_a_frozen_rank_saves_no_optimizer(tmp_path):
    path = m.copy("legacy", tmp_path)
    for folder in path.glob("*/mp_rank_01_001"):
        (folder / "distrib_optim.pt").unlink()
        h.rewrite(folder / "model_optim_rng.pt", m.model_file({}, optimizer=False))
    assert h.problems(m.scan(path)) == {}


def test_older_saves_without_an_optimizer_are_weights_only(tmp_path):
    path = m.copy("legacy", tmp_path)
    h.remove(path, "iter_000000[24]/*/distrib_optim.pt")
    assert h.weights_only(m.scan(path)) == [2, 4]
    path = m.copy("torch-dist", tmp_path)
    shutil.copytree(m.RUNS / "release/release", path / "iter_0000001")
    run = m.scan(m.age(path))
    assert (h.weights_only(run), h.problems(run)) == ([1], {})


def test_a_job_that_saves_no_optimizer_resumes_and_is_told(tmp_path):
    path = m.legacy_run(
        tmp_path, ["00"], False, tensor_model_parallel_size=1, use_distributed_optimizer=True
    )
    assert "--no-load-optim" in cli("latest", path).stderr


def test_only_what_a_resume_alone_needs_has_that_role():
    for name in "torch-dist", "train-state", "legacy":
        [save] = m.scan(m.RUNS / name).checkpoints[-1].saves
        pairs = zip(save.files, save.roles, strict=True)
        found = {os.path.basename(file.path) for file, role in pairs if role == "resume"}
        assert found == ({"distrib_optim.pt"} if name == "legacy" else set())


def test_files_that_a_later_version_adds_are_not_missed_before_it(tmp_path):
    path = m.copy("torch-dist", tmp_path)
    for save in "iter_0000004", NEWEST:
        shutil.rmtree(path / save)
        shutil.copytree(m.RUNS / "train-state" / save, path / save)
    run = m.scan(m.age(path))
    assert (h.problems(run), h.holds(run)) == ({}, {})


@pytest.mark.parametrize("gone", ["*000.pt", "*001.pt", "*.pt"])
def test_a_data_loaders_state_is_missed(gone, tmp_path):
    path = m.copy("torch-dist", tmp_path)
    for save in m.saves(path):
        (save / "mp_rank_00").mkdir()
        for rank in 0, 1:
            shutil.copy(ARCHIVE, save / f"mp_rank_00/train_dataloader_dprank00{rank}.pt")
    assert h.problems(m.scan(path)) == {}
    h.remove(path / NEWEST / "mp_rank_00", gone)
    assert list(h.problems(m.scan(path))) == [6]


@pytest.mark.parametrize("stem", ["train_dataloader_dprank00", "layer_wise_optimizer_"])
def test_expert_ranks_share_out_the_data_parallel_files(stem, tmp_path):
    path = m.legacy_run(tmp_path, ["00_000", "00_001"])
    for save in m.saves(path):
        for rank in range(4):
            shutil.copy(ARCHIVE, save / f"mp_rank_00_00{rank % 2}/{stem}{rank}.pt")
    assert h.problems(m.scan(path)) == {}
    h.remove(path, f"*/*/{stem}1.pt")
    assert list(h.problems(m.scan(path))) == [2, 4, 6]


def test_bridges_data_loader_state_beside_the_saves_is_missed(tmp_path):
    path = m.copy("train-state", tmp_path)
    (path / "energon/iter_0000004").mkdir(parents=True)
    assert h.codes(m.scan(path)) == ["unsafe-resume"]
    (path / "energon" / NEWEST).mkdir()
    assert h.codes(m.scan(path)) == []


def test_an_imported_model_stays(tmp_path):
    path = m.copy("torch-dist", tmp_path)
    shutil.copytree(m.RUNS / "release/release", path / "iter_0000000")
    m.prune(path)
    assert m.steps(path) == [0, 6]


def test_the_earlier_layout_of_rank_directories_is_no_damage(tmp_path):
    path = m.legacy_run(tmp_path, ["00", "01"])
    for file in path.glob("iter_000000[46]/*/*"):
        file.rename(file.with_name("model_rng.pt"))
    assert cli_json("latest", path)["step"] == 6
    m.prune(path, "--include-doubtful")
    assert len(h.files(path / "iter_0000004")) == 2


def test_pytorchs_own_format_has_no_metadata_json(tmp_path):
    path = m.copy("torch-dist", tmp_path)
    h.remove(path, "*/metadata.json", "*/common.pt")
    assert list(h.problems(m.scan(path))) == [2, 4, 6]
    for file in path.glob("*/.metadata"):  # there the version is an item like any other
        file.write_bytes(file.read_bytes().replace(b"decoder.layers.mlp", b"checkpoint_version"))
    assert h.problems(m.scan(path)) == {}


def test_zarr_saves_and_saves_in_two_formats_stay(tmp_path):
    path = m.copy("torch-dist", tmp_path)
    zarr = path / "iter_0000002"
    h.remove(zarr, ".metadata", "*.distcp")
    (zarr / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    (zarr / "weight").mkdir()
    (zarr / "weight/.zarray").write_text("{}")
    shutil.copytree(m.RUNS / "legacy/iter_0000004", path / "iter_0000004", dirs_exist_ok=True)
    run = m.scan(path)
    assert h.problems(run) == {} and "two formats" in h.holds(run)[4]
    m.prune(path)
    assert all((save / "common.pt").exists() for save in m.saves(path)) and m.steps(path)[2:]


def test_metadata_past_the_limit_stops_a_prune(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "LIMIT", 100)
    assert "past the limit" in m.scan(m.copy("torch-dist", tmp_path), Depth.files).over_limit


@pytest.mark.parametrize("name", ["torch-dist", "train-state"])
def test_a_first_save_killed_before_its_last_file_is_no_plain_dcp_save(name, tmp_path):
    path = m.copy(name, tmp_path)
    h.remove(path, "latest*", "iter_000000[46]", "*/metadata.json")
    if name == "train-state":
        h.remove(path, "*/train_state.pt", "*/run_config.yaml")
    assert formats(path) == ["megatron"]
    cli("latest", path, code=4)
    cli("repair", path, "--allow-fresh-start", "--stopped", "--apply", code=3)


@pytest.mark.parametrize(
    ("name", "gone"),
    [("torch-dist", ".metadata"), ("torch-dist", "__1_0.distcp"), ("train-state", "metadata.json")],
)
def test_a_finished_save_that_was_half_copied_is_no_first_save(name, gone, tmp_path):
    path = m.copy(name, tmp_path)
    h.remove(path, "latest*", "iter_000000[24]", f"*/{gone}")
    cli("repair", path, "--allow-fresh-start", "--stopped", "--apply", code=4)


def test_a_first_save_that_some_ranks_have_finished_is_no_damage(tmp_path):
    path = m.copy("legacy", tmp_path)
    h.remove(path, h.POINTER, "iter_000000[46]", "*/mp_rank_01_*/model*")
    run = m.scan(path)
    assert run.checkpoints[0].saves[0].problem.unfinished and h.codes(run) == []


def test_a_run_with_no_pointer_is_still_one_run(tmp_path):
    path = m.copy("train-state", tmp_path)
    h.remove(path, "latest*", f"{NEWEST}/metadata.json")
    assert formats(path) == ["megatron"] and h.latest(m.scan(path)) == 4


def test_a_jobs_own_metadata_json_is_not_megatrons(tmp_path):
    for step in 10, 20:
        shutil.copytree(h.RUNS / f"dcp-2rank/step-{step}", tmp_path / f"iter_{step:07d}")
    (tmp_path / "iter_0000010/metadata.json").write_text('{"loss": 1}')
    assert formats(tmp_path) == ["dcp"]
    m.prune(tmp_path)
    assert (tmp_path / "iter_0000010/.metadata").exists()


@pytest.mark.parametrize("start", ["iter_0000002", "release"])
def test_a_job_that_started_from_megatrons_save_is_still_a_dcp_run(start, tmp_path):
    for step in 10, 20:
        shutil.copytree(h.RUNS / f"dcp-2rank/step-{step}", tmp_path / f"iter_{step:07d}")
    shutil.copytree(m.RUNS / "torch-dist/iter_0000002", tmp_path / start)
    assert formats(tmp_path) == ["dcp"] and cli_json("latest", m.age(tmp_path))["step"] == 20


@pytest.mark.parametrize("earlier", [True, False])
def test_a_copy_that_stopped_after_the_shards_is_no_dcp_run(earlier, tmp_path):
    path = m.copy("torch-dist", tmp_path)
    h.remove(path, "latest*", f"{NEWEST}/common.pt", f"{NEWEST}/metadata.json")
    if earlier:
        assert cli_json("latest", path)["step"] == 4
    else:
        h.remove(path, "iter_000000[24]")
        cli("latest", path, code=4)


def test_any_other_release_directory_is_no_save(tmp_path):
    path = h.copy("verl-ppo", tmp_path)
    (path / "release").mkdir()
    assert formats(path) == ["verl"]
    (tmp_path / "release").mkdir()
    (tmp_path / "release/metadata.json").write_text('{"version": 1}')
    assert formats(tmp_path) == []


@every_run
def test_a_renamed_save_is_checked_when_named(name, tmp_path):
    save = shutil.copytree(m.RUNS / name / NEWEST, tmp_path / "final")
    assert cli_json("verify", save)["runs"][0]["format"] == "megatron"
    h.cut(max(h.files(save), key=lambda file: file.stat().st_size))
    cli("verify", save, code=1)
