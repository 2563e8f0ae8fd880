"""Reading metadata and configuration files into flat mappings. No code in them is executed."""

import ast
import json
import re
import tomllib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hoplite_core.errors import HopliteError
from hoplite_core.utils.filesystem import is_file

_MAX_FILE_BYTES = 16 * 2**20
_MAX_SECTION_COUNT = 1000  # YAML aliases can be cyclic
_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_PREPROCESSING_STEMS = ("preprocessor_config", "preprocess_config", "preprocessing", "preprocess", "preprocessor")
_GENERAL_STEMS = ("config", "metadata", "inference")
# Other sections, such as metrics, can have an unrelated `mean` and `std`.
_RELEVANT_SECTION = re.compile(
    r"pre_?process|transform|norm|input|image|img|data|cfg|config|args|hyper_?param|^meta$|^model$|^model_info$"
)


class MetadataDocument(NamedTuple):
    """The fields of one configuration file or block of embedded metadata."""

    source: str  # for messages
    fields: Mapping[str, Any]  # by normalized key, such as `image_mean`, from all relevant sections
    is_general: bool = False  # it is not only about preprocessing, so invalid values are ignored

    @classmethod
    def parse(cls, source: str, content: object, *, is_general: bool = False) -> MetadataDocument:
        """Flatten the relevant sections of `content` breadth first, so that outer keys take precedence."""
        fields: dict[str, Any] = {}
        sections = deque([content])
        for _ in range(_MAX_SECTION_COUNT):
            if not sections:
                break
            section = sections.popleft()
            if isinstance(section, list | tuple):
                sections.extend(item for item in section if isinstance(item, Mapping))
            elif isinstance(section, Mapping):
                for raw_key, raw_value in islice(section.items(), _MAX_SECTION_COUNT):
                    key = _normalize_key(str(raw_key))
                    value = _decode_value(raw_value)
                    if value is not None:
                        fields.setdefault(key, value)
                    if _RELEVANT_SECTION.search(key):
                        sections.append(value)
        return cls(source, fields, is_general)


def read_config_files(model_path: Path) -> Iterator[MetadataDocument]:
    """Yield the configuration files in the directory of `model_path`, the most specific first."""
    directories = [model_path.parent]
    if model_path.absolute().parent.name == "onnx":  # the layout of Hugging Face repositories
        directories.append(model_path.absolute().parent.parent)
    model_stems = [f"{model_path.stem}{separator}{stem}" for stem in _PREPROCESSING_STEMS for separator in "._"]
    for directory in directories:
        for stem in dict.fromkeys(
            [*model_stems, model_path.name, model_path.stem, *_PREPROCESSING_STEMS, *_GENERAL_STEMS]
        ):
            is_general = not stem.endswith(_PREPROCESSING_STEMS)
            for path in filter(is_file, (directory / f"{stem}{suffix}" for suffix in _SUFFIXES)):
                try:
                    content = _load_config(path)
                except (OSError, ValueError, RecursionError) as error:
                    if is_general:
                        continue
                    raise HopliteError(
                        f"Cannot read the preprocessing configuration {path} ({error}). Correct or move the file."
                    ) from None
                yield MetadataDocument.parse(str(path), content, is_general=is_general)


def _load_config(path: Path) -> object:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {_MAX_FILE_BYTES >> 20} MiB")
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".json":
        return json.loads(text)
    if path.suffix == ".toml":
        return tomllib.loads(text)
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _normalize_key(key: str) -> str:
    """Return `image_bitmap_pixel_format` for `Image.BitmapPixelFormat`, and `mean` for `preprocessing.mean`."""
    snake_case = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()).strip("_")
    return re.sub(r"^(model_info|preprocess(ing|or)?)_(?!mode$|cfg$|config$)", "", snake_case)


def _decode_value(value: Any) -> Any:
    """Convert `value` to built-in types: ONNX and safetensors store values as strings, and checkpoints as tensors."""
    if isinstance(value, str):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decode(value.strip())
    elif hasattr(value, "numel") and value.numel() <= 4:
        return value.flatten().tolist()
    return value
