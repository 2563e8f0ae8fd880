"""A cycle on an existing Ray cluster and an S3 bucket, selected only by settings."""

import os
import re
from unittest import mock

import numpy as np
import pytest
from ray.cluster_utils import Cluster

from hoplite_core.utils import environment
from tests.support.bars import make_bar_dataset
from tests.support.commands import run_hoplite


@pytest.fixture
def cluster_address(tmp_path):
    """The address of a Ray cluster of two nodes with one CPU each."""
    with mock.patch.dict(os.environ, HOME=str(environment.create_ray_home(tmp_path / "ray-home"))):
        node_options = {"num_cpus": 1, "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, head_node_args=node_options | {"include_dashboard": False})
        cluster.add_node(**node_options)
    yield cluster.address
    cluster.shutdown()


def test_run_trains_concurrently_on_two_nodes_and_publishes_to_s3(cluster_address, s3_bucket, tmp_path):
    part = make_bar_dataset(135)  # too few images to screen for poison, which would take most of the time
    np.savez(tmp_path / "bars.npz", images=part.images, labels=part.labels)
    (tmp_path / "hoplite.toml").write_text(f'[ray]\naddress = "{cluster_address}"\n[bucket]\nurl = "{s3_bucket.url}"\n')
    variables = {name: value for name, value in os.environ.items() if name.startswith(("RAY_", "AWS_"))}
    variables |= {"HOPLITE_WORKSPACE": str(tmp_path), "HOPLITE_HOME": str(tmp_path / "home")}

    def run_command(*arguments):
        result = run_hoplite(*arguments, "--json", **variables)
        assert result.returncode == 0, result.stderr
        return result

    run_command("add", "left", tmp_path / "bars.npz", "--eps", "0.1")
    run_command("add", "right", tmp_path / "bars.npz", "--norm", "l2", "--eps", "0.5")
    cycle = run_command("run", "--budget", "10s")
    assert [(run["name"], run["release"]) for run in cycle.json["hoplites"]] == [("left", 1), ("right", 1)]
    output_before_first_result = re.split(r"\w+: trained ", cycle.stderr)[0]
    assert "left: training" in output_before_first_result
    assert "right: training" in output_before_first_result

    public_key = run_command("keygen").json["public_key"]
    run_command("grant", "consumer", public_key, "right", "--out", tmp_path / "invitation")
    run_command("subscribe", tmp_path / "invitation")
    assert [(status["name"], status["installed"]) for status in run_command("pull").json["hoplites"]] == [("right", 1)]
    assert not (tmp_path / "bucket").exists()
