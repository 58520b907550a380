import pytest

from tests.support.architectures import save_checkpoint
from tests.support.fleets import running_fleet
from tests.weights.checks import spec_for


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """Two engines on the dense checkpoint. Tests leave it at any version, with both engines ready."""
    folder = tmp_path_factory.mktemp("weights")
    spec = spec_for(save_checkpoint("dense", folder / "model"), replicas=2, rollout={"onWeightUpdate": "keep"})
    with running_fleet(folder, spec) as running:
        yield running
