"""An adapter's base: which directory it is, that it stays, and that its loss is told."""

import os
import shutil
import subprocess
import sys

import pytest

from ckptctl.scan import adapters
from ckptctl.storage import Tree
from ckptctl.storage.local import LocalStorage
from tests.lineage.family import CONFIG, FAMILY, adapter, copy, kept, parents, pretrain
from tests.support import cli, cli_json, need, tree

BASE = "pretrain/checkpoint-200"


@pytest.fixture
def share(tmp_path):
    pretrain(tmp_path / "share/pretrain")
    return tmp_path / "share"


def missing(path, *options, code=1):
    content = cli_json("audit", path, *options, code=code)
    holders = (*content["runs"], *content["models"])
    return [f for one in holders for f in one["findings"] if f["code"] == "missing-base"]


@pytest.mark.parametrize(
    "base",
    [
        BASE,
        f"./{BASE}/",
        f"../../{BASE}",
        "{share}/" + BASE,
        f"/old/mount/{BASE}",
        f"s3://old-bucket/{BASE}",
        "D:\\jobs\\pretrain\\checkpoint-200",
    ],
)
def test_every_spelling_finds_the_base_and_no_namesake(share, base):
    pretrain(share / "other")
    adapter(share / "adapters/tuned", base.format(share=share))
    assert kept(share) == {"pretrain@200": f"base of the adapter {share}/adapters/tuned (recorded)"}
    assert parents(share / "adapters/tuned") == [(f"{share}/pretrain", 200)]


@pytest.mark.parametrize(
    "place", ["lora/checkpoint-40", "lora/checkpoint-40/second", "lora", "lora/final", "pretrain/a"]
)
def test_an_adapter_counts_wherever_in_a_run_it_lies(share, place):
    adapter(copy(share, "lora") / "lora/checkpoint-40", "gpt2")
    adapter(share / place, BASE)
    assert [*kept(share)] == ["pretrain@200"]
    cli("index", share)
    assert [*kept(share / "pretrain")] == ["pretrain@200"]


@pytest.mark.parametrize(
    "options",
    [("--exclude", "lora"), ("--exclude", "checkpoint-40"), ("--where", "run.size>100kB")],
)
def test_an_adapter_counts_though_its_run_is_left_alone(share, options):
    assert [*kept(copy(share, "lora"), *options)] == ["pretrain@200"]


def test_an_adapter_counts_as_another_path_and_through_the_index(share, tmp_path):
    away = adapter(tmp_path / "elsewhere/tuned", f"/old/{BASE}")
    assert kept(share) == {}
    assert [*kept(share, away)] == ["pretrain@200"]
    cli("index", away)
    assert [*kept(share)] == ["pretrain@200"]
    shutil.rmtree(away)
    assert (
        "has moved or is gone (index it again, or see index --forget)"
        in kept(share)["pretrain@200"]
    )
    cli("index", "--forget", away)
    assert kept(share) == {}


def test_a_deleted_adapter_frees_its_base(share):
    cli("audit", adapter(share / "tuned", BASE).parent)
    shutil.rmtree(share / "tuned")
    assert kept(share) == {}
    cli("audit", share)
    assert kept(share / "pretrain") == {}


def test_an_adapter_in_the_trash_or_an_archive_keeps_its_base(share, tmp_path):
    lora = copy(share, "lora") / "lora"
    cli("archive", lora, "--whole-run", "--stopped", "--to", tmp_path / "cold", "--apply")
    assert not (lora / "checkpoint-40").exists()
    assert [*kept(share, "--formats", "huggingface")] == ["pretrain@200"]
    cli("index", "--forget", lora)
    adapter(lora / ".ckptctl/trash/00000009-trash/checkpoint-20", BASE)
    assert [*kept(share)] == ["pretrain@200"]


def test_equal_tails_are_all_kept_and_none_is_named(tmp_path):
    one, two = pretrain(tmp_path / "a/pretrain"), pretrain(tmp_path / "b/pretrain")
    adapter(tmp_path / "a/tuned", BASE)
    for run in cli_json("prune", tmp_path, "--keep-last", 1, "--include-doubtful")["runs"]:
        assert [own["step"] for own in run["remove"]] == [150]
    (edge,) = cli_json("lineage", "show", tmp_path, "--check", "files")["edges"]
    assert (edge["parent"], edge["step"]) == (BASE, None)
    assert f"{one}/checkpoint-200, {two}/checkpoint-200" in edge["note"]


