"""Generate the protobuf code from proto/. With --check, fail if the committed code differs.

The compiler lives in a temporary environment: its output runs on protobuf 4.25 to 7, while
the compiler itself needs protobuf 4.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

COMPILER = "grpcio-tools==1.62.3"
ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "ckptctl/formats/tensorflow/generated"


def generated(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.glob("*_pb2.py*")}


def generate(work: Path) -> dict[str, bytes]:
    venv.create(work / "venv", with_pip=True)
    python = work / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", COMPILER], check=True)
    # A file is registered under its path, which must be ours alone and match its module.
    shutil.copytree(ROOT / "proto", work / PACKAGE)
    sources = sorted(f"{PACKAGE}/{path.name}" for path in (ROOT / "proto").glob("*.proto"))
    protoc = [python, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--pyi_out=."]
    subprocess.run([*protoc, *sources], cwd=work, check=True)
    return generated(work / PACKAGE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as work:
        new = generate(Path(work))
    old = generated(ROOT / PACKAGE)
    stale = sorted(name for name in new | old if new.get(name) != old.get(name))
    if check and stale:
        names = ", ".join(stale)
        print(f"Not current in {PACKAGE}: {names}. Run scripts/generate_proto.py.", file=sys.stderr)
        return 1
    for name in stale:
        if name in new:
            (ROOT / PACKAGE / name).write_bytes(new[name])
        else:
            (ROOT / PACKAGE / name).unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
