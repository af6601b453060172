"""A folder of runs on an object store is listed once, in bounded memory."""

import json

import pytest

import ckptctl
from ckptctl.scan import lookahead
from ckptctl.storage.objects import ObjectStorage
from tests.formats import helpers as h
from tests.jobs import Job
from tests.storage.stubs import s3_error
from tests.support import tree

NAMES = ["a", "a-b", "a.b/deep/er", "b", "c"]  # not in the order of their keys


@pytest.fixture
def folder(s3_stub, tmp_path):
    for name in NAMES:
        Job(tmp_path / name, ranks=1).train(1000)
    for name, data in tree(tmp_path).items():
        s3_stub.put(f"runs/{name}", data)
    return s3_stub


def audit(store, **settings):
    store.seen.clear()
    return ckptctl.audit(f"{store.url}/runs", storage_options=store.options, **settings)


def flat(store):
    listings = (r.query for r in store.seen if "list-type" in r.query)
    return sorted(query["prefix"] for query in listings if "delimiter" not in query)


def test_one_flat_listing_and_for_unchanged_runs_nothing_else(folder):
    assert [run.path.partition("runs/")[2] for run in audit(folder).runs] == NAMES
    assert flat(folder) == ["runs/"]
    audit(folder)
    assert {request.query.get("prefix") for request in folder.seen} == {"runs/"}


@pytest.mark.parametrize(
    "limits",
    [{"MOST_FILES": 20}, {"MOST_FILES": 20, "PAGE": 2}, {"FRESH_SECONDS": 0}],
    ids=["large folder", "large runs", "old listing"],
)
def test_past_its_limits_it_finds_the_same(limits, folder, tmp_path, monkeypatch):
    def found(db):
        return [(run.path, run.findings) for run in audit(folder, db=tmp_path / db).runs]

    expected = found("one.db")
    for name, value in limits.items():
        monkeypatch.setattr(lookahead, name, value)
    assert found("other.db") == expected and {"runs/a/", "runs/c/"} <= {*flat(folder)}


def test_a_login_that_may_not_list_it_flat_still_works(folder):
    def deny(request):
        if request.query.get("prefix") == "runs/" and "delimiter" not in request.query:
            return s3_error(403, "AccessDenied")

    folder.intercept = deny
    assert len(audit(folder).runs) == len(NAMES)


def test_a_save_that_ends_after_the_listing_is_no_fault(folder, monkeypatch):
    files = {f"runs/live/{name}": data for name, data in tree(h.RUNS / "verl-ppo").items()}
    late = {key for key in files if "step_50/" in key and "optim" in key}
    for key in files.keys() - late:
        folder.put(key, files[key])
    listed = ObjectStorage.list_flat

    def then_saved(*args):
        found = listed(*args)
        for key in late:
            folder.put(key, files[key])
        return found

    monkeypatch.setattr(ObjectStorage, "list_flat", then_saved)
    assert "broken-save" not in json.dumps(audit(folder).to_json())