def test_the_runs_own_directory_tells_where_the_job_ran(tmp_path):
    pretrain(tmp_path / "a/pretrain"), pretrain(tmp_path / "b/pretrain")
    copy(tmp_path / "b", "lora")
    cli("index", tmp_path)
    assert parents(tmp_path / "b/lora") == [(f"{tmp_path}/b/pretrain", 200)]
    assert "may be the base" in kept(tmp_path / "a")["pretrain@200"]


def test_another_teams_save_does_not_stand_in_for_one_that_is_gone(tmp_path):
    pretrain(tmp_path / "a/pretrain", [250]), pretrain(tmp_path / "b/pretrain")
    adapter(tmp_path / "a/tuned", BASE)
    assert missing(tmp_path, code=0) == []
    assert parents(tmp_path / "a/tuned") == [(BASE, None)]
    assert [*kept(tmp_path)] == ["pretrain@200"]


def test_a_renamed_run_keeps_every_save_of_that_name(share):
    pretrain(share / "other")
    adapter(share / "tuned", "/old/first-name/checkpoint-200")
    assert sorted(kept(share)) == ["other@200", "pretrain@200"]
    assert kept(share, "--include-doubtful") == {}
    assert parents(share / "tuned") == [("/old/first-name/checkpoint-200", None)]


def test_a_copy_of_the_share_keeps_its_own_base(share, tmp_path):
    adapter(share / "tuned", share / BASE)
    assert [*kept(shutil.copytree(share, tmp_path / "copy"))] == ["pretrain@200"]
    assert parents(tmp_path / "copy/tuned") == [(f"{share}/pretrain", 200)]


def test_a_base_named_through_a_link_is_found(share):
    (share / "current").symlink_to("pretrain")
    adapter(share / "tuned", "current/checkpoint-200")
    assert "base of the adapter" in kept(share, "--include-doubtful")["pretrain@200"]


@pytest.mark.parametrize(
    ("base", "name", "kind"),
    [
        ("gpt2", "gpt2", "hub"),
        ("org/pretrain", "org/pretrain", "hub"),
        ("/home/u/.cache/huggingface/hub/models--org--m-7b/snapshots/0a1b", "org/m-7b", "hub"),
        ("run/checkpoint-7", "run/checkpoint-7", "path"),
        ("outputs/final", "outputs/final", "path"),
        ("sftp://me:hunter2@host/m", "sftp://me:***@host/m", "path"),
    ],
)
def test_what_is_not_here_is_an_outside_ancestor(share, base, name, kind):
    pretrain(share / "gpt2")  # a run is often named for the model that it tunes
    adapter(share / "tuned", base)
    content = cli_json("lineage", "show", share / "tuned", "--check", "files")
    assert [(one["run"], one["kind"]) for one in content["relatives"]] == [(name, kind)]
    assert kept(share) == {}
    assert missing(share, code=0) == []


def test_a_base_may_be_an_export_or_a_final_model(share):
    adapter(copy(share, "export-bf16") / "one", "export-bf16")
    adapter(share / "two", share / "pretrain")
    assert sorted(kept(share)) == ["pretrain@150", "pretrain@200"]  # as with subfolder=
    shutil.copytree(FAMILY / "export-bf16", share / "pretrain", dirs_exist_ok=True)
    assert kept(share) == {}
    assert parents(share / "one") == [(f"{share}/export-bf16", None)]
    assert "at the final model  [recorded]" in cli("lineage", "show", share / "two").stdout


def test_an_unreadable_configuration_frees_nothing(share):
    config = adapter(share / "tuned", BASE) / CONFIG
    whole = config.read_text()
    for content in (whole[:400].encode(), whole.replace("\n", "\r\n").encode("utf-16")):
        config.write_bytes(content)
        assert [*kept(share)] == ["pretrain@200"]
    config.write_text("")
    assert sorted(kept(share)) == ["pretrain@150", "pretrain@200"]
    assert f"{config} is truncated" in cli("prune", share, "--keep-last", 1).stderr
    assert kept(share, "--include-doubtful") == {}


