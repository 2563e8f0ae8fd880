"""ONNX Runtime sessions: creating one for the available hardware, and sharding a batch over CPU cores."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from hoplite_core.delivery.formats.package import Package
from hoplite_core.errors import HopliteError, UsageError, VerificationError
from hoplite_core.utils import environment
from hoplite_core.utils.threads import map_in_threads

Device = Literal["auto", "cpu", "gpu"]

_CPU_PROVIDER = "CPUExecutionProvider"
# Only providers that compute in float32, as the evaluation did, and that cache no compiled model on disk.
_GPU_PROVIDER_OPTIONS: dict[str, dict[str, str]] = {
    "CUDAExecutionProvider": {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"},
    "MIGraphXExecutionProvider": {},
    "ROCMExecutionProvider": {},
}
_LOG_LEVEL_FATAL = 4
_MIN_IMAGES_PER_THREAD = 8
_IMAGES_PER_SHARD = 32


@dataclass(frozen=True)
class SessionConfig:
    """Where a model runs.

    Attributes:
        device: "auto" selects a GPU if ONNX Runtime has one.
        threads: The number of CPU threads for each call. None means one per core.
        concurrent_calls: Whether calls overlap. If so, waiting threads do not spin, and batches are not sharded.
    """

    device: Device = "auto"
    threads: int | None = None
    concurrent_calls: bool = False

    def __post_init__(self) -> None:
        if self.device not in get_args(Device):
            raise UsageError(f"device must be auto, cpu or gpu, got {self.device!r}.")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads must be at least 1, got {self.threads}.")


DEFAULT_SESSION_CONFIG = SessionConfig()
SINGLE_THREAD_CONFIG = SessionConfig(device="cpu", threads=1)


def create_onnx_session(
    model: bytes, config: SessionConfig, *, standard_operators_only: bool = False, optimized_model_path: str = ""
) -> Any:
    """Create an ONNX Runtime session for the serialized `model`. A GPU that fails to initialize is skipped.

    `standard_operators_only` disables the optimizations that introduce ONNX Runtime's own operators. The optimized
    graph is saved to `optimized_model_path`, unless that is empty.
    """
    environment.disable_onnxruntime_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_LEVEL_FATAL  # errors are raised, and need not be printed as well
    options.intra_op_num_threads = config.threads or 0
    options.optimized_model_filepath = optimized_model_path
    if standard_operators_only:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0" if config.concurrent_calls else "1")
    # A graph loaded from bytes would read external data, which is unsigned, from the working directory.
    # Under the null device it can find none.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    available_providers = onnxruntime.get_available_providers() if config.device != "cpu" else ()
    gpu_providers = [provider for provider in _GPU_PROVIDER_OPTIONS.items() if provider[0] in available_providers]
    return onnxruntime.InferenceSession(model, options, providers=[*gpu_providers[:1], _CPU_PROVIDER])


def create_session(package: Package, config: SessionConfig) -> Any:
    """Create an ONNX Runtime session for the graph of `package`.

    Raises:
        VerificationError: The graph cannot be loaded.
        HopliteError: `config.device` is "gpu", and no GPU is usable.
    """
    try:
        session = create_onnx_session(package.model, config)
    except ImportError:
        raise  # a broken installation of onnxruntime is not a fault of the package
    except Exception as error:  # ONNX Runtime's errors have no narrower base
        raise VerificationError(
            f"The graph of {package.manifest.title} cannot be loaded. It must contain its weights, with no external "
            f"data, and may need a newer onnxruntime. ONNX Runtime reports: {error}"
        ) from error
    if config.device == "gpu" and get_device(session) != "gpu":
        raise HopliteError(
            "device is 'gpu', but onnxruntime has no usable GPU. Replace it with onnxruntime-gpu, or use the CPU."
        )
    return session


def get_device(session: Any) -> Device:
    return "cpu" if session.get_providers()[0] == _CPU_PROVIDER else "gpu"


class ShardedSession:
    """Data-parallel inference on the CPU: shards of a batch run concurrently on one single-threaded session.

    It is faster for large batches, because ONNX Runtime's intra-op threads speed up only some operators. The session
    holds a second copy of the weights, so it is created on first use.
    """

    def __init__(self, package: Package, config: SessionConfig) -> None:
        self._package = package
        self._thread_count = 1 if config.concurrent_calls else config.threads or os.process_cpu_count() or 1

    def should_shard(self, batch_size: int) -> bool:
        return self._thread_count > 1 and batch_size >= _MIN_IMAGES_PER_THREAD * self._thread_count

    def run(self, output_names: list[str], inputs: dict[str, NDArray[np.float32]]) -> list[NDArray[Any]]:
        """Run the graph like `InferenceSession.run`. Only `images` is split; each shard gets the other inputs whole."""
        session = self._session  # created here, before the threads share it
        images = inputs["images"]
        shards_per_thread = max(1, len(images) // (self._thread_count * _IMAGES_PER_SHARD))
        shards = np.array_split(images, self._thread_count * shards_per_thread)
        shard_outputs = map_in_threads(
            lambda shard: session.run(output_names, inputs | {"images": shard}), shards, self._thread_count
        )
        return [np.concatenate(parts) for parts in zip(*shard_outputs, strict=True)]

    @cached_property
    def _session(self) -> Any:
        return create_session(self._package, SINGLE_THREAD_CONFIG)
