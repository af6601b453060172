"""The same answers from object stores."""

import json

from tests.jobs import Job, latest
from tests.support import FIXTURES, cli, cli_json


def test_the_same_answers(store):
    local = FIXTURES / "tf-runs"
    url = store.upload(local, "runs [1]")

    def answers(root, *args):
        found = [
            [(run["latest"]["step"], [f["code"] for f in run["findings"]]) for run in audit["runs"]]
            for audit in [cli_json("audit", root, *args, code=1)]
        ]
        for name in ("electra-4rank", "rollback", "electra-two-phase", "unicode-name"):
            found.append(cli_json("latest", f"{root}/{name}", *args))
            found.append(cli_json("drift", f"{root}/{name}", *args))
        return json.dumps(found).replace(str(root), "")

    assert answers(url, *store.args) == answers(local)
    cli("latest", f"{url}/typo", *store.args, code=2)
    cli("latest", f"{url}/rollback/checkpoints/iter_ckpt_rank_00", *store.args, code=2)


def test_requests_grow_with_ranks_and_not_with_saves(s3_store, tmp_path):
    requests = {}
    for saves in (3, 60):
        url = s3_store.upload(
            Job(tmp_path / str(saves), ranks=3).train(500 * saves).root, str(saves)
        )
        with s3_store.requests() as seen:
            assert latest(url, *s3_store.args) == 500 * saves
        requests[saves] = len(seen)
    assert requests[3] == requests[60] <= 5 * 3 + 5 + 6  # the last six sample the weights

    cli("audit", url, *s3_store.args)
    with s3_store.requests() as seen:
        cli("audit", url, *s3_store.args)
    assert len(seen) <= 4 + 5  # the state files, and one flat listing after the look at the top
