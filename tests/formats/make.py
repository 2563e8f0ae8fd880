"""Write the test data of a new version: `python -m tests.formats.make VERSION`. Never regenerate a released one.

The keys in these files protect nothing.
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hoplite_core.delivery.client import updater
from hoplite_core.delivery.formats.invitation import Invitation
from hoplite_core.lifecycle.backup import create_backup
from hoplite_core.storage.base import BucketAddress
from hoplite_core.workspace.layout import Workspace
from tests.support.commands import run_hoplite
from tests.support.cycles import write_settings
from tests.support.delivery import Provider


def write_test_data(output_directory):
    """Run one cycle, and save its workspace, a consumer's store and the dataset."""
    with TemporaryDirectory() as temporary_directory:
        workspace = Workspace.from_path(Path(temporary_directory, "workspace"))
        write_settings(workspace, bars={"defences": "adversarial-training+mutation", "false_positive_rate": 0.2})
        result = run_hoplite("run", "--workspace", workspace.root)
        assert result.returncode == 0, result.stderr
        store = Provider(workspace).invite_consumer(Path(temporary_directory, "home"), ["bars"])

        # Remove this machine's absolute paths, which are in the invitation and in MLflow's database.
        invitation = Invitation.read(store.invitation_file)
        updater.subscribe_to_provider(
            store, invitation.model_copy(update={"bucket": BucketAddress(url="../workspace/bucket")})
        )
        shutil.rmtree(workspace.registry_directory)

        updater.refresh_catalogue(store)
        updater.pull_releases(store)
        (store.metadata_directory / "root.json").unlink()  # a symbolic link, which every refresh recreates
        create_backup(workspace, output_directory / "workspace.zip")
        shutil.make_archive(output_directory / "home", "zip", store.directory)
        shutil.copy(workspace.root / "bars.npz", output_directory)


if __name__ == "__main__":
    write_test_data(Path(__file__).parent / sys.argv[1])
