"""What most tests need: fixtures, the command, and a way to skip that CI does not have."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    """Skip for want of a heavy extra, except in CI."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip: {reason}")
    pytest.skip(reason)


def in_ci(thorough, otherwise):
    """The long simulations run a smaller sample on a desk, to keep the suite quick."""
    return thorough if os.environ.get("CI") else otherwise


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            unavailable(f"{module} is not installed: pip install '.[test-full]'")


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is not beside this checkout")
    return SHARED / relative


def copy_run(name, target):
    """A writable copy of fixtures/tf-runs/NAME; returns the run's own directory."""
    top = Path(shutil.copytree(FIXTURES / "tf-runs" / name, Path(target) / name))
    return top / "checkpoints" if (top / "checkpoints").is_dir() else top


def cli(*args, code=0):
    """Run the command in this process and check its exit code (None: any)."""
    from click.testing import CliRunner

    from ckptctl.cli import main

    result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
    assert code is None or result.exit_code == code, (result.exit_code, result.output)
    return result


def cli_json(*args, code=0):
    return json.loads(cli(*args, "--json", code=code).stdout)


def tree(root):
    """Every file's bytes, less ckptctl's own records."""
    return {
        str(path.relative_to(root)): path.read_bytes()
        for path in Path(root).rglob("*")
        if path.is_file() and ".ckptctl" not in path.parts
    }
