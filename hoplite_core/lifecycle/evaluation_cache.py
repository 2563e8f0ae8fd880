"""Per-image evaluation results, kept between runs so that an unchanged model is attacked on each image only once."""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hoplite_core.datasets.dataset import Part
from hoplite_core.evaluation.result import EvaluationResult
from hoplite_core.lifecycle.environment import EnvironmentFingerprint
from hoplite_core.lifecycle.resume import ResumeStore
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.reports.image_table import hash_images
from hoplite_core.threats import Threat

type _ImageKey = tuple[str, int]  # the hash of the pixels, and the label


@dataclass(frozen=True)
class CachedEvaluation:
    """The known results of one model under one list of threats.

    Attributes:
        name: The name of its entry in the cache.
        image_keys: Identify the images of `results`, in order.
        results: The stored result, or none.
    """

    name: str
    image_keys: Sequence[_ImageKey] = ()
    results: Sequence[EvaluationResult] = ()

    def select_missing_images(self, part: Part) -> Part:
        """Return the images of `part` that have no result."""
        known_keys = set(self.image_keys)
        return part.take(np.array([key not in known_keys for key in _list_image_keys(part)], bool))

    def add_result(self, part: Part, result: EvaluationResult) -> CachedEvaluation:
        """Return a copy that also has `result`, which was measured on `part`."""
        return CachedEvaluation(self.name, [*self.image_keys, *_list_image_keys(part)], [*self.results, result])

    def get_result(self, part: Part) -> EvaluationResult:
        """Return the result on `part`, none of whose images may be missing."""
        index_by_key = {key: index for index, key in enumerate(self.image_keys)}
        indices = np.array([index_by_key[key] for key in _list_image_keys(part)])
        result = EvaluationResult.concatenate(self.results)
        return replace(result.select_images(indices), warnings=result.warnings, groups=part.groups)


class EvaluationCache:
    """One hoplite's cached evaluations. An entry is valid until Hoplite, torch or a plug-in changes."""

    def __init__(self, context: RunContext) -> None:
        self._store = ResumeStore(context.workspace.get_evaluations_directory(context.name))
        self._key = [EnvironmentFingerprint.collect(), context.plugin_attacks]
        self._saved_names: set[str] = set()

    def load(self, weights: bytes, threats: Sequence[Threat]) -> CachedEvaluation:
        """Return what is known about the model serialized in `weights` under `threats`, which may be nothing."""
        digest = hashlib.sha256(weights)
        digest.update(repr(list(threats)).encode())
        name = digest.hexdigest()
        content = self._store.load(name, self._key)
        return CachedEvaluation(name, *pickle.loads(content)) if content else CachedEvaluation(name)

    def save(self, name: str, part: Part, result: EvaluationResult) -> None:
        """Replace the entry `name` with `result`, unless its search did not converge: another seed may do better."""
        if result.converged:
            self._store.save(name, self._key, pickle.dumps((_list_image_keys(part), [result])))
            self._saved_names.add(name)

    def delete_unused_entries(self) -> None:
        """Delete the entries that this object has not saved."""
        self._store.delete_entries_except(self._saved_names)


def _list_image_keys(part: Part) -> list[_ImageKey]:
    return list(zip(hash_images(part.images), part.labels.tolist(), strict=True))
