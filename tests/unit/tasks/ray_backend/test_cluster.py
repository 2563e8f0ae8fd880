"""The temporary directory of a local Ray node."""

import tempfile
from pathlib import Path

import pytest

from hoplite_tasks.ray_backend import cluster


@pytest.mark.parametrize("variable", ["TMPDIR", "RAY_TMPDIR"])
@pytest.mark.parametrize(("name", "is_short_enough"), [("e" * 20, True), ("e" * 21, False), ("é" * 11, False)])
def test_create_ray_directory_avoids_parent_too_long_for_sockets(
    tmp_path, monkeypatch, variable, name, is_short_enough
):
    monkeypatch.chdir(tmp_path)  # only a relative path is guaranteed to be short enough
    Path(name).mkdir()
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    if variable == "TMPDIR":
        monkeypatch.setattr(tempfile, "tempdir", name)
    else:
        monkeypatch.setenv(variable, name)
    with cluster._create_ray_directory() as directory:
        assert directory.parent.samefile(name if is_short_enough else "/tmp")
