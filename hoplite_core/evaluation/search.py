"""The margin-ranked search for adversarial examples under one threat.

It tracks the lowest margin seen for each image, and for each of the image's most likely wrong classes. Every stage of
a schedule attacks the candidates with the lowest margins, which are the most likely to succeed.

The early PGD stages may run in bfloat16. Their results are verified in float32, and the float32 stages that follow
begin with the images that rounding kept from the decision boundary.
"""

import math
import time
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hoplite_core.attacks.arsenal import AttackSchedule, AttackStage, ModelAccess
from hoplite_core.attacks.attempt import Attempt, Goal, exclude_classes
from hoplite_core.attacks.balls import Ball
from hoplite_core.attacks.pgd import pgd
from hoplite_core.attacks.runner import QueryCountingModel, verify_adversarial
from hoplite_core.evaluation.gradient_masking import SurrogateModel
from hoplite_core.evaluation.schedules import MAX_TARGET_CLASSES, get_min_candidate_count, merge_smoothing_variants
from hoplite_core.models.execution import AdaptiveBatcher, Classify, pad_to_bucket_size
from hoplite_core.utils.progress import ProgressEvent, report_progress

GROWTH_FACTOR = 1.7  # of a stage's candidate count, per repeat
SOFT_MAX_REPEATS = 8  # further repeats run only while the success rate is above NEGLIGIBLE_FRACTION
MAX_REPEATS = 14
NEGLIGIBLE_FRACTION = 0.005  # of the attacked images, over the last PATIENCE repeats
PATIENCE = 2  # a stage that has succeeded stops after this many consecutive repeats without a success
PROGRESS_INTERVAL_S = 30.0


