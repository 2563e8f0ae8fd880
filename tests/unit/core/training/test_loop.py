import copy
import io
from dataclasses import replace

import numpy as np
import pytest
import torch

from hoplite_core.attacks.generation import generate_examples
from hoplite_core.defences.serialization import serialize_classifier
from hoplite_core.errors import HopliteError
from hoplite_core.optim.augmentation import Augmentation
from hoplite_core.threats import Threat
from hoplite_core.training import dataloader, loop
from hoplite_core.training.recipes import RECIPES
from tests.support.training import CPU, DATA, L2, LINF, build_model, measure_robust_accuracy, train_model


@pytest.fixture(scope="module")
def undefended_model():
    model, _ = train_model([Threat("linf", 0)], steps=60)
    return model


def train_and_serialize_model(steps, **options):
    model, _ = train_model([LINF], steps, **options)
    return serialize_classifier(model)


def record_network_inputs(model):
    """Return a list to which each input batch of `model.network` is appended."""
    batches = []
    model.network.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].detach()))
    return batches


def stub_validation(monkeypatch, *accuracies):
    """Make validations return `accuracies` in order. Return a list to which the validated weights are appended."""
    remaining = iter(accuracies)
    validated_weights = []

    def validate_model(model, data, threats):
        validated_weights.append(serialize_classifier(model))
        return next(remaining)

    monkeypatch.setattr(loop, "validate_model", validate_model)
    return validated_weights


def test_run_training_loop_produces_robustness_to_union_of_threats(undefended_model):
    model, _ = train_model([LINF, L2], steps=150)
    assert measure_robust_accuracy(undefended_model, [LINF, L2]) < 0.5
    assert measure_robust_accuracy(model, [LINF, L2]) > 0.95


@pytest.mark.parametrize("name", RECIPES)
def test_run_training_loop_produces_robustness_with_each_recipe(name, undefended_model):
    recipe = RECIPES[name]
    overrides = {"recipe": name, "attack_steps": min(3, recipe.attack_steps)}
    source_models = [undefended_model] * recipe.source_model_count
    model, _ = train_model([LINF], steps=150, overrides=overrides, source_models=source_models)
    assert measure_robust_accuracy(model, [LINF], ["pgd"]) > 0.85


@pytest.mark.parametrize(
    ("threat", "attack"),
    [
        (Threat("l1", 3.5), "apgd"),
        (Threat("l0", 6), "sigma-zero"),
        (Threat("patch", 0.065), "patch"),
        (Threat("spatial", 0.7), "stadv"),
    ],
)
def test_run_training_loop_produces_robustness_under_each_norm(threat, attack, undefended_model):
    model, _ = train_model([threat], steps=100)
    undefended_accuracy = measure_robust_accuracy(undefended_model, [threat], [attack])
    assert measure_robust_accuracy(model, [threat], [attack]) > undefended_accuracy + 0.3


@pytest.mark.parametrize("overrides", [{"ema_rate": 0.1}, {"awp": 0.005}, {"optimizer": "adam", "learning_rate": 0.01}])
def test_run_training_loop_applies_option_and_preserves_robustness(overrides):
    assert train_and_serialize_model(steps=5, overrides=overrides) != train_and_serialize_model(steps=5)
    model, _ = train_model([LINF], steps=150, overrides=overrides)
    assert measure_robust_accuracy(model, [LINF], ["pgd"]) > 0.9


def test_run_training_loop_restores_weights_after_awp():
    overrides = {"awp": 0.1, "eps_warmup_fraction": 0, "learning_rate": 0}
    assert train_and_serialize_model(steps=3, overrides=overrides) == serialize_classifier(build_model())


def test_run_training_loop_is_reproducible_and_preserves_global_state():
    rng_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()
    overrides = {"augmentation": Augmentation(shift=1, rotation=0.1, brightness=0.1), "batch_size": 64}

    weights = train_and_serialize_model(steps=8, overrides=overrides, seed=1)

    assert train_and_serialize_model(steps=8, overrides=overrides, seed=1) == weights
    assert train_and_serialize_model(steps=8, overrides=overrides, seed=2) != weights
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == thread_count


def test_run_training_loop_produces_same_weights_with_micro_batches():
    def train_parameters(thread_count):
        torch.set_num_threads(thread_count)
        model, _ = train_model([LINF], steps=3, overrides={"batch_size": 64})
        return list(model.parameters())

    original_thread_count = torch.get_num_threads()
    try:
        torch.testing.assert_close(train_parameters(2), train_parameters(1), atol=1e-4, rtol=0)
    finally:
        torch.set_num_threads(original_thread_count)


