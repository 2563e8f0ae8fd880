import json
import subprocess
import sys
from typing import NamedTuple

import pytest

from hoplite_core.poisoning.badnets import Stamp, plant_backdoor
from hoplite_core.poisoning.flips import flip_labels
from tests.support.datasets import make_image_bytes, make_image_files, write_source
from tests.support.screening import get_image_path, load_digits, write_class_directories

SLOW_MODULES = {"ray", "prefect", "dvc", "mlflow", "torch"}


class InspectResult(NamedTuple):
    returncode: int
    stdout: str
    stderr_lines: list[str]
    imported_modules: set[str]


def run_inspect(directory, *arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hoplite", "inspect", *arguments]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    lines = process.stderr.splitlines()
    return InspectResult(
        returncode=process.returncode,
        stdout=process.stdout,
        stderr_lines=[line for line in lines if not line.startswith("import time:")],
        imported_modules={line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")},
    )


def test_inspect_json_equals_card_json_and_imports_no_slow_module(tmp_path):
    write_source(tmp_path / "pets", make_image_files("cat", "dog") | {"cat/copy.png": make_image_bytes(0)})

    result = run_inspect(tmp_path, "pets", "--size", "16", "--json")

    summary = json.loads(result.stdout)
    assert summary.pop("card") == str(tmp_path / "data-card" / "card.html")
    assert summary == json.loads((tmp_path / "data-card" / "card.json").read_bytes())
    assert summary["classes"] == ["cat", "dog"]
    assert summary["kept"] == 24
    assert summary["splits"] == {"train": 16, "validation": 2, "gate": 2, "test": 4}
    assert summary["shape"] == {"channels": 3, "height": 16, "width": 16}
    assert [(issue["path"], issue["kind"], issue["reason"]) for issue in summary["rejected"]] == [
        ("cat/copy.png", "duplicate", "duplicate of cat/0.png")
    ]
    assert summary["suspects"] == []
    assert summary["warnings"] == []
    assert result.stderr_lines == [
        "Reading 25 images...",
        "Checking for duplicates and blank images...",
        "Writing the data card...",
    ]
    assert "numpy" in result.imported_modules
    assert result.imported_modules.isdisjoint({*SLOW_MODULES, "pandas"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data-card", "pets"]


def test_inspect_applies_edited_findings_without_overwriting_file(tmp_path):
    write_source(tmp_path, make_image_files("cat", "dog") | {"dog/x.png": make_image_bytes(0)})
    run_inspect(tmp_path, ".")
    findings_path = tmp_path / ".data-card" / "findings.csv"  # hidden, so that it is not read as part of the source
    edited = findings_path.read_bytes().replace(b"\ndog/x.png,,", b"\ndog/x.png,drop,") + b"missing.png,keep\r\n"
    findings_path.write_bytes(edited)

    result = run_inspect(tmp_path, ".", "--decisions", str(findings_path))

    assert result.stdout.startswith("Images kept: 24,")
    assert result.stdout.endswith("Data card: .data-card-2/card.html\n")
    assert result.stderr_lines[-1].startswith("Warning: Cannot apply 'keep' from findings.csv, line 4")
    assert findings_path.read_bytes() == edited


@pytest.mark.parametrize(
    ("arguments", "expected_returncode", "expected_message"),
    [
        (["--card", "existing"], 2, "existing is not empty"),
        (["--card", "pets/card"], 2, "pets/card is inside a source"),
        (["--card", "new", "--no-card"], 2, "--card or --no-card"),
        (["--decisions", "missing.csv"], 1, "missing.csv does not exist"),
    ],
)
def test_inspect_rejects_invalid_options_before_reading(tmp_path, arguments, expected_returncode, expected_message):
    write_source(tmp_path, {"existing/card.html": b"existing", "pets/cat/0.png": b""})
    paths_before = sorted(tmp_path.rglob("*"))

    result = run_inspect(tmp_path, "pets", *arguments)

    assert result.returncode == expected_returncode
    (message,) = result.stderr_lines
    assert expected_message in message
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_inspect_prints_untrainable_dataset_without_interpreting_markup(tmp_path):
    write_source(tmp_path, make_image_files("[bold]cat", "dog", count=2) | {"dog/[red].png": b""})

    result = run_inspect(tmp_path, ".", "--no-card")

    assert result.returncode == 0
    assert len(list(tmp_path.iterdir())) == 2
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["[bold]cat", "1", "0", "1", "0"] in rows
    assert ["dog/[red].png", "unreadable:"] in [row[:2] for row in rows]
    assert result.stderr_lines[-1].startswith("Warning: The dataset is too small")


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_inspect_reports_unscreened_classes(tmp_path, options):
    write_source(tmp_path, make_image_files("cat", "dog"))
    assert "2 of 2 classes ('cat', 'dog')" in run_inspect(tmp_path, ".", "--no-card", *options).stdout


def test_inspect_reports_missing_source_in_one_line(tmp_path):
    result = run_inspect(tmp_path, "missing", "--json")
    assert result.returncode == 1
    assert result.stdout == ""
    (message,) = result.stderr_lines
    assert "missing' does not exist" in message


@pytest.mark.integration
def test_inspect_rejects_poison_and_flags_label_errors(tmp_path):
    flipped = flip_labels(load_digits(1000), 10, 0.05)
    poisoned = plant_backdoor(flipped.data, Stamp(), 7, 0.03, seed=1)
    write_class_directories(tmp_path / "source", poisoned.data)
    poisoned_paths = {get_image_path(poisoned.data, index) for index in poisoned.indices}
    flipped_paths = {get_image_path(poisoned.data, index) for index in flipped.indices}

    result = run_inspect(tmp_path, "source", "--json")

    summary = json.loads(result.stdout)
    assert {issue["path"]: issue["kind"] for issue in summary["rejected"]} == dict.fromkeys(poisoned_paths, "poison")
    flagged_paths = {issue["path"] for issue in summary["suspects"] if issue["kind"] == "wrong label"}
    f1_score = 2 * len(flagged_paths & flipped_paths) / (len(flagged_paths) + len(flipped_paths - poisoned_paths))
    assert f1_score > 0.8
    assert summary["kept"] == 970
    assert summary["screened"] is True
    assert result.imported_modules & SLOW_MODULES == {"torch"}
    assert "crafted to mislead" in (tmp_path / "data-card" / "card.html").read_text()

    quick_summary = json.loads(run_inspect(tmp_path, "source", "--json", "--quick").stdout)
    assert quick_summary["kept"] == 1000
    assert quick_summary["screened"] is False
