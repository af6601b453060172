"""What makes one Orbax save whole, broken, weights-only or unjudged."""

import json
import shutil

import pytest

from ckptctl.containers import ocdbt
from ckptctl.formats import registry
from ckptctl.formats.base import Options
from ckptctl.formats.orbax import checks, names
from ckptctl.storage import LocalStorage, Tree
from tests.formats.helpers import START, cut, date, files, flip, remove, rewrite
from tests.orbax import helpers as make
from tests.orbax.helpers import (
    COMMIT,
    MARKER,
    RUNS,
    copy,
    data_file,
    edit,
    findings,
    latest,
    prune,
    statuses,
    steps,
    unmark,
)
from tests.support import cli, cli_json

WHOLE = "consistent"
NAMES = sorted(path.name for path in RUNS.iterdir() if path.name != "killed")


def load(run):
    tree, options = Tree(LocalStorage()), Options()
    [site] = registry.detect(tree, str(run), options)
    return registry.get("orbax").load(tree, site, options, {})


def judged(run):
    """The newest save, and what is wrong with it."""
    save = load(run).checkpoints[-1].saves[0]
    return save.problem or registry.get("orbax").check_index(LocalStorage(), save).problem


def is_read(path):
    """Whether a restore reads this file."""
    if path.parent.name == "d" and path.parent.parent.name.startswith("ocdbt."):
        item = path.parents[2]
        values = make.read_store(make.files_of(item)).values()
        return path in {item / at.name for at in values if isinstance(at, ocdbt.Range)}
    return path.name != COMMIT and not path.parent.name.startswith("ocdbt.")


def add_item(run, name, handler, content):
    for save in steps(run):
        for file, data in content.items():
            (save / name).mkdir(exist_ok=True)
            (save / name / file).write_text(data)
        listed = json.loads((save / MARKER).read_text())["item_handlers"]
        edit(save / MARKER, item_handlers=listed | {name: handler})
    date(run, START)


def rename_item(run, old, new):
    for save in steps(run):
        (save / old).rename(save / new)
        rewrite(save / MARKER, (save / MARKER).read_text().replace(f'"{old}"', f'"{new}"').encode())


