"""An unreadable path raises an error, and is never treated as absent."""

import os
import re
import sys

import pytest

from hoplite_core.utils.filesystem import exists, is_dir, is_file, iter_matching_paths
from tests.support.commands import run_hoplite
from tests.support.datasets import write_source
from tests.support.delivery import Provider
from tests.support.paths import REPOSITORY_ROOT

# Root ignores permission bits unless it drops these capabilities.
UNPRIVILEGED_PREFIX = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def run_unprivileged(*arguments, **variables):
    return run_hoplite(*arguments, program=[*UNPRIVILEGED_PREFIX, sys.executable, "-m", "hoplite"], **variables)


@pytest.mark.parametrize(
    ("name", "expected_type"),
    [
        ("directory", "directory"),
        ("directory/file", "file"),
        ("missing", None),
        ("directory/file/child", None),
        ("symlink-loop", None),
        ("x" * 300, None),
        ("a\0", None),
    ],
)
def test_path_checks_match_path_type(tmp_path, name, expected_type):
    write_source(tmp_path, {"directory/file": b""})
    (tmp_path / "symlink-loop").symlink_to("symlink-loop")
    assert exists(tmp_path / name) == (expected_type is not None)
    assert is_dir(tmp_path / name) == (expected_type == "directory")
    assert is_file(tmp_path / name) == (expected_type == "file")


@pytest.mark.parametrize("pattern", ["*", "a/*", "*/*.txt", "*/b/c.txt", "a/**", "*/b/**", "none/*"])
def test_iter_matching_paths_equals_sorted_glob(tmp_path, pattern):
    write_source(tmp_path, dict.fromkeys(["a/b/c.txt", "a/b/d/.e", "a/f.txt", "g/b/c.txt", "h.txt"], b""))
    (tmp_path / "a/link").symlink_to("b")
    assert list(iter_matching_paths(tmp_path, pattern)) == sorted(tmp_path.glob(pattern.replace("**", "**/*")))


def test_source_never_uses_pathlib_checks():
    source_files = [*REPOSITORY_ROOT.glob("hoplite*/**/*.py"), *REPOSITORY_ROOT.glob("*/hoplite_*/**/*.py")]
    pathlib_check = re.compile(r"(?<!entry)(?<!_MANIFEST_NAME\))\.(exists|is_file|is_dir|isfile\(\w|isdir\(\w)")
    assert [file.name for file in source_files if pathlib_check.search(file.read_text())] == []


@pytest.mark.parametrize("mode", [0o000, 0o600, 0o100])
def test_backup_with_unreadable_keys_fails_and_preserves_previous_backup(tmp_path, mode):
    provider = Provider.create(tmp_path / "provider")
    provider.publish_release()
    backup_file = tmp_path / "backup.zip"
    arguments = ("backup", backup_file, "--workspace", provider.workspace.root)
    assert run_unprivileged(*arguments).returncode == 0
    previous_backup = backup_file.read_bytes()
    provider.workspace.keys_directory.chmod(mode)
    result = run_unprivileged(*arguments)
    provider.workspace.keys_directory.chmod(0o700)
    assert result.returncode == 1
    assert "Permission denied" in result.stderr
    assert backup_file.read_bytes() == previous_backup


def test_keygen_preserves_unreadable_key(tmp_path):
    secrets_directory = write_source(tmp_path / "secrets", {"key.txt": b"original"})
    home = tmp_path / "home"
    home.mkdir()
    (home / "key.txt").symlink_to(secrets_directory / "key.txt")
    secrets_directory.chmod(0)
    result = run_unprivileged("keygen", HOPLITE_HOME=str(home))
    secrets_directory.chmod(0o700)
    assert result.returncode == 1
    assert "Permission denied" in result.stderr
    assert (home / "key.txt").read_bytes() == b"original"
