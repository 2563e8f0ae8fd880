"""Interpreting the preprocessing keys of ONNX, Hugging Face, timm, Keras, OpenMMLab and OpenVINO.

Each function returns None if the document declares nothing, and raises `ValueError` for an invalid declaration.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hoplite_core.audit.metadata.documents import MetadataDocument
from hoplite_core.audit.preprocessing import (
    CAFFE_MEAN,
    IMAGENET_NORMALIZATION,
    ChannelOrder,
    Normalization,
    ResizeSpec,
    resolve_resize_spec,
)
from hoplite_core.images.types import ImageSize
from hoplite_core.threats import parse_eps

_PREFIXES = ("image_", "img_", "pixel_", "input_", "norm_", "normalize_", "normalization_", "normalisation_", "")
_MEAN_KEYS = (*(f"{prefix}mean" for prefix in _PREFIXES), "means", "mean_values")
_STD_KEYS = (*(f"{prefix}std" for prefix in _PREFIXES), "stds", "std_values", "stddev", "scale_values")
_RANGE_KEYS = ("image_nominal_pixel_range", "image_nominalpixelrange", "input_range", "pixel_range", "value_range")
_FACTOR_KEYS = ("rescale_factor", "rescale", "scale_factor", "scalefactor", "input_scale")
_KERAS_MODE_KEYS = ("preprocess_mode", "preprocessing_mode", "preprocess", "preprocessing", "preprocess_input")
_CHANNEL_ORDER_KEY = re.compile(
    r"((input|image|img)_)?(channels?_?order|colou?r_?(order|format|space|mode)|(bitmap_?)?pixel_?format)"
    r"|(input|image|img)_(format|space|mode|channels)|channels"
)
_TO_BGR_FLAGS = ("do_flip_channel_order", "rgb_to_bgr", "to_bgr", "bgr")
_TO_RGB_FLAGS = ("to_rgb", "bgr_to_rgb")
_DESCRIPTION_KEYS = ("preprocessing", "preprocess", "input_description", "description")
_KERAS_MODES = {
    "caffe": Normalization(CAFFE_MEAN, (1 / 255,)),
    "tf": Normalization((0.5,), (0.5,)),
    "torch": IMAGENET_NORMALIZATION,
}
_ONNX_RANGES = {
    "nominalrange_0_255": (0, 255),
    "nominalrange_16_235": (16, 235),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
}
_MAX_SIDE_PIXELS = 4096
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_NUMBER = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?(?:\.? ?/ ?\d+(?:\.\d+)?)?")


def parse_channel_order(document: MetadataDocument) -> ChannelOrder | None:
    """Return the channel order in `document`, from an explicit key, a conversion flag or a free-text description."""
    fields = document.fields
    for key, value in fields.items():
        if _CHANNEL_ORDER_KEY.fullmatch(key) and isinstance(value, str):
            if re.match(r"yuv|ycbcr|ycrcb|hsv|lab\b", value.lower()):
                raise ValueError(f"{key}={value!r} is not supported, only RGB and BGR")
            if value.lower().startswith(("bgr", "rgb")):
                return "bgr" if value.lower().startswith("bgr") else "rgb"
    if any(fields.get(key) is True for key in _TO_BGR_FLAGS):
        return "bgr"
    # OpenMMLab reads images as BGR, so they stay BGR if its conversion is off.
    for key in _TO_RGB_FLAGS:
        if isinstance(fields.get(key), bool):
            return "rgb" if fields[key] else "bgr"
    if any(fields.get(key) is False for key in _TO_BGR_FLAGS):
        return "rgb"
    description = " ".join(value.lower() for key in _DESCRIPTION_KEYS if isinstance(value := fields.get(key), str))
    if _get_keras_mode(fields) == "caffe" or (re.search(r"bgr(?![a-z])", description) and "rgb" not in description):
        return "bgr"
    return None


def parse_normalization(document: MetadataDocument, channel_count: int | None) -> Normalization | None:
    """Return the mean and std that `document` declares, scaled for pixels in [0, 1]."""
    fields = document.fields
    is_normalized = fields.get("do_normalize", True)
    mean = _get_numbers(fields, _MEAN_KEYS) if is_normalized else None
    std = _get_numbers(fields, _STD_KEYS) if is_normalized else None
    bounds = _get_pixel_range(fields)
    factor = _get_scale_factor(fields)
    if mean is None and std is None and factor is None:
        if bounds is None:
            return _KERAS_MODES.get(_get_keras_mode(fields))
        low, high = bounds
        return Normalization((-low / (high - low) + 0.0,), (1 / (high - low),))

    mean = mean or [0.0]
    std = std or [1.0]
    is_mean_uint8_scale = max(mean) > 1
    if factor is None:
        is_uint8_scale = is_mean_uint8_scale or max(std) > 1.5 or (bounds == (0, 255) and min(std) >= 1)
        factor = 1 if is_uint8_scale else 1 / 255
    elif is_mean_uint8_scale:  # OpenCV and Caffe subtract the mean before they multiply
        std = [value / factor for value in std]
        factor = 1
    if fields.get("rescale_offset") is True:
        mean = [value + 1 for value in mean]
    max_value = round(255 * factor, 6)
    normalization = Normalization(_scale_channels(mean, max_value), _scale_channels(std, max_value))
    if not normalization.supports_channels(channel_count or 3):
        raise ValueError(f"mean={mean} and std={std} do not fit a model with {channel_count or 3} channel(s)")
    return normalization


def parse_resize_spec(document: MetadataDocument, required_size: ImageSize | None) -> ResizeSpec | None:
    """Return the resize and crop that `document` declares, unless their output size differs from `required_size`."""
    fields = document.fields
    resize: int | ImageSize
    crop: ImageSize | None
    if isinstance(config := fields.get("pretrained_cfg"), Mapping) and "input_size" in config:
        crop = _parse_size(_parse_numbers("input_size", config["input_size"])[-2:])
        fraction = _parse_numbers("crop_pct", config.get("crop_pct", 1))[0] or 1
        resize = ImageSize(*(math.floor(side / fraction) for side in crop))
        if config.get("crop_mode", "center") == "center" and crop.height == crop.width:
            resize = resize.height
        elif config.get("crop_mode") != "squash":
            raise ValueError(f"crop_mode={config.get('crop_mode')!r} with input_size={list(crop)} is not supported")
        interpolation = str(config.get("interpolation", "bicubic"))
    elif "size" in fields and fields.get("do_resize", _is_image_size(document)):
        resize, crop = _parse_processor_sizes(fields)
        interpolation = _PILLOW_FILTERS.get(int(_parse_numbers("resample", fields.get("resample", 2))[0]), "")
    else:
        return None
    if interpolation not in _PILLOW_FILTERS.values():
        raise ValueError(f"interpolation={interpolation!r} is not one of {', '.join(_PILLOW_FILTERS.values())}")
    resize_spec = resolve_resize_spec(None, None, resize, crop, interpolation)
    return resize_spec if resize_spec and required_size in (None, resize_spec.size) else None


def parse_class_names(document: MetadataDocument) -> list[str] | None:
    """Return the class name of each output from `document`, ignoring values in an unsupported format."""
    for key in ("id2label", "label_names", "class_names", "classes", "labels", "names"):
        names = document.fields.get(key)
        if isinstance(names, Mapping):
            names = [names.get(index, names.get(str(index))) for index in range(len(names))]
        if isinstance(names, list) and names and all(isinstance(name, str) for name in names):
            return names
    return None


def _is_image_size(document: MetadataDocument) -> bool:
    """Return whether the `size` key of `document` is an image size, rather than a model variant, file size or count."""
    size = document.fields["size"]
    if document.is_general or isinstance(size, float):
        return False
    if isinstance(size, str):
        return bool(re.fullmatch(r"\d+ ?x ?\d+", size))
    return not isinstance(size, int) or 0 < size <= _MAX_SIDE_PIXELS


def _parse_processor_sizes(fields: Mapping[str, Any]) -> tuple[int | ImageSize, ImageSize | None]:
    """Return the resize and crop sizes from the `fields` of a Hugging Face image processor."""
    size = fields["size"]
    crop = _parse_size(fields["crop_size"]) if "crop_size" in fields and fields.get("do_center_crop", True) else None
    if isinstance(size, Mapping) and "shortest_edge" in size:
        side = _parse_size(size["shortest_edge"]).height
    elif isinstance(size, int):
        side = size
    else:
        return _parse_size(size), crop
    if crop is None and fields.get("crop_pct") and side < 384:  # the rule of ConvNextImageProcessor
        return int(side / _parse_numbers("crop_pct", fields["crop_pct"])[0]), ImageSize(side, side)
    return side, crop


def _parse_size(value: Any) -> ImageSize:
    sides = _parse_numbers("size", [value.get("height"), value.get("width")] if isinstance(value, Mapping) else value)
    return ImageSize(int(sides[0]), int(sides[-1]))


def _get_keras_mode(fields: Mapping[str, Any]) -> str:
    values = (str(fields.get(key)).lower() for key in _KERAS_MODE_KEYS if isinstance(fields.get(key), str))
    return next((value for value in values if value in _KERAS_MODES), "")


def _get_pixel_range(fields: Mapping[str, Any]) -> tuple[float, float] | None:
    key = next((key for key in _RANGE_KEYS if key in fields), None)
    if key is None:
        return None
    value = fields[key]
    if isinstance(value, str):
        if value.lower() in _ONNX_RANGES:
            return _ONNX_RANGES[value.lower()]
        value = re.sub(r"(?<=\d)-|\.{2,}", " ", value)  # 0-255 and 0..255
    bounds = _parse_numbers(key, value)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"{key}={fields[key]!r} is not a range such as [0, 255]")
    return bounds[0], bounds[1]


def _get_scale_factor(fields: Mapping[str, Any]) -> float | None:
    """Return the scale factor that `fields` declares for pixels in [0, 255]."""
    if fields.get("do_rescale") is False:
        return 1
    # `scale` alone can also mean an augmentation or a network's width.
    has_scalar_scale = isinstance(fields.get("scale"), float | int | str) and any(key in fields for key in _MEAN_KEYS)
    values = _get_numbers(fields, (*_FACTOR_KEYS, "scale") if has_scalar_scale else _FACTOR_KEYS)
    if values is None:
        return 1 / 255 if fields.get("do_rescale") else None
    if min(values) <= 0 or len(set(values)) > 1:
        raise ValueError(f"the scale factor must be one positive number, got {values}")
    if values[0] == 1 and not any(key in fields for key in _FACTOR_KEYS):
        return None
    return min(values[0], 1 / values[0])  # 255 is a divisor


def _get_numbers(fields: Mapping[str, Any], keys: Sequence[str]) -> list[float] | None:
    present_keys = (key for key in keys if not isinstance(fields.get(key, False), bool))
    return next((_parse_numbers(key, fields[key]) for key in present_keys), None)


def _parse_numbers(key: str, value: Any) -> list[float]:
    items = _NUMBER.findall(value) if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple) else [items]
    if not items or not all(isinstance(item, int | float | str) for item in items):
        raise ValueError(f"{key} must be a number or a list of numbers, got {value!r:.80}")
    return [parse_eps(item) for item in items]


def _scale_channels(values: Sequence[float], max_value: float) -> tuple[float, ...]:
    """Divide `values` by `max_value`, and collapse equal values to a single value, which also fits grayscale images."""
    return tuple(value / max_value for value in (values if len(set(values)) > 1 else values[:1]))
