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
PACKAGES = {
    "bundle.proto": "ckptctl/formats/tensorflow/generated",
    "state.proto": "ckptctl/formats/tensorflow/generated",
    "event.proto": "ckptctl/metrics/generated",
}


def generated(top: Path) -> dict[str, bytes]:
    paths = top.glob("ckptctl/**/*_pb2.py*")
    return {str(p.relative_to(top)): p.read_bytes() for p in paths if p.suffix != ".pyc"}


def generate(work: Path) -> dict[str, bytes]:
    venv.create(work / "venv", with_pip=True)
    python = work / "venv/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", COMPILER], check=True)
    # A file is registered under its path, which must be ours alone and match its module.
    sources = {path: f"{PACKAGES[path.name]}/{path.name}" for path in ROOT.glob("proto/*.proto")}
    for path, source in sources.items():
        (work / source).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, work / source)
    protoc = [python, "-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--pyi_out=."]
    subprocess.run([*protoc, *sorted(sources.values())], cwd=work, check=True)
    return generated(work)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as work:
        new = generate(Path(work))
    old = generated(ROOT)
    stale = sorted(name for name in new | old if new.get(name) != old.get(name))
    if check and stale:
        names = ", ".join(stale)
        print(f"Not current: {names}. Run scripts/generate_proto.py.", file=sys.stderr)
        return 1
    for name in stale:
        if name in new:
            (ROOT / name).write_bytes(new[name])
        else:
            (ROOT / name).unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
