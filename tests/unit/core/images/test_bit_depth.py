"""Images of more than 8 bits per sample are scaled identically at ingest and at inference."""

import io
import json
import struct
import zipfile
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from hoplite_core.datasets.clean import clean_dataset
from hoplite_core.datasets.dataset import Dataset
from hoplite_core.datasets.ingest import ingest_images
from hoplite_core.datasets.sources import open_sources
from hoplite_core.datasets.splits import SplitTable
from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.model import Model
from hoplite_core.errors import UsageError
from hoplite_core.images.decode import read_and_hash_image, read_image
from hoplite_core.images.types import ImageDecodeError, ImageShape, ImageSize
from hoplite_core.lifecycle.input_format import ingest_for_release
from tests.support.datasets import write_source
from tests.support.delivery import make_package
from tests.support.images import build_png, build_tiff, encode_image, make_grayscale_tiff

SIZE = ImageSize(8, 8)
GRAY = ImageShape(1, *SIZE)
PIXELS = np.random.default_rng(0).integers(0, 256, (24, *SIZE), np.uint8)
RGB_PIXELS = np.random.default_rng(1).integers(0, 256, (24, *SIZE, 3), np.uint8)


def widen_samples(pixels, bit_depth):
    """Return samples whose top 8 of `bit_depth` bits are `pixels`, with noise below."""
    noise = np.random.default_rng(2).integers(0, 2 ** (bit_depth - 8), pixels.shape, np.uint16)
    return pixels.astype(np.uint16) << (bit_depth - 8) | noise


def encode_png(samples, significant_bits=None):
    """Encode HW or HWC `samples` as a 16-bit PNG. Pillow cannot write 16-bit color."""
    height, width, channels = np.atleast_3d(samples).shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [(b"IHDR", struct.pack(">IIBB3x", width, height, 16, color_type))]
    if significant_bits:
        chunks.append((b"sBIT", bytes([significant_bits] * channels)))
    chunks.append((b"IDAT", zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))))
    return build_png(chunks)


def encode_rgb_tiff(samples, compress=False):
    strip = samples.astype("<u2").tobytes()
    tags = {
        TiffImagePlugin.IMAGEWIDTH: SIZE.width,
        TiffImagePlugin.IMAGELENGTH: SIZE.height,
        TiffImagePlugin.BITSPERSAMPLE: 16,
        TiffImagePlugin.COMPRESSION: 8 if compress else 1,  # Deflate or none
        TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 2,  # RGB
        TiffImagePlugin.SAMPLESPERPIXEL: 3,
    }
    return build_tiff(zlib.compress(strip) if compress else strip, tags)


def encode_tiff(samples, **options):
    return encode_image(Image.fromarray(samples), "TIFF", **options)


def encode_pgm(samples):
    return encode_image(Image.fromarray(samples), "PPM")


def ingest_files(directory, files, **options):
    files_by_path = {f"{'ab'[index // 12]}/{index:02}.png": file for index, file in enumerate(files)}
    source = write_source(directory / "source", files_by_path)
    with open_sources([str(source)], directory) as source_index:
        return ingest_images(source_index, SIZE, directory / "ingested", **options)


def read_pixels(ingested):
    shape = ImageShape(ingested.records[0].channels, *SIZE)
    return np.stack(list(ingested.read_images(ingested.records, shape))).transpose(0, 2, 3, 1).squeeze()


def build_package(pixel_ranges):
    package = make_package(shape=GRAY)
    return replace(package, manifest=package.manifest.model_copy(update={"pixel_ranges": pixel_ranges}))


def predict_brightness(model, images):
    return (model.classify(images).logits[:, 0] * 255).tolist()


