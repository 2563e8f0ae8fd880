"""Resolution of the user's source strings, and listing of their labelled samples without decoding any image."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from hoplite_core.datasets.catalogue import CatalogueEntry, load_catalogue, read_pixel_csv
from hoplite_core.datasets.class_names import check_classes, is_class_names_file, resolve_class_names
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.layouts import LAYOUTS, Layout
from hoplite_core.datasets.names import format_truncated_list, parse_class_id
from hoplite_core.datasets.s3_source import S3Source
from hoplite_core.datasets.skipped_files import report_skipped_files
from hoplite_core.datasets.source_files import MAX_FILES, Sample, SourceFile, list_source_files, walk_files
from hoplite_core.datasets.splits import HELD_OUT_SPLITS
from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import exists

CATALOGUE_PREFIX = "catalogue:"  # disambiguates a standard dataset from a file or directory of the same name

Source = Path | CatalogueEntry | S3Source


@dataclass(frozen=True)
class SourceIndex:
    """The labelled samples of one or more sources.

    Attributes:
        classes: The class names, in label order.
        samples: The samples, in the order that is fastest to load.
        rejected: The files that are unlabelled, missing or in an unsupported format.
        class_numbers: The source's own numeric label by class name, for the classes that have one.
    """

    classes: tuple[str, ...]
    samples: Sequence[Sample]
    rejected: Sequence[DataIssue]
    class_numbers: Mapping[str, int]


@dataclass
class _LocalSources:
    """The sources after all downloads."""

    paths: list[Path] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)  # from Python packages, which need no layout detection
    rejected: list[DataIssue] = field(default_factory=list)
    url_by_path: dict[Path, str] = field(default_factory=dict)


@contextmanager
def open_sources(sources: Sequence[str], base: Path, *, for_training: bool = True) -> Iterator[SourceIndex]:
    """Download `sources` if necessary and list them as one dataset. The samples can be loaded until the block exits.

    Args:
        sources: Paths, s3:// URLs or catalogue names.
        base: The directory that relative paths start from.
        for_training: Whether to require at least two classes, each with training images.

    Raises:
        HopliteError: A source is missing, exceeds a limit, or has no consistent labels.
    """
    resolved = resolve_sources(sources, base)
    local = _fetch_sources(resolved)
    with _replace_cache_paths_in_errors(local.url_by_path), ExitStack() as exit_stack:
        # The name of one source among several can indicate a split or a class. That of a single source cannot.
        use_source_names = len(local.paths) > 1 or bool(local.samples)
        files = _list_files(local.paths, exit_stack, use_source_names=use_source_names)
        samples, rejected = _read_layouts([file for file in files if not is_class_names_file(file)], exit_stack)
        samples += local.samples

        name_by_label = resolve_class_names({sample.label for sample in samples}, files)
        name_by_label = _add_catalogue_class_names(name_by_label, resolved)
        # A dataset that is entirely in one split, such as `test`, is treated as having no splits.
        has_splits = len({sample.split for sample in samples}) > 1
        samples = [
            replace(sample, label=name_by_label[sample.label], split=sample.split if has_splits else None)
            for sample in samples
        ]
        classes = tuple(dict.fromkeys(name_by_label.values()))
        if for_training:
            check_classes(classes, {sample.label for sample in samples if sample.split not in HELD_OUT_SPLITS})
        class_numbers = {
            name: number for label, name in name_by_label.items() if (number := parse_class_id(label)) is not None
        }
        yield SourceIndex(classes, samples, local.rejected + rejected, class_numbers)


def resolve_sources(sources: Sequence[str], base: Path) -> list[Source]:
    """Parse `sources` and remove repeats, without any network access. Relative paths start from `base`.

    Raises:
        HopliteError: A path does not exist, a name is ambiguous, or two standard datasets have different classes.
    """
    resolved = list(dict.fromkeys(_resolve_source(source, base) for source in sources))
    entries = [source for source in resolved if isinstance(source, CatalogueEntry)]
    if len({entry.classes for entry in entries}) > 1:
        names = format_truncated_list({entry.name for entry in entries})
        raise HopliteError(f"The datasets {names} use the same labels for different classes. Pass only one of them.")
    return resolved


def format_source(source: Source) -> str:
    """Format `source` as a string that resolves to the same source from any working directory."""
    if isinstance(source, CatalogueEntry):
        suffix = f"@{source.location}" if source.location else ""
        return CATALOGUE_PREFIX + source.name + suffix
    return source.url if isinstance(source, S3Source) else str(source)


def is_remote_source(source: Source) -> bool:
    """Return whether reading `source` may require a download."""
    return isinstance(source, S3Source) or (isinstance(source, CatalogueEntry) and source.is_remote)


def check_sources(sources: Sequence[str], base: Path) -> None:
    """Raise `HopliteError` unless each of `sources` exists. Nothing is downloaded."""
    for source in resolve_sources(sources, base):
        if not isinstance(source, Path):
            source.check_available()


def fingerprint_sources(sources: Sequence[str], base: Path) -> str:
    """Return a SHA-256 digest that changes if a file of `sources` is added, removed or modified.

    Only metadata is read, so this is fast.
    """
    digest = hashlib.sha256()
    for source in resolve_sources(sources, base):
        if isinstance(source, CatalogueEntry):
            digest.update(repr((source.files, source.classes)).encode())
        elif isinstance(source, S3Source):
            digest.update(source.compute_fingerprint().encode())
        else:
            for path in chain.from_iterable(walk_files(source)):
                status = path.stat() if exists(path) else path.lstat()
                # Copying and extracting can restore a file's mtime, but never its ctime.
                metadata = f"\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\0"
                digest.update(os.fsencode(str(path).removeprefix(str(source)) + metadata))
    return digest.hexdigest()


def download_sources(sources: Sequence[str], base: Path) -> None:
    """Download the remote `sources` to the cache, so that `open_sources` in another process finds them there."""
    for source in resolve_sources(sources, base):
        if not isinstance(source, Path) and is_remote_source(source):
            source.fetch()


def _resolve_source(source: str, base: Path) -> Source:
    if source.lower().startswith("s3://"):
        return S3Source("s3://" + source.partition("://")[2].rstrip("/"))
    path = _make_absolute_path(source, base)
    path_exists = bool(source) and exists(path)
    has_prefix = source.startswith(CATALOGUE_PREFIX)
    name, separator, location = source.removeprefix(CATALOGUE_PREFIX).partition("@")
    entry = load_catalogue().get(name)
    if entry and (location or not separator):
        if path_exists and not has_prefix:
            raise HopliteError(
                f"The source {source!r} is ambiguous. Write ./{source} for {path}, "
                f"or {CATALOGUE_PREFIX}{source} for the standard dataset."
            )
        return replace(entry, location=_resolve_location(entry, location, base))
    if not path_exists:
        display_name = source if not source or has_prefix or "://" in source else str(path)
        raise HopliteError(
            f"The source {display_name!r} does not exist. Pass a directory, an archive, an .npz file, "
            f"s3://BUCKET/PREFIX or a name from the catalogue: {', '.join(load_catalogue())}."
        )
    return path


def _resolve_location(entry: CatalogueEntry, location: str, base: Path) -> str | Path | None:
    """Resolve the LOCATION of NAME@LOCATION to the URL of a mirror or the directory of a local copy."""
    if not location:
        return None
    if location.lower().startswith(("http://", "https://")):
        authority = location.partition("//")[2].partition("/")[0]
        if "@" in authority:  # sources are written to reports and logs
            raise HopliteError(f"The mirror URL of {entry.name} contains credentials. Put them in ~/.netrc instead.")
        return location
    path = _make_absolute_path(location, base)
    return path.parent if path.name in {file.name for file in entry.files} else path


def _make_absolute_path(path_text: str, base: Path) -> Path:
    """Join `path_text` to `base` as an absolute path, expanding `~`.

    Symlinks are not resolved, because a symlink's name may be a class name, and its target may change.
    """
    path = base / os.path.expanduser(path_text)  # noqa: PTH111 - Path.expanduser raises for a name like ~draft
    return Path(os.path.abspath(path))  # noqa: PTH100


def _fetch_sources(sources: Sequence[Source]) -> _LocalSources:
    local = _LocalSources()
    for source in sources:
        if isinstance(source, Path):
            local.paths.append(source)
        elif isinstance(source, S3Source):
            copy = source.fetch()
            local.paths.append(copy.path)
            local.rejected += copy.rejected
            local.url_by_path[copy.path] = source.url
        elif source.package_directory:
            local.samples += chain.from_iterable(map(read_pixel_csv, source.fetch()))
        else:
            local.paths += source.fetch()
    return local


@contextmanager
def _replace_cache_paths_in_errors(url_by_path: Mapping[Path, str]) -> Iterator[None]:
    try:
        yield
    except HopliteError as error:
        for path, url in url_by_path.items():
            error.args = (str(error).replace(str(path), url),)
        raise


def _add_catalogue_class_names(name_by_label: Mapping[str, str], sources: Sequence[Source]) -> dict[str, str]:
    """Return `name_by_label` with the catalogue's class names for the numeric labels that are still unnamed."""
    catalogue_names: dict[int, str] = {}
    for source in sources:
        if isinstance(source, CatalogueEntry):
            catalogue_names.update(enumerate(source.classes))
    completed = dict(name_by_label)
    for label, name in name_by_label.items():
        number = parse_class_id(label)
        if name == label and number in catalogue_names:
            completed[label] = catalogue_names[number]
    return completed


