"""Trial tables, and picking runs by them."""

import csv
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from ckptctl.errors import InputError, StorageError
from tests.lineage.runs import run, selected
from tests.support import cli, cli_json, shared

TABLE = """name,job_id,lr,failure,peak,detail
a,1,0.5,,100,"{""x"": 1, ""y"": 2}"
b,1,0.25,oom,nan,
c,2,0.125,timeout,9,
"""


@pytest.fixture
def root(tmp_path):
    for name in ("a", "b", "c", "stranger"):
        run(tmp_path / "runs" / name, [100, 200])
    return tmp_path / "runs"


def load(root, content, *args, code=0):
    file = root.parent / "trials.csv"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    if code:
        return cli("lineage", "import", file, *args, code=code).stderr
    return cli_json("lineage", "import", file, *args)


@pytest.mark.parametrize("table_first", [False, True])
def test_the_real_table(tmp_path, table_first):
    table = shared("samples/trials.csv")
    rows = {row["experiment_id"]: row for row in csv.DictReader(table.read_text().splitlines()[2:])}
    for name in rows:
        run(tmp_path / name / "checkpoints", [100, 200], {100: f"{name}1", 200: f"{name}2"})
    if table_first:
        assert cli_json("lineage", "import", table)["matched"] == 0
    cli("index", tmp_path)
    assert [t["checkpoints"] for t in cli_json("lineage", "trials")["trials"]] == [
        2
    ] * table_first * 36
    result = cli_json("lineage", "import", table)
    assert (result["rows"], result["matched"], result["key"]) == (36, 36, "experiment_id")
    picked = selected(tmp_path, "failure_kind~oom")
    kinds = Counter(rows[path.split("/")[0]]["failure_kind"] for path in picked)
    assert kinds == {"weight_sync_oom": 6, "actor_update_oom": 3}
    assert "not unique" in cli("lineage", "import", table, "--key", "job_id", code=2).stderr
    mount = f"/mnt/proj3/open-35-44/verl/rl/output/strengthening_same_node_residency={tmp_path}"
    by_path = cli_json("lineage", "import", table, "--key", "artifact_path", "--map", mount)
    assert by_path["matched"] == 36
    assert selected(tmp_path, "failure_kind~oom") == picked


@pytest.mark.parametrize(
    ("where", "names"),
    [
        (["failure=oom"], "b"),
        (["Failure~O"], "bc"),
        (["failure!=oom"], "c"),
        (["peak>10"], "a"),
        (["peak<1e3"], "ac"),
        (["peak!=9.0"], "a"),
        (["lr=0.50"], "a"),
        (["lr<=0.25", "job_id=1"], "b"),
        (["failure>3"], ""),
    ],
)
def test_conditions(root, where, names):
    load(root, TABLE)
    assert selected(root, *where) == [*names]
    listed = cli_json("lineage", "trials", *(f"--where={w}" for w in where))["trials"]
    assert [trial["name"] for trial in listed] == [*names]


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("failur=oom", "Did you mean failure"),
        ("failure", "KEY=VALUE"),
        ("=oom", "KEY=VALUE"),
        ("failure=~oom", "KEY=VALUE"),
        ("failure~", "no value"),
        ("peak!=nan", "no value"),
        ("peak>big", "needs a number"),
    ],
)
def test_bad_conditions(root, where, cause):
    load(root, TABLE)
    with pytest.raises(InputError, match=cause):
        selected(root, where)


def test_commands_act_on_the_selection_alone(root):
    load(root, TABLE)
    for command in ("ls", "audit"):
        found = cli_json(command, root, "--where", "failure~oom")["runs"]
        assert [item["path"] for item in found] == [f"{root}/b"]
    prune = ("prune", root, "--keep-last", 1, "--apply", "--where")
    cli(*prune, "failure~oom", "--where", "typo!=1", code=2)
    assert len([*root.glob("*/*.index")]) == 8
    cli(*prune, "failure~oom")
    assert sorted(f.parent.name for f in root.glob("*/ckpt-100.index")) == ["a", "c", "stranger"]


def test_selection_needs_the_index(root):
    (root / "bad.db").write_text("not a database " * 100)
    with pytest.raises(StorageError, match=r"bad\.db"):
        selected(root, "a=1", db=root / "bad.db")


