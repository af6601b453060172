"""Make a local disk, and a server on loopback, as slow as those across a network."""

from __future__ import annotations

import asyncio
import re
import shlex
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) \S+ HTTP/1")


class Disk:
    """Commands that begin with `prefix` wait for each operation under `root`. Needs `cc`."""

    def __init__(self, root: Path, seconds: float) -> None:
        library, self._count = root.with_name("disk.so"), root.with_name("operations")
        source = Path(__file__).with_name("disk.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        settings = {
            "LD_PRELOAD": library,
            "LAG_ROOT": root,
            "LAG_US": round(seconds * 1e6),
            "LAG_COUNT": self._count,
        }
        self.prefix = " ".join(f"{k}={shlex.quote(str(v))}" for k, v in settings.items())
        self.reset()

    def reset(self) -> None:
        self._count.write_bytes(bytes(8))

    @property
    def operations(self) -> int:
        return memoryview(self._count.read_bytes()).cast("q")[0]


class Proxy:
    """Holds back each HTTP request on its way to a port of this machine."""

    def __init__(self, port: int, seconds: float) -> None:
        self._port, self._seconds, self.requests = port, seconds, 0
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, HOST, 0, backlog=512))
        self.url = f"http://{HOST}:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def reset(self) -> None:
        self.requests = 0

    async def _serve(self, asked: asyncio.StreamReader, answer: asyncio.StreamWriter) -> None:
        answered, ask = await asyncio.open_connection(HOST, self._port)
        await asyncio.gather(self._pass(asked, ask, True), self._pass(answered, answer, False))

    async def _pass(
        self, source: asyncio.StreamReader, target: asyncio.StreamWriter, inward: bool
    ) -> None:
        with suppress(OSError):
            while data := await source.read(1 << 18):
                if inward and _REQUEST.match(data):
                    self.requests += 1
                    await asyncio.sleep(self._seconds)
                target.write(data)
                await target.drain()
        target.close()
