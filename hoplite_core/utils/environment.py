"""Environment variables that disable third-party telemetry and configure OpenMP.

Libraries read them at import or start-up, and child processes inherit them, so they must be set first. A value that
the user has set takes precedence. In a consumer's process only `disable_onnxruntime_telemetry` and
`create_aws_session` are called, so that its other libraries are unaffected.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ONNXRUNTIME_VARIABLES = {"ORT_DISABLE_TELEMETRY": "1"}
_CHECKSUM_VARIABLE = "AWS_REQUEST_CHECKSUM_CALCULATION"  # many S3 stores reject boto3's default checksum trailer
_PROVIDER_VARIABLES = {
    **_ONNXRUNTIME_VARIABLES,
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DVC_NO_ANALYTICS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    _CHECKSUM_VARIABLE: "when_required",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
# For a single-machine Ray cluster only. Despite its name the first applies to Linux too: it binds every port to
# loopback, and stops Ray from discovering its own address by connecting to a public DNS server.
LOCAL_RAY_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
# OpenMP reads this when torch is imported. By default an idle thread spin-waits for milliseconds. If another process
# occupies one of the cores, each operation then costs a scheduler time slice, and training stalls.
OPENMP_VARIABLES = {"GOMP_SPINCOUNT": "3000"}

DVC_CONFIG = {"core": {"analytics": False, "check_update": False}}


def set_default_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def disable_onnxruntime_telemetry() -> None:
    """Disable ONNX Runtime's telemetry. Call this before importing it."""
    set_default_variables(_ONNXRUNTIME_VARIABLES)


def disable_hub_telemetry() -> None:
    """Disable huggingface_hub's telemetry. Call this before importing it or timm."""
    set_default_variables({"HF_HUB_DISABLE_TELEMETRY": "1"})


def disable_provider_telemetry() -> None:
    """Disable the telemetry and metadata requests of Prefect, Ray, MLflow, DVC and boto3, before they are imported."""
    set_default_variables(_PROVIDER_VARIABLES)
    bypass_proxies("127.0.0.1")


def bypass_proxies(host: str) -> None:
    """Add `host` to `no_proxy`, so that a system-wide proxy does not intercept requests to Hoplite's own servers."""
    excluded_hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if excluded_hosts != "*" and host not in excluded_hosts.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{excluded_hosts},{host}".lstrip(",")))


def create_ray_home(directory: Path) -> Path:
    """Prepare `directory` as the HOME of a Ray head node, and return it.

    The head queries the cloud metadata addresses before it checks the telemetry opt-out, unless
    `~/ray_bootstrap_config.yaml` exists. No setting disables that query.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    return directory


def create_aws_session(profile: str | None = None) -> Any:
    """Create a boto3 session that uses an EC2 instance role only if AWS_EC2_METADATA_DISABLED is `false`."""
    import boto3
    import botocore.session

    session = botocore.session.Session(profile=profile)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "true").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    if _CHECKSUM_VARIABLE not in os.environ:
        session.set_config_variable("request_checksum_calculation", _PROVIDER_VARIABLES[_CHECKSUM_VARIABLE])
    return boto3.Session(botocore_session=session)
