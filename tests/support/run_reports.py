"""A synthetic run report."""


def make_run_report(run_id, data_version="v", robust_accuracy=0.5, **entries):
    """Return the minimal valid content of `report.json` as a dict, updated with `entries`."""
    accuracies = {"images": 9, "clean_accuracy": 1.0, "robust_accuracy": robust_accuracy}
    split_summary = accuracies | {"worst_class": accuracies | {"label": 0}, "warnings": []}
    return {
        "format": 1,
        "name": "signs",
        "cycle": run_id,
        "seed": 0,
        "threats": [],
        "defences": [],
        "data": {"version": data_version, "classes": ["stop"]},
        "training": {"seconds": 1.0, "validation_gain": None},
        "curve": [],
        "evaluation": {"seconds": 1.0},
        "test": split_summary,
        "gate": split_summary,
        "conditions": {},
        "before": None,
        **entries,
    }
