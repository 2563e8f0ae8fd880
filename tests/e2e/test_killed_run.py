"""Rerunning `hoplite run` after a run with two workers is killed with SIGKILL."""

import json
import signal
from pathlib import Path

import numpy as np
import psutil

from tests.support.bars import make_bar_dataset
from tests.support.commands import run_hoplite


def test_run_resumes_after_sigkill_and_leaves_no_process(tmp_path):
    part = make_bar_dataset(600)
    source = tmp_path / "bars.npz"
    np.savez(source, images=part.images, labels=part.labels)
    settings_path = tmp_path / "hoplite.toml"
    for name, worker_count, budget in [("oversized", 100_000, "1s"), ("bars", 2, "20s")]:
        assert (
            run_hoplite("add", name, source, "--eps", "0.1", "--budget", budget, "--workspace", tmp_path).returncode
            == 0
        )
        settings = settings_path.read_text()
        settings_path.write_text(settings.replace(f'= "{budget}"', f'= "{budget}"\nworkers = {worker_count}'))

    killed = run_hoplite(
        "run", "bars", "--workspace", tmp_path, stop=(signal.SIGKILL, "validation"), watch_sockets=True
    )
    resumed = run_hoplite("run", "--json", "--workspace", tmp_path, watch_sockets=True)

    assert killed.returncode == -signal.SIGKILL
    oversized, bars = resumed.json["hoplites"]
    assert "workers=100000" in oversized["reason"]
    assert bars["release"] == 1
    report = json.loads(Path(bars["report"]).read_bytes())
    training = report["training"]
    (resumption,) = training["resumed"]
    assert report["seed"] == 0
    assert training["workers"] == 2
    assert f"bars: resuming from the checkpoint at step {resumption['step']:,}," in resumed.stderr
    assert 0 < resumption["step"] < training["steps"]
    assert 0 < resumption["seconds"] < training["seconds"]  # the total includes the killed attempt
    for line in resumed.stderr.splitlines():
        assert line.startswith(("bars: ", "oversized: ", "Error: oversized: "))
    assert not (tmp_path / ".scratch/stages/bars").exists()
    assert killed.addresses | resumed.addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert psutil.wait_procs(killed.processes | resumed.processes, timeout=10)[1] == []
