"""`Model`, which classifies images with one release, and the results that it returns."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplite_core.delivery.formats.package import Package
from hoplite_core.delivery.inference.inputs import ImageInput, check_unit_range, iter_batches, to_unit_range
from hoplite_core.delivery.inference.mmd import compute_mmd_p_value
from hoplite_core.delivery.inference.session import (
    DEFAULT_SESSION_CONFIG,
    SessionConfig,
    ShardedSession,
    create_session,
    get_device,
)
from hoplite_core.errors import UsageError, VerificationError

MAX_BATCH_IMAGES = 256
MAX_BATCH_VALUES = 2**22
_LOGIT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Prediction:
    """The classification of one image.

    Attributes:
        label: The name of the predicted class.
        confidence: The softmax probability of that class, from 0 to 1.
        suspicious: Whether a detector flags the image as adversarial. None if the model has no detector.
        suspicion: The detector score. An image is flagged above 0, and a typical clean image scores about -1.
            None if the model has no detector.
    """

    label: str
    confidence: float
    suspicious: bool | None
    suspicion: float | None


class BatchPrediction(NamedTuple):
    """The classification of N images, as arrays.

    Attributes:
        indices: Shape (N,). The predicted classes, as indices into `Model.manifest.classes`.
        confidence: Shape (N,). The softmax probability of each predicted class.
        logits: Shape (N, classes).
        suspicious: Shape (N,), or None without a detector. See `Prediction`.
        suspicion: Shape (N,), or None without a detector. See `Prediction`.
    """

    indices: NDArray[np.intp]
    confidence: NDArray[np.float32]
    logits: NDArray[np.float32]
    suspicious: NDArray[np.bool_] | None
    suspicion: NDArray[np.float32] | None


class Model:
    """One release of a hoplite, running on ONNX Runtime. Get one from `hoplite.load`. It is thread-safe.

    Attributes:
        manifest: The release's number, classes, input shape, threats and accuracies.
        device: Where the model runs: "cpu" or "gpu".
        has_detector: Whether predictions include `suspicious` and `suspicion`.
    """

    def __init__(self, package: Package, config: SessionConfig = DEFAULT_SESSION_CONFIG) -> None:
        """Load the graph of `package`. Raise `VerificationError` if it is not a valid classifier."""
        self.manifest = package.manifest
        self._package = package
        self._session = create_session(package, config)
        self._sharded_session = ShardedSession(package, config)
        self.device = get_device(self._session)

        input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        self._output_names = [output.name for output in self._session.get_outputs()]
        if input_names != ["images"] or "logits" not in self._output_names:
            raise self._make_graph_error("does not map images to logits")
        self.has_detector = {"suspicious", "suspicion"} <= set(self._output_names)

        self._noise_shapes = {noise.name: noise.shape for noise in self._session.get_overridable_initializers()}
        values_per_image = max(map(math.prod, [self.manifest.shape, *self._noise_shapes.values()]))
        self._batch_size = max(1, min(MAX_BATCH_IMAGES, MAX_BATCH_VALUES // values_per_image))
        if self.device == "gpu":  # installation checks the canary only on the CPU
            self.check_canary()

    def __repr__(self) -> str:
        return f"<Model: {self.manifest.title}>"

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> list[Prediction]:
        """Classify one or more images.

        Args:
            images: A path, the bytes of an image file, an open binary file, a PIL image or a NumPy array, or an
                iterable of these. An array is uint8, or floats in [0, 1], with the layout HW, HWC, CHW, NHWC or NCHW,
                or NHW for a grayscale model. An array of exactly the model's input shape is used unchanged. Other
                images are decoded, resized and cropped like the training images.

        Returns:
            One prediction for each image, in order. A single image gives a list of one.

        Raises:
            HopliteError: An image cannot be decoded, or an array has an ambiguous layout or values out of range.
        """
        predictions: list[Prediction] = []
        for batch in self._iter_batches(images):
            result = self._classify_batch(batch)
            labels = [self.manifest.classes[index] for index in result.indices.tolist()]
            missing = [None] * len(labels)
            suspicious = missing if result.suspicious is None else result.suspicious.tolist()
            suspicion = missing if result.suspicion is None else result.suspicion.tolist()
            predictions += map(Prediction, labels, result.confidence.tolist(), suspicious, suspicion, strict=True)
        return predictions

    def classify(self, images: ImageInput | Iterable[ImageInput]) -> BatchPrediction:
        """Classify one or more images, and return arrays that include the logits of every class.

        Args:
            images: As for `predict`.

        Returns:
            The arrays `indices`, `confidence`, `suspicious` and `suspicion` of shape (N,), and `logits` of shape
            (N, classes). `suspicious` and `suspicion` are None if the model has no detector.

        Raises:
            HopliteError: `images` is empty, or is invalid as for `predict`.
        """
        results = [self._classify_batch(batch) for batch in self._iter_batches(images)]
        if not results:
            raise UsageError("images is empty. Pass at least one image to classify.")
        arrays: list[Any] = [
            None if parts[0] is None else np.concatenate(parts) for parts in zip(*results, strict=True)
        ]
        return BatchPrediction(*arrays)

    def batch_p_value(self, images: Iterable[ImageInput]) -> float | None:
        """Test whether a batch as a whole has the distribution of the provider's clean images.

        This is a two-sample test by maximum mean discrepancy. It assumes that the images are independent.

        Args:
            images: As for `predict`.

        Returns:
            The probability that as many clean images would deviate at least this much. None if the model has no
            `statistical` detector.

        Raises:
            HopliteError: `images` is empty, or is invalid as for `predict`.
        """
        if "embedding" not in self._output_names:
            return None
        embeddings = [self._run_graph(batch)["embedding"] for batch in self._iter_batches(images)]
        if not embeddings:
            raise UsageError("images is empty. Pass at least one image to test.")
        reference_count = int(self._session.get_modelmeta().custom_metadata_map["reference_images"])
        return compute_mmd_p_value(np.concatenate(embeddings), reference_count)

    def logits(self, images: NDArray[np.float32]) -> NDArray[np.float32]:
        """Run the graph on preprocessed images, deterministically.

        A smoothed model uses the noise that it was evaluated with here, whereas `predict` samples new noise.

        Args:
            images: Floats in [0, 1] of shape (N, C, H, W), where (C, H, W) is `manifest.shape`.

        Returns:
            The logits, of shape (N, classes).

        Raises:
            HopliteError: `images` has another shape, or values out of range.
        """
        return self._compute_output("logits", images, (len(self.manifest.classes),))

    def compute_suspicion(self, images: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Compute the detector scores of preprocessed images, deterministically.

        Args:
            images: As for `logits`.

        Returns:
            The scores, of shape (N,). None if the model has no detector.
        """
        if "suspicion" not in self._output_names:
            return None
        return self._compute_output("suspicion", images, ())

    def reproduces_outputs(
        self, images: NDArray[np.float32], logits: NDArray[np.float32], suspicion: NDArray[np.float32] | None
    ) -> bool:
        """Return whether the model gives preprocessed `images` these `logits` and `suspicion`, up to rounding."""
        actual_suspicion = self.compute_suspicion(images)
        if actual_suspicion is None or suspicion is None:
            suspicion_matches = actual_suspicion is None and suspicion is None
        else:
            suspicion_matches = are_logits_close(actual_suspicion, suspicion)
        return suspicion_matches and are_logits_close(self.logits(images), logits)

    def check_canary(self) -> None:
        """Raise `VerificationError` unless this machine reproduces the outputs that the package records."""
        package = self._package
        images = to_unit_range(package.canary_images)
        if not self.reproduces_outputs(images, package.canary_logits, package.canary_suspicion):
            raise VerificationError(
                f"The canary of {self.manifest.title} failed: on this machine the model does not reproduce its "
                "recorded outputs. Upgrade onnxruntime, or contact the provider."
            )

    def _iter_batches(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[NDArray[np.float32]]:
        manifest = self.manifest
        return iter_batches(images, manifest.shape, manifest.framing, self._batch_size, manifest.pixel_ranges)

    def _classify_batch(self, batch: NDArray[np.float32]) -> BatchPrediction:
        outputs = self._run_graph(batch, self._sample_noise())
        logits = outputs["logits"]
        if not np.isfinite(logits).all():
            raise self._make_graph_error("returned logits that are not finite")
        return BatchPrediction(
            indices=logits.argmax(axis=1),
            confidence=1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1),
            logits=logits,
            suspicious=outputs["suspicious"].ravel() if self.has_detector else None,
            suspicion=outputs["suspicion"].ravel() if self.has_detector else None,
        )

    def _sample_noise(self) -> dict[str, NDArray[np.float32]]:
        """Sample unseeded noise. A smoothing certificate holds only if the attacker cannot predict the noise."""
        return {
            name: np.random.default_rng().standard_normal(shape, np.float32)
            for name, shape in self._noise_shapes.items()
        }

    def _compute_output(
        self, output_name: str, images: NDArray[np.float32], shape_per_image: tuple[int, ...]
    ) -> NDArray[np.float32]:
        if images.shape[1:] != self.manifest.shape:
            raise UsageError(
                f"images must be a batch of shape {tuple(self.manifest.shape)} images, got {images.shape}."
            )
        check_unit_range(images)
        values = np.empty((len(images), *shape_per_image), np.float32)
        for start in range(0, len(images), self._batch_size):
            indices = slice(start, start + self._batch_size)
            values[indices] = self._run_graph(images[indices])[output_name]
        return values

    def _run_graph(
        self, batch: NDArray[np.float32], noise: Mapping[str, NDArray[np.float32]] | None = None
    ) -> dict[str, NDArray[Any]]:
        """Return every output by name. Without `noise`, the graph uses its default noise."""
        should_shard = self.device == "cpu" and self._sharded_session.should_shard(len(batch))
        session = self._sharded_session if should_shard else self._session
        inputs = {"images": np.ascontiguousarray(batch, np.float32), **(noise or {})}
        try:
            values = session.run(self._output_names, inputs)
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            raise self._make_graph_error(f"does not run: {error}") from error
        outputs = dict(zip(self._output_names, values, strict=True))
        expected_shape = (len(batch), len(self.manifest.classes))
        if outputs["logits"].shape != expected_shape:
            raise self._make_graph_error(
                f"does not return one logit per class: expected shape {expected_shape}, got {outputs['logits'].shape}"
            )
        return outputs

    def _make_graph_error(self, problem: str) -> VerificationError:
        return VerificationError(f"The graph of {self.manifest.title} {problem}. Contact the provider.")


def are_logits_close(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    """Return whether `actual` equals `expected` within the tolerance for rounding differences between runtimes.

    The absolute tolerance grows once a logit exceeds 100: in a distilled model, small logits have the rounding error
    of the huge ones.
    """
    scale = max(1, float(np.abs(expected).max()) / 100)
    return np.allclose(actual, expected, rtol=_LOGIT_TOLERANCE, atol=_LOGIT_TOLERANCE * scale)
