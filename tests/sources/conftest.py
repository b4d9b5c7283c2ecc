import os

import pytest

from tests.sources import minio
from tests.sources.hub_server import Hub
from tests.sources.web_server import WebServer


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    """Also keeps a developer's own cloud settings out of the tests."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("STREAMBLOB_CACHE", str(tmp_path / "own-cache"))
    return tmp_path / "own-cache"


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture
def hub(web, tmp_path):
    return Hub(web, tmp_path / "hub-cache")


@pytest.fixture(scope="session")
def minio_address(tmp_path_factory):
    if not minio.PROGRAM:
        pytest.skip("no MinIO: micromamba create -y -p .tools/minio -c conda-forge minio-server")
    with minio.running(tmp_path_factory.mktemp("minio")) as address:
        yield address


@pytest.fixture
def bucket(minio_address):
    return minio.Bucket(minio_address)
