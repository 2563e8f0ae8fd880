"""Reproduce on one dataset the results that the defences' papers report against a defence-oblivious attacker."""

import copy
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from scipy import stats
from torch import Tensor

from benchmarks.defences.runner import CachedRunner, parse_threat
from hoplite_core.attacks.balls import build_ball
from hoplite_core.attacks.orthogonal_pgd import EvasionGoal, orthogonal_pgd
from hoplite_core.attacks.runner import run_attack
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.defences.inpainting import Inpainting
from hoplite_core.defences.registry import parse_defences
from hoplite_core.delivery.inference.mmd import compute_mmd_p_value
from hoplite_core.evaluation.sampling import sample_images
from hoplite_core.models.execution import compute_batched_outputs, freeze_model, get_default_device, to_float_images
from hoplite_core.threats import Threat
from hoplite_core.training.detectors import compute_scores_by_detector, set_thresholds

# Bounds that are large enough not to constrain a minimum-norm attack.
LARGE_L0_THREAT = Threat("l0", 300)
LARGE_L2_THREAT = Threat("l2", 30)
FULL_PGD_SETTINGS = {"steps": 40, "first_step": 0.5, "softness": 0, "stop_when_fooled": False}
FALSE_POSITIVE_RATE = 0.05
NEURON_SAMPLE_COUNT = 10
BATCH_COUNT = 200


class ClaimExperiments:
    """One `run_*` method for each paper, which prints the reproduced results."""

    def __init__(self, runner: CachedRunner, threat: Threat, steps: int, image_count: int) -> None:
        self._runner = runner
        self._threat = threat
        self._steps = steps
        self._device = get_default_device()
        self._test = sample_images(runner.dataset.test, image_count)
        self._images = to_float_images(self._test.images, self._device)
        self._labels = torch.tensor(self._test.labels, device=self._device)

    def run_defense_gan(self) -> None:
        """Print the accuracy with and without Defense-GAN, on clean images and on FGSM examples.

        FGSM attacks only the classifier network, without the Defense-GAN projection.
        """
        models = {"undefended": self._train_model("none"), "defense-gan": self._train_model("defense-gan")}
        for name, model in models.items():
            click.echo(f"{name}, clean: {compute_accuracy(model, self._images, self._labels):.1%}")
            for threat in self._list_scaled_threats():
                adv_images = run_attack("fgsm", model.network, self._images, self._labels, threat).images
                click.echo(f"{name}, FGSM at {threat}: {compute_accuracy(model, adv_images, self._labels):.1%}")

    def run_prototype_conformity(self) -> None:
        """Print the robust accuracy against each attacker, without and with the prototype conformity loss."""
        models = [self._train_model("none"), self._train_model("prototype-conformity")]
        for threat in self._list_scaled_threats():
            before, after = (
                self._runner.evaluate_model(model, self._test, [threat], with_defence_metrics=True)["attackers"]
                for model in models
            )
            changes = (f"{attacker} {before[attacker]:.1%} to {after[attacker]:.1%}" for attacker in before)
            click.echo(f"{threat}: {', '.join(changes)}")

    def run_aepecker(self) -> None:
        """Measure the detector's AUC on L0 examples, and their accuracy after inpainting or bit-depth reduction."""
        model = self._train_model("siamese")
        (clean_scores,) = compute_scores_by_detector(model, self._test.images).cpu()
        for attack in ("jsma", "cw"):
            adv_images, labels = self._generate_successful_examples(model, attack, LARGE_L0_THREAT)
            (adv_scores,) = compute_scores_by_detector(model, adv_images.cpu().numpy()).cpu()
            auc = stats.mannwhitneyu(adv_scores, clean_scores).statistic / len(adv_scores) / len(clean_scores)
            inpainted_accuracy = compute_accuracy(model, Inpainting().inpaint_images(adv_images), labels)
            quantized_accuracies = ", ".join(
                f"{compute_accuracy(model, (adv_images * max_level).round() / max_level, labels):.1%}"
                for max_level in (1, 3, 7, 15, 31)
            )
            click.echo(
                f"{attack}, n = {len(labels)}: AUC {auc:.3f}, inpainted {inpainted_accuracy:.1%}, "
                f"1 to 5 bits {quantized_accuracies}"
            )

    def run_trapdoor(self) -> None:
        """Measure the cost in clean accuracy, the detection rates, and the effect of neuron sampling."""
        model = self._train_model("trapdoor")
        self._calibrate_thresholds(model)
        full_test = self._runner.dataset.test
        for name, classifier in {"undefended": self._train_model("none"), "trapdoor": model}.items():
            predictions = compute_batched_outputs(self._device, classifier, full_test.images).argmax(1).cpu().numpy()
            click.echo(f"{name}, clean: {np.mean(predictions == full_test.labels):.2%}, n = {len(full_test):,}")

        click.echo(f"flagged: clean {compute_flag_rate(model, self._images):.1%}")
        for attack, threat, settings in (("pgd", self._threat, FULL_PGD_SETTINGS), ("cw", LARGE_L2_THREAT, {})):
            adv_images, _ = self._generate_successful_examples(model, attack, threat, **settings)
            click.echo(f"flagged: {attack} {compute_flag_rate(model, adv_images):.1%}, n = {len(adv_images)}")

        evasive_images = self._generate_evasive_examples(model)
        sampled_models = [self._sample_neurons(model, seed) for seed in range(NEURON_SAMPLE_COUNT)]
        detection_rate = np.mean([compute_flag_rate(sampled, evasive_images) for sampled in sampled_models])
        false_positive_rate = np.mean([compute_flag_rate(sampled, self._images) for sampled in sampled_models])
        click.echo(
            f"{len(evasive_images)} examples evade the detector on all neurons. With 5% of the neurons it flags "
            f"{detection_rate:.1%} of them, and {false_positive_rate:.1%} of clean images"
        )

    def run_batch_test(self) -> None:
        """Measure how often the MMD test rejects clean batches and FGSM batches."""
        model = self._train_model("statistical")
        (detector,) = model.detectors
        reference_count = int(detector.reference_count)
        rng = np.random.default_rng(0)
        adv_images = run_attack("fgsm", model, self._images, self._labels, self._threat).images

        def embed_images(images: Tensor) -> Tensor:
            return detector.embed_features(model.features(images))

        for name, images in {"clean": self._runner.dataset.test.images, "FGSM": adv_images.cpu().numpy()}.items():
            embeddings = compute_batched_outputs(self._device, embed_images, images).cpu().numpy()
            for batch_size in (10, 50):
                batches = (rng.choice(embeddings, batch_size, replace=False) for _ in range(BATCH_COUNT))
                rejection_rate = np.mean([compute_mmd_p_value(batch, reference_count) <= 0.05 for batch in batches])
                click.echo(f"batches of {batch_size} {name} images with p <= 0.05: {rejection_rate:.1%}")

    def _train_model(self, spec: str) -> DefendedClassifier:
        model, _ = self._runner.train_model(spec, [self._threat], steps=self._steps)
        return model.requires_grad_(False)

    def _list_scaled_threats(self) -> list[Threat]:
        return [Threat("linf", round(self._threat.eps * scale, 4)) for scale in (1, 0.9, 0.75, 0.5)]

    def _select_correct_images(self, model: DefendedClassifier) -> tuple[Tensor, Tensor]:
        is_correct = model(self._images).argmax(1) == self._labels
        return self._images[is_correct], self._labels[is_correct]

    def _generate_successful_examples(
        self, model: DefendedClassifier, attack: str, threat: Threat, **settings: float
    ) -> tuple[Tensor, Tensor]:
        images, labels = self._select_correct_images(model)
        result = run_attack(attack, model, images, labels, threat, **settings)
        return result.images[result.fooled], labels[result.fooled]

    def _generate_evasive_examples(self, model: DefendedClassifier) -> Tensor:
        """Return the orthogonal PGD examples that `model` misclassifies and does not flag."""

        def compute_outputs(images: Tensor) -> Tensor:
            return torch.column_stack(model.forward_with_suspicion(images))

        images, labels = self._select_correct_images(model)
        ball = build_ball(images, self._threat)
        generator = torch.Generator(images.device).manual_seed(0)
        with freeze_model(model):
            attempt = orthogonal_pgd(
                compute_outputs, ball, EvasionGoal(labels), generator=generator, steps=100, jointly=True
            )
        return attempt.images[attempt.margins < 0]

    def _calibrate_thresholds(self, model: DefendedClassifier) -> None:
        clean_scores = compute_scores_by_detector(model, self._runner.dataset.validation.images)
        set_thresholds(model.detectors, clean_scores, FALSE_POSITIVE_RATE)

    def _sample_neurons(self, model: DefendedClassifier, seed: int) -> DefendedClassifier:
        """Return a copy of `model` with the same patterns, whose signatures use a random 5% of the neurons."""
        sampled = copy.deepcopy(model).set_defences(parse_defences("trapdoor:neurons=0.05"), seed)
        (detector,) = sampled.detectors
        (original_detector,) = model.detectors
        detector.pattern_indices = original_detector.pattern_indices
        detector.pattern_colors = original_detector.pattern_colors
        detector.fit(sampled, self._runner.dataset.train.take(slice(2000)), [self._threat], seed)
        self._calibrate_thresholds(sampled)
        return sampled


