"""Posts a saved report to a URL. docs/site.md describes the request.

No message repeats the URL or anything that the server said, since either may hold the token.
"""

import copy
import hashlib
import http.client
import multiprocessing
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from time import sleep
from urllib.parse import urlsplit

from warpmark_bench.report import to_json
from warpmark_bench.saved_report import read_report

TOKEN_VARIABLE = "WARPMARK_TOKEN"
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
LONGEST_PAUSE_SECONDS = 30
_OWN_HOSTS = ("localhost", "127.0.0.1", "::1")


class UploadError(Exception):
    """The server did not accept the report."""

    def __init__(self, reason: str, may_pass: bool, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.may_pass, self.retry_after = may_pass, retry_after


def new_request(report_path: Path, url: str, token: str, allow_http: bool) -> urllib.request.Request:
    """Sends nothing. Raises `ValueError` for a report, URL or token that is unfit to send."""
    token = token.strip()  # a secret that was pasted or read from a file often ends in a newline
    if not token:
        raise ValueError(f"{TOKEN_VARIABLE} is empty or not set; it must hold the server's bearer token")
    if not _is_visible_ascii(token):
        raise ValueError(f"{TOKEN_VARIABLE} must be the token alone: visible ASCII characters, with no space")
    _check_url(url, allow_http)
    body = f"{to_json(read_report(report_path))}\n".encode()
    headers = {
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "Idempotency-Key": hashlib.sha256(body).hexdigest(),
        "User-Agent": "warpmark",
    }
    return urllib.request.Request(url, body, headers, method="POST")


def send(request: urllib.request.Request, retries: int, timeout: float, note: Callable[[str], None]) -> int:
    """Returns the status with which the server accepted the report."""
    for retry in range(retries):
        try:
            return _attempt(request, timeout)
        except UploadError as error:
            if not error.may_pass:
                raise
            pause = min(max(2**retry, error.retry_after), LONGEST_PAUSE_SECONDS)
            note(f"{error}; trying again in {pause:g} s")
            sleep(pause)
    return _attempt(request, timeout)


def _check_url(url: str, allow_http: bool) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:  # its message would quote the URL
        is_valid = False
    if not is_valid or not _is_visible_ascii(url):
        raise ValueError("the URL must be like https://HOST[:PORT]/PATH, with spaces and non-ASCII percent-encoded")
    if parts.username is not None:
        raise ValueError(f"the URL must not hold a user or password; put the token in {TOKEN_VARIABLE}")
    if parts.scheme == "http" and parts.hostname not in _OWN_HOSTS and not allow_http:
        raise ValueError("http would send the token unencrypted; use https, or --allow-http on a network you trust")


def _is_visible_ascii(text: str) -> bool:
    return bool(re.fullmatch(r"[!-~]+", text))


def _attempt(request: urllib.request.Request, timeout: float) -> int:
    # A socket's timeout restarts with every byte, and does not cover looking the host up.
    with ThreadPool(1) as thread:
        try:
            return thread.apply_async(_post, (request, 2 * timeout)).get(timeout)
        except multiprocessing.TimeoutError:
            raise UploadError(f"no answer within {timeout:g} s", may_pass=True) from None


def _post(request: urllib.request.Request, socket_timeout: float) -> int:
    opener = urllib.request.OpenerDirector()  # unlike the default one, it follows no redirect
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    if request.type == "https":  # a proxy could read the token of a plain request
        opener.add_handler(urllib.request.ProxyHandler())
    try:
        # urllib rewrites a request for its proxy, and would send the rewritten one unencrypted the next time.
        with opener.open(copy.deepcopy(request), timeout=socket_timeout) as response:
            status: int = response.status
            retry_after = response.headers.get("Retry-After", "")
    except urllib.error.URLError as error:
        may_pass = not isinstance(error.reason, ssl.SSLCertVerificationError)
        cause = getattr(error.reason, "strerror", None) or "the proxy opened no tunnel"
        raise UploadError(f"could not reach the server: {cause}", may_pass) from None
    except (OSError, http.client.HTTPException) as error:
        raise UploadError(f"the server gave no valid answer ({type(error).__name__})", may_pass=True) from None
    if status // 100 == 2:
        return status
    reason = f"the server answered {status} {http.client.responses.get(status, '')}".strip()
    if status // 100 == 3:
        reason += ", and the token follows no redirect: give the final URL"
    raise UploadError(reason, status in RETRIED_STATUSES, float(retry_after) if retry_after.isdecimal() else 0)