@pytest.mark.parametrize("place", ["tuned", "left-out/tuned", "pretrain/checkpoint-250/tuned"])
def test_a_configuration_that_is_a_dangling_link_frees_nothing(share, place):
    config = adapter(share / place, BASE) / CONFIG
    config.unlink()
    config.symlink_to("../../blobs/5f3a")
    said = cli("prune", share, "--keep-last", 1, "--exclude", "left-out", "--apply")
    assert f"{config} is a link to" in said.stderr
    assert len([*share.glob("pretrain/checkpoint-*/config.json")]) == 3
    assert kept(share, "--include-doubtful") == {}


@pytest.mark.parametrize("place", ["pretrain/checkpoint-250/sft_data", "my_data/lora/final"])
def test_an_adapter_counts_under_a_name_like_a_datasets(share, place):
    adapter(share / place, BASE)
    assert [*kept(share, "--exclude", "my_data")] == ["pretrain@200"]


def test_the_search_of_a_dataset_is_bounded(tmp_path):
    for n in range(300):
        (tmp_path / f"data/{n:03}").mkdir(parents=True)
        (tmp_path / f"data/{n:03}" / CONFIG).touch()
    assert len([*adapters.below(Tree(LocalStorage()), [str(tmp_path)])]) == 199


def test_the_index_and_the_other_saves_stand_in_for_an_unreadable_one(share):
    lora = copy(share, "lora") / "lora"
    shutil.copytree(lora / "checkpoint-40", lora / "checkpoint-20")
    (lora / "checkpoint-40" / CONFIG).write_text("{")
    assert "pretrain@150" not in kept(share)
    tuned = adapter(share / "tuned", "pretrain/checkpoint-150")
    cli("audit", share, code=None)
    (tuned / CONFIG).write_text("[]")
    cli("audit", share, code=None)
    assert {"pretrain@150", "pretrain@200"} <= {*kept(share, "--include-doubtful")}


def test_no_change_takes_a_base(share, tmp_path):
    cli("index", copy(share, "lora"))
    run, before = share / "pretrain", tree(share / BASE)
    assert "adapter" in cli("repair", run, "--to", 150, "--stopped", "--apply", code=4).stderr
    cli("archive", run, "--keep-last", 1, "--to", tmp_path / "cold", "--apply")
    cli("archive", run, "--whole-run", "--stopped", "--to", tmp_path / "cold", "--apply")
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-200"]
    assert tree(share / BASE) == before


def test_a_strip_takes_only_what_the_adapter_does_not_load(share):
    cli("strip", copy(share, "lora"), "--keep-last", 1, "--trash", "--apply")
    assert {*tree(share / BASE)} & {"optimizer.pt", "config.json", "model.safetensors"} == {
        "config.json",
        "model.safetensors",
    }
    assert cli_json("empty-trash", share / "pretrain")["files"]


def test_a_base_in_the_trash_is_told_and_not_emptied(share):
    cli("prune", share, "--keep-last", 1, "--trash", "--apply")
    (finding,) = missing(copy(share, "lora"))
    assert finding["severity"] == "error" and "is in the trash" in finding["message"]
    assert cli_json("empty-trash", share, "--all-runs", "--db", share / "new.db")["files"] == 0
    cli(*finding["hint"].split()[1:])
    assert missing(share, code=0) == []


def test_an_archived_base_is_told_with_the_way_back(share, tmp_path):
    cli("archive", share, "--keep-last", 1, "--to", tmp_path / "cold", "--apply")
    (finding,) = missing(adapter(share / "tuned", BASE))
    cli("report", share, "-o", tmp_path / "page.html")
    assert "1 exported adapter cannot be loaded" in (tmp_path / "page.html").read_text()
    cli(*finding["hint"].split()[1:])
    assert missing(share, code=0) == []


def test_only_a_known_loss_is_an_error(share):
    assert missing(copy(share, "lora"), code=0) == []
    shutil.rmtree(share / BASE)
    assert "is gone" in missing(share / "lora")[0]["message"]
    shutil.rmtree(share / "pretrain")  # or it is not mounted
    assert missing(share, code=0) == []


def test_a_guessed_base_is_moved_with_a_warning_and_not_emptied(share):
    run = share / "pretrain"
    (adapter(run / "tuned", BASE) / CONFIG).write_text("")
    said = cli("repair", run, "--to", 150, "--stopped", "--apply")
    assert "moves aside (may be the base" in " ".join(said.output.split())
    assert cli_json("empty-trash", run)["files"] == 0


