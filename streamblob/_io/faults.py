"""What went wrong with a request, and whether to try again.

obstore's own messages quote the URL and the reply, which may hold secrets, so none is passed on.
"""

from __future__ import annotations

import errno
import os
import random
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from http.client import responses
from typing import Any

from ..errors import SourceError

DEFAULT_RETRIES: Mapping[str, Any] = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
DEFAULT_BACKOFF: Mapping[str, Any] = {
    "init_backoff": timedelta(milliseconds=100),
    "max_backoff": timedelta(seconds=5),
    "base": 2,
}

_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504, *range(520, 530)}
_URL = re.compile(r"\w+://\S+")
_NO_CREDENTIALS = re.compile(r"/latest/api/token|/computeMetadata/|/metadata/identity/")
_LASTING = {
    r"InvalidCertificate\(\s*(\w+)": "the server's certificate is not trusted ({0}). For a private"
    " authority, set SSL_CERT_FILE or the client option root_certificate",
    r"InvalidContentType": "the endpoint does not speak TLS. Should it begin with http://?",
    r"BadScheme": "it leads to plain http://, which the client option allow_http would permit",
    r"BareRedirect": "the bucket is in another region. Set AWS_REGION or the storage option region",
    r"TooManyRedirects": "the server redirects without end",
    r"MissingContentLength": "the server does not say how long it is. Download it first, or pipe it in",
    r"InvalidListResponse|InvalidMultipartResponse": "the endpoint does not answer as an object store",
}


class RequestError(SourceError):
    """Attributes: `status` is the HTTP status or 0, and a `passing` fault may be gone on a retry."""

    status = 0
    passing = False
    unreachable = False
    ignores_range = False

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)


def not_found(name: str, detail: str = "") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, detail or os.strerror(errno.ENOENT), name)


def worded(error: BaseException, name: str, endpoint: str) -> Exception:
    """Our error for one of obstore's."""
    text = str(error)
    status = int(match[1]) if (match := _STATUS.search(text)) else 0
    code = match[1] if (match := _CODE.search(text)) else ""

    def fault(reason: str, **facts: object) -> RequestError:
        made = RequestError(f"{name}: {reason}")
        vars(made).update(facts)
        return made

    if _NO_CREDENTIALS.search(text):
        return fault(
            "found no credentials. Set them in the environment or in storage_options;"
            " for a public bucket, give skip_signature=True"
        )
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return not_found(name, f"No such bucket at {endpoint}")
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return not_found(name)
    if status:
        answer = " ".join(filter(None, (str(status), responses.get(status), code and f"({code})")))
        if status in (401, 403):
            return fault(f"access denied: {answer}. Check the credentials and their rights", status=status)
        passing = status in _PASSING_STATUSES or code == "RequestTimeout"
        return fault(f"{endpoint} answered {answer}", status=status, passing=passing)
    if re.search(r"RangeNotSupported|NotPartial", text):
        return fault("the server ignores Range", ignores_range=True)
    for pattern, reason in _LASTING.items():
        if match := re.search(pattern, text):
            return fault(reason.format(*match.groups()))
    if re.search(r"kind: Connect\b|\bConnect,", text):
        why = "no such host" if "dns error" in text else "refused" if "Refused" in text else "no answer"
        reason = f"cannot connect to {endpoint} ({why}). Is that the right endpoint?"
        return fault(reason, passing=True, unreachable=True)
    if "HttpError" in text:
        return fault("the server stalled" if "TimedOut" in text else "the connection broke", passing=True)
    return fault(_URL.sub("the server", text.partition("\n")[0])[:300] or type(error).__name__)


def delays(retries: Mapping[str, Any]) -> Iterator[float]:
    """The seconds to wait before each retry, with jitter so that many readers spread out."""
    backoff = retries["backoff"]
    delay = backoff["init_backoff"].total_seconds()
    for _ in range(retries["max_retries"]):
        delay = min(delay, backoff["max_backoff"].total_seconds())
        yield delay * random.uniform(0.5, 1)
        delay *= backoff["base"]
