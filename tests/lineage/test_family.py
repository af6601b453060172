"""Models outside runs, and the drawings of a whole folder."""

import json
import os
import shutil

import pytest

from tests.lineage.family import FAMILY, adapter, copy, kept, pretrain
from tests.support import FIXTURES, cli, cli_json, tree

SAVED_MODELS = FIXTURES / "files-runs/saved-models"


def test_a_new_user_gets_the_whole_family(tmp_path):
    truth = json.loads((FAMILY / "truth.json").read_text())
    true = {(name, t[k]) for name, t in truth.items() for k in ("parent", "also") if t.get(k)}
    content, top = cli_json("lineage", "show", FAMILY), len(f"{FAMILY.resolve()}/")
    edges = content["edges"]
    assert {
        (e["child"][top:], f"{e['parent'][top:]}/checkpoint-{e['step']}") for e in edges
    } == true
    assert all(edge["guess"] == (edge["evidence"] == "similar") for edge in edges)
    assert len(content["members"]) == len(truth)

    lines = [" ".join(line.split()) for line in cli("lineage", "show", FAMILY).stdout.splitlines()]
    assert "├─ lora step 40 step 200 recorded: the adapter's base" in lines
    assert "└─ export-bf16 exported model step 350 same weights: cast to bfloat16" in lines
    assert any(line.startswith("├? tune-a") and "a guess, margin" in line for line in lines)
    assert "No known relatives: same-seed, unrelated" in lines
    assert cli("lineage", "show", FAMILY, "--format", "dot").stdout.count("style=dashed") == 2
    assert cli("lineage", "show", FAMILY, "--format", "mermaid").stdout.count("-->") == 7

    cli("report", FAMILY, "-o", tmp_path / "page.html")
    section = (tmp_path / "page.html").read_text().partition("card families")[2].split("</table")[0]
    assert section.count('<tr class="guess">') == 2 and "tune-b-bf16" in section


def test_what_is_recorded_needs_no_index(tmp_path):
    pretrain(copy(tmp_path, "lora", "branch") / "pretrain", (50, 100, 200))
    (tmp_path / "not.db").write_text("no database" * 100)
    edges = cli_json("lineage", "show", tmp_path, "--db", tmp_path / "not.db")["edges"]
    assert [edge["step"] for edge in edges] == [100, 200]


def test_a_link_corrects_a_guess_and_takes_models(tmp_path):
    pretrain(copy(tmp_path, "tune-a", "export-bf16", "tune-b-bf16") / "pretrain", (100, 150, 200))
    tune, export, other = (tmp_path / name for name in ("tune-a", "export-bf16", "tune-b-bf16"))
    assert cli_json("lineage", "link", tune, export)["step"] is None
    cli("lineage", "link", other, f"{tmp_path}/pretrain@100")
    cli("lineage", "link", export, f"{tune}@30", code=2)  # a cycle
    cli("lineage", "link", tune, f"{export}@30", code=2)
    cli("lineage", "show", tmp_path)
    (edge,) = [e for e in cli_json("lineage", "show", tune)["ancestors"] if e["child"] == str(tune)]
    assert (edge["parent"], edge["step"], edge["state"]) == (str(export), None, "present")
    reasons = kept(tmp_path / "pretrain")
    assert str(other) in reasons["pretrain@100"] and "tune-a" not in str(reasons)
    assert cli_json("lineage", "unlink", tune, export)["steps"]


@pytest.fixture
def exports(tmp_path):
    top = tmp_path / "exports"
    shutil.copytree(FAMILY / "export-bf16", top / "plain")
    sharded = next((FIXTURES / "torch-runs/hf-sharded").glob("checkpoint-*"))
    state = shutil.ignore_patterns("*.pt", "*.pth", "train*")
    shutil.copytree(sharded, top / "sharded", ignore=state)
    shutil.copytree(SAVED_MODELS / "epoch_1", top / "served")
    adapter(top / "tuned", "gpt2")
    return top


