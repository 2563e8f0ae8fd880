"""A perceptual hash of images, and a k-d tree search for near duplicates.

The hash is a 12x12 grayscale thumbnail stretched to [0, 255], the thumbnail's two extrema, and a 3x3 chroma thumbnail.
Split tables store it, so its format is frozen. The comparison must distinguish two handwritten 1s, yet match a JPEG of
either with its original.

The search compares each image with a few approximate nearest neighbors, not with all similar images, so its time stays
nearly linear even if thousands of images are copies of one.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dctn
from scipy.ndimage import laplace
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from hoplite_core.datasets.ingest import IngestResult
from hoplite_core.datasets.issues import ImageRecord
from hoplite_core.images.types import ImageShape

_LUMA_SIDE = 12
_CHROMA_SIDE = 3
_LUMA_PIXELS = _LUMA_SIDE**2
PERCEPTUAL_HASH_BYTES = _LUMA_PIXELS + 2 + 2 * _CHROMA_SIDE**2
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)

# Tolerances between an image and a near duplicate. Absolute ones are out of 255. See benchmarks/duplicates.py.
_RESIDUAL_ABSOLUTE_TOLERANCE = 2.0
_RESIDUAL_RELATIVE_TOLERANCE = 0.15  # of the contrast
_MAX_RESIDUAL = 11.0
_CHROMA_ABSOLUTE_TOLERANCE = 5.0
_CHROMA_RELATIVE_TOLERANCE = 0.2  # of the saturation
_MAX_BRIGHTNESS_DIFFERENCE = 40.0
_MAX_CONTRAST_RATIO = 1.35
_MIN_CONTRAST = 1.0  # a thumbnail with less is mostly rounding noise

_SEARCH_RADIUS = 0.15  # between the search points of near duplicates
_DCT_FREQUENCIES = 4  # per axis
_NEIGHBOR_COUNT = 5
# A returned neighbor may be 1 + eps times as far as the true one. An exact search would visit most of a large cluster.
_SEARCH_EPS = 3.0

_PIXEL_VALUES_PER_BATCH = 2**20
_HASHES_PER_BATCH = 512

PerceptualHashes = NDArray[np.uint8]  # (N, PERCEPTUAL_HASH_BYTES)
Indices = NDArray[np.intp]  # (N,)
IndexPairs = NDArray[np.intp]  # (N, 2)
_FloatArray = NDArray[np.float32]


class HashedImages(NamedTuple):
    """The perceptual hash of each image, and its maximum minus minimum value in the channel where that is largest."""

    hashes: PerceptualHashes
    value_spreads: NDArray[np.uint8]


class _Thumbnails(NamedTuple):
    luma: _FloatArray  # standardized to mean 0 and standard deviation 1
    brightness: _FloatArray  # the mean before standardization
    contrast: _FloatArray  # the standard deviation before standardization
    chroma: _FloatArray  # 0 for gray


def hash_ingested_images(ingested: IngestResult, records: Sequence[ImageRecord]) -> HashedImages:
    """Compute the perceptual hashes of `records`, reading each image once and one batch at a time."""
    shape = ImageShape(max((record.channels for record in records), default=1), *ingested.size)
    hashes = np.empty((len(records), PERCEPTUAL_HASH_BYTES), np.uint8)
    value_spreads = np.empty(len(records), np.uint8)
    images = ingested.read_images(records, shape)
    batch_size = max(1, _PIXEL_VALUES_PER_BATCH // math.prod(shape))
    for start in range(0, len(records), batch_size):
        batch = np.array(list(islice(images, batch_size)))
        hashes[start : start + batch_size] = compute_perceptual_hashes(batch)
        value_spreads[start : start + batch_size] = np.ptp(batch, axis=(2, 3)).max(axis=1)
    return HashedImages(hashes, value_spreads)


def compute_perceptual_hashes(images: NDArray[np.uint8]) -> PerceptualHashes:
    """Compute the perceptual hash of each of the NCHW `images`, which have 1 or 3 channels."""
    image_count, channels = images.shape[:2]
    thumbnails = _resize_batch(images.astype(np.float32), _LUMA_SIDE)
    ycbcr = _RGB_TO_YCBCR @ thumbnails.reshape(image_count, -1, _LUMA_PIXELS).repeat(3 // channels, axis=1)
    luma = ycbcr[:, 0].clip(0, 255)
    low = np.floor(luma.min(axis=1, keepdims=True))
    high = np.ceil(luma.max(axis=1, keepdims=True))
    stretched_luma = (luma - low) * 255 / np.maximum(high - low, 1)
    chroma = _resize_batch(ycbcr[:, 1:].reshape(-1, 2, _LUMA_SIDE, _LUMA_SIDE), _CHROMA_SIDE)
    fields = [stretched_luma, low, high, chroma.reshape(image_count, -1) + 128]
    return np.rint(np.hstack(fields)).clip(0, 255).astype(np.uint8)


def are_near_duplicates(hashes: PerceptualHashes, pairs: IndexPairs) -> NDArray[np.bool_]:
    """Return, for each of `pairs`, whether one image could be the other re-encoded, resized or brightened.

    Each row of `pairs` is two indices into `hashes`.
    """
    is_duplicate = np.empty(len(pairs), bool)
    for start in range(0, len(pairs), _HASHES_PER_BATCH):
        batch = slice(start, start + _HASHES_PER_BATCH)
        is_duplicate[batch] = _compare_thumbnails(
            _unpack_hashes(hashes[pairs[batch, 0]]), _unpack_hashes(hashes[pairs[batch, 1]])
        )
    return is_duplicate


def compute_cluster_ids(count: int, pairs: IndexPairs) -> Indices:
    """Return the connected component of each of `count` images in the graph whose edges are `pairs`."""
    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    cluster_ids: Indices = connected_components(graph, directed=False)[1]
    return cluster_ids


class NearDuplicateIndex:
    """An approximate nearest-neighbor index over perceptual hashes. Results do not depend on the input order."""

    def __init__(self, hashes: PerceptualHashes) -> None:
        self._hashes = hashes
        # A k-d tree cannot partition equal points, so equal hashes are represented by their first occurrence.
        hash_values = hashes.view(f"V{PERCEPTUAL_HASH_BYTES}").ravel()
        _, unique_indices, inverse = np.unique(hash_values, return_index=True, return_inverse=True)
        self._representatives = unique_indices[inverse]
        searchable, self._points = _compute_search_points(hashes[unique_indices])
        self._searchable_representatives = unique_indices[searchable]
        unique_point_indices = np.full(len(unique_indices), -1)
        unique_point_indices[searchable] = np.arange(len(searchable))
        self._point_indices = unique_point_indices[inverse]  # -1 for an image with too little contrast

    def find_pairs(self) -> IndexPairs:
        """Return enough pairs of near duplicates to connect each cluster."""
        searchable = np.flatnonzero(self._point_indices >= 0)
        equal_pairs = np.column_stack([searchable, self._representatives[searchable]])
        pairs = [equal_pairs[equal_pairs[:, 0] != equal_pairs[:, 1]]]
        representatives = self._searchable_representatives
        references = representatives
        queries = references
        while len(new_pairs := self._query_neighbors(queries, references)):
            pairs.append(new_pairs)
            # Members of a cluster can fill each other's neighbor lists, so search again with one image per cluster.
            cluster_ids = compute_cluster_ids(len(self._hashes), np.concatenate(pairs))
            references = representatives[np.sort(find_first_occurrences(cluster_ids[representatives]))]
            queries = references[np.isin(cluster_ids[references], cluster_ids[new_pairs[:, 0]])]
        return np.concatenate(pairs)

    def find_pairs_between(self, queries: Indices, references: Indices) -> IndexPairs:
        """Return at least one (query, reference) pair for each query that has a near duplicate in `references`."""
        queries = queries[self._point_indices[queries] >= 0]
        references = references[self._point_indices[references] >= 0]
        return self._query_neighbors(queries, references[find_first_occurrences(self._point_indices[references])])

    def _query_neighbors(self, queries: Indices, references: Indices) -> IndexPairs:
        """Return (query, reference) pairs of near duplicates, with each unordered pair at most once."""
        if not len(references):
            return np.empty((0, 2), np.intp)
        tree = KDTree(self._points[self._point_indices[references]], balanced_tree=False)
        if queries is references:  # querying in the tree's order keeps its leaves in the CPU cache
            queries = references[tree.indices]
        _, neighbors = tree.query(
            self._points[self._point_indices[queries]],
            k=_NEIGHBOR_COUNT,
            eps=_SEARCH_EPS,
            distance_upper_bound=_SEARCH_RADIUS,
        )
        query_indices, ranks = np.nonzero(neighbors < len(references))
        pairs = np.column_stack([queries[query_indices], references[neighbors[query_indices, ranks]]])
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        unordered_pair_ids = pairs.min(axis=1) * len(self._hashes) + pairs.max(axis=1)
        pairs = pairs[np.sort(find_first_occurrences(unordered_pair_ids))]
        duplicate_pairs: IndexPairs = pairs[are_near_duplicates(self._hashes, pairs)]
        return duplicate_pairs


def find_first_occurrences(values: Indices) -> Indices:
    """Return the index of the first occurrence of each distinct element of `values`, in order of value."""
    return np.unique(values, return_index=True)[1]


def _compute_search_points(hashes: PerceptualHashes) -> tuple[Indices, _FloatArray]:
    """Return the indices of the `hashes` whose contrast is at least `_MIN_CONTRAST`, and a k-d tree point for each."""
    indices = []
    points = []
    for start in range(0, max(len(hashes), 1), _HASHES_PER_BATCH):
        luma, brightness, contrast, chroma = _unpack_hashes(hashes[start : start + _HASHES_PER_BATCH])
        coefficients = dctn(luma, axes=(1, 2), norm="ortho")[:, :_DCT_FREQUENCIES, :_DCT_FREQUENCIES]
        low_frequencies = coefficients.reshape(-1, _DCT_FREQUENCIES**2)[:, 1:] * contrast[:, None] / _LUMA_SIDE
        # Blur mostly attenuates high frequencies, so these are normalized by their own norm. The offset damps noise.
        low_frequencies /= np.linalg.norm(low_frequencies, axis=1, keepdims=True) + _RESIDUAL_ABSOLUTE_TOLERANCE
        # These coordinates only keep recolored variants of an image from displacing its duplicates as neighbors.
        mean_chroma = chroma.reshape(-1, 2, _CHROMA_SIDE**2).mean(axis=2)
        color_statistics = np.column_stack([brightness, contrast, mean_chroma]) / 512
        searchable = np.flatnonzero(contrast >= _MIN_CONTRAST)
        indices.append(start + searchable)
        points.append(np.hstack([low_frequencies, color_statistics])[searchable])
    return np.concatenate(indices), np.concatenate(points)


def _compare_thumbnails(first: _Thumbnails, second: _Thumbnails) -> NDArray[np.bool_]:
    min_contrast = np.minimum(first.contrast, second.contrast)
    max_contrast = np.maximum(first.contrast, second.contrast)
    # The maximum residual, not the mean: two traffic signs may differ in only one digit.
    residual = abs(_compute_residuals(first.luma, second.luma)).max(axis=1) * (min_contrast + max_contrast) / 2
    residual_tolerance = np.minimum(
        _RESIDUAL_ABSOLUTE_TOLERANCE + _RESIDUAL_RELATIVE_TOLERANCE * min_contrast,
        np.minimum(_MAX_RESIDUAL, min_contrast / 2),
    )
    saturation = np.maximum(abs(first.chroma), abs(second.chroma)).max(axis=1)
    chroma_tolerance = _CHROMA_ABSOLUTE_TOLERANCE + _CHROMA_RELATIVE_TOLERANCE * saturation
    is_duplicate: NDArray[np.bool_] = (
        (residual <= residual_tolerance)
        & (abs(first.chroma - second.chroma).max(axis=1) <= chroma_tolerance)
        & (abs(first.brightness - second.brightness) <= _MAX_BRIGHTNESS_DIFFERENCE)
        & (max_contrast <= _MAX_CONTRAST_RATIO * min_contrast)
    )
    return is_duplicate


def _compute_residuals(first: _FloatArray, second: _FloatArray) -> _FloatArray:
    """Return the residuals of a ridge regression of `first - second` on a blur term and a cubic tone curve."""
    mean = (first + second) / 2
    mean_squared = mean * mean
    terms = [laplace(mean, axes=(1, 2), mode="nearest"), np.ones_like(mean), mean, mean_squared, mean_squared * mean]
    regressors = np.stack(terms, axis=1).reshape(len(mean), len(terms), _LUMA_PIXELS)
    difference = (first - second).reshape(len(mean), _LUMA_PIXELS, 1)
    gram = (regressors @ regressors.mT).astype(np.float64)
    gram += np.eye(len(terms)) * (1e-3 + 1e-4 * gram)  # the powers of a two-valued image are linearly dependent
    weights = np.linalg.solve(gram, regressors @ difference).astype(np.float32)
    residuals: _FloatArray = (difference - regressors.mT @ weights)[..., 0]
    return residuals


def _unpack_hashes(hashes: PerceptualHashes) -> _Thumbnails:
    values = hashes.astype(np.float32)
    stretched_luma = values[:, :_LUMA_PIXELS]
    low = values[:, _LUMA_PIXELS]
    high = values[:, _LUMA_PIXELS + 1]
    mean = stretched_luma.mean(axis=1)
    std = stretched_luma.std(axis=1)
    scale = (high - low) / 255
    luma = (stretched_luma - mean[:, None]) / np.maximum(std, 1)[:, None]
    return _Thumbnails(
        luma=luma.reshape(-1, _LUMA_SIDE, _LUMA_SIDE),
        brightness=low + mean * scale,
        contrast=std * scale,
        chroma=values[:, _LUMA_PIXELS + 2 :] - 128,
    )


def _resize_batch(images: _FloatArray, side: int) -> _FloatArray:
    """Resize `images` to `side` x `side` with Pillow's bilinear filter, as two matrix products."""
    height, width = images.shape[-2:]
    resized: _FloatArray = _build_resize_matrix(height, side) @ images @ _build_resize_matrix(width, side).T
    return resized


def _build_resize_matrix(input_length: int, output_length: int) -> _FloatArray:
    identity = Image.fromarray(np.eye(input_length, dtype=np.float32))
    return np.asarray(identity.resize((input_length, output_length), Image.Resampling.BILINEAR))
