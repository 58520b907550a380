"""These tests need a cluster of two or more nodes with KubeRay running, named by KUBECONFIG, and a route to its nodes.

They install the chart, and remove it and all else that they make. See docs/kubernetes.md for the settings.
"""

import secrets

import pytest

from tests.e2e.deployment import installed
from tests.e2e.fleets import LiveFleet, fleet_at_version_1


@pytest.fixture(scope="package")
def installation(tmp_path_factory):
    with installed(tmp_path_factory.mktemp("model")) as installation:
        yield installation


@pytest.fixture
def new_fleet(installation):
    """Applies a manifest, and does not wait."""
    fleets = []

    def apply(**spec):
        fleets.append(LiveFleet(installation, f"fleet-{secrets.token_hex(2)}", **spec))
        return fleets[-1]

    yield apply
    for fleet in fleets:
        fleet.delete()


@pytest.fixture(scope="module")
def trained(installation):
    """Two engines at version 1, shared by a module's tests."""
    with fleet_at_version_1(installation, f"trained-{secrets.token_hex(2)}", replicas=2) as fleet:
        yield fleet


@pytest.fixture
def fleet(trained):
    """Each test starts from two ready engines, and must leave the fleet at its version."""
    trained.change(replicas=2, suspend=False)
    trained.wait_ready()
    yield trained
    trained.wait_ready()
    trained.check_sample()