def test_exports_are_known_and_never_deleted(exports):
    run = pretrain(exports / "run")
    shutil.copytree(exports / "plain", run / "merged")
    shutil.copytree(exports / "plain", run, dirs_exist_ok=True)
    audit = cli_json("audit", exports, "--fail-on", "warning")
    assert {m["path"].rpartition("/")[2]: (m["kind"], m["run"]) for m in audit["models"]} == {
        "plain": ("model", None),
        "sharded": ("model", None),
        "served": ("SavedModel", None),
        "tuned": ("adapter", None),
        "run": ("model", str(run)),
        "merged": ("model", str(run)),
    }
    usage = cli_json("du", exports)
    assert usage["kinds"]["unread"] == 0
    assert {one["model"] for one in usage["outside"]} == {"model", "SavedModel", "adapter"}
    assert cli_json("lineage", "show", exports / "served")["kind"] == "SavedModel"
    content = cli_json("lineage", "show", exports)
    assert (content["run"], len(content["members"])) == (str(run), 6)
    before = {path: data for path, data in tree(exports).items() if "checkpoint-" not in path}
    cli("prune", exports, "--keep-last", 1, "--formats", "all", "--leftovers", "--apply")
    assert before.items() <= tree(exports).items()


def test_an_export_that_is_named_like_a_trainers_save_stays(tmp_path):
    run = pretrain(tmp_path / "run")
    export = shutil.copytree(FAMILY / "export-bf16", run / "checkpoint-170")
    torn = shutil.copytree(export, run / "checkpoint-180") / "model.safetensors"
    torn.write_bytes(torn.read_bytes()[:-100])
    for path in run.rglob("*"):
        os.utime(path, (1e9, 1e9))
    before, old = tree(export), ("--grace", "0s")
    assert kept(run, *old) == {"run@170": "it may be an exported model (see --include-doubtful)"}
    assert kept(run, *old, "--include-doubtful") == {}
    shutil.rmtree(torn.parent)
    cli("repair", run, "--to", 150, "--stopped", "--apply")
    cli("empty-trash", run)
    (left,) = run.glob(".ckptctl/trash/*/checkpoint-170")
    assert tree(left.rename(export)) == before
    cli("archive", run, "--whole-run", "--stopped", *old, "--to", tmp_path / "cold", "--apply")
    assert [*run.glob("checkpoint-*")] == [export]


@pytest.mark.parametrize(
    ("names", "stay"), [("export/step_{}", 2), ("m/serving_epoch{}", 2), ("observed/epoch_{}", 0)]
)
def test_numbered_saved_models_stay_if_a_name_says_that_they_are_exports(tmp_path, names, stay):
    for n in (1, 2, 3):
        saved = shutil.copytree(SAVED_MODELS / f"epoch_{n}", tmp_path / names.format(n))
    assert len(kept(saved.parent)) == stay


@pytest.mark.parametrize("version", ["export/1700000000", "export/1", "models/ranker/0002"])
def test_a_served_version_is_a_model_and_no_run(tmp_path, version):
    run = pretrain(tmp_path / "run")
    served = shutil.copytree(SAVED_MODELS / "epoch_1", run / version)
    for path in served.rglob("*"):
        path.touch()
    audit = cli_json("audit", run, "--fail-on", "warning")
    assert [model["path"] for model in audit["models"]] == [str(served)]
    assert cli_json("du", run)["kinds"]["unread"] == 0
    assert "Another run" not in cli("latest", run).stderr


def test_a_numbered_saved_model_among_checkpoints_is_unread(tmp_path):
    shutil.copytree(SAVED_MODELS / "epoch_1", pretrain(tmp_path / "run") / "ckpts/1")
    assert cli_json("audit", tmp_path)["unread"]


def test_a_model_is_not_identified_as_itself(tmp_path):
    cli("lineage", "scan", copy(tmp_path, "export-bf16"))
    assert "No other indexed save" in cli("lineage", "identify", tmp_path / "export-bf16").stdout


def test_an_export_is_no_proof_that_nothing_was_saved(exports):
    for path in (exports, exports / "plain", exports / "served"):
        assert "exported model" in cli("latest", path, code=4).stderr
    cli("repair", exports, "--allow-fresh-start", code=4)


def test_what_a_loop_may_resume_from_is_still_unread(tmp_path):
    pretrain(tmp_path / "run")
    shutil.copytree(FAMILY / "export-bf16", tmp_path / "loop/epoch-3")
    shutil.copytree(FAMILY / "export-bf16", tmp_path / "last")
    shutil.copy(FAMILY / "pretrain/checkpoint-50/optimizer.pt", tmp_path / "last")
    unread = [item["path"] for item in cli_json("audit", tmp_path)["unread"]]
    assert unread == [f"{tmp_path}/last/optimizer.pt", f"{tmp_path}/loop/epoch-3/model.safetensors"]


def test_a_save_stands_for_its_run_at_that_step(tmp_path):
    pretrain(copy(tmp_path, "lora") / "pretrain")
    content = cli_json("lineage", "show", tmp_path / "lora/checkpoint-40")
    assert (content["step"], [edge["step"] for edge in content["ancestors"]]) == (40, [200])
