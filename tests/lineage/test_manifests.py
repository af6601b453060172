"""Launch manifests: parsing, masking, and the one thing that audit takes from them."""

import json

import pytest

from ckptctl.lineage import manifests, secrets
from tests.lineage.runs import run, selected
from tests.support import cli, cli_json, copy_run, shared

SMALL = (
    "# a note\nlr = 0.1\nexport NOTE='a=b, c'\ncommands:\n  A=1 torchrun \\\n    train.py\nz=1\n"
)
VALUES = {"lr": "0.1", "NOTE": "a=b, c", "commands": ["A=1 torchrun train.py"], "z": "1"}


def attach(path, content, code=0):
    file = path.parent / "manifest.txt"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("lineage", "attach", path, file, code=code)


def provenance(path):
    return cli_json("lineage", "show", path)["provenance"]


def findings(path):
    (audit,) = cli_json("audit", path)["runs"]
    return [f for f in audit["findings"] if f["code"] == "launch-mismatch"]


def test_the_real_manifest(tmp_path):
    path = copy_run("rollback", tmp_path)
    cli("lineage", "attach", path, shared("samples/manifest.txt"))
    found = provenance(path)
    assert found["cpu_affinity"] == "0,2,4,6 (local rank i uses entry i)"
    assert found["NCCL_DEBUG"] == "INFO" and len(found) == 21
    assert [manifests.processes(command) for command in found["commands"]] == [4, 2, None, None]
    assert "***" not in json.dumps(found)
    assert findings(path) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_as_people_save_it(tmp_path, encoding, newline):
    content = SMALL.replace("\\\n", "\\@").replace("\n", newline).replace("@", "\n")
    attach(run(tmp_path / "job"), content.encode(encoding))
    assert provenance(tmp_path / "job") == VALUES


def test_json_keeps_its_shape_and_is_selected_by_dotted_keys(tmp_path):
    content = {"optim": {"lr": 0.1}, "tags": ["a", "b"], "done": True}
    attach(run(tmp_path / "job"), json.dumps(content))
    assert provenance(tmp_path / "job") == content
    assert selected(tmp_path, "optim.lr<1", "tags~b", "done=true") == ["job"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no key=value"),
        ("just words", "no key=value"),
        ('{"a": ', "JSON"),
        ("[1]", "one object"),
        ('{"a":' * 30 + "1" + "}" * 30, "limit"),
        ("a=" + "x" * (1 << 20), "limit"),
        (b"\x80\x02\0\0\0\1a=1\0", "not text"),
    ],
    ids=range(7),
)
def test_refusals(tmp_path, content, cause):
    assert cause in attach(run(tmp_path / "job"), content, code=2).stderr
    assert not (tmp_path / "job/.ckptctl").exists()


@pytest.mark.parametrize(
    "content",
    [
        "HF_TOKEN=hunter2",
        "wandbApiKey: hunter2",
        "AWS_SECRET_ACCESS_KEY=hunter2",
        "DB_PASSWORD = a hunter2",
        "secrets:\n  hunter2",
        "env:\n  WANDB_KEY: hunter2",
        "commands:\n  WANDB_API_KEY=hunter2 python x.py",
        "commands:\n  env A=B_TOKEN=hunter2 python x.py",
        "cmd=python x.py --hub-token hunter2 --lr 1",
        "cmd=python x.py --password='a hunter2'",
        "cmd=bash -c 'HF_TOKEN=hunter2 run'",
        """cmd=run --config '{"api_key": "hunter2"}'""",
        'cmd=curl -H "Authorization: Bearer hunter2"',
        "db=postgres://me:hunter2@db.example/x",
        "db=postgres://me:a@b/hunter2@db.example/x",
        "url=https://x.example/c?sv=1&sig=hunter2",
        '{"env": {"HF_TOKEN": "hunter2"}}',
        '{"env": [{"name": "HF_TOKEN", "value": "hunter2"}]}',
        '{"argv": ["x.py", "--api-key", "hunter2"]}',
        "a=1\npython x.py --token=hunter2",
    ],
)
def test_no_secret_is_stored_or_shown(tmp_path, private_index, content):
    output = attach(run(tmp_path / "job"), content).output + json.dumps(
        provenance(tmp_path / "job")
    )
    stored = (tmp_path / "job/.ckptctl/provenance/manifest.json").read_bytes()
    assert b"hunter2" not in output.encode() + stored + private_index.read_bytes()


def test_settings_that_only_sound_like_secrets_stay():
    content = {
        "tokenizer": "gpt2",
        "max_tokens": "4k",
        "max_token_len": "512",
        "eos_token": "</s>",
        "author": "me",
        "PWD": "/work",
        "cmd": "x --use-auth-token --lr 1 --url http://host.example:80/a git@host.example:a/b",
    }
    assert secrets.masked(content) == content


@pytest.mark.parametrize(
    ("launch", "warns"),
    [
        ("torchrun --nproc_per_node=2 x.py", True),
        ("torchrun --nproc_per_node=4 x.py --nnodes 9", False),
        ("srun -n 2 torchrun --nnodes 2 --nproc-per-node 2 x.py", False),
        ("python -m torch.distributed.run --nnodes=2 --nproc_per_node 4 x.py", True),
        ("accelerate launch --num_processes 8 x.py", True),
        ("mpirun -np 8 python x.py -n 4", True),
        ("torchrun --nnodes=1:4 --nproc_per_node=2 x.py", False),
        ("torchrun --nproc_per_node=$GPUS x.py", False),
        ("torchrun --nproc_per_node=2 x.py && torchrun --nproc_per_node=4 y.py", False),
        ("torchrun --nproc_per_node=2 x.py\n  python y.py", False),
    ],
)
def test_one_launch_is_compared_with_four_ranks(tmp_path, launch, warns):
    path = copy_run("electra-4rank", tmp_path)
    attach(path, f"commands:\n  {launch}\n")
    assert [f["severity"] for f in findings(path)] == ["warning"] * warns
