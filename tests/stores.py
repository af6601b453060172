"""One way for tests to fill and inspect each kind of storage, with no help from ckptctl."""

import contextlib
import copy
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock
from urllib.parse import quote


class Store:
    """`url` is a fresh, empty prefix. Names are literal and relative to it."""

    width = 8

    def __init__(self, url, options=()):
        self.url, self.options = url, dict(options)

    @property
    def args(self):
        pairs = [
            f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in self.options.items()
        ]
        return [word for pair in pairs for word in ("--storage-option", pair)]

    def put_all(self, files):
        with ThreadPoolExecutor(self.width) as pool:
            list(pool.map(self.put, files, files.values()))

    def upload(self, local_dir, name):
        """Copy a directory's files to `name`, and return its URL. File times are not kept."""
        paths = sorted(path for path in Path(local_dir).rglob("*") if path.is_file())
        self.put_all({f"{name}/{path.relative_to(local_dir)}": path.read_bytes() for path in paths})
        return f"{self.url}/{name}"

    def tree(self, relative=""):
        """Every file's bytes by its path below `relative`, less ckptctl's own records."""
        base = f"{relative}/" if relative else ""
        names = [
            name[len(base) :]
            for name in self.names()
            if name.startswith(base) and not name.endswith("/")
        ]
        names = [name for name in names if ".ckptctl" not in name.split("/")]
        with ThreadPoolExecutor(self.width) as pool:
            return dict(zip(names, pool.map(self.get, [base + n for n in names]), strict=True))


class LocalStore(Store):
    kind = "local"

    def put(self, relative, data):
        path = Path(self.url, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def get(self, relative):
        return Path(self.url, relative).read_bytes()

    def remove(self, relative):
        Path(self.url, relative).unlink()

    def names(self):
        return [str(p.relative_to(self.url)) for p in Path(self.url).rglob("*") if p.is_file()]


class MemoryStore(Store):
    kind = "memory"

    def __init__(self, prefix):
        from fsspec.implementations.memory import MemoryFileSystem

        super().__init__(f"memory://{prefix}")
        self.fs, self.base = MemoryFileSystem(), f"/{prefix}/"

    def put(self, relative, data):
        self.fs.pipe_file(self.base + relative, data)

    def get(self, relative):
        return self.fs.cat_file(self.base + relative)

    def remove(self, relative):
        self.fs.rm_file(self.base + relative)

    def names(self):
        return [key[len(self.base) :] for key in list(self.fs.store) if key.startswith(self.base)]


class S3Store(Store):
    kind = "s3"

    def __init__(self, server, bucket, prefix):
        options = {"endpoint_url": server.endpoint, "key": "testkey", "secret": "testsecret"}
        super().__init__(f"s3://{bucket}/{prefix}", options)
        self.server, self.client = server, server.client
        self.bucket, self.base = bucket, f"{prefix}/"

    def put(self, relative, data):
        self.client.put_object(Bucket=self.bucket, Key=self.base + relative, Body=data)

    def get(self, relative):
        return self.client.get_object(Bucket=self.bucket, Key=self.base + relative)["Body"].read()

    def remove(self, relative):
        self.client.delete_object(Bucket=self.bucket, Key=self.base + relative)

    def names(self):
        paginator = self.client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=self.bucket, Prefix=self.base)
        return [item["Key"][len(self.base) :] for p in pages for item in p.get("Contents", ())]

    def deny_delete(self, *patterns):
        """This store as a second identity, which the server forbids to delete matching keys.

        `*` and `?` are wildcards. The store's own identity can still delete them.
        """
        self.server.deny_delete(self.bucket, [self.base + name for name in patterns])
        limited = copy.copy(self)
        limited.options = {**self.options, "key": "limitedkey", "secret": "limitedsecret"}
        return limited

    @contextlib.contextmanager
    def requests(self):
        """Collect (method, URL) of each request that s3fs sends from this process."""
        from aiobotocore.httpsession import AIOHTTPSession

        seen, send = [], AIOHTTPSession.send

        async def counted(session, request):
            seen.append((request.method, request.url))
            return await send(session, request)

        with mock.patch.object(AIOHTTPSession, "send", counted):
            yield seen


class AzureStore(Store):
    kind = "azure"

    def __init__(self, server, prefix):
        self.container, self.base = server.container, f"{prefix}/"
        url = f"az://{self.container.container_name}/{prefix}"
        super().__init__(url, {"connection_string": server.connection_string})

    def put(self, relative, data):
        self.container.upload_blob(self.base + relative, data, overwrite=True)

    def get(self, relative):
        return self.container.download_blob(self.base + relative).readall()

    def remove(self, relative):
        self.container.delete_blob(self.base + relative)

    def names(self):
        names = self.container.list_blob_names(name_starts_with=self.base)
        return [name[len(self.base) :] for name in names]


class GCSStore(Store):
    kind = "gcs"
    width = 1  # the emulator serves one request at a time

    def __init__(self, endpoint, bucket, prefix):
        super().__init__(f"gs://{bucket}/{prefix}", {"endpoint_url": endpoint, "token": "anon"})
        self.endpoint, self.objects, self.base = endpoint, f"storage/v1/b/{bucket}/o", f"{prefix}/"

    def _send(self, method, path, data=None, kind="application/octet-stream"):
        headers = {"Content-Type": kind}
        request = urllib.request.Request(f"{self.endpoint}/{path}", data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            return response.read()

    def _name(self, relative):
        return quote(self.base + relative, safe="")

    def put(self, relative, data):
        upload = f"upload/{self.objects}?name={self._name(relative)}&uploadType="
        if data:
            self._send("POST", upload + "media", data)
        else:  # the emulator fails on an empty body
            body = b"--b\n\n{}\n--b\nContent-Type: application/octet-stream\n\n\n--b--"
            self._send("POST", upload + "multipart", body, "multipart/related; boundary=b")

    def get(self, relative):
        return self._send("GET", f"download/{self.objects}/{self._name(relative)}?alt=media")

    def remove(self, relative):
        self._send("DELETE", f"{self.objects}/{self._name(relative)}")

    def names(self):
        page = json.loads(self._send("GET", f"{self.objects}?prefix={self._name('')}"))
        return [item["name"][len(self.base) :] for item in page.get("items", ())]
