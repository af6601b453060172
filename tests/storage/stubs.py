"""Small servers on loopback, for rules of real services that the test servers do not have."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import zlib
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.servers import HOST
from tests.stores import Store


class Stub(Store):
    """`answer` returns a status, a body and headers. So may `intercept`, which is asked first."""

    width = 1

    def intercept(self, request):
        return None

    @contextlib.contextmanager
    def serving(self):
        stub, lock, self.seen = self, threading.Lock(), []

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                url = urlsplit(self.path)
                request = SimpleNamespace(
                    method=self.command,
                    parts=[unquote(part) for part in url.path.split("/")[1:]],
                    query=dict(parse_qsl(url.query, keep_blank_values=True)),
                    headers=self.headers,
                    body=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                )
                with lock:
                    stub.seen.append(request)
                    status, body, headers = stub.intercept(request) or stub.answer(request)
                body = json.dumps(body) if isinstance(body, dict) else body
                body = body.encode() if isinstance(body, str) else body
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        with Server((HOST, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            self.connect(f"{HOST}:{server.server_port}")
            yield self
            server.shutdown()


@dataclass
class Object:
    data: bytes
    fields: dict = field(default_factory=dict)


class Bucket(Stub):
    def __init__(self):
        self.objects = {}

    def put(self, key, data):
        self.objects[key] = Object(data)

    def get(self, key):
        return self.objects[key].data

    def names(self):
        return sorted(self.objects)

    def copied(self, data):
        return data

    def split(self, prefix, delimiter, folders=()):
        """The keys and the common prefixes of a listing."""
        keys = [key for key in self.names() if key.startswith(prefix)]
        below = [key for key in (*keys, *folders) if key.startswith(prefix)] if delimiter else []
        deep = {key for key in below if "/" in key[len(prefix) :]}
        prefixes = {key[: key.index("/", len(prefix)) + 1] for key in deep}
        return [key for key in keys if key not in deep], sorted(prefixes)

    def content(self, request, data, headers):
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            part = data[int(span[1]) : int(span[2]) + 1 if span[2] else None]
            where = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"
            return 206, part, {**headers, "Content-Range": where}
        return 200, data, headers


CLASS, TIER = "x-amz-storage-class", "x-amz-archive-status"
CIPHER, KEY = "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id"


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", {}


class S3(Bucket):
    """An object's fields are its headers. It gets only those that its request names."""

    kind = "s3"
    checksums = False

    def connect(self, address):
        options = {"endpoint_url": f"http://{address}", "key": "testkey", "secret": "testsecret"}
        Store.__init__(self, "s3://bucket", options)

    def etag(self, key):
        item = self.objects[key]
        salt = key.encode() if KEY in item.fields else b""  # no digest of the content under KMS
        return f'"{hashlib.md5(salt + item.data).hexdigest()}"'

    def is_cold(self, key):
        fields = self.objects[key].fields
        return fields.get(CLASS) in ("GLACIER", "DEEP_ARCHIVE") or TIER in fields

    def listing(self, query):
        keys, prefixes = self.split(query.get("prefix", ""), query.get("delimiter"))
        rows = [f"<CommonPrefixes><Prefix>{p}</Prefix></CommonPrefixes>" for p in prefixes]
        rows += [
            f"<Contents><Key>{key}</Key><Size>{len(self.get(key))}</Size>"
            f"<ETag>{self.etag(key)}</ETag><LastModified>2020-01-01T00:00:00Z</LastModified>"
            f"<StorageClass>{self.objects[key].fields.get(CLASS, 'STANDARD')}</StorageClass>"
            "</Contents>"
            for key in reversed(keys)  # directory buckets do not sort
        ]
        return 200, f"<R><IsTruncated>false</IsTruncated>{''.join(rows)}</R>", {}

    def store(self, request, key):
        headers, now = request.headers, key in self.objects and self.etag(key)
        if headers.get("If-Match", now) != now or (now and "If-None-Match" in headers):
            return s3_error(412, "PreconditionFailed")
        source = unquote(headers.get("x-amz-copy-source", "")).partition("/")[2]
        if source and self.is_cold(source):
            return s3_error(403, "InvalidObjectState")
        fields = {name: headers[name] for name in (CLASS, CIPHER, KEY) if name in headers}
        self.objects[key] = Object(
            self.copied(self.get(source)) if source else request.body, fields
        )
        return 200, "<CopyObjectResult/>" if source else "", {"ETag": self.etag(key)}

    def answer(self, request):
        key, query = "/".join(request.parts[1:]), request.query
        if "list-type" in query:
            return self.listing(query)
        if "versioning" in query:
            return 200, "<VersioningConfiguration/>", {}
        if "delete" in query:
            keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
            self.objects = {k: v for k, v in self.objects.items() if k not in keys}
            return 200, f"<R>{''.join(f'<Deleted><Key>{k}</Key></Deleted>' for k in keys)}</R>", {}
        if request.method == "PUT":
            return self.store(request, key)
        if key not in self.objects:
            return s3_error(404, "NoSuchKey")
        if request.method == "DELETE":
            del self.objects[key]
            return 204, "", {}
        if request.method == "GET" and self.is_cold(key):
            return s3_error(403, "InvalidObjectState")
        headers = {"ETag": self.etag(key), "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if self.checksums and request.method == "HEAD" and "x-amz-checksum-mode" in request.headers:
            crc = zlib.crc32(self.get(key)).to_bytes(4)
            headers["x-amz-checksum-crc32"] = base64.b64encode(crc).decode()
        return self.content(request, self.get(key), headers | self.objects[key].fields)


class GCS(Bucket):
    """A bucket with a hierarchical namespace. An object's fields are those of its resource."""

    kind = "gcs"

    def __init__(self):
        super().__init__()
        self.folders, self.generations = set(), 0

    def connect(self, address):
        Store.__init__(self, "gs://bucket", {"endpoint_url": f"http://{address}", "token": "anon"})

    def put(self, key, data, fields=(), kms=None):
        self.generations += 1
        fields = {"storageClass": "STANDARD", **dict(fields), "generation": self.generations}
        if kms:
            assert "cryptoKeyVersions" not in kms
            fields["kmsKeyName"] = f"{kms}/cryptoKeyVersions/1"
        self.objects[key] = Object(data, fields)
        self.folders.update(key[: slash.end()] for slash in re.finditer("/", key))

    def item(self, key):
        data, when = self.get(key), "2020-01-01T00:00:00Z"
        known = {
            "name": key,
            "size": len(data),
            "timeCreated": when,
            "crc32c": hex(zlib.crc32(data)),
        }
        return self.objects[key].fields | known

    def folder(self, request):
        if request.method == "POST":
            self.folders.add(json.loads(request.body)["name"])
            return 200, {}, {}
        name = request.parts[-1]
        if any(other.startswith(name) for other in {*self.objects, *self.folders} - {name}):
            return 409, "", {}
        status = 204 if name in self.folders else 404
        self.folders.discard(name)
        return status, "", {}

    def answer(self, request):
        query, parts = request.query, request.parts[request.parts.index("b") + 2 :]
        if parts[:1] == ["folders"]:
            return self.folder(request)
        if parts[:1] != ["o"]:
            return 200, {"hierarchicalNamespace": {"enabled": True}}, {}
        if request.parts[0] == "upload":
            _, item, data, _ = request.body.split(request.body.partition(b"\r\n")[0])
            item = json.loads(item.partition(b"\r\n\r\n")[2])
            data = data.partition(b"\r\n\r\n")[2][:-2]
            self.put(item["name"], data, item, query.get("kmsKeyName"))
            return 200, self.item(item["name"]), {}
        if parts == ["o"]:
            folders = self.folders if "includeFoldersAsPrefixes" in query else ()
            keys, prefixes = self.split(query.get("prefix", ""), query.get("delimiter"), folders)
            items = [*map(self.item, keys)]
            return 200, {"kind": "storage#objects", "items": items, "prefixes": prefixes}, {}
        key = parts[1]
        if key not in self.objects:
            return 404, "", {}
        if "rewriteTo" in parts:
            fields, kms = json.loads(request.body or "{}"), query.get("destinationKmsKeyName")
            self.put(parts[-1], self.copied(self.get(key)), fields, kms)
            return 200, {"done": True}, {}
        if request.method == "DELETE":
            del self.objects[key]
            return 204, "", {}
        if query.get("alt") == "media":
            return self.content(request, self.get(key), {})
        return 200, self.item(key), {}


class WebHDFS(Stub):
    """Serves a directory. A gateway (`overwrites` false) knows no option of a rename."""

    overwrites = True

    def __init__(self, top):
        self.top = top

    def connect(self, address):
        Store.__init__(self, f"webhdfs://{address}")

    def status(self, path, name=""):
        info = path.stat()
        return {
            "type": "DIRECTORY" if path.is_dir() else "FILE",
            "pathSuffix": name,
            "length": info.st_size,
            "modificationTime": info.st_mtime_ns // 10**6,
            "permission": f"{info.st_mode & 0o777:o}",
            **dict.fromkeys(("owner", "group"), "hdfs"),
        }

    def answer(self, request):
        path, query = self.top.joinpath(*request.parts[2:]), request.query
        op = query["op"]
        if op in ("CREATE", "APPEND") and "data" not in query:
            node = f"http://{request.headers['Host']}/{'/'.join(request.parts)}?op={op}&data=true"
            return 307, "", {"Location": node}
        if op in ("CREATE", "APPEND"):
            path.write_bytes((path.read_bytes() if op == "APPEND" else b"") + request.body)
        elif op == "MKDIRS":
            path.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            absent = {"exception": "FileNotFoundException", "message": "no such file"}
            return 404, {"RemoteException": absent}, {}
        elif op == "RENAME":
            target = self.top / query["destination"][1:]
            if target.exists() and not (self.overwrites and "renameoptions" in query):
                return 200, {"boolean": False}, {}
            path.replace(target)
        elif op == "DELETE":
            path.rmdir() if path.is_dir() else path.unlink()
        elif op == "SETPERMISSION":
            path.chmod(int(query["permission"], 8))
        elif op == "OPEN":
            return 200, path.read_bytes()[int(query["offset"]) :][: int(query["length"])], {}
        elif op == "LISTSTATUS":
            entries = [self.status(child, child.name) for child in path.iterdir()]
            return 200, {"FileStatuses": {"FileStatus": entries}}, {}
        else:
            return 200, {"FileStatus": self.status(path)}, {}
        return 200, {"boolean": True}, {}
