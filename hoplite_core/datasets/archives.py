"""Reading of zip and tar archives in place.

No member is ever extracted under its own name, so path traversal is impossible.
"""

import bz2
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression.zstd import ZstdError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

from hoplite_core.errors import HopliteError
from hoplite_core.images.formats import SIGNATURE_BYTES

MAX_UNPACKED_BYTES = 256 * 2**30
# Images never compress this well, and merely listing a compressed tar takes as long as decompressing it.
MAX_COMPRESSION_RATIO = 200
RATIO_CHECK_MIN_BYTES = 2**30
MAX_TAR_ENTRIES = 4_000_000  # includes directories and ignored files, which `MAX_FILES` does not count
GZIP_SIGNATURE = b"\x1f\x8b"
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tzst|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,  # zipfile raises it for an encrypted member or an unknown compression method
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
)

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".cls", ".xml")
_MAX_BUFFERED_TEXT_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20
_MAX_TAR_HEADER_BYTES = 2**20
_MAX_TEMPORARY_COPY_RATIO = 8  # relative to the compressed size
_MAX_TEMPORARY_COPY_BYTES = 8 * 2**30
_PAX_HEADER_TYPES = (b"x", b"g", b"X")
_EXTENDED_HEADER_TYPES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, *_PAX_HEADER_TYPES)
_ZIP_ENCRYPTED_FLAG = 0x1
_EXTRACT_HINT = "Extract it yourself and pass the directory."


class FileEntry(NamedTuple):
    """A readable file, in an archive or on disk."""

    name: str
    size: int  # uncompressed, in bytes
    open: Callable[[], IO[bytes]]
    first_bytes: bytes | None = None  # buffered if seeking back to them would be slow


def list_archive_entries(archive: Path, exit_stack: ExitStack) -> Iterator[FileEntry]:
    """Yield the files of `archive` in storage order. Each entry can be opened until `exit_stack` closes.

    Raises:
        HopliteError: The archive is corrupt, is encrypted, or exceeds a size limit.
    """
    list_entries = _list_zip_entries if archive.suffix.lower() == ".zip" else _list_tar_entries
    unpacked_bytes = 0
    with wrap_read_errors(str(archive)):
        max_plausible_bytes = max(MAX_COMPRESSION_RATIO * archive.stat().st_size, RATIO_CHECK_MIN_BYTES)
        for entry in list_entries(archive, exit_stack):
            unpacked_bytes += entry.size
            if unpacked_bytes > MAX_UNPACKED_BYTES:
                raise _make_limit_error(archive, f"decompresses to more than {MAX_UNPACKED_BYTES >> 30} GiB")
            if unpacked_bytes > max_plausible_bytes:
                raise _make_limit_error(archive, f"decompresses to more than {MAX_COMPRESSION_RATIO} times its size")
            yield entry


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert I/O and decompression errors to a `HopliteError` about the file `name`, for files that are required."""
    try:
        yield
    except PermissionError:
        raise HopliteError(f"Cannot read {name}: permission denied. Grant this user read permission.") from None
    except READ_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise HopliteError(f"{name} is corrupt or truncated ({cause}). Copy or download it again.") from None


def _make_limit_error(archive: Path, violation: str) -> HopliteError:
    return HopliteError(f"{archive} {violation}, which exceeds the limit for archives. {_EXTRACT_HINT}")


def _list_zip_entries(path: Path, exit_stack: ExitStack) -> Iterator[FileEntry]:
    try:
        # macOS writes UTF-8 names without setting the UTF-8 flag.
        archive = exit_stack.enter_context(zipfile.ZipFile(path, metadata_encoding="utf-8"))
    except UnicodeDecodeError:
        raise HopliteError(f"The file names in {path} are not UTF-8. {_EXTRACT_HINT}") from None
    for info in archive.infolist():
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise HopliteError(f"{path} is encrypted with a password. {_EXTRACT_HINT}")
        name = info.filename.replace("\\", "/")  # PowerShell writes backslashes
        if not name.endswith("/"):
            yield FileEntry(name, info.file_size, partial(_open_zip_member, archive, info))


def _open_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(info)
    except ValueError as error:  # a corrupt name or offset
        raise zipfile.BadZipFile("corrupt member header") from error


class _BoundedTarInfo(tarfile.TarInfo):
    """A tar header with a size limit. tarfile reads an extended header into memory, whatever size it declares."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's hook for subclasses
        if self.size < 0 or (self.type in _EXTENDED_HEADER_TYPES and self.size > _MAX_TAR_HEADER_BYTES):
            raise tarfile.ReadError(f"a header declares {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _open_tar(path: Path, exit_stack: ExitStack) -> tarfile.TarFile:
    """Open the tar at `path`.

    A source is read up to three times, so xz and bzip2 are decompressed once, to a temporary file.
    """
    archive = exit_stack.enter_context(tarfile.open(path, tarinfo=_BoundedTarInfo))  # noqa: SIM115
    stream = archive.fileobj
    if not isinstance(stream, lzma.LZMAFile | bz2.BZ2File):
        return archive
    max_copy_bytes = _MAX_TEMPORARY_COPY_RATIO * path.stat().st_size
    if max_copy_bytes > min(_MAX_TEMPORARY_COPY_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4):
        return archive
    stream.seek(0)
    # On an error, fall back to reading in place, which needs no disk space and reports any corruption.
    with suppress(OSError), ExitStack() as copy_stack:
        copy = copy_stack.enter_context(tempfile.TemporaryFile())
        while copy.tell() <= max_copy_bytes and (block := stream.read(_BLOCK_BYTES)):
            copy.write(block)
        if copy.tell() <= max_copy_bytes:  # data with a higher compression ratio is fast to decompress again
            copy.seek(0)
            exit_stack.push(copy_stack.pop_all())
            archive.close()
            archive = tarfile.open(fileobj=copy, mode="r:", tarinfo=_BoundedTarInfo)  # noqa: SIM115
    return archive


def _list_tar_entries(path: Path, exit_stack: ExitStack) -> Iterator[FileEntry]:
    """Yield the files of the tar at `path`.

    Text files and signatures are buffered, because a backward seek would decompress the tar again.
    """
    archive = _open_tar(path, exit_stack)
    buffered_bytes = 0
    for entry_count, info in enumerate(archive, 1):
        if entry_count > MAX_TAR_ENTRIES:
            raise _make_limit_error(path, f"has more than {MAX_TAR_ENTRIES:,} entries")
        if info.isdir():
            continue
        open_member = partial(_open_tar_member, archive, info)
        if not info.isfile():
            yield FileEntry(info.name, 0, open_member, first_bytes=b"")
        elif info.name.lower().endswith(_TEXT_SUFFIXES) and buffered_bytes + info.size <= _MAX_BUFFERED_TEXT_BYTES:
            buffered_bytes += info.size
            yield FileEntry(info.name, info.size, partial(io.BytesIO, open_member().read()))
        else:
            yield FileEntry(info.name, info.size, open_member, first_bytes=open_member().read1(SIGNATURE_BYTES))
    # tarfile treats a corrupt header as the end. The real end is zero padding, and reading it also checks the CRC.
    padding = archive.fileobj.read(_BLOCK_BYTES)
    if set(padding) != {0}:
        raise tarfile.ReadError("no end-of-archive marker")


def _open_tar_member(archive: tarfile.TarFile, info: tarfile.TarInfo) -> io.BufferedReader:
    stream = archive.extractfile(info) if info.isfile() else None
    if stream is None:
        raise OSError("links and devices in archives are not followed")
    return cast(io.BufferedReader, stream)
