"""Training, its GPU tests and its benchmark must run with only torch, NumPy and safetensors."""

import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT

PROGRAM = """
import importlib
import pkgutil
import sys

sys.modules.update(dict.fromkeys(["pydantic", "pyrage", "ray", "click", "PIL", "scipy"]))  # importing these now fails
from benchmarks.training import gpu
from hoplite_core import training
from tests.gpu import test_attacks, test_defences, test_training
from tests.support.bars import CLASS_COUNT
from tests.support.training import CPU, DATA, LINF, TEST, VALIDATION

for module in pkgutil.iter_modules(training.__path__, prefix="hoplite_core.training."):
    importlib.import_module(module.name)

task = gpu.BenchmarkTask(DATA, VALIDATION, TEST, CLASS_COUNT, LINF, CPU)
_, result = gpu.run_hoplite(task, budget_s=0.5, seed=0)
print(result["test"]["images"])
"""


@pytest.mark.integration
def test_run_hoplite_needs_only_torch_and_numpy():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=REPOSITORY_ROOT, text=True) == "60\n"
