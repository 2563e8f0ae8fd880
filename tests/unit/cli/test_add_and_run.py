"""`hoplite add`, and the validation that precedes `hoplite run`. Complete runs are tested in tests/e2e."""

import shutil

import numpy as np
import pytest

from hoplite_core.datasets.catalogue import load_catalogue
from hoplite_core.threats import Threat
from hoplite_core.workspace.layout import Workspace
from tests.support.bars import make_bar_dataset
from tests.support.datasets import make_code_page_files, make_image_files, write_source
from tests.support.delivery import reserve_refusing_endpoint, run_cli, snapshot_directory
from tests.support.seaweed import isolate_from_aws


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOPLITE_WORKSPACE", raising=False)
    monkeypatch.setenv("HOPLITE_CACHE", str(tmp_path / "cache"))
    part = make_bar_dataset(60)
    np.savez("bars.npz", images=part.images, labels=part.labels)
    np.savez("one-class.npz", images=part.images, labels=np.zeros(60, int))
    assert run_cli("add", "bars", "bars.npz", "--json").json["classes"] == ["0", "1", "2"]
    return Workspace.from_path(None)


def run_failing_command(workspace, *arguments, status=1):
    """Assert that the command fails with `status` and changes no file, and return its error message."""
    snapshot = snapshot_directory(workspace.root.parent)
    message = run_cli(*arguments).get_error(status)
    assert snapshot_directory(workspace.root.parent) == snapshot
    return message


def replace_in_settings(workspace, old_text, new_text):
    workspace.settings_file.write_text(workspace.settings_file.read_text().replace(old_text, new_text))


def test_add_stores_options_and_absolute_sources(workspace, tmp_path):
    run_cli("add", "wide", "bars.npz", "--norm", "L2", "--eps", "0.5", "--size", "16", "--budget", "90s")
    run_cli("--workspace", str(workspace.root), "add", "numbers", "digits")
    default, wide, numbers = workspace.read_settings().hoplites.values()
    assert default.sources == [str(tmp_path / "bars.npz")]
    assert default.budget == 600
    assert default.size is None
    assert wide.budget == 90
    assert wide.size == 16
    assert numbers.sources == ["catalogue:digits"]
    threats = [hoplite.threats[0].to_threat() for hoplite in (default, wide, numbers)]
    assert threats == [Threat("linf", 8 / 255), Threat("l2", 0.5), Threat("linf", 0.3)]


def test_add_stores_defences_and_warns_without_adversarial_training(workspace):
    assert "adversarial-training" in run_cli("add", "weak", "bars.npz", "--defences", "jpeg:quality=60+crop").err
    defences = [hoplite.defences for hoplite in workspace.read_settings().hoplites.values()]
    assert defences == ["auto", "jpeg:quality=60+crop"]


@pytest.mark.parametrize(
    ("key", "value", "invalid_name"), [("defences", '["crop", "jpg"]', "jpg"), ("example_attacks", '["pdg"]', "pdg")]
)
def test_run_rejects_unknown_defence_or_attack(workspace, key, value, invalid_name):
    replace_in_settings(workspace, "\nbudget", f"\n{key} = {value}\nbudget")
    message = run_failing_command(workspace, "run")
    assert f"hoplite.toml, at hoplites.bars.{key}" in message
    assert repr(invalid_name) in message


@pytest.mark.parametrize(
    ("arguments", "status", "expected_fragment"),
    [
        (["add", "new", "nowhere"], 1, "nowhere' does not exist"),
        (["add", "new", "one-class.npz"], 1, "one class"),
        (["add", "new", "bars.npz", "--from", "auto", "--crop", "8", "--std", "2"], 2, "Omit --crop, --std"),
        (["add", "new", "bars.npz", "--from", "auto", "--size", "16"], 2, "at least 32, got 16"),
        (["add", "new", "bars.npz", "--defences", "auto+jpeg"], 2, "auto"),
        (["add", "new", "bars.npz", "--eps", "8"], 2, "8/255"),
        (["add", "new", "bars.npz", "--norm", "l2"], 2, "--eps"),
        (["add", "new", "bars.npz", "--budget", "10"], 2, "'10'"),
        (["add", "a/b", "bars.npz"], 2, "'a/b'"),
        (["add", "BARS", "bars.npz"], 2, "'BARS'"),
        (["add", "new", "bars.npz", "--mean", "0.5"], 2, "--from"),
        (["add", "new", "bars.npz", "--from", "absent:build"], 1, "absent:build"),
        (["add", "new", "bars.npz", "--from", "a:b", "--size", "16", "--crop", "8"], 2, "--size 16"),
        (["run", "bras"], 2, "'bras'"),
        (["run", "--budget", "soon"], 2, "'soon'"),
        (["run", "signs", "--workspace", "elsewhere"], 2, "`hoplite add`"),
    ],
)
def test_invalid_arguments_change_no_file(workspace, arguments, status, expected_fragment):
    assert expected_fragment in run_failing_command(workspace, *arguments, status=status)


