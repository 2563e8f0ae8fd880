"""Issues for the files and directories that no layout reads, so that no image or class disappears unreported."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from hoplite_core.datasets.archives import ARCHIVE_SUFFIX, READ_ERRORS
from hoplite_core.datasets.issues import DataIssue
from hoplite_core.datasets.names import infer_split
from hoplite_core.datasets.source_files import Sample, SourceFile, is_ignored_name
from hoplite_core.images.types import ImageDecodeError

_UNSUPPORTED_FORMATS = {
    "DICOM": ".dcm .dicom .ima",
    "NIfTI": ".nii .nii.gz",
    "MetaImage": ".mha .mhd",
    "NRRD": ".nrrd",
    "camera RAW": ".cr2 .cr3 .nef .arw .dng .orf .raf .rw2",
    "JPEG 2000": ".jp2 .j2k .jpx",
    "JPEG XL": ".jxl",
    "OpenEXR": ".exr",
    "Radiance": ".hdr",
    "FITS": ".fits",
    "TGA": ".tga",
    "microscopy": ".svs .ndpi .czi .nd2",
    "Photoshop": ".psd",
}
_FORMAT_BY_SUFFIX = {suffix: name for name, suffixes in _UNSUPPORTED_FORMATS.items() for suffix in suffixes.split()}
_DICOM_PREAMBLE_BYTES = 128
_DICOM_SIGNATURE = b"DICM"
_DOCUMENT_SUFFIXES = {
    *("", ".txt", ".md", ".rst", ".html", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".yaml", ".yml"),
    *(".toml", ".cfg", ".ini", ".log", ".py", ".ipynb", ".sh", ".m", ".mat", ".parquet", ".cls", ".names", ".cache"),
}
_NON_CLASS_NAMES = {"raw", "dicom", "dicoms", "dcm", "original", "originals", "source", "sources", "masks", "backup"}

type _DirectoryKey = tuple[Path, tuple[str, ...]]  # the source and `SourceFile.directories`


def report_skipped_files(
    skipped: Sequence[SourceFile], label_by_file: Mapping[SourceFile, str]
) -> tuple[list[Sample], list[DataIssue]]:
    """Report the `skipped` files that are images or are in a directory beside the class directories.

    `label_by_file` has the label of each file that was read. A class directory with only unsupported images gives
    samples that fail to load: the class keeps its index in an audit, and cleaning warns that it is empty.
    """
    example_by_class_directory = {
        (file.source, file.directories): file for file, label in label_by_file.items() if file.directories[-1] == label
    }
    class_parents = {(source, names[:-1]) for source, names in example_by_class_directory}
    skipped_by_directory: dict[_DirectoryKey, list[SourceFile]] = defaultdict(list)
    for file in skipped:
        skipped_by_directory[file.source, file.directories].append(file)

    samples = []
    issues = list(_find_empty_directories(example_by_class_directory.values(), set(label_by_file.values())))
    for (source, names), files in skipped_by_directory.items():
        directory_name = names[-1]
        is_sibling = (source, names[:-1]) in class_parents and (source, names) not in example_by_class_directory
        is_class = is_sibling and directory_name.lower() not in _NON_CLASS_NAMES and not infer_split(directory_name)
        default_format = "DICOM" if _has_dicom_signature(files[0]) else None
        for file in files:
            suffix = _get_suffix(file.name)
            if format_name := _FORMAT_BY_SUFFIX.get(suffix, None if suffix[1:].isalpha() else default_format):
                reason = f"{format_name} is not supported; export it as PNG"
                if is_class:
                    load = partial(_raise_decode_error, reason)
                    samples.append(Sample(file.path, directory_name, infer_split(*names[:-1]), load))
                else:
                    issues.append(DataIssue(file.path, f"unreadable: {reason}"))
            elif ARCHIVE_SUFFIX.search(file.name):
                issues.append(DataIssue(file.path, "unreadable: nested archives are not opened; extract it"))
            elif is_sibling and suffix not in _DOCUMENT_SUFFIXES:
                reason = f"unreadable: not a supported image, so the directory {directory_name!r} is not a class"
                issues.append(DataIssue(file.path, reason))
    return samples, issues


def _get_suffix(name: str) -> str:
    return ".nii.gz" if name.lower().endswith(".nii.gz") else Path(name).suffix.lower()


def _has_dicom_signature(file: SourceFile) -> bool:
    """Return whether `file` has the DICOM signature and no alphabetic extension.

    DICOM files often have no extension, or end in a UID.
    """
    if _get_suffix(file.name)[1:].isalpha():
        return False
    with suppress(*READ_ERRORS), file.entry.open() as stream:
        return stream.read(_DICOM_PREAMBLE_BYTES + len(_DICOM_SIGNATURE))[_DICOM_PREAMBLE_BYTES:] == _DICOM_SIGNATURE
    return False


def _find_empty_directories(examples: Collection[SourceFile], classes: Collection[str]) -> Iterator[DataIssue]:
    """Yield the empty directories on disk beside the class directories, of which `examples` has one file each."""
    on_disk = (file for file in examples if file.container == file.source and "/" in file.path)
    for source, parent in sorted({(file.source, Path(file.path).parent.parent) for file in on_disk}):
        with suppress(OSError), os.scandir(source / parent) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                is_candidate = entry.is_dir() and not is_ignored_name(entry.name) and entry.name not in classes
                if is_candidate and all(is_ignored_name(path.name) for path in Path(entry).iterdir()):
                    yield DataIssue((parent / entry.name).as_posix(), "empty directory: not used as a class")


def _raise_decode_error(reason: str) -> NoReturn:
    raise ImageDecodeError(reason)
