"""Parsing of requests and serialization of responses in the Open Inference Protocol, version 2.

A request body is JSON, JSON followed by a binary tensor (the binary tensor data extension), or a single image file.
"""

import base64
import codecs
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from hoplite_core.delivery.inference.model import BatchPrediction, Model
from hoplite_core.errors import HopliteError
from hoplite_core.images.decode import MAX_PIXELS, count_pixels
from hoplite_core.images.formats import SIGNATURE_BYTES, has_image_signature
from hoplite_core.images.types import ImageDecodeError, try_decode_image

JSON_LENGTH_HEADER = "inference-header-content-length"
MAX_IMAGES = 4096
MAX_REQUEST_PIXELS = 4_000_000_000
MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 4_000_000

_LENGTH_PATTERN = re.compile("[0-9]{1,12}")
_LENGTH_PREFIX_BYTES = 4  # before each element of a binary BYTES tensor, little-endian
_NUMPY_DTYPES = {"UINT8": "u1", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_OUTPUT_DATATYPES = {
    "label": "BYTES",
    "suspicious": "BOOL",
    "confidence": "FP32",
    "suspicion": "FP32",
    "logits": "FP32",
}
_SCORE_OUTPUTS = {"confidence", "suspicion", "logits"}
_DETECTOR_OUTPUTS = {"suspicious", "suspicion"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class RequestError(HopliteError):
    """An error that is returned to the client with the HTTP status `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    def to_response(self) -> JSONResponse:
        """Return the protocol's error response."""
        return JSONResponse({"error": str(self)}, self.status, _ERROR_HEADERS.get(self.status))


@dataclass(frozen=True)
class InferenceRequest:
    """A parsed and validated inference request.

    Attributes:
        images: A batch of pixels, or the content of image files.
        pixel_count: The total over all images, once they are decoded.
        id: The client's identifier, which the response repeats.
        outputs: For each requested output, whether to encode it as binary data. Empty requests all outputs.
        binary_by_default: The encoding of the outputs if `outputs` is empty.
    """

    images: NDArray[Any] | list[bytes]
    pixel_count: int
    id: str | None = None
    outputs: Mapping[str, bool] = field(default_factory=dict)
    binary_by_default: bool = False


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, hide_input_in_errors=True)


class _Parameters(_StrictModel):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: Literal[0] = 0  # Triton's classification extension is not supported


class _RequestInput(_StrictModel):
    name: str
    shape: list[Annotated[int, Field(ge=1, lt=2**31)]] = Field(min_length=1, max_length=4)
    datatype: Literal["UINT8", "FP16", "FP32", "FP64", "BYTES"]
    parameters: _Parameters | None = None
    data: list[Any] | None = None


class _RequestOutput(_StrictModel):
    name: str = Field(max_length=64)
    parameters: _Parameters | None = None


class _RequestJson(_StrictModel):
    id: str | None = Field(default=None, max_length=1024)
    parameters: _Parameters | None = None
    inputs: list[_RequestInput] = Field(min_length=1, max_length=1)
    outputs: list[_RequestOutput] | None = Field(default=None, max_length=16)


def parse_request(body: bytes, json_length: str | None) -> InferenceRequest:
    """Parse `body`. `json_length` is the value of the Inference-Header-Content-Length header, if there is one.

    Raises:
        RequestError: The request is malformed or exceeds a limit.
    """
    json_bytes = count_json_bytes(body, json_length)
    if json_bytes == 0 and (body or json_length):
        return InferenceRequest([body], _count_file_pixels([body]))

    request = _parse_json(body[:json_bytes])
    tensor = request.inputs[0]
    images = _parse_images(tensor, memoryview(body)[json_bytes:])
    pixel_count = _count_file_pixels(images) if isinstance(images, list) else len(images) * _count_image_pixels(tensor)
    if pixel_count > MAX_REQUEST_PIXELS:
        raise RequestError(
            f"The request has {pixel_count:,} pixels, and the limit is {MAX_REQUEST_PIXELS:,}. Split the request.", 413
        )

    binary_by_default = bool(request.parameters and request.parameters.binary_data_output)
    outputs = {}
    for output in request.outputs or ():
        is_binary = output.parameters.binary_data if output.parameters else None
        outputs[output.name] = binary_by_default if is_binary is None else is_binary
    return InferenceRequest(images, pixel_count, request.id, outputs, binary_by_default)


def count_json_bytes(body: bytes, json_length: str | None) -> int:
    """Return the length of the JSON that `body` starts with, which is 0 for an image file."""
    if json_length is None:
        return 0 if has_image_signature(body[:SIGNATURE_BYTES]) else len(body)
    if not (_LENGTH_PATTERN.fullmatch(json_length) and int(json_length) <= len(body)):
        raise RequestError(
            f"Inference-Header-Content-Length must be the length of the JSON, from 0 to {len(body):,} bytes, "
            f"got {json_length[:64]!r}."
        )
    return int(json_length)


def check_body_prefix(prefix: bytes, json_length: str | None) -> None:
    """Reject an oversized binary tensor by the shape declared in `prefix`, before the whole body is buffered."""
    if json_length and _LENGTH_PATTERN.fullmatch(json_length) and 0 < int(json_length) <= len(prefix):
        _check_declared_shape(_parse_json(prefix[: int(json_length)]).inputs[0])


def list_output_names(model: Model, include_scores: bool) -> list[str]:
    """Return the outputs that clients may request from `model`."""
    excluded = set()
    if not include_scores:
        excluded |= _SCORE_OUTPUTS
    if not model.has_detector:
        excluded |= _DETECTOR_OUTPUTS
    return [name for name in _OUTPUT_DATATYPES if name not in excluded]


def resolve_requested_outputs(model: Model, request: InferenceRequest, include_scores: bool) -> Mapping[str, bool]:
    """Return the output names for `request`, each with a flag that selects binary encoding.

    Raises:
        RequestError: A requested output does not exist or is withheld.
    """
    available = list_output_names(model, include_scores)
    for name in request.outputs:
        if name not in available:
            is_withheld = name in _SCORE_OUTPUTS and not include_scores
            reason = "This server withholds scores" if is_withheld else "There is no such output"
            raise RequestError(f"{reason}: {name!r}. The available outputs are {', '.join(available)}.")
    return request.outputs or dict.fromkeys(available, request.binary_by_default)


def build_model_metadata(model: Model, include_scores: bool) -> dict[str, Any]:
    """Return the protocol's metadata response for `model`, with the class names added."""
    manifest = model.manifest
    outputs = [
        {
            "name": name,
            "datatype": _OUTPUT_DATATYPES[name],
            "shape": [-1, len(manifest.classes)] if name == "logits" else [-1],
        }
        for name in list_output_names(model, include_scores)
    ]
    return {
        "name": manifest.name,
        "versions": [str(manifest.release)],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *manifest.shape]}],
        "outputs": outputs,
        "classes": manifest.classes,
    }


