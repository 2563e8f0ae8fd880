"""Matching of the paths in a label table to a source's images.

Only files that are already listed can match, so a table cannot refer to anything outside the sources.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from urllib.parse import unquote

from hoplite_core.datasets.dataset import Split
from hoplite_core.datasets.names import infer_split, parse_integer
from hoplite_core.datasets.source_files import SourceFile
from hoplite_core.datasets.tables import normalize_text

EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
_LABEL_STUDIO_UPLOAD_PATH = re.compile(r"(?:.*/)?upload/[0-9]+/[0-9a-f]{8}-(?P<original_name>[^/]+)")

type _DirectoryPath = tuple[str, ...]


class ImagePathMatcher:
    """An index of images by path suffix.

    Matching ignores letter case, the extension and leading zeros, unless they distinguish two images. Each `match_*`
    method takes a row's path `cell`, its `table`, its `label` ("" if unknown) and its `split`, and returns the best
    matches. More than one match means that the cell is ambiguous.
    """

    def __init__(self, images: Iterable[SourceFile]) -> None:
        self.images = list(images)
        self._indexes_by_depth: dict[int, dict[str, list[SourceFile]]] = {}
        self._restricted_matchers: dict[_DirectoryPath, ImagePathMatcher] = {}

    def restrict_to_directory(self, table: SourceFile) -> ImagePathMatcher:
        """Return a matcher for the images in and below the directory of `table`, or `self` if there are none."""
        subdirectories = self._subdirectories.get(table.directories, [])
        if len(subdirectories) in (0, len(self._images_by_directory)):
            return self
        if table.directories not in self._restricted_matchers:
            images = (image for directory in subdirectories for image in self._images_by_directory[directory])
            self._restricted_matchers[table.directories] = ImagePathMatcher(images)
        return self._restricted_matchers[table.directories]

    def match_path(self, cell: str, table: SourceFile, label: str, split: Split | None) -> list[SourceFile]:
        """Return the images whose paths end with `cell`."""
        directories, name = split_path(cell)
        matches = self._find_images_by_suffix(directories, name)
        if not directories:
            if len(matches) > 1 and label:
                class_matches = self._find_images_by_suffix((label,), name)
                if split and split in self._splits:
                    class_matches = [image for image in class_matches if infer_split(*image.directories) == split]
                matches = class_matches or matches
            if split == "train" and "train" in self._splits:  # Kaggle's train/ and test/ often reuse file names
                matches = [image for image in matches if infer_split(*image.directories) != "test"]
        return _disambiguate_matches(matches, name, table.directories + directories, split)

    def match_relocated_path(self, cell: str, table: SourceFile, label: str, split: Split | None) -> list[SourceFile]:
        """Match `cell` as a path from another machine, whose leading directories are not in the source."""
        directories, name = split_path(cell)
        path_split = infer_split(*directories)
        for depth in range(min(len(directories), self._max_depth), -1, -1):
            matches = [
                image
                for image in self._find_images_by_suffix(directories[len(directories) - depth :], name)
                if len(image.directories) - depth <= self._common_prefix_depth
                and (not path_split or infer_split(*image.directories) in (path_split, None))
            ]
            if matches:
                return _disambiguate_matches(matches, name, table.directories + directories, split)
        return []

    def match_url(self, cell: str, table: SourceFile, label: str, split: Split | None) -> list[SourceFile]:
        """Match `cell` as a URL, or as a Label Studio path: a local file, or an upload with a hash prefix."""
        path = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
        if upload := _LABEL_STUDIO_UPLOAD_PATH.fullmatch(path):
            _, uploaded_name = split_path(path)
            matches = self.match_path(uploaded_name, table, label, split)
            return matches or self.match_path(upload["original_name"], table, label, split)
        if "://" not in cell and "?d=" not in cell:
            return []
        return self.match_path(path, table, label, split) or self.match_relocated_path(path, table, label, split)

    def _find_images_by_suffix(self, directories: _DirectoryPath, name: str) -> list[SourceFile]:
        depth = len(directories)
        if depth > self._max_depth:
            return []
        if depth not in self._indexes_by_depth:
            self._indexes_by_depth[depth] = self._build_index(depth)
        index = self._indexes_by_depth[depth]
        prefix = _build_directory_key(directories)
        matches = index.get(prefix + _build_name_key(EXTENSION.sub("", name)))
        return matches or index.get(prefix + _build_name_key(name), [])  # the dot may be part of the stem

    def _build_index(self, depth: int) -> dict[str, list[SourceFile]]:
        """Index `images` by the last `depth` directory names and the file stem."""
        index: dict[str, list[SourceFile]] = {}
        for image in self.images:
            if len(image.directories) >= depth:
                prefix = _build_directory_key(image.directories[len(image.directories) - depth :])
                index.setdefault(prefix + _build_name_key(EXTENSION.sub("", image.name)), []).append(image)
        return index

    @cached_property
    def _images_by_directory(self) -> dict[_DirectoryPath, list[SourceFile]]:
        images_by_directory = defaultdict(list)
        for image in self.images:
            images_by_directory[image.directories].append(image)
        return images_by_directory

    @cached_property
    def _subdirectories(self) -> dict[_DirectoryPath, list[_DirectoryPath]]:
        """The image directories at or below each directory path."""
        subdirectories = defaultdict(list)
        for directory in self._images_by_directory:
            for depth in range(len(directory)):
                subdirectories[directory[: depth + 1]].append(directory)
        return subdirectories

    @cached_property
    def _splits(self) -> set[Split | None]:
        return {infer_split(*directory) for directory in self._images_by_directory}

    @cached_property
    def _max_depth(self) -> int:
        return max(map(len, self._images_by_directory), default=0)

    @cached_property
    def _common_prefix_depth(self) -> int:
        names_by_depth = zip(*self._images_by_directory, strict=False)
        return max(len(list(takewhile(lambda names: len(set(names)) == 1, names_by_depth))), 1)


def split_path(path: str) -> tuple[_DirectoryPath, str]:
    """Split a POSIX or Windows `path` into its directories, without `.` and `..`, and its file name."""
    *directories, name = path.replace("\\", "/").split("/")
    return tuple(directory for directory in directories if directory not in ("", ".", "..")), name


def _disambiguate_matches(
    matches: list[SourceFile], name: str, directories: _DirectoryPath, split: Split | None
) -> list[SourceFile]:
    """Filter `matches` by `directories`, `split` and `name` in turn, skipping a filter that leaves no match."""
    if len(matches) < 2:
        return matches
    tie_breakers: Sequence[Callable[[SourceFile], bool]] = (
        lambda image: image.directories == directories,
        lambda image: split is not None and infer_split(*image.directories) == split,
        lambda image: normalize_text(image.name) == name,
        lambda image: normalize_text(image.name).casefold() == name.casefold(),
        lambda image: EXTENSION.sub("", normalize_text(image.name)) == EXTENSION.sub("", name),
    )
    for predicate in tie_breakers:
        matches = list(filter(predicate, matches)) or matches
    return matches


@lru_cache(maxsize=4096)
def _build_directory_key(directories: _DirectoryPath) -> str:
    return "".join(f"{_build_name_key(name)}/" for name in directories)


def _build_name_key(name: str) -> str:
    name = normalize_text(name).casefold()
    number = parse_integer(name)
    return name if number is None else str(number)
