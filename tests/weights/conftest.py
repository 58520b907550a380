import pytest

from tests.support.architectures import save_checkpoint
from tests.support.fleets import running_fleet
from tests.weights.bare import bare_fleet
from tests.weights.checks import spec_for


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """Two engines on the dense checkpoint. Tests leave it at any version, with both engines ready."""
    folder = tmp_path_factory.mktemp("weights")
    spec = spec_for(save_checkpoint("dense", folder / "model"), replicas=2, rollout={"onWeightUpdate": "keep"})
    with running_fleet(folder, spec) as running:
        yield running


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return save_checkpoint("dense", tmp_path_factory.mktemp("dense"))


@pytest.fixture
def bare(checkpoint, tmp_path):
    with bare_fleet(checkpoint, tmp_path, engines=2) as running:
        yield running
