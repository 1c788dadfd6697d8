"""The disk cache of compiled kernels and tuning choices: atomic, checksummed, and safe to delete at any time."""

import contextlib
import functools
import hashlib
import os
import time
import uuid
from pathlib import Path

_DIGEST_BYTES = 32
_IMPORTED = time.time()


def directory() -> Path:
    """Where the cache is: `MINIDL_CACHE_DIR`, else the user's cache folder."""
    if chosen := os.environ.get("MINIDL_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("minidl")


def entry_name(kind: str, *key: object) -> str:
    """The file name of an entry. `key` is everything that it depends on, with a repr that is the same in every run."""
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:40]}.{kind}"


@functools.cache
def source_digest() -> str:
    """Names the code that makes plans and kernels. If a file has changed since the import, the name is new."""
    package = Path(__file__).parents[1]
    paths = sorted([*package.glob("compiler/**/*.py"), *package.glob("backend/**/*.py")])
    if not paths or any(path.stat().st_ctime > _IMPORTED for path in paths):
        return os.urandom(16).hex()
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def read(name: str) -> bytes | None:
    """An entry's contents, or None if it is missing or damaged."""
    try:
        stored = (directory() / name).read_bytes()
    except OSError:
        return None
    contents = stored[_DIGEST_BYTES:]
    return contents if stored[:_DIGEST_BYTES] == _digest(name, contents) else None


def write(name: str, contents: bytes) -> None:
    """Store an entry if the cache can be written. Other processes see all of it or none."""
    folder = directory()
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(name, contents) + contents)
        partial.replace(folder / name)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()
