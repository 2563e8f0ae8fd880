"""The package of a release: a zip of an ONNX graph, its manifest, a canary and a report. It contains no code.

The canary is a few synthetic images with their expected outputs. A consumer installs a package only if it reproduces
them.
"""

import io
import zipfile
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, JsonValue, field_serializer

from hoplite_core.errors import VerificationError
from hoplite_core.images.pixel_ranges import PixelRanges, differs_from_default_scaling
from hoplite_core.images.transforms import ResizeAndCrop
from hoplite_core.images.types import ImageShape
from hoplite_core.utils.schema import FrozenModel, VersionedDocument

MAX_PACKAGE_BYTES = 512 * 2**20

_MANIFEST_MEMBER = "manifest.json"
_MODEL_MEMBER = "model.onnx"
_CANARY_IMAGES_MEMBER = "canary.u8"
_CANARY_LOGITS_MEMBER = "canary-logits.f32"
_CANARY_SUSPICION_MEMBER = "canary-suspicion.f32"
_REPORT_HTML_MEMBER = "report.html"
_REPORT_JSON_MEMBER = "report.json"
_FLOAT32_LITTLE_ENDIAN = np.dtype("<f4")
# Older consumers would ignore `pixel_ranges`, so a manifest that depends on them has a format that they refuse.
_PIXEL_RANGES_FORMAT = 2


def _validate_shape(shape: ImageShape) -> ImageShape:
    if shape.channels not in (1, 3) or min(shape) < 1:
        raise ValueError(f"shape must have 1 or 3 channels and a positive height and width, got {tuple(shape)}")
    return shape


class RejectionMetrics(FrozenModel):
    """The metrics of a model with detectors, where a flagged image counts as rejected."""

    stated_false_positive_rate: float = Field(ge=0, le=1, description="The rate that the thresholds were set for.")
    false_positive_rate: float = Field(ge=0, le=1, description="The rate measured on clean test images.")
    robust_accuracy: float = Field(
        ge=0, le=1, description="The fraction that is correct and unflagged, with no unflagged adversarial example."
    )


class Manifest(VersionedDocument):
    """The description of a release: its classes, its input and its measured accuracies, as fractions from 0 to 1."""

    MAX_FORMAT = _PIXEL_RANGES_FORMAT

    name: str = Field(description="The hoplite's name.")
    release: int = Field(ge=1, description="The release number.")
    classes: list[str] = Field(min_length=2, description="The class names, in the order of the logits.")
    shape: Annotated[ImageShape, AfterValidator(_validate_shape)] = Field(description="Channels, height and width.")
    framing: ResizeAndCrop | None = Field(
        default=None, description="The resize and crop of input images. With None, they are resized bilinearly."
    )
    pixel_ranges: PixelRanges | None = Field(default=None, description="The scaling of images with more than 8 bits.")
    threats: list[str] = Field(description="The threats that `robust_accuracy` covers, such as 'Linf 8/255'.")
    defences: list[str] = Field(description="The names of the defences.")
    defence_settings: dict[str, dict[str, JsonValue]] = Field(default={}, description="The settings of each defence.")
    clean_accuracy: float = Field(ge=0, le=1, description="The accuracy on unperturbed test images.")
    robust_accuracy: float = Field(ge=0, le=1, description="The accuracy under the worst case of all threats.")
    certified_accuracy: dict[str, float] = Field(default={}, description="By threat, where a defence certifies it.")
    with_rejection: RejectionMetrics | None = Field(default=None, description="None if the model has no detector.")
    images: int = Field(ge=0, description="The number of test images that the accuracies were measured on.")
    notes: str = Field(default="", description="The release notes.")
    warnings: list[str] = Field(default=[], description="Reasons why the accuracies may be too high.")

    @field_serializer("format")
    def _serialize_format(self, value: int) -> int:
        return _PIXEL_RANGES_FORMAT if differs_from_default_scaling(self.pixel_ranges) else value

    @property
    def title(self) -> str:
        """The release's name in messages, such as "release 2 of 'signs'"."""
        return f"release {self.release} of {self.name!r}"

    @property
    def accuracy_summary(self) -> str:
        """The accuracies in one sentence, followed by the warnings about them."""
        accuracies = (
            f"On {self.images:,} test images, clean accuracy is {self.clean_accuracy:.1%} "
            f"and robust accuracy is {self.robust_accuracy:.1%} under {' and '.join(self.threats)}."
        )
        return " ".join([accuracies, *(f"Warning: {warning}" for warning in self.warnings)])


