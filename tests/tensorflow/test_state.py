import json
import subprocess
import sys

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptctl.formats.tensorflow import state, state_text
from ckptctl.formats.tensorflow.generated.state_pb2 import StateFile
from ckptctl.formats.tensorflow.state import Parsed, State, parse, parse_plain, render
from tests.support import FIXTURES, shared

STATE = State("ckpt-2", ("ckpt-1", "ckpt-2"), (1700000100.25, 1700000200.5), 1700000000.125)
PLAIN = b"""\
model_checkpoint_path: "ckpt-2"
all_model_checkpoint_paths: "ckpt-1"
all_model_checkpoint_paths: "ckpt-2"
all_model_checkpoint_timestamps: 1700000100.25
all_model_checkpoint_timestamps: 1700000200.5
last_preserved_timestamp: 1700000000.125
"""
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 794\n" % (b"a" * 64)

ACCEPTED = {
    "plain": PLAIN,
    "crlf": PLAIN.replace(b"\n", b"\r\n"),
    "cr": PLAIN.replace(b"\n", b"\r"),
    "no-final-newline": PLAIN.rstrip(),
    "comments": b"# by hand\n" + PLAIN.replace(b"\n", b" # note\n"),
    "indented": b"\n    " + PLAIN.replace(b"\n", b"\n    "),
    "single-quotes": PLAIN.replace(b'"', b"'"),
    "separators": PLAIN.replace(b'"\n', b'", ').replace(b"\n", b"; "),
    "adjacent-strings": PLAIN.replace(b"ckpt-", b'ckpt" "-'),
    "escapes": PLAIN.replace(b"ckpt", rb"\143\x6b\u0070t"),
    "pointer-twice": b'model_checkpoint_path: "old"\n' + PLAIN,
    "exponent": PLAIN.replace(b"1700000200.5", b"1.7000002005e9"),
    "list": PLAIN.replace(
        b'"ckpt-1"\nall_model_checkpoint_paths: "ckpt-2"', b'["ckpt-1","ckpt-2"]'
    ),
}
READ_WITH_FAULT = {
    "bom": (b"\xef\xbb\xbf" + PLAIN, "byte-order mark"),
    "utf-16": (PLAIN.decode().encode("utf-16"), "UTF-16"),
    "utf-16-be-bom": (("\ufeff" + PLAIN.decode()).encode("utf-16-be"), "UTF-16"),
    "utf-16-le": (PLAIN.decode().encode("utf-16-le"), "UTF-16"),
    "utf-16-be": (PLAIN.decode().encode("utf-16-be"), "UTF-16"),
    "unknown-field": (PLAIN + b"best_loss: 0.5\n", "unknown field best_loss"),
    "unknown-message": (b"extra { a: 1 }\n" + PLAIN, "unknown field extra"),
}
UNREADABLE = {
    "empty": (b"", "is empty"),
    "blank": (b" \n", "is empty"),
    "lfs": (LFS, "Git LFS pointer"),
    "merge": (b"<<<<<<< HEAD\n%b=======\n%b>>>>>>> theirs\n" % (PLAIN, PLAIN), "merge conflict"),
    "cut-in-string": (PLAIN[:64], "truncated on line 2"),
    "cut-in-field": (PLAIN[:40], "truncated on line 2"),
    "cut-in-character": (PLAIN[:64] + "模".encode()[:2], "truncated"),
    "zeroed": (bytes(200), "NUL bytes"),
    "zeroed-tail": (PLAIN + bytes(50), "NUL bytes"),
    "zip": (b"PK\x03\x04\x00\x00\x08\x08\xff\x80" * 9, "binary file"),
    "binary-ascii": (b"\x01\x02\x03 weights", "binary file"),
    "latin-1": (PLAIN.replace(b"ckpt-1", b"mod\xe8le-1"), "not UTF-8 on line 2"),
    "link": (b"../run1/checkpoint", "symbolic link saved as text, to ../run1/checkpoint"),
    "stray-quote": (b'"' + PLAIN, "quotation mark on line 1"),
    "missing-quote": (PLAIN.replace(b'-1"', b"-1"), "quotation mark on line 2"),
    "curly-quotes": (PLAIN.replace(b'"ckpt-1"', "“ckpt-1”".encode()), "typographic"),
    "no-quotes": (PLAIN.replace(b'"', b""), "without quotation marks on line 1"),
    "slash-comment": (b"// note\n" + PLAIN, "comment that does not start with #"),
    "bad-escape": (PLAIN.replace(b"ckpt-1", rb"\377"), "escape that is not valid"),
    "windows-users": (PLAIN.replace(b"ckpt-1", rb"C:\Users\a"), "escape that is not valid"),
    "bad-number": (PLAIN.replace(b"1700000200.5", b"noon"), "cannot parse"),
    "json": (b'{"step": 5}\n', "cannot parse"),
    "yaml": (b"step: 5\n", "unknown field step"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_forms_that_tensorflow_accepts(name):
    assert parse(ACCEPTED[name]) == Parsed(STATE, None)


@pytest.mark.parametrize("name", READ_WITH_FAULT)
def test_forms_that_only_we_read(name):
    data, cause = READ_WITH_FAULT[name]
    assert parse(data).state == STATE
    assert cause in parse(data).fault


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_files_name_the_cause(name):
    data, cause = UNREADABLE[name]
    assert parse(data).state is None
    assert cause in parse(data).fault


def test_hints_only_where_repair_is_not_the_answer():
    hinted = {name for name, (data, _) in UNREADABLE.items() if parse(data).hint}
    assert hinted == {"lfs", "merge", "zip", "binary-ascii", "link"}
    assert "git lfs pull" in parse(LFS).hint


def test_no_pointer_keeps_the_list():
    parsed = parse(PLAIN.partition(b"\n")[2])
    assert parsed.state.paths == STATE.paths
    assert "no model_checkpoint_path" in parsed.fault


@pytest.mark.parametrize(
    ("spelled", "path"),
    [
        (rb"D:\\my runs\\", "D:\\my runs\\"),
        (rb"\346\226\207-1", "文-1"),
        (rb"T:\Work\Model-1", "T:\\Work\\Model-1"),
        ("a\u2028b".encode(), "a\u2028b"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_spellings_of_a_path(spelled, path):
    assert parse(b'model_checkpoint_path: "%b"\r\n' % spelled) == Parsed(State(path), None)


def test_every_cut_is_noticed_or_loses_no_second():
    for length in range(len(PLAIN)):
        got, fault, _, cut = parse(PLAIN[:length])
        if fault:
            assert "truncated" in fault or length == 0, (length, fault)
        elif not cut:
            assert got.timestamps in ((), STATE.timestamps), length
            assert int(got.last_preserved) in (0, int(STATE.last_preserved)), length


def test_a_cut_number_keeps_tensorflows_value():
    parsed = parse(PLAIN[: PLAIN.index(b"200.5")])
    assert (parsed.state.timestamps[-1], parsed.fault, parsed.cut) == (1700000.0, None, True)


def test_limits():
    assert "limit of 64 MiB" in parse(bytes(state.LIMIT + 1)).fault
    assert "binary" in parse(bytes(state_text.LIMIT + 1)).fault
    long = PLAIN + b'all_model_checkpoint_paths: "a"\n' * (state_text.LIMIT // 30)
    assert parse(long).fault is None
    assert "limit of 4 MiB" in parse(b" " + long).fault
    assert "backslashes" in parse(b' model_checkpoint_path: "%b"' % (b"\\" * 10**6)).fault
    assert "for one line" in parse(b" " * (2 << 20) + PLAIN).fault
    assert "unknown field a" in parse(b"a:1 " * 250_000).fault
    assert parse(b"a {\n" * 10**5).state is None


def test_a_fault_is_short_and_safe_to_print():
    fault = parse(PLAIN + b"\x1b[2J" * 1000 + b"\n").fault
    assert len(fault) < 300
    assert fault.isprintable()


def test_fixtures_take_the_fast_path_and_render_to_the_same_bytes():
    files = [*(FIXTURES / "tf-runs").rglob("checkpoint"), FIXTURES / "rank-02/checkpoint"]
    assert len(files) > 10
    for path in files:
        assert render(parse_plain(path.read_bytes())) == path.read_bytes().rstrip() + b"\n"


def test_the_plain_form_does_not_import_protobuf():
    code = (
        "import sys; from ckptctl.formats.tensorflow.state import parse;"
        f"assert parse({PLAIN!r}).state; assert 'google.protobuf' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def merged(data):
    message = text_format.Merge(data.decode(), StateFile())
    return State(
        message.model_checkpoint_path,
        tuple(message.all_model_checkpoint_paths),
        tuple(message.all_model_checkpoint_timestamps),
        message.last_preserved_timestamp,
    )


paths = st.text(st.sampled_from("a1ux/\\\"'\n\r\0\x7f #é\x85\u2028模🙂"), min_size=1, max_size=8)
times = st.floats(1, 1e15)
states = st.builds(
    State, paths, st.lists(paths, max_size=3).map(tuple), st.lists(times, max_size=3).map(tuple),
    times | st.just(0.0),
)  # fmt: skip
noise = st.sampled_from(
    [*(bytes([c]) for c in b"\\\"'\n\r #07.e-xu\0\xff"), b"", rb"\303", b"\r\n"]
)


@given(states)
def test_what_is_rendered_is_read_back_by_both_readers(value):
    data = render(value)
    assert parse_plain(data) == merged(data) == value


@settings(max_examples=500)
@given(states, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 1), noise), max_size=3))
def test_the_fast_path_never_disagrees_with_protobuf(value, edits):
    data = render(value)
    for at, dropped, added in edits:
        at %= len(data)
        data = data[:at] + added + data[at + dropped :]
    fast = parse_plain(data)
    assert fast is None or fast == merged(data)
    assert parse(data).state or parse(data).fault


def test_public_state_files():
    causes = {"064": "Git LFS", "065": "symbolic link", "069": "quotation mark"}
    directories = sorted(shared("public/states").iterdir())
    assert directories
    for directory in directories:
        expected = json.loads((directory / "expected.json").read_text())
        parsed = parse((directory / "checkpoint").read_bytes())
        if "error" in expected:
            assert causes[directory.name[:3]] in parsed.fault
            continue
        value = State(
            expected["model_checkpoint_path"],
            tuple(expected["all_model_checkpoint_paths"]),
            tuple(expected["all_model_checkpoint_timestamps"]),
            expected["last_preserved_timestamp"],
        )
        assert parsed == Parsed(value, None), directory.name
