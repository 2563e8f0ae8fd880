from typing import Annotated

import pytest
from pydantic import Field

from hoplite_core.errors import VerificationError
from hoplite_core.utils.schema import VersionedDocument


class RevisedDocument(VersionedDocument):
    MAX_FORMAT = 2

    format: int = 2
    row_count: Annotated[int, Field(alias="rows")] = 0


@pytest.mark.parametrize("stored_format", [1, 2])
def test_parse_accepts_format_up_to_max(stored_format):
    assert RevisedDocument.parse(b'{"format": %d}' % stored_format, "The file").format == stored_format


@pytest.mark.parametrize(("document_type", "stored_format"), [(VersionedDocument, 2), (RevisedDocument, 3)])
def test_parse_rejects_higher_format(document_type, stored_format):
    with pytest.raises(VerificationError, match=f"format {stored_format}"):
        document_type.parse(b'{"format": %d}' % stored_format, "The file")


@pytest.mark.parametrize("stored_format", [0, -1])
def test_parse_rejects_format_below_1(stored_format):
    with pytest.raises(VerificationError, match="malformed at 'format'"):
        RevisedDocument.parse(b'{"format": %d}' % stored_format, "The file")


def test_parse_reads_alias_and_ignores_python_name():
    assert RevisedDocument.parse(RevisedDocument(row_count=3).to_bytes(), "The file").row_count == 3
    assert RevisedDocument.parse(b'{"row_count": 3}', "The file").row_count == 0
