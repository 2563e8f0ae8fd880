"""The consumer's commands, and `hoplite.load`."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import hoplite
from hoplite_core.delivery.formats.package import ReportFiles
from hoplite_core.delivery.repository import operations
from hoplite_core.delivery.repository.ledger import ReleaseRecord
from tests.support.delivery import (
    BAD_SIGNATURE_MESSAGE,
    NAME,
    RED_IMAGE,
    Provider,
    flip_bit,
    infer_release_number,
    make_package,
    run_cli,
    snapshot_directory,
)

# Runs the CLI with the modules in its first argument made unimportable.
BLOCKED_MODULES_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from hoplite.cli import main
main()
"""
PROVIDER_MODULES = "torch onnx scipy tomlkit boto3 botocore ray prefect mlflow dvc yaml"


@pytest.fixture(autouse=True)
def _isolated_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOPLITE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("HOPLITE_WORKSPACE", raising=False)
    RED_IMAGE.save("red.png")


@pytest.fixture
def provider(tmp_path):
    """A provider that has published release 1, and has written the consumer's invitation to invitation.json."""
    provider = Provider.create(tmp_path / "acme")
    provider.add_release()
    public_key = run_cli("keygen", "--json").json["public_key"]
    provider.grant("alice", public_key, [NAME], tmp_path / "invitation.json")
    return provider


def subscribe_and_pull_releases():
    assert run_cli("subscribe", "invitation.json").status == 0
    assert run_cli("pull").status == 0


def run_cli_without_modules(modules, *arguments):
    return subprocess.check_output([sys.executable, "-c", BLOCKED_MODULES_SCRIPT, modules, *arguments], text=True)


def run_command_and_get_state(*arguments):
    return run_cli(*arguments, "--json").json["hoplites"][0]["state"]


def assert_status(exit_status, **expected_entry):
    result = run_cli("status", "--json")
    assert result.status == exit_status
    assert json.loads(result.out)["hoplites"] == [{"name": NAME, **expected_entry}]


def get_active_release():
    """Return the release number that `predict` uses, asserting that `hoplite.load` loads the same release."""
    release = run_cli("predict", NAME, "red.png", "--json").json["release"]
    assert infer_release_number(hoplite.load(NAME)) == release
    return release


def test_subscribe_pull_and_predict_need_only_base_install(provider):
    run_cli_without_modules(PROVIDER_MODULES, "subscribe", "invitation.json")
    run_cli_without_modules(PROVIDER_MODULES, "pull")
    shutil.rmtree(provider.workspace.root)
    # Prediction is offline, so it must not spend time on importing the updater.
    output = run_cli_without_modules(f"{PROVIDER_MODULES} tuf cryptography", "predict", NAME, "./red.png", "--json")
    confidence = pytest.approx(math.e / (math.e + 2))
    assert json.loads(output)["predictions"] == [
        {"path": "./red.png", "label": "crimson", "confidence": confidence, "suspicious": None, "suspicion": None}
    ]


def test_pull_without_update_imports_no_inference_library(provider):
    subscribe_and_pull_releases()
    assert "current" in run_cli_without_modules("PIL onnxruntime", "pull")


def test_help_imports_no_slow_module():
    assert "subscribe" in run_cli_without_modules(f"{PROVIDER_MODULES} numpy pydantic onnxruntime tuf PIL", "--help")


def test_keygen_never_replaces_key(tmp_path):
    public_key = run_cli("keygen").out
    assert public_key.startswith("age1")
    assert run_cli("keygen").out == public_key
    key_file = tmp_path / "home/key.txt"
    key_file.write_text("damaged")
    assert str(key_file) in run_cli("keygen").get_error()
    assert key_file.read_text() == "damaged"


def test_status_reports_state_and_exit_status(provider):
    run_cli("subscribe", "invitation.json")
    assert_status(0, installed=None, latest=1, state="not installed")
    assert run_cli("status", NAME).status == 3
    run_cli("pull")
    assert_status(0, installed=1, latest=1, state="current")
    provider.publish_release()
    assert_status(3, installed=1, latest=2, state="outdated")
    result = run_cli("predict", NAME, "red.png", "--json")
    assert result.json["release"] == 1
    assert result.err == f"Warning: Using release 1 of '{NAME}'. Release 2 is available. Run `hoplite pull`.\n"