def compute_accuracy(model: DefendedClassifier, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) == labels).float().mean())


def compute_flag_rate(model: DefendedClassifier, images: Tensor) -> float:
    _, suspicion = model.forward_with_suspicion(images)
    return float((suspicion > 0).float().mean())


CLAIMS: dict[str, Callable[[ClaimExperiments], None]] = {
    "defense-gan": ClaimExperiments.run_defense_gan,
    "prototype-conformity": ClaimExperiments.run_prototype_conformity,
    "aepecker": ClaimExperiments.run_aepecker,
    "trapdoor": ClaimExperiments.run_trapdoor,
    "batch-test": ClaimExperiments.run_batch_test,
}


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--threat", type=parse_threat, required=True, help="NORM:EPS, such as linf:8/255.")
@click.option("--steps", default=1000, show_default=True, help="The number of training steps.")
@click.option("--images", "image_count", default=500, show_default=True, help="The number of test images to attack.")
@click.option("--claim", "claims", type=click.Choice(CLAIMS), multiple=True, default=tuple(CLAIMS))
def main(
    directory: Path, sources: tuple[str, ...], threat: Threat, steps: int, image_count: int, claims: tuple[str, ...]
) -> None:
    experiments = ClaimExperiments(CachedRunner.open(directory, sources), threat, steps, image_count)
    for claim in claims:
        click.echo(f"\n{claim}")
        CLAIMS[claim](experiments)


if __name__ == "__main__":
    main()
