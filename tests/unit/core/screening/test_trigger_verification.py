import pytest

from hoplite_core.screening.trigger_verification import VerifiedTrigger


@pytest.mark.parametrize(
    ("is_synthetic", "source_classes", "covers_class_majority", "expected"),
    [
        pytest.param(True, "single", True, True, id="source-specific backdoor"),
        pytest.param(True, "target", False, True, id="clean-label backdoor"),
        pytest.param(True, "target", True, False, id="logo"),
        pytest.param(False, "multiple", True, True, id="JPEG-compressed backdoor"),
        pytest.param(False, "single", False, False, id="scratch"),
        pytest.param(False, "target", False, False, id="natural feature"),
    ],
)
def test_is_certain_separates_backdoors_from_class_features(
    is_synthetic, source_classes, covers_class_majority, expected
):
    verified = VerifiedTrigger(None, attack_success_rate=1.0, is_synthetic=is_synthetic, source_classes=source_classes)
    assert verified.is_certain(covers_class_majority=covers_class_majority) == expected