class AdversarialSearch:
    """A search over one batch of correctly classified images.

    Args:
        model: The model on which success is verified.
        surrogate: The model that the attacks query.
        ball: The clean images and the threat.
        labels: The true classes, shape (N,).
        clean_logits: The surrogate's logits for the clean images, shape (N, classes).
        generator: The source of the attacks' random numbers.
        batcher: Splits each stage into batches.
        goal_type: The success criterion.

    Attributes:
        robust_mask: The images on which no attack has succeeded.
        adv_images: Each image's adversarial example or, if it has none, its lowest-margin candidate.
        broken_by: The name of the attack that succeeded on each image, or an empty string.
        black_box_success_count: The number of images on which a score-based attack was the first to succeed.
        converged: Whether the repeated stages stopped succeeding within `MAX_REPEATS`.
    """

    def __init__(
        self,
        model: Classify,
        surrogate: SurrogateModel,
        ball: Ball,
        labels: Tensor,
        *,
        clean_logits: Tensor,
        generator: torch.Generator,
        batcher: AdaptiveBatcher,
        goal_type: type[Goal] = Goal,
    ) -> None:
        self._model = model
        self._surrogate = surrogate.classify
        if not surrogate.has_estimated_gradients:
            self._surrogate = pad_to_bucket_size(surrogate.classify)
        self._bfloat16_surrogate = surrogate.bfloat16_classify and pad_to_bucket_size(surrogate.bfloat16_classify)
        self._is_smooth = surrogate.is_smooth
        self._min_candidate_count = get_min_candidate_count(ball.centres.shape[1:])
        self._surrogate_is_model = surrogate.classify is model
        self._ball = ball
        self._labels = labels
        self._generator = generator
        self._batcher = batcher
        self._goal_type = goal_type
        self._last_progress_time = time.monotonic()

        target_count = min(MAX_TARGET_CLASSES, clean_logits.shape[1] - 1)
        target_logits, self._target_classes = exclude_classes(clean_logits, labels).topk(target_count)
        self._target_margins = clean_logits.gather(1, labels[:, None]) - target_logits
        self._margins = self._target_margins[:, 0].clone()
        self._clean_margins = self._margins.clone()
        # By image index: whether its first Square Attack lowered the margin more than all earlier attacks together.
        self._is_square_better_by_index: dict[int, bool] = {}

        self.robust_mask = torch.ones_like(labels, dtype=torch.bool)
        self.adv_images = ball.centres.clone()
        self.broken_by = [""] * len(labels)
        self.black_box_success_count = 0
        self.converged = True

    @property
    def robust_count(self) -> int:
        return int(self.robust_mask.sum())

    @property
    def has_misleading_gradients(self) -> bool:
        """Whether Square Attack lowered most margins more than gradient attacks did, even if no attack succeeded."""
        return sum(self._is_square_better_by_index.values()) > max(2, len(self._is_square_better_by_index) / 2)

    def warm_start(self, attack_name: str, adv_images: Tensor) -> None:
        """Verify `adv_images`, and record them as the starting points of stages with `start="worst"`."""
        unknown_margins = torch.full_like(self._margins, torch.nan)
        self._margins.fill_(torch.inf)

        def record_batch(indices: Tensor) -> None:
            self._record_attempt(attack_name, indices, Attempt(adv_images[indices], unknown_margins[indices]))

        self._batcher.map(record_batch, torch.arange(len(adv_images), device=adv_images.device))

    def run(self, schedule: AttackSchedule) -> None:
        """Run all stages of `schedule` on the images that are still robust."""
        if self._is_smooth:
            schedule = merge_smoothing_variants(schedule)
        # Without repeated stages, as with selected attacks, nothing would find the examples that rounding hides.
        approximation = self._bfloat16_surrogate if schedule.repeated_stages else None
        for stage in schedule.initial_stages:
            is_early_pgd = stage.attack == "pgd" and stage is not schedule.initial_stages[-1]
            self._run_stage(stage, approximation=approximation if is_early_pgd else None)
        converged = self._repeat_stages_until_converged(schedule.repeated_stages)
        for stage in schedule.plugin_stages:
            self._run_stage(stage)
        self.converged = (self.converged and converged) or self.robust_count == 0

    def _repeat_stages_until_converged(self, stages: Sequence[AttackStage]) -> bool:
        """Repeat each of `stages` on more candidates until it stops succeeding or successes become negligible.

        Return False if the search has not converged after `MAX_REPEATS` repeats.
        """
        # Each stage has a count of consecutive failures, which starts so that a failed first run stops it.
        active_stages = [(stage, PATIENCE - 1) for stage in stages]
        robust_counts = [self.robust_count]
        for repeat in range(MAX_REPEATS):
            min_count = math.ceil(self._min_candidate_count * GROWTH_FACTOR**repeat)
            next_stages = []
            for stage, failure_count in active_stages:
                failure_count = 0 if self._run_stage(stage, min_count) else failure_count + 1
                if failure_count < PATIENCE:
                    next_stages.append((stage.scale_fraction(GROWTH_FACTOR), failure_count))
            active_stages = next_stages
            robust_counts.append(self.robust_count)
            if not active_stages:
                return True
            if repeat + 1 >= SOFT_MAX_REPEATS:
                recent_success_count = robust_counts[-1 - PATIENCE] - robust_counts[-1]
                if recent_success_count <= max(1, NEGLIGIBLE_FRACTION * len(self.robust_mask)):
                    return True
        return False

    def _run_stage(self, stage: AttackStage, min_count: int = 0, approximation: Classify | None = None) -> int:
        """Run `stage` on the lowest-margin candidates, and return the number of images that became non-robust.

        If `approximation` is set, the attack queries it instead of the surrogate.
        """
        robust_count = self.robust_count
        margins = self._target_margins if stage.per_target_class else self._margins[:, None]
        candidates = self.robust_mask[:, None].expand_as(margins).nonzero()
        if robust_count and stage.fraction * robust_count < len(candidates):
            ranking = margins[self.robust_mask].flatten().argsort(stable=True)
            count = max(
                self._min_candidate_count, min(min_count, robust_count), math.ceil(stage.fraction * robust_count)
            )
            candidates = candidates[ranking[:count]]
        access = stage.attack_definition.access
        attacked_model = approximation or self._restrict_model(access)
        self._batcher.map(partial(self._attack_candidates, stage, attacked_model), candidates)
        success_count = robust_count - self.robust_count
        if access == "scores":
            self.black_box_success_count += success_count
        return success_count

    def _attack_candidates(self, stage: AttackStage, attacked_model: Classify, candidates: Tensor) -> None:
        """Run `stage` on one batch of `candidates`, whose rows are (image index, target class rank)."""
        indices, target_ranks = candidates[self.robust_mask[candidates[:, 0]]].T
        if not len(indices):
            return
        ball = self._ball[indices]
        target_classes = self._target_classes[indices, target_ranks] if stage.per_target_class else None
        goal = self._goal_type(self._labels[indices], rivals=target_classes)
        settings = dict(stage.settings)
        if stage.start != "own":
            settings["start"] = ball.centres if stage.start == "clean" else self.adv_images[indices]
        attempt = stage.attack_definition.load()(attacked_model, ball, goal, generator=self._generator, **settings)

        if stage.attack == "square":
            self._compare_square_with_gradients(indices, attempt.margins)
        attack_name = stage.attack
        if stage.per_target_class:
            attack_name = f"targeted-{stage.attack}"
            previous_margins = self._target_margins[indices, target_ranks]
            self._target_margins[indices, target_ranks] = previous_margins.fmin(attempt.margins)
        self._record_attempt(attack_name, indices, attempt)
        if stage.refinement_steps:
            refined = pgd(
                self._surrogate,
                ball,
                goal,
                start=attempt.images,
                steps=stage.refinement_steps,
                first_step=0.5,
                softness=0.1,
            )
            self._record_attempt(f"{stage.attack}+pgd", indices, refined)
        self._report_progress_if_due()

    def _restrict_model(self, access: ModelAccess) -> Classify:
        if access == "network":
            return self._model
        if access == "gradients":
            return self._surrogate
        return QueryCountingModel(self._surrogate, access)

    def _compare_square_with_gradients(self, indices: Tensor, square_margins: Tensor) -> None:
        margins = self._margins[indices]
        is_square_better = margins - square_margins > self._clean_margins[indices] - margins
        outcomes = dict(zip(indices.tolist(), is_square_better.tolist(), strict=True))
        self._is_square_better_by_index = outcomes | self._is_square_better_by_index

    @torch.no_grad()
    def _record_attempt(self, attack_name: str, indices: Tensor, attempt: Attempt) -> None:
        """Verify the images of `attempt` that report a success or a lower margin, and store the improvements."""
        needs_verification = ~(attempt.margins >= self._margins[indices]) | (attempt.margins <= 0)  # true for NaN
        if not needs_verification.any():
            return
        indices = indices[needs_verification]
        goal = self._goal_type(self._labels[indices])
        adv_images, success, margins = verify_adversarial(
            self._surrogate, self._ball[indices], goal, attempt.images[needs_verification].detach()
        )
        if not self._surrogate_is_model:
            success = goal.reached(pad_to_bucket_size(self._model)(adv_images))

        # An image may occur once per target class. Keep its first success, or else its lowest margin.
        best_margins = self._margins.tolist()
        best_candidates = {}  # from an image index to an index into `adv_images`
        outcomes = zip(indices.tolist(), margins.tolist(), success.tolist(), strict=True)
        for candidate_index, (image_index, margin, is_success) in enumerate(outcomes):
            if not self.broken_by[image_index] and (is_success or margin < best_margins[image_index]):
                best_margins[image_index] = margin
                best_candidates[image_index] = candidate_index
                self.broken_by[image_index] = attack_name if is_success else ""
        image_indices = indices.new_tensor(list(best_candidates))
        candidate_indices = indices.new_tensor(list(best_candidates.values()))
        self._margins[image_indices] = margins[candidate_indices].to(self._margins)
        self.adv_images[image_indices] = adv_images[candidate_indices]
        self.robust_mask[image_indices] = ~success[candidate_indices]

    def _report_progress_if_due(self) -> None:
        if time.monotonic() - self._last_progress_time >= PROGRESS_INTERVAL_S:
            self._last_progress_time = time.monotonic()
            report_progress(ProgressEvent(f"{self.robust_count} of {len(self.robust_mask)} images are still robust"))
