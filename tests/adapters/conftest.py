from types import SimpleNamespace

import pytest

from tests.sources.web_server import WebServer


@pytest.fixture
def served(tmp_path):
    """The URL of `tmp_path` on a web server."""

    def read(name):
        return (tmp_path / name).read_bytes() if (tmp_path / name).is_file() else None

    with WebServer() as server:
        server.files = SimpleNamespace(get=read)
        yield server.url
