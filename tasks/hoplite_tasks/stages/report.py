"""Building the `RunReport` of a run. Every key is written explicitly, so renaming a field cannot change the format."""

from collections import Counter
from typing import Any

from hoplite_core.datasets.dataset import SPLITS
from hoplite_core.datasets.issues import CleaningReport
from hoplite_core.evaluation.evaluator import describe_adaptive_attacks, describe_evaluation_settings
from hoplite_core.lifecycle.prepared_data import PreparedData
from hoplite_core.lifecycle.replay import ReplaySelection
from hoplite_core.lifecycle.run_context import RunContext
from hoplite_core.lifecycle.stage_results import Challenger, ChallengerEvaluation, SubmissionAccuracy
from hoplite_core.optim.config import Hyperparameters
from hoplite_core.reports.image_table import get_package_versions
from hoplite_core.reports.run_report import RunReport, write_report
from hoplite_core.training.defence_search import DefenceSearchResult, TrialResult
from hoplite_core.training.detectors import DetectorTrial
from hoplite_core.training.validation import ValidationMetrics
from hoplite_core.utils.filesystem import compute_file_sha256
from hoplite_core.workspace.run_directory import (
    CLEANING_REPORT_FILE,
    DATA_LOCK_FILE,
    EVALUATION_FILE,
    ONNX_FILE,
    PER_IMAGE_FILE,
    WEIGHTS_FILE,
)

_HASHED_FILES = (WEIGHTS_FILE, ONNX_FILE, EVALUATION_FILE, PER_IMAGE_FILE, DATA_LOCK_FILE)


def write_run_report(
    context: RunContext,
    data: PreparedData,
    challenger: Challenger,
    evaluation: ChallengerEvaluation,
    replay: ReplaySelection,
) -> None:
    """Write the run's report, dvc.lock and cleaning report to `context.directory`, so that the run is reproducible."""
    context.directory.write_file(DATA_LOCK_FILE, data.lock.encode())
    context.directory.write_file(CLEANING_REPORT_FILE, data.report_path.read_bytes())
    defences = challenger.training.model.defences
    search = challenger.defence_search
    submission_accuracy = evaluation.submission_accuracy
    report = {
        "format": 1,
        "name": context.name,
        "champion": context.champion_number,
        "cycle": context.run_id,
        "seed": context.seed,
        "threats": [str(threat) for threat in context.threats],
        "plug_in_attacks": context.plugin_attacks,
        "defences": defences.names,
        "defence_settings": defences.settings,
        "false_positive_rate": context.settings.false_positive_rate if defences.detector_count else None,
        "race": _serialize_defence_search(search) if search else None,
        "detectors_tried": [_serialize_detector_trial(trial) for trial in challenger.training.detector_trials],
        "data": _serialize_data(context, data),
        "training": _serialize_training(context, challenger, replay),
        "curve": [_serialize_validation(metrics) for metrics in challenger.training.state.validation_history],
        "evaluation": {
            "seconds": evaluation.duration_s,
            "attacks": describe_evaluation_settings(context.threats) | describe_adaptive_attacks(defences),
            "per_image": EVALUATION_FILE,
        },
        "test": evaluation.test.summary() | {"warnings": list_warnings(context, evaluation)},
        "conditions": evaluation.corruption_metrics,
        "before": _serialize_pretrained_result(context, evaluation),
        "gate": evaluation.gate.summary(),
        "field": _serialize_submission_accuracy(submission_accuracy) if submission_accuracy else None,
        "rivals": {
            number: comparison.baseline.summary() | {"challenger": comparison.challenger.summary()}
            for number, comparison in evaluation.comparisons.items()
        },
        "hashes": {file_name: compute_file_sha256(context.directory / file_name) for file_name in _HASHED_FILES},
        "versions": get_package_versions(),
    }
    write_report(context.directory.path, RunReport.model_validate(report))


def list_warnings(context: RunContext, evaluation: ChallengerEvaluation) -> list[str]:
    """Return the reasons why the challenger's test accuracies may be too high."""
    pretrained_warnings = context.pretrained.warnings if context.pretrained else []
    return [*evaluation.test.warnings, *pretrained_warnings]


def _compute_validation_gain(context: RunContext, challenger: Challenger) -> float | None:
    """Return the validation gain of `challenger` over the champion, or None if incomparable. Used only for budgets."""
    champion = context.champion
    if champion is None or set(champion.manifest.threats) != set(map(str, context.threats)):
        return None
    if champion.record.validation_accuracy is None or challenger.validation_accuracy is None:
        return None
    return challenger.validation_accuracy - champion.record.validation_accuracy


def _serialize_data(context: RunContext, data: PreparedData) -> dict[str, Any]:
    dataset = data.dataset
    cleaning = CleaningReport.read(data.report_path)
    return {
        "version": dataset.version,
        "reused": data.is_reused,
        "classes": dataset.classes,
        "shape": dataset.shape.to_dict(),
        "splits": {split: len(getattr(dataset, split)) for split in SPLITS},
        "rejected": data.rejected_count,
        "left_out": dict(Counter(issue.kind for issue in cleaning.rejected)),
        "doubted": dict(Counter(issue.kind for issue in cleaning.flagged)),
        "screened": cleaning.screened,
        "unscreened_classes": cleaning.unscreened_classes,
        "poison_in_champion": context.poisoned_image_count,
    }


