"""MLflow's UI for the workspace's own registry, in read-only mode."""

import os
import re
from typing import TYPE_CHECKING

from hoplite_core.utils.web_server import protect_app
from hoplite_core.workspace.layout import Workspace

if TYPE_CHECKING:
    from starlette.types import ASGIApp

# Queries that the UI sends by POST. It requests a presigned URL before it shows any file, and works without one.
_QUERY_PATH_SUFFIXES = ("/search", "/search-datasets", "/graphql", "/get-latest-versions", "/presigned-download-url")
_NON_REGISTRY_PATH = re.compile(r"/(assistant|gateway|gateway-proxy|mcp|mcp-servers|webhooks|jobs)(/|$)")


def create_app() -> ASGIApp:
    """Create MLflow's ASGI application for the workspace in HOPLITE_WORKSPACE."""
    from mlflow.server import constants
    from mlflow.server.fastapi_app import create_fastapi_app

    from hoplite_tasks.mlflow_backend.registry import Registry, get_database_uri

    workspace = Workspace.from_environment()
    Registry(workspace).check_connection()  # creates the tables under the registry lock
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = get_database_uri(workspace)
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = (workspace.registry_directory / "artifacts").as_uri()
    return protect_app(create_fastapi_app(), _is_registry_read)


def _is_registry_read(method: str, path: str) -> bool:
    """Return True if `method` and `path` identify a read-only request to the registry.

    A writer could register any directory as a run's artifacts and then read the keys, and the assistant runs commands.
    """
    is_read = method in ("GET", "HEAD", "OPTIONS") or (method == "POST" and path.endswith(_QUERY_PATH_SUFFIXES))
    return is_read and not _NON_REGISTRY_PATH.search(path)
