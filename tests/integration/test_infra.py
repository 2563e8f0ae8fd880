"""The files in infra/, checked by their own validators. No container is started."""

import json
import re
import shutil
import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from hoplite_core.utils import environment
from hoplite_core.workspace.settings import read_settings
from tests.support.commands import PROVIDER_BIN_DIRECTORY, run_hoplite
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture
def infra_directory(tmp_path):
    return shutil.copytree(REPOSITORY_ROOT / "infra", tmp_path / "infra", ignore=shutil.ignore_patterns("*.env"))


def run_program(*command, cwd):
    if not shutil.which(command[0]):
        pytest.skip(f"needs `{command[0]}` on PATH")
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def test_compose_requires_every_secret_and_publishes_only_on_loopback(infra_directory):
    directory = infra_directory / "compose"
    env_file = directory / ".env"
    assert run_program(directory / "make-secrets", cwd=infra_directory).returncode == 0
    assert run_program(directory / "make-secrets", cwd=infra_directory).returncode != 0
    secret_lines = env_file.read_text().splitlines()
    assert len({line.split("=")[1] for line in secret_lines}) == 5
    assert env_file.stat().st_mode & 0o077 == 0

    def run_compose_config(lines):
        env_file.write_text("\n".join([*lines, "IMAGES=/data"]))
        return run_program("docker-compose", "config", "--format=json", cwd=directory)

    for omitted_line in secret_lines:
        assert "run ./make-secrets" in run_compose_config(set(secret_lines) - {omitted_line}).stderr
    config = json.loads(run_compose_config(secret_lines).stdout)
    host_ips = {port["host_ip"] for service in config["services"].values() for port in service.get("ports", ())}
    assert host_ips == {"127.0.0.1"}
    identities = json.loads(config["configs"]["s3"]["content"])["identities"]
    assert f"S3_SECRET={identities[0]['credentials'][0]['secretKey']}" in secret_lines
    assert read_settings(directory / "hoplite.toml").mlflow.url == "http://mlflow:5000"


def test_kustomize_requires_secrets_and_builds_valid_manifests(infra_directory):
    directory = infra_directory / "kuberay"
    assert "ray.env" in run_program("kustomize", "build", cwd=directory).stderr
    for name in ("ray.env", "provider.env"):
        (directory / name).write_text("NAME=value\n")
    manifests = list(yaml.safe_load_all(run_program("kustomize", "build", cwd=directory).stdout))
    (cluster,) = (manifest for manifest in manifests if manifest["kind"] == "RayCluster")
    (worker_group,) = cluster["spec"]["workerGroupSpecs"]
    # KubeRay's schema is not available offline, so validate only the pod templates of the RayCluster.
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        for group in (cluster["spec"]["headGroupSpec"], worker_group)
    ]
    for manifest in [*pods, *manifests]:
        if manifest is not cluster:
            kubernetes_validate.validate(manifest, "1.34", strict=True)

    (provider_pod,) = (manifest["spec"]["template"] for manifest in manifests if manifest["kind"] == "StatefulSet")
    images = {pod["spec"]["containers"][0]["image"] for pod in (provider_pod, *pods)}
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert images == {f"registry.example.com/hoplite:{project['version']}"}
    ray_settings = read_settings(directory / "hoplite.toml").ray
    assert ray_settings.address == f"{cluster['metadata']['name']}-head-svc:6379"
    assert ray_settings.parallel == worker_group["maxReplicas"]
    assert f"ray=={cluster['spec']['rayVersion']}\n" in (REPOSITORY_ROOT / "requirements.txt").read_text()


def test_provider_image_disables_telemetry():
    variables = dict(re.findall(r'(\w+)="?([^"\s]*)', (REPOSITORY_ROOT / "infra/Dockerfile").read_text()))
    expected = {
        name: value
        for name, value in environment._PROVIDER_VARIABLES.items()
        if not name.startswith(("PREFECT", "DVC"))
    }
    assert expected.items() <= variables.items()


def test_systemd_unit_passes_verification(infra_directory):
    unit_path = infra_directory / "serve/hoplite.service"
    unit_path.write_text(unit_path.read_text().replace("/opt/hoplite/bin", str(PROVIDER_BIN_DIRECTORY)))
    result = run_program("systemd-analyze", "verify", unit_path, cwd=infra_directory)
    assert result.stdout + result.stderr == ""
    assert result.returncode == 0


def test_server_image_command_requires_token(tmp_path):
    dockerfile = (REPOSITORY_ROOT / "infra/serve/Dockerfile").read_text()
    arguments = json.loads(re.search("^CMD (.*)", dockerfile, re.MULTILINE)[1])
    assert "HOPLITE_TOKEN" in run_hoplite(*arguments, HOPLITE_HOME=str(tmp_path)).stderr
