"""Keeps compiled kernels and tuning results between processes. A damaged or unusable cache acts as an empty one."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.core.utils import FileStreamProgramCache

LIMIT_BYTES = 1 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def _open(folder: Path) -> FileStreamProgramCache:
    return FileStreamProgramCache(folder, max_size_bytes=LIMIT_BYTES)


def _entries() -> FileStreamProgramCache:
    folder = os.environ.get("WARPMARK_CACHE_DIR")
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warpmark")
        if not os.path.isabs(folder):  # "~" stays as it is for a user with no home
            raise FileNotFoundError(folder)
    return _open(Path(folder))


def read(key: bytes) -> bytes | None:
    try:
        entry: bytes = _entries().get(key, b"")
    except OSError:
        return None
    checksum, body = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return body if hashlib.sha256(body).digest() == checksum else None


def write(key: bytes, body: bytes) -> None:
    with suppress(OSError):
        _entries()[key] = hashlib.sha256(body).digest() + body
