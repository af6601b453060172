"""A SeaweedFS server on loopback, and an environment that leads ckptctl and rclone to it."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOST = "127.0.0.1"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def serving(directory: Path) -> Iterator[None]:
    """With the bucket `s3://bucket`, which rclone knows as `cold:bucket`."""
    directory.mkdir()
    s3, master, volume, filer = random.sample(range(12000, 22000), 4)
    endpoint = f"http://{HOST}:{s3}"
    os.environ.update(
        AWS_ACCESS_KEY_ID="testkey",
        AWS_SECRET_ACCESS_KEY="testsecret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=endpoint,
        AWS_EC2_METADATA_DISABLED="true",
        RCLONE_CONFIG_COLD_TYPE="s3",
        RCLONE_CONFIG_COLD_PROVIDER="SeaweedFS",
        RCLONE_CONFIG_COLD_ENDPOINT=endpoint,
        RCLONE_CONFIG_COLD_ACCESS_KEY_ID="testkey",
        RCLONE_CONFIG_COLD_SECRET_ACCESS_KEY="testsecret",
    )
    os.environ.pop("AWS_CA_BUNDLE", None)  # rclone refuses to start with one
    flags = (
        f"-ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.port={master} "
        f"-volume.port={volume} -filer.port={filer} -master.volumeSizeLimitMB=1024 -volume.max=100 "
        f"-volume.minFreeSpace=0 -s3 -s3.port={s3} -s3.port.iceberg=0"
    )
    server = subprocess.Popen(["weed", "server", f"-dir={directory}", *flags.split()], **QUIET)
    try:
        ready = ["rclone", "rcat", "cold:bucket/ready", "--retries=1", "--low-level-retries=1"]
        deadline = time.monotonic() + 60
        while subprocess.run(ready, input=b"a volume is writable", **QUIET).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("The S3 server did not start. Run the benchmark again.")
            time.sleep(0.5)
        yield
    finally:
        server.kill()
        server.wait()
