"""Strict path checks, atomic writes, permissions and file hashes.

pathlib's `exists`, `is_file`, `is_dir` and `glob` treat an unreadable path as absent, so a backup could omit it and
pruning could delete what it references. The equivalents here raise `OSError` instead.
"""

import errno
import hashlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from hoplite_core.errors import HopliteError

GROUP_AND_OTHER_MODE = stat.S_IRWXG | stat.S_IRWXO
TEMPORARY_FILE_PATTERN = "." + "[0-9a-f]" * 16 + ".draft"
_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def exists(path: Path) -> bool:
    return bool(_get_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path))


def _get_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it does not exist."""
    try:
        return path.stat().st_mode
    except ValueError:  # the name has a null byte, or cannot be encoded
        return 0
    except OSError as error:
        if error.errno in _ABSENT_ERRNOS:
            return 0
        raise


def iter_matching_paths(directory: Path, pattern: str) -> Iterator[Path]:
    """Yield the paths in `directory` that match the glob `pattern`, sorted by name.

    A trailing `**` matches all descendants, without following symbolic links.
    """
    name_pattern, _, remaining_pattern = pattern.partition("/")
    entries: list[Path] = []
    with suppress(FileNotFoundError, NotADirectoryError):
        entries = sorted(directory.iterdir())
    for entry in entries:
        if not fnmatchcase(entry.name, name_pattern):
            continue
        if remaining_pattern:
            yield from iter_matching_paths(entry, remaining_pattern)
        else:
            yield entry
        if name_pattern == "**" and not entry.is_symlink():
            yield from iter_matching_paths(entry, name_pattern)


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replace `path` with `content`, so that a concurrent reader or a crash never sees a partial file.

    With `private`, the file has mode 0600 from its creation.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_private_directory(path: Path) -> None:
    """Create `path` with mode 0700. A directory that exists keeps its mode, since it may be the user's."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def restrict_to_owner(path: Path, denied_mode: int = GROUP_AND_OTHER_MODE) -> None:
    """Remove the permission bits `denied_mode` from `path`."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & denied_mode:
        path.chmod(mode & ~denied_mode)


def check_directory_writable(directory: Path) -> None:
    """Raise `OSError` unless `directory`, or else its nearest existing ancestor, is writable. Creates nothing."""
    existing_directory = next(path for path in (directory, *directory.parents) if exists(path))
    tempfile.TemporaryFile(dir=existing_directory).close()


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def wrap_os_errors(path: Path, error_type: type[HopliteError] = HopliteError) -> Iterator[None]:
    """Convert an `OSError` in the block to an `error_type` that names `path`."""
    try:
        yield
    except OSError as error:
        raise error_type(
            f"Cannot access {path}: {error.strerror or error}. Check the path, its permissions and the free space."
        ) from error
