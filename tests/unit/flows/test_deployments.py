"""The deployed flows."""

import cloudpickle
import pytest

from hoplite_flows import deployments


@pytest.mark.parametrize("flow", [deployments.cycle, deployments.heartbeat], ids=lambda flow: flow.name)
def test_flow_is_picklable_for_runner_subprocess(flow):
    assert cloudpickle.loads(cloudpickle.dumps(flow)).name == flow.name