def build_response(
    request: InferenceRequest, requested_outputs: Mapping[str, bool], model: Model, prediction: BatchPrediction
) -> Response:
    """Serialize the `requested_outputs` of `prediction` as JSON, followed by the binary outputs."""
    values_by_output: dict[str, Any] = {
        "label": [model.manifest.classes[index] for index in prediction.indices.tolist()],
        "suspicious": prediction.suspicious,
        "confidence": prediction.confidence,
        "suspicion": prediction.suspicion,
        "logits": prediction.logits,
    }
    outputs = []
    binary_tensors = []
    for name, is_binary in requested_outputs.items():
        values = values_by_output[name]
        shape = [len(values)] if isinstance(values, list) else values.shape
        output = {"name": name, "datatype": _OUTPUT_DATATYPES[name], "shape": shape}
        if is_binary:
            binary_tensors.append(_encode_binary_tensor(values))
            output["parameters"] = {"binary_data_size": len(binary_tensors[-1])}
        else:
            output["data"] = values if isinstance(values, list) else values.ravel().tolist()
        outputs.append(output)

    response = {"model_name": model.manifest.name, "model_version": str(model.manifest.release), "outputs": outputs}
    if request.id is not None:
        response["id"] = request.id
    response_json = to_json(response, inf_nan_mode="null")
    if not binary_tensors:
        return Response(response_json, media_type="application/json")
    return Response(
        b"".join([response_json, *binary_tensors]),
        headers={JSON_LENGTH_HEADER: str(len(response_json))},
        media_type="application/octet-stream",
    )


def _parse_json(text: bytes) -> _RequestJson:
    # Values are counted before parsing, because a parsed value takes many times more memory than its text.
    has_too_many_values = len(text) > MAX_JSON_VALUES and sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES
    if has_too_many_values or len(text) > MAX_JSON_BYTES:
        raise RequestError(
            f"JSON is limited to {MAX_JSON_BYTES >> 20} MiB and {MAX_JSON_VALUES:,} values. Use a binary tensor.", 413
        )
    try:
        return _RequestJson.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        if first_error["type"] == "json_invalid":
            raise RequestError(f"The body is neither an image file nor JSON ({first_error['msg']}).") from None
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        raise RequestError(f"The request is malformed at {location}: {first_error['msg']}.") from None