def test_list_describes_installed_release(provider):
    subscribe_and_pull_releases()
    row = " ".join(run_cli("list").out.splitlines()[-1].split())
    assert row == f"{NAME} 1 1 current 6x8 RGB 3: crimson, emerald, sapphire Linf 8/255 87.5% 62.5%"
    assert run_cli("list", "--json").json["hoplites"][0]["manifest"]["shape"] == [3, 8, 6]


def test_list_shows_catalogue_and_licence_before_first_pull(provider):
    provider.add_release("public", classes=["cat", "dog"])
    provider.add_release("private")
    provider.add_to_catalogue("public")
    provider.publish_release()
    run_cli("subscribe", "invitation.json")
    items = run_cli("list", "--json").json["hoplites"]
    assert [(item["name"], item["licensed"], item["listed"], item["latest"]) for item in items] == [
        ("public", False, True, 1),
        (NAME, True, False, 2),
    ]
    assert [line.strip() for line in run_cli("list", NAME).out.splitlines()[:8]] == [
        f"{NAME}: not installed. Licensed with no expiry.",
        "Input: any image, resized to 6x8 RGB",
        "Classes: crimson, emerald, sapphire",
        "",
        "Release 2: adversarial-training",
        "On 1,000 test images, clean accuracy is 87.5% and robust accuracy is 62.5% under Linf 8/255.",
        "Better than 1 others.",
        "",
    ]
    assert "'private'" in run_cli("list", "private").get_error()


def test_list_verifies_catalogue_without_licence(provider, tmp_path, monkeypatch):
    provider.add_to_catalogue(NAME)
    assert provider.run_cli("publish", "--invitation", "catalogue-invitation.json").status == 0
    monkeypatch.setenv("HOPLITE_HOME", str(tmp_path / "unlicensed"))
    run_cli("subscribe", "catalogue-invitation.json")
    (catalogue_file,) = tmp_path.glob("acme/bucket/targets/*.catalogue.json")
    original = catalogue_file.read_bytes()
    catalogue_file.write_bytes(original.replace(b"0.625", b"0.999"))
    assert BAD_SIGNATURE_MESSAGE in run_cli("list").get_error()
    catalogue_file.write_bytes(original)
    assert "62.5%" in run_cli("list").out
    assert "no licence" in run_cli("pull").get_error()


def test_pull_shows_progress_and_respects_pin(provider):
    subscribe_and_pull_releases()
    size_kb = provider.publish_release().size / 1000
    assert run_cli("pull").err.splitlines() == [f"Downloading {NAME} ({size_kb:.1f} kB)...", f"Installed {NAME}."]
    assert run_command_and_get_state("pin", NAME, "1") == "pinned"
    assert run_cli("pull").err == "Nothing new to install.\n"
    assert run_cli("status").status == 0
    assert run_command_and_get_state("unpin", NAME) == "outdated"
    assert hoplite.pull() == [NAME]


def test_status_and_list_show_last_known_state_without_bucket(provider):
    subscribe_and_pull_releases()
    shutil.rmtree(provider.workspace.root)
    status_result = run_cli("status", "--json")
    assert "metadata/timestamp.json" in status_result.get_error()
    assert json.loads(status_result.out)["hoplites"][0]["installed"] == 1
    list_result = run_cli("list")
    assert list_result.status == 0
    assert NAME in list_result.out
    assert "out of date" in list_result.err


def test_predict_succeeds_after_pull_rejects_altered_package(provider):
    subscribe_and_pull_releases()
    package_file = provider.workspace.root / "bucket" / provider.publish_release().object_path
    package_file.write_bytes(flip_bit(package_file.read_bytes()))
    result = run_cli("pull")
    assert result.status == 1
    assert BAD_SIGNATURE_MESSAGE in result.err
    assert run_cli("predict", NAME, "red.png", "--json").json["release"] == 1


