import pytest

from hoplite_core.errors import HopliteError
from hoplite_core.utils.web_server import PASSWORD_VARIABLE, get_or_create_password


@pytest.fixture
def password_file(tmp_path, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    return tmp_path / "password"


def test_get_or_create_password_without_variable(password_file):
    password = get_or_create_password(password_file)
    assert password_file.stat().st_mode & 0o077 == 0
    assert get_or_create_password(password_file) == password
    password_file.unlink()
    assert get_or_create_password(password_file) != password


def test_get_or_create_password_with_variable(password_file, monkeypatch):
    get_or_create_password(password_file)
    monkeypatch.setenv(PASSWORD_VARIABLE, "correct horse battery")
    assert get_or_create_password(password_file) == "correct horse battery"


@pytest.mark.parametrize("content", [b"", b"\n", b"short", b"\xff" * 20])
def test_get_or_create_password_with_invalid_file(password_file, content):
    password_file.write_bytes(content)
    with pytest.raises(HopliteError) as raised:
        get_or_create_password(password_file)
    assert str(password_file) in str(raised.value)
