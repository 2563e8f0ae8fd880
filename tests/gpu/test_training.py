"""Training on CUDA, compared with eager execution and with the CPU."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.threats import Threat
from hoplite_core.training import dataloader
from hoplite_core.training.config import TrainingConfig
from hoplite_core.training.dataloader import AdversarialDataLoader
from hoplite_core.training.recipes import RECIPES
from hoplite_core.training.step import TrainStep
from hoplite_core.training.trainer import train_classifier
from tests.support.bars import CLASS_COUNT
from tests.support.training import (
    CPU,
    DATA,
    HYPERPARAMETERS,
    L2,
    LINF,
    VALIDATION,
    build_model,
    measure_robust_accuracy,
    train_model,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda")
AUGMENTATION_AND_EMA = {
    "augmentation": Augmentation(shift=1, rotation=0.1, mirror=True, brightness=0.1, contrast=0.1),
    "ema_rate": 0.2,
}


def compute_loss_curve(device, **overrides):
    overrides = {"eps_warmup_fraction": 0} | overrides
    _, state = train_model([LINF, L2], steps=20, model=build_model(device), overrides=overrides)
    return [metrics.loss for metrics in state.validation_history]


def test_run_training_loop_on_gpu_matches_cpu():
    assert compute_loss_curve(GPU) == pytest.approx(compute_loss_curve(CPU), rel=0.01)


def test_run_training_loop_with_cuda_graphs_matches_eager_execution():
    expected = compute_loss_curve(GPU, cuda_graphs=False, **AUGMENTATION_AND_EMA)
    assert compute_loss_curve(GPU, cuda_graphs=True, **AUGMENTATION_AND_EMA) == pytest.approx(expected, rel=0.01)


def test_run_training_loop_with_streamed_data_matches_resident_data(monkeypatch):
    expected = compute_loss_curve(GPU)
    monkeypatch.setattr(dataloader, "_MAX_GPU_MEMORY_FRACTION", 0)
    assert compute_loss_curve(GPU) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", RECIPES)
def test_run_training_loop_trains_robust_model_with_each_recipe_in_bfloat16(name):
    recipe = RECIPES[name]
    overrides = {"recipe": name, "attack_steps": recipe.attack_steps, "bfloat16": True, "awp": 0.005}
    source_models = [build_model(GPU)] * recipe.source_model_count
    model, _ = train_model([LINF], steps=200, model=build_model(GPU), overrides=overrides, source_models=source_models)
    assert measure_robust_accuracy(model, [LINF], ["pgd"]) > 0.85


def test_run_training_loop_supports_each_norm():
    threats = [Threat("l1", 1), Threat("l0", 1), Threat("patch", 0.01), Threat("spatial", 0.3)]
    _, state = train_model(threats, steps=100, model=build_model(GPU), overrides={"bfloat16": True})
    assert state.best_metrics.clean_accuracy > 0.9


def test_train_step_does_not_synchronize_after_graph_capture():
    hyperparameters = replace(HYPERPARAMETERS, bfloat16=True, **AUGMENTATION_AND_EMA)
    loader = AdversarialDataLoader(DATA, [LINF], batch_size=32, device=GPU, seed=0)
    with closing(TrainStep(build_model(GPU), hyperparameters, seed=0)) as train_step:
        try:
            for step in range(8):
                torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")
                threat, indices, batch = loader.load_next_batch()
                strength = hyperparameters.get_attack_strength(progress=0.5, threat=threat, epochs=0)
                output = train_step.run(batch, strength, progress=0.5)
                loader.store_perturbations(threat, indices, output.perturbations)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < output.loss < 2


def test_train_classifier_resumes_with_time_budget():
    config = TrainingConfig(CLASS_COUNT, (LINF,), budget_s=4)
    checkpoints = []
    train_classifier(config, DATA, VALIDATION, GPU, on_checkpoint=checkpoints.append)
    resumed = train_classifier(config, DATA, VALIDATION, GPU, resume=checkpoints[-1])
    assert resumed.hyperparameters.bfloat16
    assert measure_robust_accuracy(deserialize_classifier(resumed.weights), [LINF], ["pgd"]) > 0.9
