"""Every defence is trained and attacked on CUDA, and checked on the CPU, where consumers run it."""

import numpy as np
import pytest
import torch

from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.training.trainer import train_classifier
from tests.support.defences import (
    DATA,
    DEFENCE_SPECS,
    IMAGES,
    LABELS,
    TEST,
    THREAT,
    TRAINING_STEPS,
    VALIDATION,
    WEAK_THREAT,
    make_training_config,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda")


@pytest.mark.parametrize("defences", DEFENCE_SPECS)
def test_defence_evaluation_on_gpu_is_reproduced_on_cpu(defences):
    steps = TRAINING_STEPS.get(defences.partition(":")[0], 60)
    weights = train_classifier(make_training_config(defences, steps, WEAK_THREAT), DATA, VALIDATION, GPU).weights
    gpu_model = deserialize_classifier(weights).to(GPU)
    cpu_model = deserialize_classifier(weights)

    gpu_result, adv_images = evaluate_shard(
        gpu_model, IMAGES.to(GPU), LABELS.to(GPU), [THREAT], seed=0, with_defence_metrics=True
    )
    cpu_result, _ = evaluate_shard(cpu_model, IMAGES, LABELS, [THREAT], seed=0)

    assert gpu_result.clean_accuracy > 0.7
    assert np.array_equal(cpu_model(IMAGES).argmax(1), gpu_result.predictions)
    assert np.array_equal(cpu_model(torch.tensor(adv_images)).argmax(1).numpy() == TEST.labels, gpu_result.robust())
    assert gpu_result.robust_accuracy <= cpu_result.robust_accuracy + 0.05
