import subprocess
import sys
from pathlib import Path

import psutil

from hoplite_core.utils.processes import discover_service
from tests.support.commands import list_surviving_processes, wait_until

PARENT_SCRIPT = """
import sys, time
from pathlib import Path
from hoplite_core.utils import processes
root = Path(sys.argv[1])
with (
    processes.spawn_python_module(["timeit", "-n1", "import os; os.system('sleep 600')"], root / "log"),
    processes.create_temporary_directory("hoplite-test") as directory,
    processes.register_service(root / "service.json", {"directory": str(directory)}),
):
    time.sleep(600)
"""


def test_spawn_python_module_cleans_up_after_parent_is_killed(tmp_path):
    service_file = tmp_path / "service.json"
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT, tmp_path]) as parent:
        temporary_directory = Path(wait_until(lambda: discover_service(service_file))["directory"])
        parent_process = psutil.Process(parent.pid)
        wait_until(lambda: any(child.name() == "sleep" for child in parent_process.children(recursive=True)))
        descendants = parent_process.children(recursive=True)
        assert temporary_directory.is_dir()
        assert service_file.stat().st_mode & 0o077 == 0
        parent.kill()
    assert list_surviving_processes(descendants) == []
    assert not temporary_directory.exists()
    assert discover_service(service_file) == {}
