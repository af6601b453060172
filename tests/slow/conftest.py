from tests.storage.conftest import s3_stub  # noqa: F401