def test_one_of_two_candidates_is_not_emptied(tmp_path):
    one, _ = pretrain(tmp_path / "a/pretrain"), pretrain(tmp_path / "b/pretrain")
    cli("prune", one, "--keep-last", 1, "--trash", "--apply")
    adapter(tmp_path / "c/tuned", BASE)
    assert cli_json("empty-trash", tmp_path, "--all-runs")["files"] == 0


def test_an_unfinished_first_save_that_is_a_base_is_no_fresh_start(tmp_path):
    run = pretrain(tmp_path / "pretrain", [50])
    (run / "checkpoint-50/trainer_state.json").unlink()
    cli("index", adapter(tmp_path / "tuned", run / "checkpoint-50"))
    said = cli("repair", run, "--allow-fresh-start", "--stopped", "--apply", code=4)
    assert "base of the adapter" in " ".join(said.stderr.split())


def test_a_base_inside_a_save_keeps_it(share):
    adapter(share / "tuned", shutil.copytree(FAMILY / "export-bf16", share / BASE / "merged"))
    assert [*kept(share)] == ["pretrain@200"]


def test_an_adapter_at_the_top_of_the_named_run_counts(share):
    assert [*kept(adapter(share / "pretrain", BASE))] == ["pretrain@200"]


def test_a_lone_save_that_is_an_adapter_counts(share):
    shutil.copytree(FAMILY / "lora/checkpoint-40", share / "best")
    assert "pretrain@200" in kept(share)
    assert "pretrain@200" in kept(share / "pretrain", share / "best")


def test_a_directory_with_a_hub_models_name_is_kept_on_a_guess(share):
    (share / "start").symlink_to(BASE)
    adapter(copy(share / "jobs", "lora") / "lora/checkpoint-40", "start")
    cli("index", share)
    assert "may be the base" in kept(share / "pretrain")["pretrain@200"]


def test_a_common_name_from_another_machine_is_no_known_loss(share):
    pretrain(share / "output")
    adapter(share / "downloaded", "/home/bob/output/checkpoint-999")
    assert missing(share, code=0) == []
    assert parents(share / "downloaded") == [("/home/bob/output/checkpoint-999", None)]
    adapter(share / "moved", "/old/pretrain/checkpoint-100")
    assert f"{share}/moved" in missing(share)[0]["message"]


@pytest.mark.parametrize("base", [".", ".."])
def test_a_job_may_have_run_in_its_base(share, base):
    tuned = adapter(share / BASE / "tuned", base)
    assert [*kept(share)] == ["pretrain@200"]
    assert f"may be the base of the adapter {tuned}" in kept(share)["pretrain@200"]


def test_a_base_made_of_links_keeps_the_save_that_they_lead_to(share, tmp_path):
    (tmp_path / "start").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "start" / name).symlink_to(share / BASE / name)
    adapter(share / "tuned", tmp_path / "start")
    assert [*kept(share, "--include-doubtful")] == ["pretrain@200"]


@pytest.mark.parametrize("kind", ["memory", "s3"])
def test_on_an_object_store(share, kind, request):
    store = request.getfixturevalue(f"{kind}_store")
    adapter(copy(share, "lora") / "lora/checkpoint-40", f"/scratch/job/{BASE}")
    url = store.upload(pretrain(share / "pretrain", [100]).parent, "share")
    cli("index", adapter(share.parent / "local", f"{url}/pretrain/checkpoint-150"))
    assert [*kept(url, "--apply", *store.args)] == ["pretrain@150", "pretrain@200"]
    assert parents(f"{url}/lora", *store.args) == [(f"{url}/pretrain", 200)]
    late = adapter(share.parent / "late", f"{url}/pretrain/checkpoint-100")
    assert "was deleted" in missing(store.upload(late, "late"), *store.args)[0]["message"]


def test_peft_loads_the_adapter_after_a_prune(tmp_path):
    need("peft", "transformers", "torch")
    share = shutil.copytree(FAMILY, tmp_path / "share")
    cli("prune", share, "--keep-last", 1, "--apply")
    assert sorted(os.listdir(share / "pretrain"))[1:] == ["checkpoint-200", "checkpoint-400"]
    load = "import peft; peft.AutoPeftModelForCausalLM.from_pretrained('lora/checkpoint-40')"
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", load], cwd=share, env=quiet, check=True)