def test_add_uses_catalogue_metadata_without_downloading(workspace, tmp_path):
    with reserve_refusing_endpoint() as mirror:
        clothes = run_cli("add", "clothes", f"fashion-mnist@{mirror}")
        mixed = run_cli("add", "mixed", "bars.npz", f"mnist@{mirror}", "--json").json
    assert "70,000 images in 10 classes, against Linf 0.1.\nFashion-MNIST is by Han Xiao" in clothes.out
    assert mixed["classes"] is None
    assert mixed["images"] is None
    assert mixed["threats"] == ["Linf 0.3"]
    sources = workspace.read_settings().hoplites["mixed"].sources
    assert sources == [str(tmp_path / "bars.npz"), f"catalogue:mnist@{mirror}"]


def test_add_distinguishes_local_directory_from_catalogue_name(workspace, tmp_path):
    write_source(tmp_path / "digits", make_image_files("odd", "even"))
    shutil.copy(*load_catalogue()["digits"].fetch(), tmp_path)
    assert "catalogue:digits" in run_failing_command(workspace, "add", "new", "digits")
    source_by_name = {"local": "./digits", "standard": "catalogue:digits", "copy": "digits@."}
    image_counts = [run_cli("add", name, source, "--json").json["images"] for name, source in source_by_name.items()]
    assert image_counts == [24, 5000, 5000]
    hoplites = workspace.read_settings().hoplites
    assert [(*hoplites[name].sources, hoplites[name].threats[0].eps) for name in source_by_name] == [
        (str(tmp_path / "digits"), 8 / 255),
        ("catalogue:digits", 0.3),
        (f"catalogue:digits@{tmp_path}", 0.3),
    ]


def test_data_catalogue_lists_threats_and_credit():
    assert "gtsrb: 39,270 photographs" in run_cli("data", "catalogue").out
    entries = {entry["name"]: entry for entry in run_cli("data", "catalogue", "--json").json["datasets"]}
    assert entries["cifar10"]["threats"] == ["Linf 8/255"]
    assert entries["cifar10"]["credit"] == load_catalogue()["cifar10"].credit


def test_add_suggests_backbone_only_for_photographs(workspace):
    photos = np.random.default_rng(0).integers(0, 256, (24, 96, 96, 3), np.uint8)
    np.savez("photos.npz", images=photos, labels=np.arange(24) % 2)
    np.savez("drawings.npz", images=photos // 128 * 255, labels=np.arange(24) % 2)
    results = [run_cli("add", f"more-{name}", f"{name}.npz", "--json") for name in ("photos", "drawings", "bars")]
    assert [result.json["suggested_model"] for result in results] == ["auto", None, None]


@pytest.mark.parametrize("arguments", [["add", "new"], ["inspect", "--quick", "--no-card"]])
def test_code_page_warning_is_printed_once_with_escaped_path(workspace, tmp_path, arguments):
    source = write_source(tmp_path / "signs\x1b", make_code_page_files())

    (warning,) = (line for line in run_cli(*arguments, str(source)).err.splitlines() if "cp1252" in line)

    assert warning.startswith(f"Warning: {tmp_path}/signs\\x1b/labels.csv ")


def test_add_reports_file_error_in_one_line(workspace):
    assert "bars.npz" in run_failing_command(workspace, "add", "new", "bars.npz", "--workspace", "bars.npz/inside")


def test_run_rejects_missing_source(workspace, tmp_path):
    (tmp_path / "bars.npz").unlink()
    assert "bars.npz' does not exist" in run_failing_command(workspace, "run")


def test_run_rejects_misspelled_setting(workspace):
    replace_in_settings(workspace, "\nbudget", "\nbudjet")
    assert "'budjet'. Did you mean 'budget'?" in run_failing_command(workspace, "run")


def test_run_rejects_unreachable_bucket(workspace, monkeypatch):
    isolate_from_aws(monkeypatch)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with reserve_refusing_endpoint() as endpoint:
        replace_in_settings(workspace, 'url = "bucket"', f'url = "s3://models"\nendpoint_url = "{endpoint}"')
        assert endpoint in run_failing_command(workspace, "run")


def test_run_rejects_data_remote_inside_bucket(workspace):
    workspace.settings_file.write_text(workspace.settings_file.read_text() + '[data_remote]\nurl = "bucket/data"\n')
    message = run_failing_command(workspace, "run")
    assert "bucket/data" in message
    assert "consumers" in message


def test_run_rejects_concurrent_cycle(workspace):
    with workspace.lock_cycle():
        assert "Another cycle is running" in run_failing_command(workspace, "run")
