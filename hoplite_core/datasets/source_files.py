"""A uniform listing of the files of a source, in directories or in archives, and the samples that layouts make."""

import os
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

from PIL import Image

from hoplite_core.datasets.archives import (
    ARCHIVE_SUFFIX,
    READ_ERRORS,
    FileEntry,
    list_archive_entries,
    wrap_read_errors,
)
from hoplite_core.datasets.dataset import Split
from hoplite_core.images.formats import SIGNATURE_BYTES, has_image_signature
from hoplite_core.images.types import ImageDecodeError
from hoplite_core.utils.filesystem import is_dir

MAX_FILES = 2_000_000
MAX_IMAGE_BYTES = 512 * 2**20

_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".ppm", ".pgm", ".pbm", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif"),  # not decodable, but listed so that each such file is reported
)
_READ_BUFFER_BYTES = 2**13  # the default buffer would read 128 KiB to check a signature


@dataclass(frozen=True, slots=True, eq=False)
class SourceFile:
    """A file of a source.

    Attributes:
        source: The path that the user passed.
        container: The archive that holds the file, or `source` if it is in none.
        path: The file's path relative to `source`.
        directories: The source's name, then the name of each enclosing directory and archive, outermost first.
        entry: The file's size and content.
    """

    source: Path
    container: Path
    path: str
    directories: tuple[str, ...]
    entry: FileEntry

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def location(self) -> str:
        """The full path, for messages."""
        is_whole_source = len(self.directories) == 1 and self.source.name == self.entry.name
        return str(self.source if is_whole_source else self.source / self.path)

    def is_image(self) -> bool:
        """Return whether the file has the suffix or the signature of an image. It may still fail to decode."""
        if has_image_suffix(self.path):
            return True
        if self.entry.first_bytes is not None:
            return has_image_signature(self.entry.first_bytes)
        try:
            with self.entry.open() as stream:
                return has_image_signature(stream.read(SIGNATURE_BYTES))
        except READ_ERRORS:
            return False


@dataclass(frozen=True, slots=True)
class Sample:
    """A labelled image that is not decoded yet.

    Attributes:
        path: The image's path relative to its source.
        label: The class name.
        split: The split that the source assigns, if any.
        load: Returns the file's content or a PIL image, or raises `ImageDecodeError`. It is not thread-safe.
        sequence_id: Shared by the images of one object, such as a GTSRB track, which must stay in one split.
    """

    path: str
    label: str
    split: Split | None
    load: Callable[[], bytes | Image.Image]
    sequence_id: str = ""

    @classmethod
    def from_file(cls, file: SourceFile, label: str, split: Split | None, sequence_id: str = "") -> Sample:
        """Create a sample that loads the content of `file`."""
        return cls(file.path, label, split, partial(_read_image_file, file.entry), sequence_id)


def list_source_files(source: Path, name: str, exit_stack: ExitStack) -> Iterator[SourceFile]:
    """Yield the files of `source` that are not ignored, in the order that is fastest to read.

    `name` becomes the first element of each file's `directories`. Archives stay open until `exit_stack` closes.
    """
    root = source if is_dir(source) else source.parent
    for paths in walk_files(source):
        parent_parts = paths[0].parent.relative_to(root).parts
        # An archive among the images of a class is a stray file, not another part of the dataset.
        should_open_archives = not parent_parts or not any(has_image_suffix(path.name) for path in paths)
        directories = _normalize_directory_names(name, *parent_parts)
        prefix = "".join(f"{part}/" for part in parent_parts)
        for path in paths:
            if should_open_archives and ARCHIVE_SUFFIX.search(path.name):
                archive_parts = () if path == source else (*parent_parts, path.name)
                yield from _list_archive_files(source, name, path, archive_parts, exit_stack)
            else:
                relative_path = _escape_invalid_utf8(prefix + path.name)
                yield SourceFile(source, source, relative_path, directories, _make_disk_entry(path))


def make_standalone_file(path: Path) -> SourceFile:
    """Wrap `path`, which is not part of a source, as a `SourceFile` for the table reader."""
    entry = FileEntry(path.name, path.stat().st_size, partial(_open_disk_file, str(path)))
    return SourceFile(source=path, container=path, path=path.name, directories=("",), entry=entry)


def walk_files(source: Path) -> Iterator[list[Path]]:
    """Yield the files of each directory under `source`, without opening archives. Symlinks are followed, not cycles."""
    if is_dir(source):
        yield from _walk_directory(source, ancestors=frozenset())
    else:
        yield [source]


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is that of a hidden file or of operating-system metadata."""
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends with the extension of an image format."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def _list_archive_files(
    source: Path, source_name: str, archive: Path, archive_parts: tuple[str, ...], exit_stack: ExitStack
) -> Iterator[SourceFile]:
    for entry in list_archive_entries(archive, exit_stack):
        entry_parts = [part for part in entry.name.split("/") if part not in ("", ".", "..")]
        if entry_parts and not any(map(is_ignored_name, entry_parts)):
            relative_path = _escape_invalid_utf8("/".join((*archive_parts, *entry_parts)))
            directories = _normalize_directory_names(source_name, *archive_parts, *entry_parts[:-1])
            yield SourceFile(source, archive, relative_path, directories, entry)


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[list[Path]]:
    resolved = directory.resolve()
    if resolved in ancestors:
        return
    with wrap_read_errors(str(directory)), os.scandir(directory) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan if not is_ignored_name(entry.name))
    file_names = [name for name, is_directory in entries if not is_directory]
    if ancestors and "hoplite.toml" in file_names:  # a workspace inside a source is not data
        return
    if file_names:
        yield [directory / name for name in file_names]
    for name, is_directory in entries:
        if is_directory:
            yield from _walk_directory(directory / name, ancestors | {resolved})


@lru_cache(maxsize=1024)
def _normalize_directory_names(*names: str) -> tuple[str, ...]:
    """Strip archive suffixes from `names` and apply NFC, so that a class has the same name on macOS and Linux."""
    return tuple(ARCHIVE_SUFFIX.sub("", unicodedata.normalize("NFC", _escape_invalid_utf8(name))) for name in names)


def _make_disk_entry(path: Path) -> FileEntry:
    # One system call and no new `Path`: for tiny images, listing and opening take as long as decoding.
    with suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):  # opening a FIFO would block
            return FileEntry(path.name, status.st_size, partial(_open_disk_file, str(path)))
    return FileEntry(path.name, 0, _raise_not_regular_file)


def _open_disk_file(path: str) -> IO[bytes]:
    return open(path, "rb", _READ_BUFFER_BYTES)  # noqa: PTH123


def _raise_not_regular_file() -> IO[bytes]:
    raise OSError("broken link or not a regular file")


def _escape_invalid_utf8(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _read_image_file(entry: FileEntry) -> bytes:
    if entry.size > MAX_IMAGE_BYTES:
        raise ImageDecodeError(f"the file is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        with entry.open() as stream:
            return stream.read(entry.size)
    except READ_ERRORS as error:
        raise ImageDecodeError(getattr(error, "strerror", None) or str(error)) from error
