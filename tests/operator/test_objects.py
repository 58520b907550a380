"""The builders."""

import json

import pytest

from rollfleet.manifest import RolloutClusterSpec, parse_cluster
from rollfleet_operator.objects import Defaults, Fleet
from rollfleet_operator.objects.gateway import start_settings
from tests.operator.kubectl import manifest
from tests.operator.samples import EVERYTHING, built, fleet_of, templates


def container(fleet, group="policy"):
    return templates(fleet)[group]["spec"]["containers"][0]


def environment(fleet, group="policy"):
    variables = container(fleet, group)["env"]
    assert len({variable["name"] for variable in variables}) == len(variables)
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in variables}


def volumes(fleet, group="policy"):
    sources = {volume["name"]: volume for volume in templates(fleet)[group]["spec"]["volumes"]}
    return {mount["mountPath"]: sources[mount["name"]] for mount in container(fleet, group)["volumeMounts"]}


@pytest.mark.parametrize(("tensor", "pipeline", "hosts", "gpus"), [(1, 1, 1, 1), (2, 2, 1, 4), (8, 4, 2, 16)])
def test_each_pod_requests_its_share_of_an_engines_gpus(tensor, pipeline, hosts, gpus):
    fleet = fleet_of(replicas=3, tensorParallelSize=tensor, pipelineParallelSize=pipeline, hostsPerEngine=hosts)
    (group,) = built(fleet, "RayCluster")[0]["spec"]["workerGroupSpecs"]
    assert (group["replicas"], group["numOfHosts"], group["rayStartParams"]["num-gpus"]) == (3, hosts, str(gpus))
    assert container(fleet, group["groupName"])["resources"]["limits"] == {"nvidia.com/gpu": str(gpus)}
    assert volumes(fleet, group["groupName"])["/dev/shm"]["emptyDir"] == {
        "medium": "Memory",
        "sizeLimit": f"{2 * gpus}Gi",
    }
    assert built(fleet, "PodDisruptionBudget")[0]["spec"]["minAvailable"] == 3 * hosts - 1


def test_pools_have_their_own_groups_and_inherit_placement():
    fleet = Fleet(parse_cluster(EVERYTHING))
    assert container(fleet, "2x-policy")["resources"]["limits"] == {"amd.com/gpu": "4", "cpu": "16", "memory": "64Gi"}
    assert "limits" not in container(fleet, "judge")["resources"]
    assert templates(fleet)["judge"]["spec"]["nodeSelector"] == {"gpu": "large"}
    blind = [name for name in templates(fleet) if environment(fleet, name).get("NVIDIA_VISIBLE_DEVICES") == "void"]
    assert blind == ["judge", "head", "gateway"]


def test_engines_and_the_gateway_get_the_model_and_only_the_gateway_gets_the_store():
    fleet = Fleet(parse_cluster(EVERYTHING))
    for group in ("judge", "gateway"):
        variables = environment(fleet, group)
        assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
        assert volumes(fleet, group)[variables["HF_HOME"]]["persistentVolumeClaim"]["claimName"] == "everything-models"
        assert "/data" in volumes(fleet, group)
    assert [name for name in templates(fleet) if container(fleet, name).get("envFrom")] == ["gateway"]
    assert "ROLLFLEET_TOKEN" not in environment(fleet, "head")


@pytest.mark.parametrize("store", [{"url": "s3://bucket/run"}, {"existingClaim": "mine"}], ids=str)
def test_no_volume_is_claimed_for_a_store_that_exists(store):
    assert built(fleet_of(weightStore=store), "PersistentVolumeClaim") == []


def test_a_pod_template_adds_and_overrides_but_cannot_unlabel():
    template = {
        "metadata": {"labels": {"rollfleet.dev/fleet": "other"}},
        "spec": {
            "tolerations": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "tolerationSeconds": 60}],
            "containers": [
                {"name": "sidecar", "image": "logs"},
                {"name": "engine", "env": [{"name": "VLLM_HOST_IP", "value": "given"}]},
            ],
        },
    }
    fleet = fleet_of(podTemplate=template)
    pod = templates(fleet)["policy"]
    assert [found["name"] for found in pod["spec"]["containers"]] == ["engine", "sidecar"]
    assert [toleration.get("tolerationSeconds") for toleration in pod["spec"]["tolerations"]] == [60, 5, None]
    assert {"name": "VLLM_HOST_IP", "value": "given"} in container(fleet)["env"]
    assert "RAY_AUTH_TOKEN" in environment(fleet)
    assert pod["metadata"]["labels"]["rollfleet.dev/fleet"] == "fleet"