class ReportFiles(NamedTuple):
    """The consumer's copy of the release report: the contents of report.html and report.json."""

    html: bytes = b""
    json: bytes = b""


@dataclass(frozen=True, eq=False)
class Package:
    """A decrypted package.

    Attributes:
        manifest: The description of the release.
        model: The serialized ONNX graph.
        canary_images: uint8 images of shape (N, C, H, W).
        canary_logits: Their expected logits, of shape (N, classes).
        canary_suspicion: Their expected detector scores, of shape (N,), or None without a detector.
        report: The release report.
    """

    manifest: Manifest
    model: bytes = field(repr=False)
    canary_images: NDArray[np.uint8] = field(repr=False)
    canary_logits: NDArray[np.float32] = field(repr=False)
    canary_suspicion: NDArray[np.float32] | None = field(repr=False)
    report: ReportFiles = field(default=ReportFiles(), repr=False)

    def __post_init__(self) -> None:
        images = self.canary_images
        if len(images) == 0 or images.dtype != np.uint8 or images.shape[1:] != self.manifest.shape:
            raise ValueError(
                f"canary_images must be one or more uint8 images of shape {tuple(self.manifest.shape)}, "
                f"got {images.dtype} of shape {images.shape}"
            )
        logits_shape = (len(images), len(self.manifest.classes))
        if self.canary_logits.shape != logits_shape:
            raise ValueError(f"canary_logits must have shape {logits_shape}, got {self.canary_logits.shape}")
        if self.canary_suspicion is not None and self.canary_suspicion.shape != (len(images),):
            raise ValueError(f"canary_suspicion must have shape {(len(images),)}, got {self.canary_suspicion.shape}")

    def to_zip(self) -> bytes:
        """Serialize to an uncompressed zip. Weights compress poorly, and decompression would slow every load."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(_MANIFEST_MEMBER, self.manifest.to_bytes())
            archive.writestr(_MODEL_MEMBER, self.model)
            archive.writestr(_CANARY_IMAGES_MEMBER, self.canary_images.tobytes())
            archive.writestr(_CANARY_LOGITS_MEMBER, _encode_floats(self.canary_logits))
            archive.writestr(_CANARY_SUSPICION_MEMBER, _encode_floats(self.canary_suspicion))
            archive.writestr(_REPORT_HTML_MEMBER, self.report.html)
            archive.writestr(_REPORT_JSON_MEMBER, self.report.json)
        return buffer.getvalue()

    @classmethod
    def from_zip(cls, content: bytes) -> Package:
        """Parse the output of `to_zip`. Raise `VerificationError` if it is malformed or of a newer format."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                manifest = Manifest.parse(_read_member(archive, _MANIFEST_MEMBER), "The package")
                images = np.frombuffer(_read_member(archive, _CANARY_IMAGES_MEMBER), np.uint8)
                logits = np.frombuffer(_read_member(archive, _CANARY_LOGITS_MEMBER), _FLOAT32_LITTLE_ENDIAN)
                suspicion = np.frombuffer(_read_member(archive, _CANARY_SUSPICION_MEMBER), _FLOAT32_LITTLE_ENDIAN)
                return cls(
                    manifest=manifest,
                    model=_read_member(archive, _MODEL_MEMBER),
                    canary_images=images.reshape(-1, *manifest.shape),
                    canary_logits=logits.reshape(-1, len(manifest.classes)),
                    canary_suspicion=suspicion if len(suspicion) else None,
                    report=ReportFiles(
                        html=_read_member(archive, _REPORT_HTML_MEMBER), json=_read_member(archive, _REPORT_JSON_MEMBER)
                    ),
                )
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            raise VerificationError(f"The package is malformed: {error}. Contact the provider.") from None


def _encode_floats(values: NDArray[np.float32] | None) -> bytes:
    return b"" if values is None else values.astype(_FLOAT32_LITTLE_ENDIAN).tobytes()


def _read_member(archive: zipfile.ZipFile, member: str) -> bytes:
    # Rejecting compression rules out zip bombs: no member can be larger than the package.
    if archive.getinfo(member).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{member} is compressed")
    return archive.read(member)
