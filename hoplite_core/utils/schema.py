"""Base classes of the JSON documents that Hoplite stores or sends to consumers.

A field's stored key is its alias, if it has one. Keys never change: give a renamed field its old name as the alias.
"""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from hoplite_core.errors import VerificationError


class FrozenModel(BaseModel):
    """An immutable model. Unknown keys are ignored, so that a later version can add keys that older readers skip."""

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
        serialize_by_alias=True,
        validate_by_name=True,
    )


class VersionedDocument(FrozenModel):
    """A top-level JSON document with a format number. Each subclass is versioned independently."""

    MAX_FORMAT: ClassVar[int] = 1
    """The highest format that this class reads."""

    format: PositiveInt = 1
    """The format of this document. The default is the format that is written."""

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def parse(cls, content: bytes, subject: str, hint: str = "Contact the provider.") -> Self:
        """Parse and validate JSON.

        Args:
            content: The serialized document.
            subject: The document's name at the start of an error message, such as "The licence".
            hint: The sentence that tells the user how to fix a malformed document.

        Raises:
            VerificationError: The document is malformed, or its format is higher than `MAX_FORMAT`.
        """
        try:
            stored_format = VersionedDocument.model_validate_json(content).format
            if stored_format > cls.MAX_FORMAT:
                raise VerificationError(
                    f"{subject} has format {stored_format}, but this version reads up to format {cls.MAX_FORMAT}. "
                    "Upgrade Hoplite."
                )
            # Only constructors accept Python names. In stored JSON, a renamed field's name is an unknown key.
            return cls.model_validate_json(content, by_name=False)
        except ValidationError as error:
            first_error = error.errors()[0]
            key_path = ".".join(map(str, first_error["loc"]))
            location = f" at {key_path!r}" if first_error["loc"] else ""
            raise VerificationError(f"{subject} is malformed{location}: {first_error['msg']}. {hint}") from None