def _list_files(sources: Sequence[Path], exit_stack: ExitStack, *, use_source_names: bool) -> list[SourceFile]:
    files: list[SourceFile] = []
    for source in sources:
        listing = list_source_files(source, source.name if use_source_names else "", exit_stack)
        source_files = list(islice(listing, MAX_FILES + 1 - len(files)))
        if not source_files:
            raise HopliteError(f"The source {source} is empty. Add images to it, or pass another source.")
        files += source_files
        if len(files) > MAX_FILES:
            raise HopliteError(f"The sources have more than {MAX_FILES:,} files. Use a subset.")
    return files


def _read_layouts(files: Sequence[SourceFile], exit_stack: ExitStack) -> tuple[list[Sample], list[DataIssue]]:
    """Read `files` with each of `LAYOUTS` in turn, passing only the files that no earlier layout selected."""
    samples: list[Sample] = []
    rejected: list[DataIssue] = []
    first_match_by_source: dict[Path, tuple[Layout, SourceFile]] = {}
    recognized_sources: set[Path] = set()  # includes a source that has only the labels for another source's images
    reported_files: set[SourceFile] = set()
    label_by_file: dict[SourceFile, str] = {}
    remaining_files = files
    for layout in LAYOUTS:
        selected_files = layout.select_files(remaining_files)
        for file, result in layout.read_samples(selected_files, exit_stack):
            reported_files.add(file)
            if isinstance(result, DataIssue):
                rejected.append(result)
                continue
            samples.append(result)
            label_by_file[file] = result.label
            first_layout, first_file = first_match_by_source.setdefault(file.source, (layout, file))
            if first_layout is not layout:
                raise HopliteError(
                    f"{file.source} holds both {first_layout.DESCRIPTION} ({first_file.path}) and "
                    f"{layout.DESCRIPTION} ({file.path}). Pass only one of them, or each as a separate source."
                )
        selected_set = set(selected_files)
        remaining_files = [file for file in remaining_files if file not in selected_set]
        recognized_sources |= {file.source for file in selected_files}

    skipped_files = [file for file in files if file not in reported_files]
    unsupported_samples, skipped_issues = report_skipped_files(skipped_files, label_by_file)
    for file in files:
        if not samples:
            raise _make_no_images_error(file.source, files, next(iter(skipped_issues), None))
        if file.source not in recognized_sources:
            raise _make_no_images_error(file.source, files, example_issue=None)
    return samples + unsupported_samples, rejected + skipped_issues


def _make_no_images_error(source: Path, files: Sequence[SourceFile], example_issue: DataIssue | None) -> HopliteError:
    paths = format_truncated_list({file.path for file in files if file.source == source}, max_count=3)
    cause = f"{example_issue.path} is {example_issue.reason}. " if example_issue else ""
    layouts = "; ".join(layout.DESCRIPTION for layout in reversed(LAYOUTS))
    return HopliteError(
        f"Found no labelled images in {source}, which holds {paths}. {cause}"
        f"Expected, in directories or archives: {layouts}."
    )
