"""The provider's commands on a machine with a GPU, which Ray allocates to each stage in turn."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.commands import list_surviving_processes, run_hoplite

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_run_trains_two_releases_on_gpu_for_cpu_inference(tmp_path):
    def run_command(*arguments, **variables):
        result = run_hoplite(*arguments, "--json", cwd=tmp_path, **variables)
        assert result.returncode == 0, result.stderr
        assert not list_surviving_processes(result.processes)
        return result.json

    run_command("add", "digits", "digits", "--eps", "0.1", "--budget", "8s")
    (first,) = run_command("run")["hoplites"]
    settings_path = tmp_path / "hoplite-workspace/hoplite.toml"
    settings_path.write_text(settings_path.read_text().replace('eps = "0.1"', 'eps = "0.3"'))
    (second,) = run_command("run")["hoplites"]

    for release, run in enumerate([first, second], start=1):
        assert run["release"] == release
        assert run["robust_accuracy"] > 0.7
    training = json.loads(Path(second["report"]).read_bytes())["training"]
    assert training["device"] == "cuda"
    assert training["warm_start"] == 1
    samples = sorted((tmp_path / "hoplite-workspace/samples/digits").glob("*.png"))
    assert samples
    assert len(run_command("predict", "digits", *samples, CUDA_VISIBLE_DEVICES="")["predictions"]) == len(samples)
