"""Copies of the real family, and adapters that name any base."""

import json
import shutil

from tests.support import FIXTURES, cli_json

FAMILY = FIXTURES / "lineage-runs"
CONFIG = "adapter_config.json"


def copy(target, *names):
    for name in names:
        shutil.copytree(FAMILY / name, target / name)
    return target


def pretrain(path, steps=(150, 200, 250)):
    for step in steps:
        shutil.copytree(FAMILY / f"pretrain/checkpoint-{step}", path / f"checkpoint-{step}")
    return path


def adapter(path, base):
    """As `save_pretrained` leaves one."""
    source = FAMILY / "lora/checkpoint-40"
    path.mkdir(parents=True, exist_ok=True)
    shutil.copy(source / "adapter_model.safetensors", path)
    config = json.loads((source / CONFIG).read_text()) | {"base_model_name_or_path": str(base)}
    (path / CONFIG).write_text(json.dumps(config, indent=2))
    return path


def kept(*args, command="prune"):
    """The reasons for each checkpoint that stays, less the newest of each run."""
    runs = cli_json(command, *args, "--keep-last", 1)["runs"]
    return {
        f"{run['path'].rpartition('/')[2]}@{one['step']}": "; ".join(one["reasons"])
        for run in runs
        for one in run["keep"]
        if "latest" not in one["reasons"]
    }


def parents(path, *options):
    """The recorded ones."""
    edges = cli_json("lineage", "show", path, "--check", "files", *options)["ancestors"]
    return [(edge["parent"], edge["step"]) for edge in edges if edge["evidence"] == "recorded"]
