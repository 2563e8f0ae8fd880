"""A disk cache of evaluated shards, from which an interrupted evaluation resumes."""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hoplite_core.evaluation.result import EvaluationResult, ShardResult
from hoplite_core.models.execution import freeze_model
from hoplite_core.threats import Threat
from hoplite_core.utils.filesystem import exists, write_atomically


class _StoredResult(NamedTuple):
    """A result's arrays, in storage order. The field names are part of the cache key, so no other layout is read."""

    labels: Any
    predictions: Any
    broken_by: Any
    warnings: Any
    attackers: Any
    attacker_masks: Any
    certified_threat_indices: Any
    certified_masks: Any
    converged: Any
    groups: Any  # empty for None


@dataclass(frozen=True)
class ShardCache:
    """One `.npz` file per shard, named by a hash of the model, the data and the settings.

    Attributes:
        directory: Where the files are stored.
        keep_images: Whether to store the adversarial images, which are large. Otherwise a cached shard has none.
    """

    directory: Path
    keep_images: bool

    def load_or_evaluate_shard(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        threats: Sequence[Threat],
        settings: object,
        evaluate_shard: Callable[[], ShardResult],
    ) -> ShardResult:
        """Return the cached result, or on a cache miss call `evaluate_shard` and cache the result.

        The key is a hash of `model`, `images`, `labels`, `self.keep_images` and the JSON-serializable `settings`.
        """
        path = self.directory / f"{_compute_cache_key(model, images, labels, [settings, self.keep_images])}.npz"
        if exists(path):
            with np.load(path) as archive:
                adv_images, *arrays = archive.values()
            return ShardResult(_decode_result(arrays, threats), adv_images)
        shard = evaluate_shard()
        stored_images = shard.adv_images if self.keep_images else shard.adv_images[:0]
        buffer = io.BytesIO()
        np.savez(buffer, stored_images, *_encode_result(shard.result, threats))
        write_atomically(path, buffer.getvalue(), private=True)
        return shard


def hash_tensors(tensors: Iterable[Tensor], prefix: bytes = b"") -> str:
    """Return the hexadecimal SHA-256 of `prefix` followed by the bytes of each tensor."""
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        digest.update(tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encode_result(result: EvaluationResult, threats: Sequence[Threat]) -> list[Any]:
    """Return the arrays of `result`, followed by the arrays of `result.with_rejection` unless that is None."""
    stored = _StoredResult(
        labels=result.labels,
        predictions=result.predictions,
        broken_by=[result.broken_by[threat] for threat in threats],
        warnings=list(result.warnings),
        attackers=list(result.robust_by_attacker),
        attacker_masks=list(result.robust_by_attacker.values()),
        certified_threat_indices=[threats.index(threat) for threat in result.certified],
        certified_masks=list(result.certified.values()),
        converged=result.converged,
        groups=np.empty(0, np.int64) if result.groups is None else result.groups,
    )
    if result.with_rejection:
        return [*stored, *_encode_result(result.with_rejection, threats)]
    return list(stored)


def _decode_result(arrays: Sequence[Any], threats: Sequence[Threat]) -> EvaluationResult:
    field_count = len(_StoredResult._fields)
    stored = _StoredResult(*arrays[:field_count])
    rejection_arrays = arrays[field_count:]
    certified_threats = [threats[index] for index in stored.certified_threat_indices.tolist()]
    return EvaluationResult(
        labels=stored.labels,
        predictions=stored.predictions,
        broken_by=dict(zip(threats, stored.broken_by, strict=True)),
        warnings=tuple(stored.warnings.tolist()),
        robust_by_attacker=dict(zip(stored.attackers.tolist(), stored.attacker_masks, strict=True)),
        with_rejection=_decode_result(rejection_arrays, threats) if rejection_arrays else None,
        certified=dict(zip(certified_threats, stored.certified_masks, strict=True)),
        converged=bool(stored.converged),
        groups=stored.groups if len(stored.groups) else None,
    )


def _compute_cache_key(model: nn.Module, images: Tensor, labels: Tensor, settings: object) -> str:
    # A change to the model's code or normalization constants shows in its outputs but not in its weights.
    noise = torch.rand(images[:2].shape, generator=torch.Generator().manual_seed(0)).to(images.device)
    with freeze_model(model), torch.no_grad():
        outputs = model(torch.cat([images[:2], noise]))
    schema = [ShardResult._fields, [field.name for field in fields(EvaluationResult)], _StoredResult._fields]
    prefix = json.dumps([version("hoplite-antivirus"), schema, settings, images.shape]).encode()
    return hash_tensors([images, labels, outputs, *model.parameters(), *model.buffers()], prefix)