@pytest.fixture
def eight_bit_model(tmp_path):
    ingested = ingest_files(tmp_path, [encode_image(Image.fromarray(pixels)) for pixels in PIXELS])
    return Model(build_package(ingested.pixel_ranges))


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("encode_file", "expected"),
    [
        pytest.param(encode_png, PIXELS, id="gray-png"),
        pytest.param(encode_tiff, PIXELS, id="gray-tiff"),
        pytest.param(encode_pgm, PIXELS, id="pgm"),
        pytest.param(lambda gray: encode_png(np.dstack([gray, gray | 0xFFFF])), PIXELS, id="gray-alpha-png"),
        pytest.param(encode_png, RGB_PIXELS, id="rgb-png"),
        pytest.param(encode_rgb_tiff, RGB_PIXELS, id="rgb-tiff"),
        pytest.param(lambda samples: encode_rgb_tiff(samples, compress=True), RGB_PIXELS, id="rgb-deflate-tiff"),
    ],
)
def test_ingest_scales_undeclared_bit_depth(tmp_path, encode_file, expected, bit_depth):
    ingested = ingest_files(tmp_path, map(encode_file, widen_samples(expected, bit_depth)))
    np.testing.assert_array_equal(read_pixels(ingested), expected)
    assert len({record.hash for record in ingested.records}) == len(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_ingest_preserves_relative_brightness_of_wide_tiffs(tmp_path, dtype):
    expected = np.concatenate([PIXELS[:12], PIXELS[12:] // 4])
    ingested = ingest_files(tmp_path, map(encode_tiff, expected.astype(dtype) * 10 - 1000))
    np.testing.assert_array_equal(read_pixels(ingested), expected)


def test_ingest_treats_12_bit_alpha_as_opaque(tmp_path):
    files = [encode_png(np.dstack([samples, np.full(SIZE, 4095)])) for samples in widen_samples(RGB_PIXELS, 12)]
    np.testing.assert_array_equal(read_pixels(ingest_files(tmp_path, files)), RGB_PIXELS)


def test_ingest_for_release_applies_manifest_pixel_range(tmp_path):
    manifest = build_package(ingest_files(tmp_path, map(encode_png, widen_samples(PIXELS, 12))).pixel_ranges).manifest
    dark_files = {
        f"{'ab'[index % 2]}/{index}.png": encode_png(widen_samples(pixels, 10)) for index, pixels in enumerate(PIXELS)
    }
    source = write_source(tmp_path / "dark", dark_files)
    with open_sources([str(source)], tmp_path) as source_index:
        assert read_pixels(ingest_for_release(source_index, manifest, tmp_path / "output")).max() == 63


def test_ingest_rejects_single_file_with_mismatched_scale(tmp_path):
    ingested = ingest_files(tmp_path, map(encode_png, [*widen_samples(PIXELS[:-1], 12), widen_samples(PIXELS[-1], 16)]))
    np.testing.assert_array_equal(read_pixels(ingested), PIXELS[:-1])
    (issue,) = ingested.rejected
    assert issue.path == "b/23.png"
    assert "4095" in issue.reason


def test_ingest_preserves_hashes_of_default_scaling(tmp_path):
    samples = widen_samples(PIXELS, 12)
    expected = [read_and_hash_image(Image.fromarray((image >> 8).astype(np.uint8)), SIZE)[1] for image in samples]
    assert [record.hash for record in ingest_files(tmp_path, map(encode_png, samples)).records] == expected


def test_ingest_grayscale_conversion_matches_consumer(tmp_path):
    files = [encode_image(Image.fromarray(pixels).resize((13, 11))) for pixels in RGB_PIXELS]
    rgb = ingest_files(tmp_path, files)
    gray = ingest_files(tmp_path, files, channels=1)
    np.testing.assert_array_equal(read_pixels(gray), [read_image(file, GRAY)[0] for file in files])
    assert [record.hash for record in gray.records] == [record.hash for record in rgb.records]


def test_predict_applies_dataset_pixel_range(tmp_path):
    samples = widen_samples(PIXELS, 12)
    clean_dataset(ingest_files(tmp_path, map(encode_png, samples)), SplitTable()).write(tmp_path / "dataset")
    model = Model(Package.from_zip(build_package(Dataset.open(tmp_path / "dataset").pixel_ranges).to_zip()))
    dark = samples[0] // 8
    opened = Image.open(io.BytesIO(encode_png(dark)))
    inputs = [encode_png(dark), encode_tiff(dark), opened, opened, Image.fromarray(dark), dark]
    assert predict_brightness(model, inputs) == pytest.approx([(dark >> 4).mean()] * len(inputs))
    with pytest.raises(ImageDecodeError, match="0 to 4095"):
        model.predict(encode_png(widen_samples(PIXELS[0], 16)))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_png(widen_samples(PIXELS[0], 12), significant_bits=12), id="sbit-unscaled"),
        pytest.param(encode_png(widen_samples(PIXELS[0], 12) << 4, significant_bits=12), id="sbit-widened"),
        pytest.param(encode_tiff(widen_samples(PIXELS[0], 10), tiffinfo={281: 1023}), id="max-sample-value"),
        pytest.param(b"P5 8 8 1023\n" + widen_samples(PIXELS[0], 10).astype(">u2").tobytes(), id="maxval"),
        pytest.param(encode_png(widen_samples(PIXELS[0], 16)), id="full-range"),
        pytest.param(encode_tiff(np.float32(PIXELS[0] / 255)), id="unit-floats"),
    ],
)
def test_predict_uses_declared_or_unambiguous_range(eight_bit_model, content):
    assert predict_brightness(eight_bit_model, content) == pytest.approx([PIXELS[0].mean()], abs=0.1)


@pytest.mark.parametrize("content", [encode_png(np.uint16([[7, 4000]])), make_grayscale_tiff(np.float32([7, 4000]))])
def test_predict_rejects_ambiguous_range(eight_bit_model, content):
    with pytest.raises(ImageDecodeError, match="7 to 4000"):
        eight_bit_model.predict(content)


def test_predict_rejects_uint16_array_without_range(eight_bit_model):
    with pytest.raises(UsageError, match="uint16"):
        eight_bit_model.predict(widen_samples(PIXELS[0], 12))


def test_predict_preserves_default_scaling_for_manifest_without_ranges():
    samples = widen_samples(PIXELS[0], 12)
    inputs = [
        encode_png(samples),
        encode_png(samples, significant_bits=12),
        make_grayscale_tiff(np.float32([900, 1000])),
    ]
    expected = [(samples >> 8).mean(), (samples >> 8).mean(), 127.5]
    assert predict_brightness(Model(make_package(shape=GRAY)), inputs) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(("bit_depth", "expected_format"), [(12, 2), (16, 1)])
def test_to_zip_increases_format_version_only_if_range_changes_pixels(tmp_path, bit_depth, expected_format):
    package = build_package(ingest_files(tmp_path, map(encode_png, widen_samples(PIXELS, bit_depth))).pixel_ranges)
    manifest = json.loads(zipfile.ZipFile(io.BytesIO(package.to_zip())).read("manifest.json"))
    assert manifest["format"] == expected_format


def test_accuracy_summary_includes_warnings():
    manifest = make_package().manifest.model_copy(update={"warnings": ["The search did not converge."]})
    assert manifest.accuracy_summary.endswith("The search did not converge.")