SEMICOLONS = "name;lr;failure\na;0,5;\nb;0,25;oom\nc;0,125;timeout\n"
FORMS = {
    "bom": TABLE.encode("utf-8-sig"),
    "utf-16": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "semicolons": SEMICOLONS,
    "sep": f"sep=;\n{SEMICOLONS}",
    "tabs": SEMICOLONS.replace(";", "\t"),
    "upper": TABLE.replace("name", "NAME").replace("failure", "Failure").replace("lr", "LR"),
    "title": f"Sweep 7, second try,,,,\n\n{TABLE}",
    "empty rows": TABLE.replace("\n", "\n,,,,,\n\n"),
    "fenced": f"```csv\n{TABLE}```\n",
    "total": f"{TABLE}Total,,,,109,\n",
    "header again": TABLE + TABLE.splitlines()[0],
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_as_people_save_it(root, content):
    cli("index", root)
    result = load(root, content)
    assert (result["rows"], result["matched"]) == (3, 3)
    assert selected(root, "failure~o", "lr>0.2") == ["b"]


@pytest.mark.parametrize(
    ("content", "args", "cause"),
    [
        ("", (), "empty"),
        ("name,lr\n", (), "no row"),
        ("name,lr\na,1\na,2\n", (), "lines 2, 3"),
        ("name,lr,LR\na,1,2\n", (), "2 columns"),
        ("name,lr\na,1\nb,1,5\nc,2\n", (), "line 3"),
        ('name,lr\na,"1\nb,2\n', (), "never closes"),
        ('[{"name": "a"}]', (), "JSON"),
        (TABLE, ("--key", "nope"), "no column"),
        (TABLE, ("--key", "job_id"), "not unique"),
        (TABLE, ("--map", "/mnt"), "OLD=NEW"),
    ],
)
def test_refusals(root, content, args, cause):
    assert cause in load(root, content, *args, code=2)
    assert cli_json("lineage", "trials")["trials"] == []


@pytest.mark.parametrize(
    ("a", "b", "names"),
    [
        ("1,234.5", "999.5", ["a"]),
        ("1 234,5", "999", ["a"]),
        ("1.234,5", "999,25", ["a"]),
        ("1,234", "1,001", []),  # could be either
        ("#DIV/0!", "1001", ["b"]),
    ],
)
def test_numbers_as_spreadsheets_spell_them(root, a, b, names):
    load(root, f"name;peak\na;{a}\nb;{b}\n")
    assert selected(root, "peak>1000") == selected(root, "peak!=999", "peak>1000") == names


def test_runs_named_by_a_shared_job_id_are_refused(tmp_path):
    cli("index", run(tmp_path / "runs/1"))
    assert "job_id is not unique" in load(tmp_path / "runs", TABLE, code=2)


def test_importing_twice_changes_nothing_and_an_edit_replaces(root, private_index):
    cli("index", root)
    assert load(root, TABLE + "d,3,1,,,\n")["unmatched"] == [{"line": 5, "key": "d"}]
    before = private_index.read_bytes()
    assert not load(root, TABLE + "d,3,1,,,\n")["changed"]
    assert private_index.read_bytes() == before
    load(root, TABLE.replace("oom", "fixed"))
    assert selected(root, "failure=oom") == []
    assert cli_json("lineage", "show", root / "b")["provenance"]["failure"] == "fixed"
    with closing(sqlite3.connect(private_index)) as db:
        found = db.execute("SELECT name, run, checkpoints FROM trial_runs ORDER BY 1").fetchall()
    assert found == [(name, f"{root}/{name}", 2) for name in "abc"]
    assert load(root, TABLE, "--forget") == {"forgotten": 3}
    assert cli_json("lineage", "trials")["trials"] == []


def test_paths_match_whole_directories_and_never_a_parent_column(root):
    run(root / "a2")
    rows = "/old/stranger,/old/a/,1\n/old/c,/old/b/log.txt,1\n"
    load(root, f"init_path,output_dir,bad\n{rows}", "--map", f"/old={root}")
    assert selected(root, "bad=1") == ["a", "b"]


def test_a_name_that_fits_two_directories_is_refused(root):
    run(root / "older/b")
    load(root, TABLE)
    with pytest.raises(InputError, match="fits 2 directories"):
        selected(root, "failure=oom")
    assert selected(root / "older", "failure=oom") == ["b"]


def test_a_row_that_names_the_folder_of_the_others_is_refused(root):
    load(root, TABLE + "runs,3,1,oom,,\n")
    with pytest.raises(InputError, match="also holds"):
        selected(root, "failure=oom")


def test_sources_that_disagree_select_nothing(root, caplog):
    load(root, TABLE)
    (root / "manifest.txt").write_text("failure=none\n")
    cli("lineage", "attach", root / "b", root / "manifest.txt")
    assert selected(root, "failure=oom") == selected(root, "failure=none") == []
    assert "disagree" in caplog.text


def test_secrets_in_a_table_are_masked(root, private_index):
    load(root, "name,hf_token,cmd\na,hunter2,x --password hunter2\nb,,x\n")
    assert b"hunter2" not in private_index.read_bytes()
    assert selected(root, "hf_token!=x") == []
