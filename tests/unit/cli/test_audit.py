"""The `hoplite audit` command."""

import json
import subprocess
import sys
from typing import NamedTuple

import platformdirs
import pytest

from hoplite.cli import main
from hoplite_core.audit import run
from hoplite_core.evaluation.search import AdversarialSearch
from tests.support.audit import make_color_files
from tests.support.datasets import write_source

MODEL_FACTORY = "tests.support.audit:build_channel_mean_model"
MODEL_CODE = """
import torch

class Net(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3))

def build():
    print("building")
    return Net()
"""


class AuditOutput(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str

    @property
    def summary(self):
        return json.loads(self.stdout)

    @property
    def error_message(self):
        return self.stderr.splitlines()[-1]


@pytest.fixture
def run_audit(tmp_path, monkeypatch, capsys):
    """A function that runs the command in this process, on the channel mean model and its images."""
    write_source(tmp_path / "colors", make_color_files(names=["red", "green", "[blue]"]))
    (tmp_path / "names.txt").write_text("0: red\r\n2: [blue]\r\n1: green\r\n\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")

    def run_audit(*arguments, attacks="pgd"):
        command = ["hoplite", "audit", MODEL_FACTORY, "colors", "--classes", "names.txt"]
        if attacks:
            command += ["--attacks", attacks]
        monkeypatch.setattr(sys, "argv", [*command, *arguments])
        with pytest.raises(SystemExit) as raised:
            main()
        return AuditOutput(raised.value.code, *capsys.readouterr())

    return run_audit


def test_audit_loads_local_module_without_services_or_workspace(tmp_path, monkeypatch):
    directory = write_source(tmp_path / "work", {"net.py": MODEL_CODE.encode(), **make_color_files("colors/")})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    python = [sys.executable, "-B", "-P", "-X", "importtime"]
    command = [*python, "-m", "hoplite", "audit", "net:build", "colors", "--eps", "8/255", "--json"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)

    expected = {"images": 30, "clean_accuracy": 0.9, "robust_accuracy": 0.6, "warnings": []}
    assert {key: json.loads(process.stdout)[key] for key in expected} == expected
    assert "Attacked 30 of 30 images." in process.stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported_modules & {"torch", "ray", "prefect", "dvc", "mlflow", "timm", "onnx2torch"} == {"torch"}
    assert sorted(path.name for path in directory.iterdir()) == ["audit-report", "colors", "net.py"]


def test_import_of_hoplite_does_not_load_torch():
    code = "import sys, hoplite, hoplite.cli; hoplite.audit; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_audit_prints_each_threat_and_worst_case(run_audit, tmp_path):
    output = run_audit("--norm", "linf", "--eps", "8/255", "--norm", "L2", "--eps", "0.48", "--save", "out")
    lines = [" ".join(line.split()) for line in output.stdout.splitlines()]
    assert output.exit_status == 0
    assert [line.partition(" of 30")[0] for line in lines[2:6]] == [
        "Clean 90.00% 27",
        "Linf 8/255 60.00% 18",
        "L2 0.48 40.00% 12",
        "Worst case 40.00% 12",
    ]
    assert [line for line in lines if line][-2:] == [
        "Adversarial examples saved in out: 15.",
        "Report: audit-report/report.html",
    ]
    assert len(list((tmp_path / "out/[blue]").iterdir())) == 5
    assert output.stderr.count("Warning: --attacks pgd") == 1


@pytest.mark.parametrize(("threshold", "passed"), [("0.6", True), ("0.61", False)])
def test_audit_fail_under_sets_exit_status_and_prints_result(run_audit, threshold, passed):
    output = run_audit("--eps", "8/255", "--fail-under", threshold, "--json", attacks=None)
    assert output.exit_status == (0 if passed else 1)
    assert output.summary["passed"] == passed
    assert (f"--fail-under {threshold}" in output.stderr) != passed


@pytest.mark.parametrize(
    ("threshold", "exit_status", "verdict"), [("0.5", 1, "inconclusive"), ("0.7", 1, "failed"), ("0", 0, "passed")]
)
def test_audit_fail_under_with_selected_attacks(run_audit, tmp_path, threshold, exit_status, verdict):
    output = run_audit("--eps", "8/255", "--fail-under", threshold, "--json", attacks="fgsm")
    assert output.exit_status == exit_status
    assert output.summary["passed"] == (exit_status == 0)
    assert output.summary["verdict"] == verdict
    assert f"<b>{verdict.capitalize()}</b>" in (tmp_path / "audit-report/report.html").read_text()


def test_audit_fail_under_is_inconclusive_without_convergence(run_audit, monkeypatch):
    run_search = AdversarialSearch.run

    def run_unconverged_search(search, schedule):
        run_search(search, schedule)
        search.converged = False

    monkeypatch.setattr(AdversarialSearch, "run", run_unconverged_search)
    output = run_audit("--eps", "8/255", "--fail-under", "0.5", "--json", attacks=None)
    assert output.exit_status == 1
    assert output.summary["robust_accuracy"] == 0.6
    assert output.summary["verdict"] == "inconclusive"
    assert "converge" in output.error_message


def test_audit_fail_under_is_inconclusive_when_limit_excludes_classes(run_audit):
    output = run_audit("--eps", "8/255", "--limit", "10", "--fail-under", "0.5", "--json", attacks=None)
    assert output.exit_status == 1
    assert output.summary["verdict"] == "inconclusive"
    assert "'red'" in output.error_message


def test_audit_applies_preprocessing_options(run_audit):
    resize_options = ["--resize", "12", "--crop", "8x6", "--interpolation", "bicubic"]
    normalization_options = ["--mean", "0.5", "--std", "1/4,1/4,1/4"]
    summary = run_audit("--eps", "8/255", *resize_options, *normalization_options, "--limit", "10", "--json").summary
    assert summary["images"] == 10
    assert summary["robust_accuracy"] == 0.6
    assert summary["settings"]["framing"] == "shorter side to 12, bicubic, centre crop of 8x6"
    assert summary["settings"]["mean"] == [0.5]
    assert summary["settings"]["std"] == [0.25] * 3


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "--eps 8/255"),
        (["--eps", "8"], "8/255"),
        (["--eps", "0.1", "--eps", "0.2"], "2 --eps"),
        (["--eps", "0.1", "--fail-under", "80"], "got 80"),
        (["--eps", "0.1", "--fail-under", "nan"], "got nan"),
        (["--eps", "0.1", "--mean", "grey"], "'grey'"),
        (["--eps", "0.1", "--resize", "0"], "WIDTHxHEIGHT"),
        (["--eps", "0.1", "--classes", "missing.txt"], "'missing.txt'"),
        (["--eps", "0.1", "--attacks", ","], "attacks is empty"),
        (["--eps", "0.1", "--seed", "-1"], "got -1"),
        (["--eps", "0.1", "--save", "colors"], "--save colors"),
    ],
)
def test_audit_exits_with_status_2_on_usage_error(run_audit, arguments, expected_text):
    output = run_audit(*arguments)
    assert output.exit_status == 2
    assert output.stdout == ""
    assert expected_text in output.error_message


def test_audit_budget_samples_every_class(run_audit, monkeypatch):
    monkeypatch.setattr(run, "measure_pass_duration", lambda model, images, device: 1.0)
    monkeypatch.setattr(run, "MIN_IMAGES", 6)
    summary = run_audit("--eps", "8/255", "--budget", "1m", "--json").summary
    assert [entry["images"] for entry in summary["classes"]] == [2, 2, 2]
