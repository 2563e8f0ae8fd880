import os
import subprocess
import sys

import pytest

from hoplite_core.datasets import decode_pool
from hoplite_core.errors import HopliteError
from tests.support.datasets import write_source

COUNT_WORKER_PROCESSES = """
import os
import loky
from hoplite_core.datasets.decode_pool import map_batches

loky.cpu_count = lambda: 2
results = map_batches(lambda batch: [os.getpid()] * len(batch), enumerate([b"a"] * 3000), batch_size=1000)
print(len({pid for _, pid in results} - {os.getpid()}))
"""


def test_map_batches_reports_killed_worker(monkeypatch):
    monkeypatch.setattr(decode_pool, "_MIN_FILES_FOR_PROCESSES", 0)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    parent_pid = os.getpid()

    def exit_in_worker(batch):
        if os.getpid() != parent_pid:
            os._exit(1)
        return batch

    with pytest.raises(HopliteError, match="killed"):
        list(decode_pool.map_batches(exit_in_worker, enumerate([b"a", b"b"]), batch_size=2))


def test_map_batches_workers_import_nothing_from_current_directory(tmp_path):
    write_source(tmp_path, {f"{module}.py": b"open('imported', 'w')" for module in ("random", "queue", "signal")})
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}

    worker_count = subprocess.check_output(
        [sys.executable, "-P", "-c", COUNT_WORKER_PROCESSES], cwd=tmp_path, env=environment
    )

    assert int(worker_count) == 1
    assert not (tmp_path / "imported").exists()
