import pytest

from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.errors import HopliteError
from hoplite_core.storage.base import BucketAddress


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_read_accepts_unicode_encoding(consumer_store, tmp_path, encoding):
    address = BucketAddress(url="/Müller")
    invitation = Invitation.read(consumer_store.invitation_file).model_copy(update={"bucket": address})
    path = tmp_path / "saved.json"
    path.write_bytes(invitation.to_bytes().decode().replace("\n", "\r\n").encode(encoding))
    assert Invitation.read(path) == invitation


def test_read_rejects_legacy_encoding(tmp_path):
    path = tmp_path / "saved.json"
    path.write_bytes('{"bucket": "/Müller"}'.encode("cp1252"))
    with pytest.raises(HopliteError, match="UTF-8"):
        Invitation.read(path)