def test_subscribe_with_invitation_for_another_key_grants_no_licence(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPLITE_HOME", str(tmp_path / "unlicensed"))
    assert "hoplite keygen" in run_cli("subscribe", "invitation.json").get_error()
    assert "hoplite subscribe" in run_cli("pull").get_error()
    run_cli("keygen")
    assert "another key" in run_cli("subscribe", "invitation.json").err
    assert "no licence" in run_cli("pull").get_error()
    assert "not installed" in run_cli("predict", NAME, "red.png").get_error()


def test_subscribe_with_invalid_invitation_changes_nothing(provider, tmp_path):
    subscribe_and_pull_releases()
    invitation = json.loads((tmp_path / "invitation.json").read_text())
    altered_root = invitation["root"].replace('"version":1', '"version":2')
    before = snapshot_directory(tmp_path / "home")
    for content, expected_message in [
        ("<html>", "malformed"),
        (" " * 2**21, "too large"),
        (json.dumps({"format": 2}), "format 2"),
        (json.dumps(invitation | {"root": altered_root}), "root in the invitation"),
    ]:
        (tmp_path / "invalid.json").write_text(content)
        assert expected_message in run_cli("subscribe", "invalid.json").get_error()
    assert "No such file" in run_cli("subscribe", "absent.json").get_error()
    assert snapshot_directory(tmp_path / "home") == before


def test_subscribe_accepts_mirror_directory(provider, tmp_path):
    (provider.workspace.root / "bucket").rename(tmp_path / "mirror")
    run_cli("subscribe", "invitation.json", "--bucket-url", "mirror")
    assert run_command_and_get_state("pull", NAME) == "current"


def test_predict_with_withdrawn_release_requires_flag(provider):
    subscribe_and_pull_releases()
    operations.withdraw_release(provider.workspace, NAME, 1)
    assert run_command_and_get_state("pull") == "withdrawn"
    assert "--allow-withdrawn" in run_cli("predict", NAME, "red.png").get_error()
    assert "crimson" in run_cli("predict", NAME, "red.png", "--allow-withdrawn").out


def test_predict_escapes_control_characters_in_class_names(provider):
    provider.publish_release(classes=["\x1b[2J[bold]red", "green", "blue"])
    output = provider.run_cli("predict", NAME, "red.png").out
    assert "\x1b" not in output
    assert r"\x1b[2J[bold]red" in output


def test_predict_and_load_select_store_by_precedence(provider, tmp_path, monkeypatch):
    default_provider = Provider.create(tmp_path / "hoplite-workspace")
    for _ in range(3):
        default_provider.publish_release()
    assert get_active_release() == 3
    subscribe_and_pull_releases()
    provider.publish_release()
    assert get_active_release() == 1
    monkeypatch.setenv("HOPLITE_WORKSPACE", "acme")
    assert get_active_release() == 2
    assert infer_release_number(hoplite.load(NAME, home="home")) == 1
    assert infer_release_number(hoplite.load(NAME, workspace=default_provider.workspace.root)) == 3
    with pytest.raises(hoplite.HopliteError, match="not both"):
        hoplite.load(NAME, home="home", workspace="acme")


def test_report_shows_withdrawal(provider, tmp_path):
    html = "<title>Release 2 · Hoplite</title><h1>Release 2</h1><main>Better than the champion</main>"
    package = replace(make_package(2), report=ReportFiles(html.encode(), b'{"release": 2}'))
    provider.ledger.add_release(package, ReleaseRecord())
    operations.withdraw_release(provider.workspace, NAME, 1)
    subscribe_and_pull_releases()
    report_file = tmp_path / f"{NAME}-release-2.html"
    assert run_cli("report", NAME).status == 0
    assert report_file.read_text() == html
    operations.withdraw_release(provider.workspace, NAME, 2)
    assert run_cli("report", NAME).status == 0
    assert report_file.read_text().count("Release 2, withdrawn") == 2
    assert '<main><p class="warning">' in report_file.read_text()
    assert json.loads(report_file.with_suffix(".json").read_text()) == {"release": 2, "withdrawn": True}


def test_consumer_commands_show_manifest_warnings(provider, tmp_path):
    warning = "The search had not converged."
    provider.add_release_with_manifest(warnings=[warning])
    operations.publish_workspace(provider.workspace)
    run_cli("subscribe", "invitation.json")
    for command in (["list"], ["list", NAME], ["pull"], ["status"], ["pin", NAME]):
        result = run_cli(*command)
        assert result.status == 0, command
        assert (result.out + result.err).count(warning) == 1, command
    state_file = tmp_path / "home/state.json"
    state_file.write_text(json.dumps(json.loads(state_file.read_text()) | {"warnings": {}}))
    assert warning in run_cli("status").err
    assert warning not in run_cli("pin", NAME, "1").err
