import numpy as np
import pytest
import torch

from hoplite_core.screening.label_errors import (
    LabelIssue,
    compute_confident_joint,
    find_label_issues,
    merge_label_issues,
)

IMAGE_COUNT = 4000
CLASS_COUNT = 5


def simulate_logits(separation):
    """Return calibrated logits for Gaussian classes whose means are `separation` from 0, and the true labels."""
    rng = np.random.default_rng(0)
    true_labels = rng.integers(CLASS_COUNT, size=IMAGE_COUNT)
    features = rng.normal(size=(IMAGE_COUNT, CLASS_COUNT)) + separation * np.eye(CLASS_COUNT)[true_labels]
    return torch.tensor(separation * features, dtype=torch.float32), true_labels


def list_label_issues(logits, labels, **options):
    return list(find_label_issues(lambda indices: logits[indices], labels, np.arange(len(labels)), **options))


def test_compute_confident_joint_matches_worked_example():
    probabilities = torch.tensor([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8], [0.55, 0.45], [0.1, 0.9], [0.8, 0.2], [0.4, 0.6]])
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 1])
    # The thresholds are 0.5875 and 0.5667, and the fourth image reaches neither.
    assert compute_confident_joint(probabilities, labels).tolist() == [[2, 1], [1, 2]]


def test_find_label_issues_ignores_errors_of_weak_model():
    logits, true_labels = simulate_logits(separation=1.5)
    assert np.mean(logits.argmax(1).numpy() != true_labels) > 0.3
    assert len(list_label_issues(logits, true_labels)) < 20


def test_find_label_issues_requires_evidence_of_noise_from_weak_model():
    logits, labels = simulate_logits(separation=1.5)
    logits = logits[:360] * torch.tensor(np.random.default_rng(1).lognormal(0, 0.6, (360, 1)), dtype=torch.float32)
    assert len(list_label_issues(logits, labels[:360], is_ridge=True)) >= 5
    assert len(list_label_issues(logits, labels[:360])) <= 1


def test_find_label_issues_finds_frequent_errors_with_weak_model():
    logits, true_labels = simulate_logits(separation=2)
    labels = np.where(np.arange(IMAGE_COUNT) < 400, (true_labels + np.arange(IMAGE_COUNT) % 4 + 1) % 5, true_labels)
    assert np.mean(logits.argmax(1).numpy() == labels) < 0.8
    assert sum(issue.image_index < 400 for issue in list_label_issues(logits, labels)) > 200


def test_find_label_issues_finds_single_error():
    logits, true_labels = simulate_logits(separation=6)
    labels = true_labels.copy()
    labels[7] = (true_labels[7] + 1) % CLASS_COUNT
    expected = LabelIssue(image_index=7, predicted_label=true_labels[7], probability=pytest.approx(1, abs=0.01))
    assert list_label_issues(logits, labels) == [expected]


@pytest.mark.parametrize("shifts", [(1, 2, 3, 4), (1,)], ids=["uniform noise", "pair noise"])
@pytest.mark.parametrize("logit_scale", [0.5, 2])
def test_find_label_issues_approaches_bayes_optimal_f1(shifts, logit_scale):
    flip_count = 400
    logits, true_labels = simulate_logits(separation=2.5)
    indices = np.arange(IMAGE_COUNT)
    is_flipped = indices < flip_count
    labels = true_labels.copy()
    labels[is_flipped] = (true_labels[is_flipped] + np.resize(shifts, flip_count)) % CLASS_COUNT

    probabilities = logits.softmax(1).numpy()
    wrong_likelihood = 0.1 * np.mean([probabilities[indices, (labels - shift) % CLASS_COUNT] for shift in shifts], 0)
    correct_likelihood = 0.9 * probabilities[indices, labels]
    bayes_detections = np.flatnonzero(wrong_likelihood / (wrong_likelihood + correct_likelihood) > 0.4)

    def compute_f1(detections):
        return 2 * is_flipped[detections].sum() / (len(detections) + flip_count)

    detections = [issue.image_index for issue in list_label_issues(logit_scale * logits, labels)]
    assert compute_f1(detections) > compute_f1(bayes_detections) - 0.03 > 0.75


@pytest.mark.parametrize(
    ("backbone_indices", "expected_wrong", "expected_disputed"),
    [([0, 1, 5], [0, 1, 5, 3], [2]), ([5], [5, 0, 1, 2, 3], []), ([], [0, 1, 2, 3], [])],
    ids=["confirming backbone", "poisoned backbone", "memorized labels"],
)
def test_merge_label_issues_retains_every_proxy_issue(backbone_indices, expected_wrong, expected_disputed):
    proxy_issues = [LabelIssue(index, 0, 0.7) for index in range(4)]
    backbone_issues = [LabelIssue(index, 0, 0.9) for index in backbone_indices]

    wrong, disputed = merge_label_issues(proxy_issues, backbone_issues, is_rechecked=np.arange(6) != 3)

    assert [issue.image_index for issue in wrong] == expected_wrong
    assert [issue.image_index for issue in disputed] == expected_disputed
