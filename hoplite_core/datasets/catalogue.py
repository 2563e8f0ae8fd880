"""The standard datasets of `catalogue.toml`, which a source can refer to by name."""

import gzip
import hashlib
import io
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hoplite_core.datasets.archives import GZIP_SIGNATURE, wrap_read_errors
from hoplite_core.datasets.download_cache import get_cache_directory
from hoplite_core.datasets.source_files import Sample
from hoplite_core.errors import HopliteError
from hoplite_core.threats import Threat, parse_eps
from hoplite_core.utils.filesystem import is_file
from hoplite_core.utils.progress import ProgressCounter

_DOWNLOAD_CHUNK_BYTES = 2**16


class CatalogueFile(NamedTuple):
    """A published file of a standard dataset. Checksums have the form ALGORITHM:DIGEST."""

    name: str
    checksum: str
    uncompressed_checksum: str | None = None  # of the content of a .gz file


@dataclass(frozen=True)
class CatalogueEntry:
    """A standard dataset.

    Attributes:
        name: The name that a source refers to.
        description: A one-line description.
        credit: The dataset's authors.
        image_count: The number of images in all splits.
        classes: The class names, in label order.
        threats: The default threats of a hoplite on this dataset.
        files: The published files.
        base_url: The URL under which `files` are published.
        package_directory: PACKAGE/SUBDIRECTORY, if `files` ship with a Python package instead.
        location: The URL of a mirror or the directory of a local copy, which overrides the previous two.
    """

    name: str
    description: str
    credit: str
    image_count: int
    classes: tuple[str, ...]
    threats: tuple[Threat, ...]
    files: tuple[CatalogueFile, ...]
    base_url: str | None = None
    package_directory: str | None = None
    location: str | Path | None = None

    @property
    def is_remote(self) -> bool:
        """Whether the files are downloaded from a URL."""
        return isinstance(self.location or self.base_url, str)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `hoplite data catalogue --json` prints."""
        return {
            "name": self.name,
            "description": self.description,
            "credit": self.credit,
            "images": self.image_count,
            "classes": self.classes,
            "threats": [str(threat) for threat in self.threats],
        }

    def check_available(self) -> None:
        """Raise `HopliteError` if a local file is missing. No file is read or downloaded."""
        if not self.is_remote:
            for file in self.files:
                self._find_local_file(file)

    def fetch(self) -> list[Path]:
        """Return the local paths of `files`, downloading each remote file that is not in the cache.

        Raises:
            HopliteError: A file is missing, cannot be downloaded, or has the wrong checksum.
        """
        fetch_file = self._download_file if self.is_remote else self._verify_local_file
        return [fetch_file(file) for file in self.files]

    def _download_file(self, file: CatalogueFile) -> Path:
        import pooch
        import requests

        pooch.get_logger().setLevel("WARNING")
        url = f"{str(self.location or self.base_url).rstrip('/')}/{file.name}"
        hint = f"Try again, or pass a local copy or a mirror as {self.name}@DIRECTORY or {self.name}@URL."
        counter = ProgressCounter(f"downloading {file.name}")
        try:
            path = pooch.retrieve(
                url,
                known_hash=file.checksum,
                fname=file.name,
                path=get_cache_directory() / self.name,
                downloader=pooch.HTTPDownloader(progressbar=counter, chunk_size=_DOWNLOAD_CHUNK_BYTES),
            )
        except requests.exceptions.ChunkedEncodingError as error:
            raise HopliteError(f"The download of {url} was interrupted. {hint}") from error
        except requests.RequestException as error:
            cause = _find_root_cause(error) if error.response is None else f"HTTP {error.response.status_code}"
            raise HopliteError(f"Cannot download {url}: {cause}. {hint}") from error
        except ValueError as error:
            raise HopliteError(
                f"The download of {url} does not match the checksum {file.checksum} and was discarded. "
                f"It may be an error page. {hint}"
            ) from error
        return Path(path)

    def _find_local_file(self, file: CatalogueFile) -> Path:
        directory = self.location if isinstance(self.location, Path) else self._find_package_directory()
        names = [file.name, file.name.removesuffix(".gz")] if file.uncompressed_checksum else [file.name]
        for name in names:
            if is_file(directory / name):
                return directory / name
        raise HopliteError(f"{directory} has no {file.name}, which is part of {self.name}. {self._local_file_hint}")

    def _verify_local_file(self, file: CatalogueFile) -> Path:
        path = self._find_local_file(file)
        algorithm, _, expected_digest = (file.uncompressed_checksum or file.checksum).partition(":")
        with wrap_read_errors(str(path)), io.BufferedReader(io.FileIO(path)) as stream:
            should_decompress = file.uncompressed_checksum and stream.peek().startswith(GZIP_SIGNATURE)
            content = gzip.GzipFile(fileobj=stream) if should_decompress else stream
            actual_digest = hashlib.file_digest(content, algorithm).hexdigest()
        if actual_digest != expected_digest:
            raise HopliteError(
                f"{path} does not match the checksum of {self.name}: {algorithm} is {actual_digest}, "
                f"expected {expected_digest}. {self._local_file_hint}"
            )
        return path

    def _find_package_directory(self) -> Path:
        """Resolve `package_directory` without importing the package, which can take seconds."""
        package, _, subdirectory = str(self.package_directory).partition("/")
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            raise HopliteError(f"The dataset {self.name!r} requires the package {package}. Run: pip install {package}")
        return Path(spec.origin).parent / subdirectory

    @property
    def _local_file_hint(self) -> str:
        if self.location is None:
            return f"Reinstall {str(self.package_directory).partition('/')[0]}."
        return f"Pass a directory of the published files, or omit `{self.name}@` to read it as an ordinary source."


@cache
def load_catalogue() -> Mapping[str, CatalogueEntry]:
    """Return the standard datasets by name."""
    text = (resources.files("hoplite_core.datasets") / "catalogue.toml").read_text(encoding="utf-8")
    return {name: _parse_entry(name, section) for name, section in tomllib.loads(text).items()}


def read_pixel_csv(path: Path) -> list[Sample]:
    """Read the CSV file `path`, in which each row is a square grayscale image's pixels and then the label."""
    rows = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    side = math.isqrt(rows.shape[1] - 1)
    return [
        Sample(
            path=f"{path.name}#{index}",
            label=str(row[-1]),
            split=None,
            load=partial(Image.fromarray, row[:-1].reshape(side, side)),
        )
        for index, row in enumerate(rows)
    ]


def _parse_entry(name: str, section: dict[str, Any]) -> CatalogueEntry:
    return CatalogueEntry(
        name=name,
        description=section["description"],
        credit=section["credit"],
        image_count=section["images"],
        classes=tuple(section["classes"]),
        threats=tuple(Threat(threat["norm"], parse_eps(threat["eps"])) for threat in section["threats"]),
        files=tuple(
            CatalogueFile(file_name, checksums["checksum"], checksums.get("unzipped"))
            for file_name, checksums in section["files"].items()
        ),
        base_url=section.get("address"),
        package_directory=section.get("package"),
    )


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the innermost exception in the chain of `error`.

    requests wraps `Connection refused` in three other exceptions.
    """
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