def test_a_default_request_gives_way_to_a_lower_limit():
    limit = {"limits": {"memory": "1Gi"}}
    for settings in (
        {"resources": limit},
        {"podTemplate": {"spec": {"containers": [{"name": "head", "resources": limit}]}}},
    ):
        assert container(fleet_of(head=settings), "head")["resources"] == limit | {"requests": {"cpu": "500m"}}


def test_text_from_a_manifest_reaches_no_command_line():
    text = "a'; $(b) `c` \"d"
    fleet = fleet_of(model=text, engineArgs={text: text}, sharedPaths=[f"/{text}"], weightStore={"url": f"s3://{text}"})
    assert "$(b)" not in json.dumps([built(fleet, "RayCluster"), built(fleet, "StatefulSet")])
    wanted = json.loads(built(fleet, "ConfigMap")[0]["data"]["wanted.json"])
    assert RolloutClusterSpec.model_validate(wanted["spec"]).model == text


def test_pods_are_closed_by_default():
    fleet = fleet_of()
    for name, template in templates(fleet).items():
        assert (template["spec"]["enableServiceLinks"], template["spec"]["automountServiceAccountToken"]) == (
            False,
            False,
        )
        assert environment(fleet, name)["RAY_USAGE_STATS_ENABLED"] == "0"
    assert f"{environment(fleet, 'head')['HOME']}/ray_bootstrap_config.yaml" in volumes(fleet, "head")
    _, anyone, prometheus = built(fleet, "NetworkPolicy")[0]["spec"]["ingress"]
    assert anyone == {"ports": [{"protocol": "TCP", "port": 8000}]}
    assert prometheus["ports"] == [{"protocol": "TCP", "port": 8080}]


def test_prometheus_is_given_a_token_that_only_the_metrics_take():
    assert built(fleet_of(), "PodMonitor") == []
    fleet = Fleet(parse_cluster(manifest()), Defaults(pod_monitor_labels={"release": "monitoring"}))
    (monitor,) = built(fleet, "PodMonitor")
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    credentials = monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
    variables = environment(fleet, "gateway")
    takers = [name for name, value in variables.items() if credentials["key"] in str(value)]
    assert "RAY_AUTH_SKIP_METRICS" in environment(fleet).keys() - environment(fleet_of()).keys()
    assert takers == ["ROLLFLEET_METRICS_TOKEN"]
    assert variables["ROLLFLEET_OPERATOR_TOKEN"] == variables["RAY_AUTH_TOKEN"]


def test_queue_labels_go_to_the_ray_cluster_alone():
    queues = {"volcano.sh/queue-name": "a", "kai.scheduler/queue": "b", "kueue.x-k8s.io/queue-name": "c"}
    fleet = Fleet(parse_cluster(manifest(labels=queues | {"app.kubernetes.io/instance": "gitops"})))
    ours = built(fleet, "StatefulSet")[0]["metadata"]["labels"]
    assert not ours.keys() & {*queues, "app.kubernetes.io/instance"}
    assert built(fleet, "RayCluster")[0]["metadata"]["labels"] == ours | queues


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"replicas": 9, "tensorParallelSize": 1, "suspend": True}, set()),
        ({"engineArgs": {"seed": 1}}, {"policy"}),
        ({"auxiliary": [{"name": "judge", "model": "org/other"}]}, {"judge"}),
        ({"lora": {}}, {"policy", "gateway"}),
        ({"sharedPaths": ["/runs"]}, {"gateway"}),
        ({"sleepMode": True}, {"policy", "judge", "gateway"}),
        ({"env": [{"name": "A", "value": "1"}]}, {"policy", "judge"}),
        ({"image": "other"}, {"everything", "gateway"}),
    ],
    ids=lambda value: ",".join(sorted(value)),
)
def test_a_change_restarts_only_what_it_must(change, restarted):
    def digests(**spec):
        fleet = fleet_of(**{"auxiliary": [{"name": "judge", "model": "org/judge"}]} | spec)
        return fleet.revisions | {"everything": fleet.epoch, "gateway": start_settings(fleet)}

    assert {name for name, digest in digests(**change).items() if digest != digests()[name]} == restarted


def test_digests_stay_the_same_from_release_to_release():
    """If these change, upgrading the operator restarts every engine."""
    fleet = Fleet(parse_cluster(EVERYTHING))
    assert (fleet.epoch, fleet.revisions) == ("d6f73f46af60", {"policy": "8f6cd5ec5ca2", "judge": "7e5de0e4c7a5"})
