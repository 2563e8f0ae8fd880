"""The package that docs/write-a-plugin.md builds, installed from the page's own code."""

import re
import sys
import tomllib

import pytest
import torch

from hoplite_core.attacks.runner import run_attack
from hoplite_core.defences.export import export_classifier
from hoplite_core.defences.serialization import deserialize_classifier
from hoplite_core.evaluation.evaluator import evaluate_shard
from hoplite_core.threats import Threat
from tests.support.defences import IMAGES, LABELS, THREAT, get_defended_model, train_with_defences
from tests.support.paths import REPOSITORY_ROOT

GUIDE = (REPOSITORY_ROOT / "docs/write-a-plugin.md").read_text()


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def installed_package(tmp_path, install_entry_points):
    modules = {re.match(r"# (\w+)\.py", code)[1]: code for code in find_code_blocks("python")}
    for name, code in modules.items():
        (tmp_path / f"{name}.py").write_text(code)
    (pyproject,) = find_code_blocks("toml")
    install_entry_points(tomllib.loads(pyproject)["project"]["entry-points"])
    yield
    for name in modules:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("threat", [THREAT, Threat("l2", 2)])
def test_example_attack_succeeds_on_undefended_model(threat):
    assert run_attack("mi-fgsm", get_defended_model("none"), IMAGES, LABELS, threat).fooled.all()


def test_example_defence_is_trained_evaluated_and_exported():
    spec = re.search(r"--defences (\S+)", GUIDE)[1]
    model = deserialize_classifier(train_with_defences(spec, steps=10).weights)
    assert model.defences.settings["example-blur"] == {"radius": 2}
    assert not torch.equal(model(IMAGES), model.forward_without_preprocessors(IMAGES))
    assert evaluate_shard(model, IMAGES[:4], LABELS[:4], [THREAT], seed=0).result.robust_accuracy == 0
    assert export_classifier(model).onnx
