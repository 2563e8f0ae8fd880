"""The adaptive attacks that several defences declare."""

from hoplite_core.attacks.wrappers import EOT
from hoplite_core.defences.base import AdaptiveAttack, DefendedClassifier
from hoplite_core.defences.schedules import APGD_T_SCHEDULE, SOFT_BPDA_SCHEDULE, SOFT_BPDA_TRANSFER_STAGE


def _build_eot_surrogate(model: DefendedClassifier) -> EOT:
    return EOT(lambda images: model.network(model.sample_view(images, None)), draws=model.defences.view_count)


EOT_ATTACK = AdaptiveAttack("eot", _build_eot_surrogate, lacks_secrets=True)
"""For randomized transformations: expectation over newly sampled views."""

APGD_T = AdaptiveAttack("dlr", schedule=APGD_T_SCHEDULE)
"""For training penalties, which can flatten the gradient that a few-step attack follows: APGD on the DLR loss."""

SOFT_BPDA = AdaptiveAttack(
    "soft-bpda", schedule=SOFT_BPDA_SCHEDULE, against="both", transfer_stage=SOFT_BPDA_TRANSFER_STAGE
)
"""For transformations that quantize: descent through a smooth approximation of rounding."""
