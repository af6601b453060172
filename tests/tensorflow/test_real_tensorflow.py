"""The readers against TensorFlow itself, which runs once, in a process of its own."""

import json
import subprocess
import sys

import pytest

from ckptctl.formats.tensorflow import state
from tests.support import ROOT, need
from tests.tensorflow.bundles import Memory
from tests.tensorflow.test_state import ACCEPTED, READ_WITH_FAULT, UNREADABLE

FORMS = ACCEPTED | {name: row[0] for name, row in (READ_WITH_FAULT | UNREADABLE).items()}
BUNDLES = "dtypes large strings variants blocks sliced iterator shards"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    need("tensorflow")
    top = tmp_path_factory.mktemp("tensorflow")
    for name, data in FORMS.items():
        (top / "states" / name).mkdir(parents=True)
        (top / "states" / name / "checkpoint").write_bytes(data)
    command = [sys.executable, "-m", "tests.tensorflow.write_with_tensorflow", top]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return top


def test_bundles_are_whole_until_a_byte_changes(written):
    assert (written / "bundles/blocks.index").stat().st_size > 3 * (256 << 10)
    assert "no tensor" in Memory.load(written / "bundles/empty.index").problem().message
    for name in BUNDLES.split():
        for remote in (False, True):
            memory = Memory.load(written / f"bundles/{name}.index")
            memory.remote = remote
            assert memory.problem() is None, name
            assert memory.verdict().fingerprint
        for end, data in list(memory.files.items())[1:]:
            for at in {0, len(data) // 2, len(data) - 1} if data else ():
                memory.files[end] = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
                assert "fails its checksum" in memory.problem().message, (name, at)
            memory.files[end] = data


def test_render_gives_tensorflows_bytes(written):
    for name in ("v1", "v2"):
        data = (written / name / "checkpoint").read_bytes()
        assert state.render(state.parse(data).state) == data


def test_faults_say_what_tensorflow_does(written):
    verdicts = json.loads((written / "verdicts.json").read_text())
    for name, data in FORMS.items():
        got, fault, _, _ = state.parse(data)
        if isinstance(verdicts[name], str):
            assert fault, name
            assert "so TensorFlow" not in fault or verdicts[name] in fault, name
        else:
            values = [got.pointer, list(got.paths), list(got.timestamps), got.last_preserved]
            assert (values, fault) == (verdicts[name], None), name