def test_run_training_loop_produces_same_weights_with_memory_mapped_data(tmp_path, monkeypatch):
    expected = train_and_serialize_model(steps=25)
    np.save(tmp_path / "images.npy", DATA.images)
    mapped_data = replace(DATA, images=np.load(tmp_path / "images.npy", mmap_mode="r"))
    monkeypatch.setattr(dataloader, "MAX_IN_MEMORY_BYTES", 0)
    assert train_and_serialize_model(steps=25, data=mapped_data) == expected


def test_generate_examples_stays_within_eps_and_serializes_exactly(undefended_model):
    examples = generate_examples(undefended_model, DATA, [LINF, L2], ["pgd"], seed=0, device=CPU)
    arrays = np.load(io.BytesIO(examples.to_npz(DATA)))
    linf_images, l2_images = arrays["images"]
    clean_images = DATA.images[arrays["hashes"].astype(int)] / 255

    assert arrays["threats"].tolist() == ["Linf 0.1", "L2 0.5"]
    assert np.array_equal(linf_images, examples.images[LINF])
    assert np.abs(linf_images - clean_images).max() == pytest.approx(0.1, abs=1e-6)
    l2_norms = np.linalg.norm((l2_images - clean_images).reshape(len(DATA), -1), axis=1)
    assert l2_norms.max() == pytest.approx(0.5, abs=1e-5)
    success_mask = undefended_model(torch.tensor(linf_images)).argmax(1).numpy() != arrays["labels"]
    assert np.array_equal(success_mask, arrays["fooled"][0])
    assert success_mask.mean() > 0.4


@pytest.mark.parametrize(("threat", "recipe"), [(LINF, "stored"), (LINF, "pgd"), (Threat("patch", 0.05), "stored")])
def test_run_training_loop_starts_with_pregenerated_examples(threat, recipe, undefended_model):
    examples = generate_examples(undefended_model, DATA, [threat], ["pgd"], seed=0, device=CPU)
    model = copy.deepcopy(undefended_model)
    batches = record_network_inputs(model)

    overrides = {"eps_warmup_fraction": 0, "recipe": recipe}
    train_model([threat], steps=1, model=model, overrides=overrides, examples=examples)

    expected = examples.images[threat][:32]
    assert any(batch.shape == expected.shape and np.allclose(batch, expected, atol=1e-3) for batch in batches)


def test_run_training_loop_continues_attack_from_stored_perturbation():
    model = build_model()
    batches = record_network_inputs(model)

    overrides = {"eps_warmup_fraction": 0, "batch_size": 1, "step_size": 0.1}
    train_model([LINF], steps=10, model=model, overrides=overrides, data=DATA.take([0]))

    clean_image = torch.tensor(DATA.images[:1]) / 255
    first_attack_start, _, second_attack_start = batches[:3]
    assert torch.equal(first_attack_start, clean_image)
    assert (second_attack_start - clean_image).abs().max() == pytest.approx(0.1, abs=1e-4)


def test_run_training_loop_rolls_back_and_adds_attack_step_after_catastrophic_overfitting(monkeypatch):
    validated_weights = stub_validation(
        monkeypatch, (0.9, 0.5, 0.5), (0.9, 0.7, 0.7), (1, 0.9, 0), (0.9, 0.6, 0.6), (0, 0, 0)
    )
    model = build_model()
    forward_weights = []
    model.network.register_forward_pre_hook(lambda *_: forward_weights.append(serialize_classifier(model)))

    _, state = train_model([LINF], steps=5, model=model)

    best_weights, overfitted_weights = validated_weights[1:3]
    assert state.best_metrics.step == 2
    assert serialize_classifier(model) == best_weights
    assert len(forward_weights) == 3 * 2 + 2 * 3  # three steps with one attack pass, then two steps with two
    assert forward_weights[6] == best_weights != overfitted_weights


@pytest.mark.parametrize("overfits_first", [False, True])
def test_run_training_loop_never_selects_overfitted_checkpoint_for_clean_accuracy(overfits_first, monkeypatch):
    robust = (0.4, 0.2, 0.2)
    overfitted = (0.99, 0.9, 0.0)
    stub_validation(monkeypatch, *([overfitted, robust] if overfits_first else [robust, overfitted]))

    _, state = train_model([LINF], steps=2, overrides={"validation_count": 2})

    best = state.best_metrics
    assert (best.clean_accuracy, best.fgsm_accuracy, best.robust_accuracy) == robust
    assert state.catastrophic_overfitting_count == 1


def test_run_training_loop_raises_on_non_finite_loss():
    model = build_model()
    model.network[-1].bias.data[0] = torch.nan
    with pytest.raises(HopliteError, match=r"diverged.* nan"):
        train_model([LINF], steps=5, model=model)