def _serialize_training(context: RunContext, challenger: Challenger, replay: ReplaySelection) -> dict[str, Any]:
    training = challenger.training
    state = training.state
    return {
        "budget": context.settings.budget,
        "seconds": training.elapsed_s,
        "device": training.device,
        "warm_start": challenger.warm_start,
        "workers": training.worker_count,
        "resumed": [
            {"step": resumption.step, "seconds": resumption.elapsed_s} for resumption in challenger.resumptions
        ],
        "architecture": str(training.model.architecture),
        **_serialize_hyperparameters(training.hyperparameters),
        "hardened": training.model.defences.trains_against_threats,  # otherwise validation ran no attack
        "epochs": state.epochs,
        "steps": state.steps,
        "examples_used": training.examples_used,
        "store_version": replay.store_index.version,
        "examples_rehearsed": len(replay.buffer.labels),
        "validation_gain": _compute_validation_gain(context, challenger),
        "collapses": state.catastrophic_overfitting_count,
        "final_eps_scale": state.guard.max_eps_scale,
        "interpolation": state.guard.interpolation,
        "kept_step": state.best_metrics.step if state.best_metrics else None,
    }


def _serialize_hyperparameters(hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Serialize `hyperparameters`, except the logit adjustment, which has a value for each class."""
    augmentation = hyperparameters.augmentation
    return {
        "batch_size": hyperparameters.batch_size,
        "learning_rate": hyperparameters.learning_rate,
        "weight_decay": hyperparameters.weight_decay,
        "optimiser": hyperparameters.optimizer,
        "recipe": hyperparameters.recipe,
        "attack_steps": hyperparameters.attack_steps,
        "step_size": hyperparameters.step_size,
        "overshoot": hyperparameters.eps_multiplier,
        "ramp": hyperparameters.eps_warmup_fraction,
        "stressed": hyperparameters.oversampled_threats,
        "ramp_levels": hyperparameters.eps_warmup_levels,
        "averaging": hyperparameters.ema_rate,
        "awp": hyperparameters.awp,
        "augmentation": {
            "shift": augmentation.shift,
            "tilt": augmentation.rotation,
            "mirror": augmentation.mirror,
            "brightness": augmentation.brightness,
            "contrast": augmentation.contrast,
            "tint": augmentation.tint,
            "crop": augmentation.crop,
        },
        "anchor_weight": hyperparameters.anchor_weight,
        "resolutions": [
            {"height": size.height, "width": size.width, "until": end}
            for size, end in hyperparameters.resolution_schedule
        ],
        "checks": hyperparameters.validation_count,
        "bfloat16": hyperparameters.bfloat16,
        "cuda_graphs": hyperparameters.cuda_graphs,
    }


def _serialize_validation(metrics: ValidationMetrics) -> dict[str, Any]:
    return {
        "step": metrics.step,
        "seconds": metrics.elapsed_s,
        "loss": metrics.loss,
        "clean_accuracy": metrics.clean_accuracy,
        "one_step_accuracy": metrics.fgsm_accuracy,
        "attacked_accuracy": metrics.robust_accuracy,
    }


def _serialize_detector_trial(trial: DetectorTrial) -> dict[str, Any]:
    return {
        "detector": trial.detector,
        "added": trial.added,
        "reason": trial.reason,
        "cost": trial.relative_flops,
        "caught": trial.detection_rates,
    }


def _serialize_trial(trial: TrialResult) -> dict[str, Any]:
    return {
        "defences": trial.defences,
        "network": trial.network,
        "images": trial.image_count,
        "robust_accuracy": trial.robust_accuracy,
        "lead": trial.gain,
        "p_value": trial.p_value,
        "seconds": trial.elapsed_s,
    }


def _serialize_submission_accuracy(accuracy: SubmissionAccuracy) -> dict[str, Any]:
    return {
        "examples": accuracy.example_count,
        "challenger": accuracy.challenger_correct,
        "champion": accuracy.champion_correct,
        "new": accuracy.has_new_batch,
    }


def _serialize_defence_search(search: DefenceSearchResult) -> dict[str, Any]:
    return {
        "winner": search.defences,
        "network": str(search.architecture_style) if search.architecture_style else None,
        "reason": search.reason,
        "seconds": search.elapsed_s,
        "heats": [[_serialize_trial(trial) for trial in rung] for rung in search.rungs],
    }


def _serialize_pretrained_result(context: RunContext, evaluation: ChallengerEvaluation) -> dict[str, Any] | None:
    pretrained = context.pretrained
    if not (pretrained and evaluation.pretrained):
        return None
    return {"model": pretrained.title, "new_head": pretrained.needs_new_head, **evaluation.pretrained.summary()}
