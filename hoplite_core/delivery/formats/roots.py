"""Parsing and verifying TUF root metadata. It is a separate module so that loading a model does not import TUF."""

from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, Root  # type: ignore[attr-defined]


def parse_root(content: bytes) -> Root:
    """Parse `content` as already trusted root metadata, without verifying signatures."""
    return Metadata[Root].from_bytes(content).signed


def verify_root(content: bytes, previous: Root | None = None) -> Root | None:
    """Return the root in `content` if it is valid, and otherwise None.

    A valid root is signed by its own keys. With `previous`, it must also be the next version, and be signed by the
    keys of `previous`.
    """
    try:
        metadata = Metadata[Root].from_bytes(content)
        root = metadata.signed
        if not isinstance(root, Root):
            return None
        root.verify_delegate(Root.type, metadata.signed_bytes, metadata.signatures)
        if previous:
            if root.version != previous.version + 1:
                return None
            previous.verify_delegate(Root.type, metadata.signed_bytes, metadata.signatures)
    except RepositoryError:
        return None
    return root
