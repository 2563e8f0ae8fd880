"""The oblivious and the grey-box attacker, who have the weights but not full knowledge of the defences.

The oblivious attacker attacks the network without its preprocessors. The grey-box attacker knows the defences but not
their secrets. Each transfers its examples once to the defended classifier.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hoplite_core.attacks.arsenal import AttackStage, get_attack
from hoplite_core.attacks.attempt import Attempt, BestAdversarialTracker, Goal
from hoplite_core.attacks.balls import Ball, build_ball
from hoplite_core.attacks.losses import compute_loss_and_gradient, compute_margins
from hoplite_core.attacks.pgd import pgd
from hoplite_core.attacks.runner import verify_adversarial
from hoplite_core.defences.base import DefendedClassifier
from hoplite_core.evaluation.result import GREY_BOX, OBLIVIOUS
from hoplite_core.evaluation.schedules import get_schedule
from hoplite_core.models.execution import AdaptiveBatcher, Classify, pad_to_bucket_size
from hoplite_core.threats import Threat

OBLIVIOUS_STEPS = 20
GREY_BOX_STEPS = 40


class SuccessfulExamples(NamedTuple):
    """The verified adversarial examples of one attack, with their images' indices in the shard."""

    attack: str
    indices: Tensor
    adv_images: Tensor


class _TransferAttack(NamedTuple):
    attacker: str
    name: str
    surrogate: Classify
    function: Callable[..., Attempt]


class LimitedKnowledgeAttackers:
    """The limited-knowledge attacks on one shard. A success also counts for every attacker with more knowledge.

    Args:
        attack_all_images: Whether to attack every correct image, as `get_robust_masks` requires. Otherwise only the
            images that could change the robust accuracy are attacked.
    """

    def __init__(
        self,
        model: DefendedClassifier,
        images: Tensor,
        labels: Tensor,
        batcher: AdaptiveBatcher,
        *,
        attack_all_images: bool,
    ) -> None:
        self._model = model
        self._images = images
        self._labels = labels
        self._batcher = batcher
        self._attack_all_images = attack_all_images
        self._grey_box_attacks = [attack for attack in model.defences.adaptive_attacks if attack.lacks_secrets]
        self._success_masks = {name: torch.zeros_like(labels, dtype=torch.bool) for name in (OBLIVIOUS, GREY_BOX)}

    def run_attacks(
        self, threat: Threat, correct_indices: Tensor, robust_indices: Tensor, seed: int
    ) -> Iterator[SuccessfulExamples]:
        """Yield each attack's adversarial examples. `robust_indices` are the images robust to white-box search."""
        generator = torch.Generator(correct_indices.device).manual_seed(seed)
        indices = correct_indices if self._attack_all_images else robust_indices
        if not self._model.defences.adaptive_attacks:
            # The white-box search began with an equivalent attack, and continued with stronger ones.
            indices = indices[~torch.isin(indices, robust_indices)]
        for attack in self._build_attacks(threat):
            if not len(indices):
                return
            run_attack = partial(attack.function, pad_to_bucket_size(attack.surrogate), generator=generator)
            batch_results = self._batcher.map(partial(self._attack_batch, run_attack, threat), indices)
            success_indices, adv_images = map(torch.cat, zip(*batch_results, strict=True))
            self._success_masks[attack.attacker][success_indices] = True
            indices = indices[~torch.isin(indices, success_indices)]
            yield SuccessfulExamples(attack.name, success_indices, adv_images)

    def get_robust_masks(self, correct_mask: Tensor, white_box_mask: Tensor) -> dict[str, Tensor]:
        """Return each attacker's mask of robust images. If no defence has a secret, grey-box equals white-box."""
        oblivious_mask = correct_mask & ~self._success_masks[OBLIVIOUS]
        grey_box_mask = oblivious_mask & ~self._success_masks[GREY_BOX] if self._grey_box_attacks else white_box_mask
        return {OBLIVIOUS: oblivious_mask, GREY_BOX: grey_box_mask}

    def _build_attacks(self, threat: Threat) -> list[_TransferAttack]:
        model = self._model
        if threat.norm in get_attack("pgd").norms:
            # Without preprocessors and detectors, the first example that fools the network always transfers.
            is_bare_network = not (model.preprocessors or model.detectors)
            oblivious_attack = partial(_run_cross_entropy_pgd, stop_when_fooled=is_bare_network)
            grey_box_attack = partial(pgd, steps=GREY_BOX_STEPS, first_step=1.0, softness=0, stop_when_fooled=False)
        else:
            oblivious_attack = _bind_settings(get_schedule(threat).initial_stages[0])
            grey_box_attack = oblivious_attack

        attacks = [_TransferAttack(OBLIVIOUS, OBLIVIOUS, model.forward_without_preprocessors, oblivious_attack)]
        for declaration in self._grey_box_attacks:
            attacks.append(
                _TransferAttack(GREY_BOX, declaration.name, declaration.build_surrogate(model), grey_box_attack)
            )
            for other in model.defences.adaptive_attacks:
                stage = other.transfer_stage
                if stage and threat.norm in stage.attack_definition.norms:
                    name = f"{declaration.name}+{other.name}"
                    attacks.append(
                        _TransferAttack(GREY_BOX, name, declaration.build_surrogate(model), _bind_settings(stage))
                    )
        return attacks

    def _attack_batch(
        self, run_attack: Callable[[Ball, Goal], Attempt], threat: Threat, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        ball = build_ball(self._images[indices], threat)
        goal = Goal(self._labels[indices])
        candidates = run_attack(ball, goal).images.detach()
        adv_images, success, _ = verify_adversarial(pad_to_bucket_size(self._model), ball, goal, candidates)
        return indices[success], adv_images[success]


def _bind_settings(stage: AttackStage) -> partial[Attempt]:
    return partial(stage.attack_definition.load(), **stage.settings)


def _run_cross_entropy_pgd(
    model: Classify, ball: Ball, goal: Goal, *, generator: torch.Generator, stop_when_fooled: bool
) -> Attempt:
    """Run `OBLIVIOUS_STEPS` constant-size PGD steps on the cross-entropy of `model` (Madry et al. 2018).

    This is the baseline attack in most defence papers.
    """

    def compute_cross_entropy(goal: Goal, logits: Tensor) -> Tensor:
        return functional.cross_entropy(logits, goal.labels, reduction="none")

    adv_images = ball.random_point(generator)
    tracker = BestAdversarialTracker(adv_images)
    for _step in range(OBLIVIOUS_STEPS):
        margins, _, gradient = compute_loss_and_gradient(model, goal, adv_images, compute_cross_entropy)
        tracker.update(adv_images, margins)
        adv_images = ball.step(adv_images, gradient, 2.5 / OBLIVIOUS_STEPS)
        if stop_when_fooled:
            adv_images, ball, goal = tracker.drop_successful(adv_images, ball, goal)
            if tracker.is_finished:
                return tracker.best
    tracker.update(adv_images, compute_margins(model, goal, adv_images))
    return tracker.best
