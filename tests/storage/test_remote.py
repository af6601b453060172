"""URLs, options, threads, and filesystems that users register."""

import errno
import subprocess
import sys
import threading

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ckptctl.errors import InputError, StorageError
from ckptctl.storage import DiskFull, Missing, open_storage, parse_options
from ckptctl.storage.options import redact
from ckptctl.storage.threads import WIDTH, Threads


def test_parse_options():
    pairs = (
        "anon=false use_ssl=True max_concurrency=4 timeout=1.5 secret=0123 key=123 token=true "
        "account_key=YQ== password={x account_name=12345 endpoint_url=http://127.0.0.1:9/?a=b "
        'client_kwargs.region_name=eu client_kwargs={"verify":false} '
        "client_kwargs.aws_secret_access_key=1e5 config_kwargs.retries.max_attempts=2"
    )
    assert parse_options(pairs.split()) == {
        **{"anon": False, "use_ssl": True, "max_concurrency": 4, "timeout": 1.5},
        **{"secret": "0123", "key": "123", "token": "true", "account_key": "YQ=="},
        **{"password": "{x", "account_name": "12345", "endpoint_url": "http://127.0.0.1:9/?a=b"},
        "client_kwargs": {"region_name": "eu", "verify": False, "aws_secret_access_key": "1e5"},
        "config_kwargs": {"retries": {"max_attempts": 2}},
    }
    assert parse_options(['token={"type": "a"}']) == {"token": {"type": "a"}}


@pytest.mark.parametrize(
    "pairs", [["hunter2"], ["=hunter2"], ["a..b=hunter2"], ["a={hunter2"], ["a=1", "a.b=hunter2"]]
)
def test_a_bad_pair_is_refused_without_its_value(pairs):
    with pytest.raises(InputError, match="--storage-option") as caught:
        parse_options(pairs)
    assert "hunter2" not in str(caught.value)


def test_redact(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "hunter1")
    text = "hunter1 hunter2\nx://u:hunter3@h/?sv=1&sig=hunter4 AccountKey=hunter5; region"
    options = {"client_kwargs": {"aws_secret_access_key": "hunter2", "region_name": "region"}}
    assert redact(text, options) == "*** *** x://u:***@h/?sv=1&sig=*** AccountKey=***; region"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "not a path"),
        ("file://", "names no directory"),
        ("nonsense://a", "not a known protocol"),
        ("memory://", "empty"),
        ("memory://a//b", "empty"),
        ("memory://a/../b", "empty"),
        ("memory://user:hunter2@host/a", "holds a credential"),
        ("memory://a?sv=1&sig=hunter2", "holds a credential"),
        ("simplecache://a", "cached"),
    ],
)
def test_a_bad_url_is_refused(url, message):
    with pytest.raises(InputError, match=message) as caught:
        open_storage(url)
    assert "hunter2" not in str(caught.value)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("protocol", "package"), [("s3", "s3fs"), ("gs", "gcsfs"), ("az", "adlfs")]
)
def test_a_missing_extra_says_what_to_install(protocol, package):
    done = python(
        f"import sys; sys.modules[{package!r}] = None\n"
        f"from ckptctl.storage import open_storage; open_storage('{protocol}://bucket/run')"
    )
    assert f"InputError: {protocol}:// needs {package}. Run `pip install {package}`" in done.stderr


def test_nothing_heavy_is_imported_before_it_is_needed():
    done = python(
        "import sys; from ckptctl.storage import open_storage\n"
        "for path in ('.', 'memory://a'):\n"
        "    open_storage(path)\n"
        "    print(*{'fsspec', 's3fs', 'gcsfs', 'adlfs', 'botocore', 'azure'} & set(sys.modules))"
    )
    assert done.stdout == "\nfsspec\n", done.stderr


def test_each_is_concurrent_and_ordered():
    together = threading.Barrier(WIDTH)
    storage, _ = open_storage("memory://a")
    assert storage.each(lambda n: (together.wait(60), n)[1], range(WIDTH)) == list(range(WIDTH))


def test_nested_maps_finish_with_a_bounded_number_of_threads():
    threads, counts, before = Threads(), [], threading.active_count()

    def leaf(n):
        counts.append(threading.active_count())
        return n

    assert threads.map(lambda _: sum(threads.map(leaf, range(40))), range(40)) == [780] * 40
    assert max(counts) <= before + 2 * WIDTH  # a thread gives up its place just before it ends


def test_a_map_raises_the_first_failure_and_starts_no_more():
    started = []

    def fail(n):
        started.append(n)
        raise ValueError(n)

    with pytest.raises(ValueError, match=r"^0$"):
        Threads().map(fail, range(1000))
    assert len(started) <= WIDTH


def register(name, **methods):
    fsspec.register_implementation(name, type(name, (MemoryFileSystem,), methods), clobber=True)


def raising(error):
    def method(*_, **__):
        raise error

    return method


def test_failures_of_a_users_filesystem_are_never_absence(memory_store):
    memory_store.put("f", b"1")
    broken = raising(OSError(errno.EIO, "no route for hunter2"))
    register("broken", ls=broken, info=broken, cat_file=broken)
    storage, root = open_storage(memory_store.url.replace("memory", "broken"), {"token": "hunter2"})
    for call in (storage.kind, storage.stat, storage.list, storage.list_tree, storage.read):
        with pytest.raises(StorageError, match=r"no route for \*\*\*") as caught:
            call(f"{root}/f")
        assert not isinstance(caught.value, Missing)


def test_failed_changes_on_a_users_filesystem(memory_store):
    memory_store.put("f", b"1")
    full, denied = OSError(errno.EDQUOT, "over quota"), PermissionError("denied")
    register("strict", protocol="strict", pipe_file=raising(full), rm_file=raising(denied))
    storage, root = open_storage(memory_store.url.replace("memory", "strict"))
    with pytest.raises(DiskFull):
        storage.write(root, f"{root}/g", b"1")
    assert storage.delete(root, [storage.stat(f"{root}/f")]) == {f"{root}/f": "denied"}
    assert memory_store.tree() == {"f": b"1"}


def test_no_method_that_expands_patterns_is_called(memory_store):
    memory_store.put_all({"a": b"1", "b": b"1"})
    names = ("rm", "mv", "cat", "copy", "glob", "expand_path", "find")
    register("literal", **dict.fromkeys(names, raising(AssertionError())))
    storage, root = open_storage(memory_store.url.replace("memory", "literal"))
    storage.replace(root, f"{root}/a", b"1", b"2")
    storage.move(root, f"{root}/a", f"{root}/t/a")
    assert storage.delete(root, list(storage.list_tree(root)[root].files.values())) == {}
    assert memory_store.tree() == {"t/a": b"2"}
