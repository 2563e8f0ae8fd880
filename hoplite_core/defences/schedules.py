"""The schedules of the adaptive attacks that several defences share."""

from hoplite_core.attacks.arsenal import (
    ALL_CANDIDATES,
    Attack,
    AttackSchedule,
    AttackStage,
    CustomAttackStage,
    StartPoint,
)

_ORTHOGONAL_PGD = Attack("hoplite_core.attacks.orthogonal_pgd:orthogonal_pgd", ("linf", "l2", "l1", "l0", "patch"))
_SOFT_BPDA = Attack("hoplite_core.attacks.soft_bpda:soft_bpda", ("linf", "l2", "l1"))


def _build_orthogonal_pgd_stage(
    *, steps: int, fraction: float, start: StartPoint = "own", per_target_class: bool = False, jointly: bool = False
) -> CustomAttackStage:
    return CustomAttackStage(
        "joint-pgd" if jointly else "orthogonal-pgd",
        fraction,
        settings={"steps": steps, "jointly": jointly},
        per_target_class=per_target_class,
        start=start,
        custom_attack=_ORTHOGONAL_PGD,
    )


def _build_soft_bpda_stage(*, fraction: float, per_target_class: bool = False, **settings: float) -> CustomAttackStage:
    return CustomAttackStage("staircase", fraction, settings, per_target_class, custom_attack=_SOFT_BPDA)


APGD_T_SCHEDULE = AttackSchedule([AttackStage("apgd", ALL_CANDIDATES, {"steps": 40, "loss": "dlr", "rivals": 3})])

# Some stages try each target class, because the closest wrong class is often not the best one for evading a detector.
ORTHOGONAL_PGD_SCHEDULE = AttackSchedule(
    initial_stages=(
        _build_orthogonal_pgd_stage(steps=30, fraction=ALL_CANDIDATES, start="worst"),
        _build_orthogonal_pgd_stage(steps=30, fraction=ALL_CANDIDATES, jointly=True),
        _build_orthogonal_pgd_stage(steps=20, fraction=3.0, per_target_class=True, jointly=True),
    ),
    repeated_stages=(
        _build_orthogonal_pgd_stage(steps=100, fraction=0.1, per_target_class=True),
        _build_orthogonal_pgd_stage(steps=100, fraction=0.1, start="worst", jointly=True),
    ),
)

# A larger `last_blur` works best against JPEG, and a smaller one against bit-depth reduction.
SOFT_BPDA_SCHEDULE = AttackSchedule(
    initial_stages=(
        _build_soft_bpda_stage(steps=30, last_blur=0.01, fraction=ALL_CANDIDATES),
        _build_soft_bpda_stage(steps=30, last_blur=0.02, fraction=1.5, per_target_class=True),
    ),
    repeated_stages=(
        _build_soft_bpda_stage(steps=80, last_blur=0.02, fraction=0.1, per_target_class=True),
        _build_soft_bpda_stage(steps=60, last_blur=0.003, fraction=0.1, per_target_class=True),
    ),
)
SOFT_BPDA_TRANSFER_STAGE = _build_soft_bpda_stage(
    steps=40, last_blur=0.01, stop_when_fooled=False, fraction=ALL_CANDIDATES
)
