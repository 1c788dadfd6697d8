"""Replacing a file so that its path always holds the old contents or the new, whole."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, *contents: bytes | memoryview) -> None:
    """Write `contents` beside `path`, force them to the disk, and rename them over it."""
    target = Path(os.path.realpath(path))  # A symbolic link stays a link.
    if target.exists() and not target.is_file():
        problem = IsADirectoryError if target.is_dir() else OSError
        raise problem(f"Cannot save to {path}: it exists and is not a regular file. Give a file name such as model.h5.")
    temporary = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "xb") as file:
            with suppress(OSError):  # There may be no old file, or no permissions on this file system.
                shutil.copymode(target, temporary)
            file.writelines(contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, f"Nothing was saved ({error.strerror})", str(path)) from error
    finally:
        if os.path.exists(temporary):
            temporary.unlink()
    _sync_folder(target.parent)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise now if a save to `path` would fail later, after much work."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.is_dir():
        raise IsADirectoryError(f"Cannot save to {path}: it is a folder. Give the name of a file in it.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise PermissionError(f"Cannot save to {path}: {folder} is not a folder that may be written. Choose another.")


def _sync_folder(folder: Path) -> None:
    """Make a rename in `folder` survive a power cut, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