def test_every_real_run_is_whole():
    runs = cli_json("audit", RUNS, "--check", "data")["runs"]
    assert {run["path"].rpartition("/")[2]: run["latest"]["step"] for run in runs} == {
        **dict.fromkeys(NAMES, 30),
        "killed": 20,
    }
    assert {f["severity"] for run in runs for f in run["findings"]} == {"info"}


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_a_restore_reads_is_missed_and_no_other_is(name, tmp_path):
    run = copy(name, tmp_path)
    for older in steps(run)[:-2]:
        shutil.rmtree(older)
    for path, read in [(path, is_read(path)) for path in files(steps(run)[-1])]:
        whole = path.read_bytes()
        for left in (None, b"", whole[: len(whole) // 3]):
            path.unlink() if left is None else path.write_bytes(left)
            fault = judged(run)
            path.write_bytes(whole)
            if not read or (left is None and path.parent.name == "array_metadatas"):
                assert fault is None, path
            else:
                assert fault, (path, left)
                assert path.name in fault.message or path.parent.name in fault.message


def test_latest_falls_back_and_says_why(tmp_path):
    run = copy("two-processes", tmp_path)
    remove(run, "30/default/ocdbt.process_1")
    result = cli("latest", run)
    assert result.stdout.strip() == str(run / "20")
    assert "30/default/ocdbt.process_1/d/" in result.stderr
    shallow = cli("latest", run, "--check", "files")
    assert shallow.stdout.strip() == str(run / "30")
    assert "--check index" in findings(run, "--check", "files")["unchecked"]


def with_keys(item, keys):
    """Replace a store with one that holds only these keys."""
    values = make.read_store(make.files_of(item))
    content = [values.get(key, values["w/.zarray"]) for key in keys]
    content = [value if isinstance(value, bytes) else b"x" for value in content]
    body = make.varints(0, 0, len(keys), *[0] * (len(keys) - 1), *map(len, keys))
    body += "".join(keys).encode() + make.varints(*map(len, content), *[0] * len(keys))
    for name, data in make.store(make.wrap(make.NODE, body + b"".join(content))).items():
        (item / name).write_bytes(data)


def test_a_store_that_lacks_the_part_of_one_process_is_broken(tmp_path):
    run = copy("separate", tmp_path)
    with_keys(run / "30/params", ["w/.zarray", "w/0.0"])
    assert "lacks a part of the array w" in judged(run).message
    edit(run / "30/params/_METADATA", store_array_data_equal_to_fill_value=False)
    assert judged(run) is None


def test_a_chunk_of_zeros_may_be_absent_if_the_tree_says_so(tmp_path):
    run = copy("plain-zarr2", tmp_path)
    remove(run, "30/default/params.w/1.0")
    edit(run / "30/default/_METADATA", store_array_data_equal_to_fill_value=False)
    assert judged(run) is None


def test_weights_with_no_array_are_not_whole(tmp_path):
    run = copy("separate", tmp_path)
    edit(run / "30/params/_METADATA", tree_metadata={})
    assert not judged(run).spares_weights


def test_verify_finds_a_chunk_that_does_not_decode_and_says_what_it_cannot(tmp_path):
    run = copy("separate", tmp_path)
    assert "no checksums" in findings(run, command="verify")["unchecked"]
    at = make.read_store(make.files_of(run / "30/opt_state"))["momentum/0.0"]
    flip(run / "30/opt_state" / at.name, at.start)
    assert latest(run) == 30
    assert latest(run, "--check", "data") == 20


def test_large_zarr_2_chunks_wait_for_verify(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "WALK_ON_DISK", 500)
    run = copy("plain-zarr2", tmp_path)
    cut(run / "30/default/params.w/1.0")
    assert latest(run) == 30
    assert "--check data" in findings(run)["unchecked"]
    assert latest(run, "--check", "data") == 20


@pytest.mark.parametrize("listed", [True, False])
def test_an_optimizer_removed_by_hand(tmp_path, listed):
    run = copy("separate", tmp_path)
    if not listed:
        unmark(run)
    remove(run, "10/opt_state", "30/opt_state")
    assert statuses(run) == {10: "weights-only", 20: WHOLE, 30: "broken"}
    assert latest(run) == 20
    cli("repair", run, "--stopped", "--apply", code=4)
    assert prune(run, "--keep-every", 10) == [10, 20, 30]


def test_a_part_of_an_optimizer_removed_is_damage_that_spares_the_weights(tmp_path):
    run = copy("separate", tmp_path)
    data_file(run / "10/opt_state").unlink()
    data_file(run / "20/params").unlink()
    assert statuses(run) == {10: "broken", 20: "broken", 30: WHOLE}
    saves = [checkpoint.saves[0] for checkpoint in load(run).checkpoints[:2]]
    faults = [registry.get("orbax").check_index(LocalStorage(), save).problem for save in saves]
    assert [fault.spares_weights for fault in faults] == [True, False]


def test_a_train_state_beside_the_params_counts_as_the_optimizer(tmp_path):
    run = copy("separate", tmp_path)
    rename_item(run, "opt_state", "train_state")
    remove(run, "10/train_state")
    assert statuses(run)[10] == "weights-only"


def test_a_save_that_lost_one_of_two_models_stays(tmp_path):
    run = copy("separate", tmp_path)
    rename_item(run, "opt_state", "ema")
    remove(run, "10/ema")
    assert prune(run) == [10, 30]
    assert prune(run, "--include-doubtful") == [30]


@pytest.mark.parametrize(
    "roles",
    [
        {"default": "mixed"},
        {"params": "weights", "opt_state": "resume", "rngs": "resume", "ema_params": "weights"},
        {"model": "weights", "optimizer": "resume", "train_state": "mixed", "state": "mixed"},
        {"optimizer": "mixed", "ema": "weights"},  # an NNX optimizer holds the model
        {"opt_state": "mixed"},
        {"model": "weights", "critic_optimizer": "mixed", "optimizer_state": "resume"},
        {"optimizer_state": "mixed", "ema": "weights"},
        {"params": "weights", "model_and_optimizer": "mixed", "opt_125m": "mixed"},
    ],
)
def test_an_item_is_resume_state_only_if_the_weights_are_plainly_elsewhere(roles):
    assert {item: use.role for item, use in names.uses(roles, ()).items()} == roles


def test_each_file_has_the_role_of_its_item():
    save = load(RUNS / "separate").checkpoints[-1].saves[0]
    found = {
        (file.path.removeprefix(f"{save.path}/").partition("/")[0], role)
        for file, role in zip(save.files, save.roles, strict=True)
        if not file.path.endswith(COMMIT)
    }
    items = {("params", "weights"), ("opt_state", "resume"), ("data", "resume")}
    assert found == {(MARKER, "side"), *items}


def test_an_item_that_a_job_stops_saving_is_a_change_of_settings(tmp_path):
    run = copy("separate", tmp_path)
    remove(run, "30/data")
    listed = json.loads((run / "30" / MARKER).read_text())["item_handlers"]
    edit(run / "30" / MARKER, item_handlers={k: v for k, v in listed.items() if k != "data"})
    assert latest(run) == 30
    assert "less-saved" in findings(run)


def test_a_save_stays_if_later_ones_are_much_smaller(tmp_path):
    run = copy("together", tmp_path)
    shutil.rmtree(run / "30/default")
    shutil.copytree(RUNS / "separate/30/params", run / "30/default")
    assert prune(run) == [20, 30]


def test_json_of_another_handler_is_checked_for_each_process(tmp_path):
    run = copy("together", tmp_path)
    content = {"process_0-of-2.json": "{}", "process_1-of-2.json": "{}"}
    add_item(run, "iter", "grain.CheckpointHandler", content)
    remove(run, "30/iter/process_1-of-2.json")
    assert "process_1-of-2.json is missing" in judged(run).message
    assert prune(run) == [20, 30]


def test_other_files_of_another_handler_leave_a_save_unjudged(tmp_path):
    run = copy("together", tmp_path)
    add_item(run, "replay", "mine.BufferHandler", {"buffer.npz": "x"})
    assert set(statuses(run).values()) == {"unjudged"}
    assert latest(run) == 30
    assert prune(run, "--include-doubtful") == [10, 20, 30]


def test_what_a_reader_gives_up_on_is_unjudged_and_stays(tmp_path):
    run = copy("separate", tmp_path)
    (run / "10/params/manifest.ocdbt").write_bytes(make.manifest(0, 9, name="../../20/x"))
    with_keys(run / "20/params", ["renamed/.zarray"])
    for _ in range(2):  # the second time, with what the index remembers
        assert statuses(run) == {10: "unjudged", 20: "unjudged", 30: WHOLE}
        assert "broken-save" not in findings(run, command="verify")
    assert prune(run, "--include-doubtful") == [10, 20, 30]


def test_a_tree_that_is_described_in_a_new_way_is_unjudged(tmp_path):
    run = copy("plain-zarr2", tmp_path)
    edit(run / "10/default/_METADATA", tree_metadata=["new"])
    assert statuses(run, "--check", "files")[10] == "unjudged"


def test_plain_arrays_under_other_names_are_unjudged(tmp_path):
    run = copy("plain-zarr2", tmp_path)
    (run / "10/default/params.w").rename(run / "10/default/params_w")
    assert prune(run, "--include-doubtful") == [10, 30]
    assert statuses(run)[10] == "unjudged"


def test_a_save_from_before_tree_metadata_is_unjudged(tmp_path):
    run = copy("old-manager", tmp_path)
    remove(run, "*/default/_METADATA")
    assert set(statuses(run).values()) == {"unjudged"}


def test_a_save_that_lists_no_items_and_has_none_that_is_known_is_unjudged(tmp_path):
    run = copy("together", tmp_path)
    remove(run, "10/default/*")
    (run / "10/default/state.npz").write_text("x")
    edit(run / "10" / MARKER, item_handlers=None)
    assert statuses(run)[10] == "unjudged"


def test_old_saves_with_only_optimizer_state_are_broken_however_many(tmp_path):
    run = copy("separate", tmp_path)
    unmark(run)
    remove(run, "20/params", "30/params")
    assert latest(run) == 10


def test_a_save_of_too_many_chunks_is_unjudged(monkeypatch):
    monkeypatch.setattr(checks, "MOST_CHUNKS", 3)
    assert set(statuses(RUNS / "separate").values()) == {"unjudged"}


def test_an_upgrade_of_orbax_breaks_no_save(tmp_path):
    run = copy("old-manager", tmp_path)
    shutil.copytree(RUNS / "together/30", run / "40")
    assert set(statuses(run).values()) == {WHOLE}


def test_the_save_that_shows_a_lost_marker_stays(tmp_path):
    run = copy("together", tmp_path)
    remove(run, f"20/{MARKER}")
    date(run / "20", START + 60 * 20)
    assert prune(run, "--keep-every", 20) == [10, 20, 30]
    assert statuses(run)[20] == "broken"


def test_the_saves_that_show_a_lost_item_stay(tmp_path):
    run = copy("separate", tmp_path)
    unmark(run)
    remove(run, "30/data")
    assert prune(run) == [10, 20, 30]
    assert latest(run) == 20


def test_an_item_of_yours_in_one_old_save_breaks_no_other_and_stays(tmp_path):
    run = copy("old-manager", tmp_path)
    (run / "20/scores").mkdir()
    (run / "20/scores/metadata").write_text("{}")
    date(run, START)
    shutil.copytree(run / "10/default", run / "10/default.bak")
    assert latest(run) == 30
    prune(run)
    assert (run / "20/scores/metadata").exists()
    assert [path.name for path in (run / "10").iterdir()] == ["default.bak"]


def test_an_old_item_may_end_in_a_number_unless_it_is_a_step(tmp_path):
    run = copy("old-manager", tmp_path)
    for save in steps(run):
        for name in ("critic_2", "checkpoint_5", "5"):
            shutil.copytree(save / "default", save / name)
    data_file(run / "30/critic_2").unlink()
    assert latest(run) == 20
    prune(run)
    assert sorted(path.name for path in (run / "10").iterdir()) == ["5", "checkpoint_5"]


def test_what_a_save_lacks_may_be_behind_a_link(tmp_path):
    run = copy("plain-zarr2", tmp_path)
    (run / "10/default/params.w").rename(tmp_path / "w")
    (run / "10/default/params.w").symlink_to(tmp_path / "w")
    prune(run)
    assert (run / "10/default/_METADATA").exists()


def test_an_item_on_an_absent_disk_is_an_error(tmp_path):
    run = copy("separate", tmp_path)
    remove(run, "30/params")
    (run / "30/params").symlink_to(tmp_path / "unmounted")
    cli("latest", run, code=5)


def test_a_save_with_no_commit_time_is_unfinished_only_if_more_shows_it(tmp_path):
    run = copy("together", tmp_path)
    edit(run / "30" / MARKER, commit_timestamp_nsecs=None)
    remove(run, f"30/{COMMIT}")
    assert judged(run).unfinished
    remove(run, f"30/default/{COMMIT}")
    assert judged(run) is None
    remove(run, "30/default/manifest.ocdbt")
    assert judged(run).unfinished


@pytest.mark.parametrize("content", ['{"item_handlers": {"../20": "x"}}', "[]", "[" * 10**5])
def test_a_marker_that_lies_is_damage(tmp_path, content):
    run = copy("together", tmp_path)
    (run / "30" / MARKER).write_text(content)
    assert MARKER in judged(run).message


def test_times_are_those_that_orbax_recorded(tmp_path):
    run = copy("together", tmp_path)
    date(run / "10", START + 10**6)  # a copy scrambles file times
    assert [(c.time, c.estimated) for c in load(run).checkpoints] == [
        (START + 60 * step, False) for step in (10, 20, 30)
    ]
    assert [*findings(run)] == ["unchecked"]  # its arrays cannot be sampled
    edit(run / "10" / MARKER, commit_timestamp_nsecs=(START + 10**6) * 10**9)
    assert findings(run)["rollback"].startswith("By recorded times")
