import os

# Before any cloud client exists: dummy keys, a dead loopback endpoint, no metadata service.
os.environ.update(
    AWS_ACCESS_KEY_ID="testkey",
    AWS_SECRET_ACCESS_KEY="testsecret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    AZURE_TOKEN_CREDENTIALS="dev",
    HF_HUB_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="3",
)

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

pytest_plugins = ["tests.servers"]


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """A busy machine must not change the order of operations. See `tests.slow` for the other."""
    monkeypatch.setattr("ckptctl.storage.pace.SLOW_SECONDS", float("inf"))


@pytest.fixture(autouse=True)
def private_index(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("index") / "index.db"
    monkeypatch.setenv("CKPTCTL_DB", str(path))
    return path
