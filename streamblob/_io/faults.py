"""What went wrong with a request, and whether to try again.

obstore's own messages quote the URL and the reply, which may hold secrets, so none is passed on.
"""

from __future__ import annotations

import errno
import os
import re
from http import HTTPStatus

from ..errors import SourceError

NO_CREDENTIALS = (
    "found no credentials. Set them in the environment or in storage_options;"
    " for a public bucket, give skip_signature=True"
)

# The second is how Azure reports a delete, inside the 202 of its batch.
_STATUS = re.compile(r"(?:non-2xx status code:|\(code:) (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PHRASES: dict[int | None, str] = {status: status.phrase for status in HTTPStatus}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504, *range(520, 530)}
# These come with a 400, or in the body of a 200.
_PASSING_CODES = {"RequestTimeout", "Throttling", "IDPCommunicationError", "InternalError", "SlowDown"}
_PASSING_CODES |= {"ConditionalRequestConflict"}  # A 409: S3 has yet to decide between two writers.
_URL = re.compile(r"\w+://\S+")
_METADATA_SERVICE = re.compile(r"/latest/(api/token|meta-data/)|/computeMetadata/|/metadata/identity/")
_TOKEN_SERVICE = re.compile(r"Error performing token request|<ErrorResponse")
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
    lacks_credentials = False
    ignores_range = False

    @property
    def denied(self) -> bool:
        return self.status in (401, 403)


class UploadInterrupted(SourceError):
    """A passing fault ended an upload, and the file may be written again from its start."""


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

    passing = status in _PASSING_STATUSES or code in _PASSING_CODES
    answer = " ".join(filter(None, (str(status or ""), _PHRASES.get(status), code and f"({code})")))
    if _METADATA_SERVICE.search(text) and not passing:
        hint = "To use a login on this machine, install streamblob[s3], [gcs] or [azure]"
        return fault(f"{NO_CREDENTIALS}. {hint}", passing=not status, lacks_credentials=True)
    if _METADATA_SERVICE.search(text) or (status and _TOKEN_SERVICE.search(text)):
        return fault(f"could not get credentials: the token service answered {answer}", passing=passing)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return not_found(name, f"No such bucket at {endpoint}")
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return not_found(name)
    if status or passing:
        if status in (401, 403):
            return fault(f"access denied: {answer}. Check the credentials and their rights", status=status)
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
    return fault(without_urls(text) or type(error).__name__)


def without_urls(message: str) -> str:
    """The first line of another library's message, less what may be signed."""
    return _URL.sub("the server", message.partition("\n")[0])[:300]
