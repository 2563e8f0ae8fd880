"""The ingest and clean stages, run by the real DVC."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from hoplite_core.datasets.issues import CleaningReport, DataIssue
from hoplite_core.datasets.source_summary import summarize_sources
from hoplite_core.errors import HopliteError
from hoplite_core.images.types import ImageShape
from hoplite_core.models.pretrained import PretrainedModelInfo
from hoplite_core.utils.progress import ProgressEvent
from hoplite_core.workspace.data_directory import INITIAL_WEIGHTS_FILE
from hoplite_core.workspace.layout import Workspace
from hoplite_core.workspace.settings import HopliteSettings
from hoplite_tasks.stages.prepare_data import prepare_data
from tests.support.datasets import (
    get_split_by_path,
    make_code_page_files,
    make_image_bytes,
    make_image_files,
    write_source,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.progress import collect_progress

PET_IMAGES = make_image_files("cat", "dog")


@pytest.fixture
def workspace(tmp_path):
    return Workspace.from_path(tmp_path / "workspace")


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source", PET_IMAGES)


def make_settings(source, **settings):
    return HopliteSettings.model_validate({"sources": [str(source)], "threats": [{"eps": 0.1}], **settings})


def prepare_source(workspace, source, name="pets", **settings):
    return prepare_data(workspace, name, make_settings(source, **settings), workspace.get_log_file(name))


def test_prepare_data_with_special_characters_is_reused_after_move(tmp_path):
    workspace = Workspace.from_path(tmp_path / 'José\'s "work" $HOME')
    shadowing_modules = ("tasks.py", "numpy.py", "dvc.py", "data/pets/numpy.py", "data/pets/dvc.py")
    write_source(workspace.root, dict.fromkeys(shadowing_modules, b"raise SystemExit(9)") | {"dvc.yaml": b"not: [ours"})
    source = "${pets} $(exit 1); 'é'"
    write_source(workspace.root / source, PET_IMAGES | {"cat/copy.png": make_image_bytes(0)})

    first = prepare_source(workspace, source)

    assert not first.is_reused
    assert first.rejected_count == 1
    assert first.dataset.classes == ("cat", "dog")
    assert CleaningReport.read(first.report_path).rejected == [DataIssue("cat/copy.png", "duplicate of cat/0.png")]
    assert list(yaml.safe_load(first.lock)["stages"]) == ["ingest", "clean"]
    assert "Running stage 'clean'" in workspace.get_log_file("pets").read_text()
    assert list(tmp_path.iterdir()) == [workspace.root]
    assert (workspace.get_data_directory("pets") / ".dvc/tmp/site").is_dir()

    second = prepare_source(Workspace.from_path(workspace.root.rename(tmp_path / "moved")), source)

    assert second.is_reused
    assert second.lock == first.lock
    assert second.dataset.version == first.dataset.version


def test_prepare_data_logs_code_page_warning_only_when_stage_runs(workspace, tmp_path, caplog):
    source = write_source(tmp_path / "signs", make_code_page_files())

    prepare_source(workspace, source)
    prepare_source(workspace, source)

    (record,) = caplog.records
    assert record.name.startswith("hoplite_core.")  # the logger that `hoplite run` displays
    assert str(source / "labels.csv") in record.message
    assert "cp1252" in record.message


def test_prepare_data_excludes_known_poison_after_temporary_removal_and_report_deletion(workspace, source):
    first = prepare_source(workspace, source)
    poison = DataIssue(first.dataset.train.paths[0], "poison: as before", hash=first.dataset.train.hashes[0])
    CleaningReport([], [], known_poison={poison.hash: poison.reason}).write(first.report_path)
    (source / poison.path).unlink()
    prepare_source(workspace, source).report_path.unlink()
    write_source(source, PET_IMAGES | make_image_files("cat", count=1, start=100))

    second = prepare_source(workspace, source)

    assert CleaningReport.read(second.report_path).rejected == [poison]
    assert set(get_split_by_path(second.dataset)) == {*PET_IMAGES, "cat/100.png"} - {poison.path}


def test_prepare_data_preserves_splits_and_size_after_failed_stage_and_table_deletion(workspace, source):
    first_splits = get_split_by_path(prepare_source(workspace, source).dataset)

    write_source(source, {path: b"" for path in PET_IMAGES if path.startswith("dog")})
    with pytest.raises(HopliteError, match=r"'cat'.* 12\b.* dog/12"):
        prepare_source(workspace, source)

    write_source(source, PET_IMAGES | make_image_files("cat", "dog", count=30, start=100, shape=(70, 80, 3)))
    (source / "cat" / "0.png").unlink()
    extended = prepare_source(workspace, source)
    assert not extended.is_reused
    assert extended.dataset.shape == (3, 8, 8)
    assert len(get_split_by_path(extended.dataset)) == 83

    write_source(source, {"cat/0.png": make_image_bytes(0)})
    (workspace.get_data_directory("pets") / "splits.csv").unlink()
    resized = prepare_source(workspace, source, size=16)
    assert resized.dataset.shape == (3, 16, 16)
    assert get_split_by_path(resized.dataset) == get_split_by_path(extended.dataset) | first_splits


def test_prepare_data_applies_decisions_and_decodes_only_new_images(workspace, source):
    write_source(source, {"dog/same.png": make_image_bytes(0)})
    directory = workspace.get_data_directory("pets")
    assert prepare_source(workspace, source).rejected_count == 2
    assert "dog/same.png" in (directory / "card/card.html").read_text()
    assert (directory / "card/findings.csv").stat().st_mode & 0o222 == 0
    with (directory / "ingested/pixels.bin").open("rb") as first_pixels:
        (directory / "decisions.csv").write_text("Path;Decision\ncat/0.png;keep\ngone.png;drop\nlost.png;drop\n")
        write_source(source, {"cat/new.png": make_image_bytes(500)})

        second = prepare_source(workspace, source)

        assert os.path.samestat(os.fstat(first_pixels.fileno()), (directory / "ingested/pixels.bin").stat())
    assert set(get_split_by_path(second.dataset)) == {*PET_IMAGES, "cat/new.png"}
    assert re.fullmatch(r"Warning: .*line 3\b.*gone\.png.* has 1 more\.", second.format_first_warning())


@pytest.mark.parametrize("row", ["a1,gate,,\n", "b2,train,,\n"])
def test_prepare_data_rejects_split_table_not_extending_champion_table(workspace, tmp_path, row):
    header = "pixel_hash,split,track,signature\n"
    write_source(workspace.get_data_directory("pets"), {"splits.csv": (header + row).encode()})
    champion_splits_path = tmp_path / "champion.csv"
    champion_splits_path.write_text(f"{header}a1,train,,\n")
    with pytest.raises(HopliteError, match=r"splits\.csv does not extend .*champion\.csv"):
        prepare_data(workspace, "pets", make_settings("digits"), tmp_path / "log", champion_splits_path)


@pytest.mark.parametrize(
    ("champion_weights", "pretrained_directory", "expected"),
    [(b"champion", "model", b"champion"), (None, "model", b"pretrained"), (None, None, None)],
)
def test_prepare_data_passes_initial_weights_to_stages(
    workspace, monkeypatch, champion_weights, pretrained_directory, expected
):
    directory = write_source(workspace.get_data_directory("pets"), {INITIAL_WEIGHTS_FILE: b"from the previous run"})
    weights_path = directory / INITIAL_WEIGHTS_FILE
    pretrained = PretrainedModelInfo("model", ImageShape(1, 8, 8), None, (0,), (1,), None, {})
    pretrained.write(workspace.root / "model", b"pretrained")
    observed_weights = []

    def record_weights_and_fail(*_):
        observed_weights.append(weights_path.read_bytes() if weights_path.exists() else None)
        return False

    monkeypatch.setattr("hoplite_tasks.stages.prepare_data.run_dvc", record_weights_and_fail)
    settings = make_settings("digits", given=pretrained_directory)
    with pytest.raises(HopliteError, match="DVC could not"):
        prepare_data(workspace, "pets", settings, workspace.get_log_file("pets"), initial_weights=champion_weights)
    assert observed_weights == [expected]


def test_prepare_data_cleans_again_when_network_changes(workspace, source):
    pretrained = PretrainedModelInfo("model", ImageShape(3, 8, 8), None, (0,), (1,), None, {})
    for network in (b"first", b"second"):  # the source is too small for screening to load them
        pretrained.write(workspace.root / "model", network)
        assert not prepare_source(workspace, source, given="model").is_reused


def test_prepare_data_isolates_concurrent_hoplites(workspace):
    write_source(workspace.root / "pets", PET_IMAGES)
    write_source(workspace.root / "broken", {"café.zip": b"<html>"})
    with ThreadPoolExecutor() as thread_pool:
        futures = {
            name: thread_pool.submit(prepare_source, workspace, name, name) for name in ("pets", "broken", "digits")
        }
    assert len(futures["pets"].result().dataset.train) == 16
    assert len(futures["digits"].result().dataset.train) == 3250
    with pytest.raises(HopliteError) as expected:
        summarize_sources(["broken"], workspace.root)
    error = futures["broken"].exception()
    assert type(error) is HopliteError
    assert str(error) == str(expected.value)


def test_prepare_data_downloads_s3_source_with_progress_only_when_changed(
    workspace, seaweed, s3_bucket, tmp_path, monkeypatch
):
    cache_directory = tmp_path / "cache"
    monkeypatch.setenv("HOPLITE_CACHE", str(cache_directory))
    source_url = f"{s3_bucket.url}/pets.zip"
    archive_path = write_source(tmp_path / "pets.zip", PET_IMAGES)
    seaweed.create_client().upload_file(archive_path, s3_bucket.name, source_url.split("/", 3)[3])

    with collect_progress() as events:
        first = prepare_source(workspace, source_url)
    shutil.rmtree(cache_directory)

    assert sorted(get_split_by_path(first.dataset)) == sorted(PET_IMAGES)
    assert events == [ProgressEvent(f"downloading {source_url}", 1, hoplite="pets")]
    assert prepare_source(workspace, source_url).is_reused
    assert not cache_directory.exists()


def test_prepare_data_reports_log_when_dvc_fails(workspace):
    write_source(workspace.get_data_directory("pets"), {"dvc.lock": b"not: [yaml", "splits.csv": b""})
    with pytest.raises(HopliteError, match=r"DVC .* pets.*pets\.log"):
        prepare_source(workspace, "digits")
    assert "dvc.lock" in workspace.get_log_file("pets").read_text()


@pytest.mark.parametrize(
    ("directory_name", "source_name", "expected"), [("plain", "missing", "missing"), ("{braces}", "digits", "{braces}")]
)
def test_prepare_data_with_invalid_path_writes_nothing(tmp_path, directory_name, source_name, expected):
    with pytest.raises(HopliteError, match=re.escape(expected)):
        prepare_source(Workspace.from_path(tmp_path / directory_name), source_name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("package", "path"), [("hoplite_tasks", "dvc.yaml"), ("hoplite_core.datasets", "data/catalogue.toml")]
)
def test_package_data_matches_repository(package, path):
    assert (files(package) / Path(path).name).read_bytes() == (REPOSITORY_ROOT / path).read_bytes()
