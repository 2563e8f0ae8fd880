import pytest

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageSize
from tests.support.datasets import get_rejection_reasons, list_classes, make_empty_files, make_image_files, write_source

DICOM = bytes(128) + b"DICM" + bytes(16)
PETS = make_empty_files("cat/1.png", "dog/2.png")


@pytest.mark.parametrize("source_name", ["scans", "scans.tar.gz"])
@pytest.mark.parametrize("file_name", ["1.dcm", "IM0001", "1.2.840.113619", "1.nii.gz", "1.CR2"])
def test_clean_dataset_reports_class_with_only_unsupported_images(tmp_path, source_name, file_name):
    source = write_source(tmp_path / source_name, make_image_files("cat", "dog") | {f"fox/{file_name}": DICOM})
    with open_sources([str(source)], tmp_path) as source_index:
        result = clean_dataset(ingest_images(source_index, ImageSize(8, 8), tmp_path / "ingested"), SplitTable())
    assert result.classes == ("cat", "dog")
    assert [(issue.path, issue.kind) for issue in result.report.rejected] == [(f"fox/{file_name}", "unreadable")]
    assert any("'fox'" in warning for warning in result.report.warnings)


@pytest.mark.parametrize("path", ["fox/1.mp4", "fox/1.pdf", "fox.zip", "cat/raw/1.nef", "dicom/1.dcm"])
def test_open_sources_reports_skipped_files(tmp_path, path):
    source = write_source(tmp_path / "pets.zip", PETS | make_empty_files(path, "docs/README.md"))
    assert list_classes(source) == ("cat", "dog")
    assert list(get_rejection_reasons(source)) == [path]


def test_open_sources_reports_unsupported_images_with_label_table(tmp_path):
    files = make_empty_files("1.png", "2.png", "3.dcm") | {"labels.csv": b"file,label\n1.png,a\n2.png,b"}
    write_source(tmp_path, files)
    assert "DICOM" in get_rejection_reasons(tmp_path)["3.dcm"]


def test_open_sources_reports_empty_class_directory(tmp_path):
    assert list(get_rejection_reasons(write_source(tmp_path, PETS | make_empty_files("fox/.DS_Store")))) == ["fox"]


def test_open_sources_names_format_if_no_image_is_supported(tmp_path):
    with pytest.raises(HopliteError, match="DICOM"):
        list_classes(write_source(tmp_path, make_empty_files("cat/1.dcm", "dog/2.dcm")))
