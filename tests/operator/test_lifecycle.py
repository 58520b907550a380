"""Installing, restarting, upgrading and removing the operator."""

import subprocess

import pytest
import yaml

from rollfleet_operator.objects import Defaults
from tests.operator.control_plane import ACCOUNT, SYSTEM
from tests.operator.kubectl import CHART, CommandError, Kubectl, eventually, manifest


@pytest.fixture
def system(plane):
    yield Kubectl(plane.kubectl.environment, SYSTEM)
    plane.install_chart("--reset-values")


def may(kubectl, *request):
    try:
        return kubectl("auth", "can-i", *request, f"--as=system:serviceaccount:{SYSTEM}:{ACCOUNT}") == "yes\n"
    except CommandError:
        return False


def test_a_standby_takes_over_and_a_new_default_image_changes_no_fleet(plane, kubectl):
    def holder():
        return Kubectl(kubectl.environment, SYSTEM).get("lease", ACCOUNT)["spec"].get("holderIdentity")

    kubectl.apply(manifest("old"))
    with plane.operator() as first:
        kubectl.wait_for_reason("old", "Starting")
        eventually(lambda: kubectl.items("events"))
        leader, writes = holder(), len(plane.operator_writes(kubectl.namespace))
        with plane.operator("--gpu-image=example.com/runtime:2") as second:
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(3)
            assert holder() == leader
            first.terminate()
            assert first.wait(20) == 0
            kubectl.apply(manifest("new"))
            assert kubectl.wait_for_reason("new", "Starting")
            assert holder() != leader
    later = plane.operator_writes(kubectl.namespace)[writes:]
    assert not [write for write in later if write["objectRef"].get("name", "").startswith("old")]
    images = [body["spec"]["template"]["spec"]["containers"][0]["image"] for body in kubectl.items("statefulsets")]
    assert images == ["example.com/runtime:2", Defaults.gpu_image]


def test_an_operator_killed_midway_is_caught_up_by_the_next(plane, kubectl):
    kubectl.apply(*(manifest(f"fleet-{number}") for number in range(10)))
    with plane.operator() as first:
        eventually(lambda: plane.operator_writes(kubectl.namespace), pause=0.01)
        first.kill()
    # Spares the test the Lease's 15 s.
    Kubectl(kubectl.environment, SYSTEM)("delete", "lease", ACCOUNT)
    with plane.operator():
        eventually(lambda: all("status" in cluster for cluster in kubectl.items("rolloutclusters")))
    assert len(kubectl.items("rayclusters,statefulsets,secrets,pvc")) == 40


def test_a_namespaced_operator_works_with_no_rights_elsewhere(plane, kubectl, system):
    plane.install_chart(f"--set=watchNamespaces={{{kubectl.namespace}}}")
    assert system.items("clusterroles", "-l=app.kubernetes.io/name=rollfleet") == []
    assert (may(kubectl, "get", "secrets"), may(plane.kubectl, "get", "secrets")) == (True, False)
    with plane.operator(f"--namespace={kubectl.namespace}"):
        kubectl.apply(manifest())
        kubectl.wait_for_reason("fleet", "Starting")


@pytest.mark.parametrize("request_", ["list secrets", "create pods", "get nodes", "update rolloutclusters"])
def test_the_operator_lacks_rights_that_it_does_not_need(plane, request_):
    assert not may(plane.kubectl, *request_.split())


def test_missing_kuberay_is_named_and_the_fleet_starts_when_it_comes(plane, kubectl):
    kubectl("delete", "crd/rayclusters.ray.io")
    try:
        with pytest.raises(CommandError, match="KubeRay is missing"):
            plane.install_chart()
        with plane.operator():
            kubectl.apply(manifest())
            kubectl.wait_for_reason("fleet", "KubeRayMissing")
            plane.install_ray_cluster_crd()
            kubectl("scale", "rolloutcluster/fleet", "--replicas=2")
            kubectl.wait_for_reason("fleet", "Starting")
    finally:
        plane.install_ray_cluster_crd()


def test_uninstalling_removes_the_operator_and_keeps_the_fleets(kubectl, system):
    kubectl.apply(manifest())
    system.helm("uninstall", "rollfleet")
    kinds = "deployments,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    assert system.items(kinds, "-l=app.kubernetes.io/name=rollfleet") == []
    assert kubectl.get("rolloutcluster", "fleet")


def test_the_charts_pod_is_restricted_and_its_defaults_are_the_operators(plane):
    system = Kubectl(plane.kubectl.environment, SYSTEM)
    spec = system.get("deployment", ACCOUNT)["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}
    assert "created" in system.apply(pod, flags=["--dry-run=server"])
    assert {f"--gpu-image={Defaults.gpu_image}", f"--cpu-image={Defaults.cpu_image}"} < set(
        spec["containers"][0]["args"]
    )


def test_values_are_checked_and_pod_monitors_can_be_turned_on(plane):
    def template(value):
        return plane.kubectl.helm("template", CHART, "--api-versions=ray.io/v1", f"--set={value}")

    with pytest.raises(CommandError, match="watchNamespace"):
        template("watchNamespace=typo")
    kinds = [body["kind"] for body in yaml.safe_load_all(template("prometheus.podMonitor.enabled=true")) if body]
    assert kinds.count("PodMonitor") == 2
