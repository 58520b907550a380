import secrets

import pytest

from tests.operator.control_plane import control_plane


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        plane.install_ray_cluster_crd()
        plane.install_chart()
        yield plane


@pytest.fixture
def kubectl(plane):
    kubectl = plane.kubectl.new_namespace(f"test-{secrets.token_hex(4)}")
    yield kubectl
    kubectl("delete", "rolloutclusters", "--all", "--wait=false")
