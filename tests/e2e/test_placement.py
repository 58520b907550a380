"""Where pods go, and what a stuck fleet says."""

from collections import Counter
from contextlib import suppress

import pytest

from tests.e2e.fleets import PROMPT
from tests.operator.kubectl import CommandError, eventually

# Keeps Ray from starting, where a test looks only at pods.
NO_HEAD = {"podTemplate": {"spec": {"schedulingGates": [{"name": "rollfleet.dev/test"}]}}}


@pytest.fixture
def other_gpus(installation):
    """The last node alone has two."""
    kubectl, node, resource = installation.kubectl, installation.nodes[-1], "example.com/gpu"
    kubectl.patch("node", node, {"status": {"capacity": {resource: "2"}}}, "--subresource=status")
    eventually(lambda: resource in kubectl.get("node", node)["status"]["allocatable"])
    yield resource
    gone = {"capacity": {resource: None}, "allocatable": {resource: None}}
    kubectl.patch("node", node, {"status": gone}, "--subresource=status")


def test_no_engine_is_split_across_hosts_and_a_shortage_is_named(installation, new_fleet):
    nodes = [installation.kubectl.get("node", name) for name in installation.nodes]
    room = Counter({n["metadata"]["name"]: int(n["status"]["allocatable"]["nvidia.com/gpu"]) // 2 for n in nodes})
    image = installation.runtime_image
    fleet = new_fleet(device="gpu", image=image, tensorParallelSize=2, replicas=room.total() + 1, head=NO_HEAD)
    assert "Insufficient nvidia.com/gpu" in fleet.wait_for("InsufficientGPUs")["message"]
    placed = room + Counter([None])
    assert eventually(lambda: Counter(pod["spec"].get("nodeName") for pod in fleet.pods().values()) == placed)


def test_another_gpu_resource_places_the_pod_and_reaches_ray(installation, other_gpus, new_fleet):
    spec = {"device": "gpu", "image": installation.runtime_image, "tensorParallelSize": 2, "replicas": 2}
    fleet = new_fleet(gpuResourceName=other_gpus, **spec)
    assert f"Insufficient {other_gpus}" in fleet.wait_for("InsufficientGPUs")["message"]
    assert {pod["spec"].get("nodeName") for pod in fleet.pods().values()} == {installation.nodes[-1], None}

    def rays_view():
        with suppress(CommandError):
            return fleet.kubectl("exec", *fleet.pods("head"), "--", "ray", "status")

    assert eventually(lambda: "/2.0 GPU" in (rays_view() or ""), 120, pause=3)


def test_an_engine_that_spans_pods_matches_and_is_replaced_whole(new_fleet):
    fleet = new_fleet(pipelineParallelSize=2, hostsPerEngine=2)
    fleet.wait_ready()
    (engine,) = fleet.engines()
    assert sorted(engine.pods) == sorted(fleet.pods())
    fleet.publish()
    fleet.check_sample()
    fleet.kubectl("delete", "pod", engine.pods[1], "--force", "--grace-period=0")
    fleet.wait_ready(without=engine.pods)
    fleet.check_sample()
    fleet.change(replicas=0)
    assert eventually(lambda: not fleet.pods(), 120)


def test_an_auxiliary_pool_comes_and_goes_beside_the_policy(new_fleet):
    fleet = new_fleet(replicas=0)
    judge = {
        "name": "judge",
        "model": "/model",
        "sharedMemory": "300Mi",
        "resources": fleet.manifest["spec"]["resources"],
    }
    fleet.change(auxiliary=[judge])
    fleet.wait_for("ScaledToZero")
    with fleet.client() as client:
        (group,) = client.generate([PROMPT], pool="judge", max_tokens=4, ignore_eos=True)
    assert len(group.samples[0].token_ids) == 4

    (pod,) = fleet.pods()
    assert "300M" in fleet.kubectl("exec", pod, "--", "df", "-h", "/dev/shm")
    fleet.change(auxiliary=None)
    assert eventually(lambda: not fleet.pods(), 120)


def test_a_service_named_vllm_does_not_reach_an_engines_environment(installation, new_fleet):
    installation.kubectl("create", "service", "clusterip", "vllm", "--tcp=80")
    fleet = new_fleet(head=NO_HEAD)
    (pod,) = eventually(fleet.pods)
    eventually(lambda: "running" in fleet.pods()[pod]["status"].get("initContainerStatuses", [{}])[0].get("state", {}))
    variables = fleet.kubectl("exec", pod, "-c=wait-gcs-ready", "--", "env")
    assert "VLLM_HOST_IP" in variables
    assert "VLLM_PORT" not in variables


def head_container(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "head", **fields}]}}}


@pytest.mark.parametrize(
    ("reason", "spec", "words"),
    [
        ("ImagePullFailed", {"head": head_container(image="localhost/absent:1", imagePullPolicy="Never")}, "absent"),
        (
            "OutOfMemory",
            {"head": {"resources": {"requests": {"memory": "40Mi"}, "limits": {"memory": "40Mi"}}}},
            "head",
        ),
        ("BadModel", {"model": "/model/absent", "replicas": 1}, "/model/absent"),
        ("ContainerNotCreated", {"hubTokenSecret": {"name": "absent"}, "head": NO_HEAD}, "absent"),
        ("PodsRefused", {"head": head_container(securityContext={"runAsUser": 0})}, "PodSecurity"),
        (
            "ContainerNotCreated",
            {"volumes": [{"name": "model", "configMap": {"name": "absent"}}], "head": NO_HEAD},
            "absent",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stuck_fleet_names_the_cause_in_a_condition_and_an_event(new_fleet, reason, spec, words):
    fleet = new_fleet(**{"replicas": 0} | spec)
    assert words in fleet.wait_for(reason)["message"]
    assert eventually(lambda: fleet.kubectl.items("events", f"--field-selector=type=Warning,reason={reason}"))


@pytest.fixture
def quota(installation):
    def create(limit):
        installation.kubectl("create", "quota", "small", f"--hard={limit}")
        eventually(lambda: installation.kubectl.get("quota", "small")["status"].get("used"))

    yield create
    installation.kubectl("delete", "quota", "small", "--ignore-not-found")


def test_a_quota_that_refuses_only_the_gateway_is_named_until_it_is_lifted(quota, new_fleet):
    quota("requests.memory=1Gi")
    fleet = new_fleet(replicas=0, head=NO_HEAD, gateway={"resources": {"requests": {"memory": "2Gi"}}})
    message = fleet.wait_for("PodsRefused")["message"]
    assert f"StatefulSet {fleet.name}-gateway was refused: forbidden: exceeded quota: small" in message
    fleet.kubectl("delete", "quota", "small")
    fleet.wait_for("Starting")


def test_a_quota_that_refuses_kuberays_service_is_named(quota, new_fleet):
    fleet = new_fleet(replicas=0, head=NO_HEAD)
    (head,) = eventually(lambda: fleet.pods("head"))
    quota("services=0")
    fleet.kubectl("delete", f"service/{fleet.name}-head-svc", f"pod/{head}")
    assert "exceeded quota: small" in fleet.wait_for("ObjectRefused")["message"]
