"""Azure's own emulator on loopback, and requests to it that do not go through obstore."""

import base64
import contextlib
import email.utils
import hmac
import os
import re
import secrets
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests.sources.minio import free_port

PROGRAM = Path(__file__).parents[2] / ".tools/azurite/node_modules/azurite/dist/src/blob/main.js"
ACCOUNT, KEY = "account", base64.b64encode(secrets.token_bytes(16)).decode()
VERSION = "2021-08-06"


@contextlib.contextmanager
def running(folder):
    port = free_port()
    command = ["node", PROGRAM, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None, "Azurite did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/{ACCOUNT}"
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _signature(*lines):
    return base64.b64encode(hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")).decode()


class Container:
    def __init__(self, endpoint):
        self.name = f"container-{secrets.token_hex(4)}"
        self.url = f"az://{self.name}"
        self.endpoint = endpoint
        self.options = {"endpoint": endpoint, "account_name": ACCOUNT, "account_key": KEY}
        self.send("PUT", restype="container")

    def send(self, method, key="", body=b"", headers=None, **query):
        url = f"{self.endpoint}/{self.name}/{key}".rstrip("/")
        own = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": VERSION, **(headers or {})}
        standard = ["", "", str(len(body) or ""), "", "a/b", *[""] * 6]
        pairs = [[f"{name}:{each[name]}" for name in sorted(each)] for each in (own, query)]
        signature = _signature(method, *standard, *pairs[0], f"/{ACCOUNT}{urlsplit(url).path}", *pairs[1])
        own |= {"Authorization": f"SharedKey {ACCOUNT}:{signature}", "Content-Type": "a/b"}
        request = urllib.request.Request(f"{url}?{urlencode(query)}", body or None, own, method=method)
        with urllib.request.urlopen(request) as response:
            return response.read()

    def put(self, key, data, headers=None):
        self.send("PUT", key, data, {"x-ms-blob-type": "BlockBlob", **(headers or {})})

    def get(self, key):
        return self.send("GET", key)

    def names(self):
        return re.findall("<Name>(.*?)</Name>", self.send("GET", restype="container", comp="list").decode())

    def sas_token(self):
        rights, expiry = "rwdlc", "2999-01-01T00:00:00Z"
        signature = _signature(ACCOUNT, rights, "b", "sco", "", expiry, "", "", VERSION, "", "")
        return urlencode(
            {"sv": VERSION, "ss": "b", "srt": "sco", "sp": rights, "se": expiry, "sig": signature}
        )
