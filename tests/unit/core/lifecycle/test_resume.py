"""The store of resumable state. tests/unit/flows/test_recovery.py resumes whole runs."""

import pytest

from hoplite_core.lifecycle.resume import ResumeStore
from hoplite_core.threats import Threat


@pytest.fixture
def store(tmp_path):
    return ResumeStore(tmp_path / "signs")


def test_load_ignores_key_field_order(store):
    store.save("entry", {"seed": 0, "threats": (Threat("linf", 0.1),)}, b"content")
    assert store.load("entry", {"threats": [Threat("linf", 0.1)], "seed": 0}) == b"content"


def test_load_returns_none_for_different_key_or_name(store):
    store.save("entry", Threat("linf", 0.1), b"content")
    assert store.load("entry", Threat("linf", 0.1000001)) is None
    assert store.load("other", Threat("linf", 0.1)) is None


def test_save_rejects_key_without_canonical_form(store):
    with pytest.raises(TypeError):
        store.save("entry", object(), b"content")


def test_delete_all_except_retains_only_named_entries(store):
    for name in ("kept", "deleted", ".temporary"):
        store.save(name, None, b"")
    store.delete_entries_except(["kept"])
    assert [path.name for path in store.directory.iterdir()] == ["kept"]