def _check_declared_shape(tensor: _RequestInput) -> None:
    is_pixel_tensor = tensor.datatype != "BYTES"
    if is_pixel_tensor and len(tensor.shape) != 4:
        raise RequestError(f"`shape` must be [images, channels, height, width], got {tensor.shape}.")
    image_count = _count_images(tensor)
    if image_count > MAX_IMAGES:
        raise RequestError(f"The request has {image_count:,} images, and the limit is {MAX_IMAGES:,}. Split it.", 413)
    if is_pixel_tensor and _count_image_pixels(tensor) > MAX_PIXELS:
        raise RequestError(
            f"`shape` {tensor.shape} exceeds the limit of {MAX_PIXELS:,} pixels per image. Downscale the images.", 413
        )


def _count_images(tensor: _RequestInput) -> int:
    return math.prod(tensor.shape) if tensor.datatype == "BYTES" else tensor.shape[0]


def _count_image_pixels(tensor: _RequestInput) -> int:
    """Return height * width of `tensor`. For both NCHW and NHWC, the shortest axis is assumed to be the channels."""
    return math.prod(tensor.shape[1:]) // min(tensor.shape[1:])


def _count_file_pixels(files: list[bytes]) -> int:
    """Count pixels from the image headers of `files`, because a small file can take seconds to decode.

    Unreadable files count as 0, and are reported when they are decoded.
    """
    counts = (try_decode_image(count_pixels, file) for file in files)
    return sum(count for count in counts if not isinstance(count, ImageDecodeError))


def _parse_images(tensor: _RequestInput, binary_data: memoryview) -> NDArray[Any] | list[bytes]:
    _check_declared_shape(tensor)
    declared_bytes = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared_bytes is None) == (tensor.data is None):
        raise RequestError("The input must have either `data` or the parameter `binary_data_size`.")
    if len(binary_data) != (declared_bytes or 0):
        raise RequestError(
            f"{len(binary_data):,} bytes follow the JSON, but `binary_data_size` is {declared_bytes or 0:,}."
        )
    if tensor.datatype == "BYTES":
        if tensor.data is None:
            return _split_binary_files(binary_data, _count_images(tensor))
        return _decode_base64_files(tensor.data, _count_images(tensor))

    dtype = np.dtype(_NUMPY_DTYPES[tensor.datatype])
    if tensor.data is not None:
        return _parse_json_pixels(tensor.data, tensor.shape, dtype)
    expected_bytes = math.prod(tensor.shape) * dtype.itemsize
    if len(binary_data) != expected_bytes:
        raise RequestError(
            f"{tensor.datatype} of shape {tensor.shape} requires {expected_bytes:,} bytes, got {len(binary_data):,}."
        )
    return np.frombuffer(binary_data, dtype).reshape(tensor.shape)


def _parse_json_pixels(data: list[Any], shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        values = np.array(data, np.float64)
    except ValueError, TypeError, OverflowError:
        raise RequestError("`data` must contain numbers, as a flat list or nested according to `shape`.") from None
    if values.shape not in ((math.prod(shape),), tuple(shape)):
        raise RequestError(f"`data` has shape {list(values.shape)}, which does not match `shape` {shape}.")
    if dtype != np.uint8:
        return values.reshape(shape)
    if not np.array_equal(values, values.clip(0, 255).round()):
        raise RequestError("UINT8 `data` must contain integers from 0 to 255.")
    return values.astype(dtype).reshape(shape)


def _split_binary_files(binary_data: memoryview, file_count: int) -> list[bytes]:
    files = []
    offset = 0
    for _ in range(file_count):
        start = offset + _LENGTH_PREFIX_BYTES
        offset = start + int.from_bytes(binary_data[offset:start], "little")
        files.append(bytes(binary_data[start:offset]))
    if offset != len(binary_data):
        raise RequestError(
            f"The binary data must be {file_count:,} files, each prefixed with its length as 4 little-endian bytes."
        )
    return files


def _decode_base64_files(data: list[Any], file_count: int) -> list[bytes]:
    values = [value[0] if isinstance(value, list) and len(value) == 1 else value for value in data]  # for shape [N, 1]
    if len(values) != file_count:
        raise RequestError(f"`data` has {len(values):,} files, but `shape` declares {file_count:,}.")
    try:
        return [base64.b64decode(value) for value in values]
    except ValueError, TypeError:
        raise RequestError("Each BYTES value in `data` must be a base64-encoded image file.") from None


def _encode_binary_tensor(values: list[str] | NDArray[Any]) -> bytes:
    if isinstance(values, list):
        return b"".join(len(text).to_bytes(_LENGTH_PREFIX_BYTES, "little") + text for text in map(str.encode, values))
    return values.astype("?" if values.dtype == np.bool_ else "<f4", copy=False).tobytes()
