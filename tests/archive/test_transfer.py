"""Files between any two storages: whole, checked, bounded, and never over another."""

import hashlib
import random
from unittest import mock

import pytest

from ckptctl.errors import StorageError
from ckptctl.storage import Conflict, LocalStorage, transfer, uploads
from ckptctl.storage.s3 import S3Storage
from ckptctl.storage.transfer import BadCopy, BadSource, Order, Transfer
from tests.storage.conftest import disk_store, opened, store  # noqa: F401

DISK = LocalStorage()
LIKE = uploads.Traits(0)
PART = 5 << 20  # the least that S3 takes


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(uploads, "PART", PART)


def orders(tmp_path, root, contents):
    (tmp_path / "from").mkdir(exist_ok=True)
    for name, data in contents.items():
        (tmp_path / "from" / name).write_bytes(data)
    return [Order(DISK.stat(f"{tmp_path}/from/{n}"), f"{root}/to/{n}", LIKE) for n in contents]


def large():
    return random.Random(1).randbytes(1 << 20) * 10 + b"end"


def test_there_and_back_and_never_over_another(store, tmp_path):  # noqa: F811
    storage, root = opened(store)
    contents = {"lr[0.1] *": b"odd", "plain": b"bytes"}
    if store.kind != "gcs":  # its emulator fails on an empty body
        contents["empty"] = b""
    contents["large"] = large()
    sums = [hashlib.sha256(data).hexdigest() for data in contents.values()]
    going = orders(tmp_path, root, contents)
    assert Transfer(DISK, storage).copy(root, going) == sums
    assert store.tree("to") == contents
    stored = [storage.stat(order.target) for order in going]
    assert Transfer(DISK, storage).copy(root, going) == sums
    for other in (b"BYTES", b"longer bytes"):
        with pytest.raises(Conflict):
            Transfer(DISK, storage).copy(root, orders(tmp_path, root, {"plain": other}))
    assert [storage.stat(order.target) for order in going] == stored

    back = [Order(f, f"{tmp_path}/back/{n}", LIKE, sums[n]) for n, f in enumerate(stored)]
    with pytest.raises(BadSource):
        Transfer(storage, DISK).copy(str(tmp_path), [back[0]._replace(sha256=sums[1])])
    assert not list(tmp_path.glob("back/*"))
    Transfer(storage, DISK).copy(str(tmp_path), back)
    assert (tmp_path / "back" / str(len(back) - 1)).read_bytes() == contents["large"]


def test_a_store_that_changes_a_byte_keeps_no_copy(store, tmp_path):  # noqa: F811
    storage, root = opened(store)
    (order,) = orders(tmp_path, root, {"file": b"sent"})
    kind = type(transfer._upload(storage, root, order))
    note, put = kind.note, kind.put

    def altered(upload, number, data):
        note(upload, number, b"kept")  # so that the store takes it, as one that does not check
        put(upload, number, b"kept")
        upload._crc = 0
        note(upload, number, data)

    with mock.patch.object(kind, "put", altered), pytest.raises(BadCopy):
        Transfer(DISK, storage).copy(root, [order])
    assert store.tree("to") == {}


@pytest.mark.parametrize("kind", ["local", "s3", "azure"])
def test_a_name_that_is_taken_meanwhile_is_left_alone(kind, tmp_path, request):
    there = request.getfixturevalue(f"{kind}_store")
    storage, root = opened(there)
    for name, data in (("small", b"ours"), ("large", large())):
        (order,) = orders(tmp_path, root, {name: data})
        upload = type(transfer._upload(storage, root, order))
        rival = mock.patch.object(upload, "note", autospec=True, side_effect=upload.note)
        with rival as noted, pytest.raises(Conflict):
            real = noted.side_effect
            noted.side_effect = lambda *a, n=name, f=real: (there.put(f"to/{n}", b"them"), f(*a))
            Transfer(DISK, storage).copy(root, [order])
        assert there.get(f"to/{name}") == b"them"


def test_an_upload_to_s3_goes_on_with_its_parts_and_is_not_downloaded(s3_store, tmp_path):
    storage, root = opened(s3_store)
    going, call = orders(tmp_path, root, {"large": large()}), S3Storage._call

    def cut_short(self, method, bucket, **fields):
        if method == "complete_multipart_upload":
            raise OSError("the connection broke")
        return call(self, method, bucket, **fields)

    with mock.patch.object(S3Storage, "_call", cut_short), pytest.raises(StorageError):
        Transfer(DISK, storage).copy(root, going)
    with s3_store.requests() as seen:
        Transfer(DISK, storage).copy(root, going)
    assert not any(m == "PUT" or (m == "GET" and url.endswith("/large")) for m, url in seen)
    assert s3_store.get("to/large") == large()
    with s3_store.requests() as seen:
        Transfer(DISK, storage, read_back=True).copy(root, going)
    assert sum(method == "GET" for method, _ in seen) == 3


@pytest.mark.parametrize("size", [0, 5 << 30, (5 << 30) + 1, 80 << 30, 10**12, 5 << 40])
def test_parts_fit_every_store(size):
    part = uploads.part_size(size)
    assert part * 10_000 >= size and part <= 5 << 30 and part % (256 << 10) == 0


def test_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART", 100)
    monkeypatch.setattr(uploads, "part_size", lambda _: 100)
    monkeypatch.setattr(transfer, "MEMORY", 300)
    root, held = str(tmp_path), []
    going = orders(tmp_path, root, {str(n): random.Random(n).randbytes(2000) for n in range(8)})
    moving = Transfer(DISK, DISK, lambda _: held.append(moving._held))
    moving.copy(root, going)
    assert 0 < max(held) <= 300
    for order in going:
        assert DISK.read(order.target) == DISK.read(order.source.path)
