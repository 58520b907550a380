"""The operator against a real API server. No pod runs here; tests/e2e covers those."""

import base64
import json
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollfleet.manifest import parse_cluster
from rollfleet_operator.objects import Fleet
from tests.operator.kubectl import eventually, manifest
from tests.operator.samples import EVERYTHING, templates

KINDS = "rayclusters,statefulsets,services,secrets,configmaps,pvc,networkpolicies,pdb"


@pytest.fixture(scope="module", autouse=True)
def operator(plane):
    with plane.operator() as process:
        yield process


def settle(kubectl, document):
    kubectl.apply(document)
    return kubectl.wait_for_reason(document["metadata"]["name"], "Starting")


def change(kubectl, reason="Starting", **spec):
    kubectl.patch("rolloutcluster", "fleet", {"spec": spec})
    return kubectl.wait_for_reason("fleet", reason)


def groups(kubectl):
    return kubectl.get("raycluster", "fleet")["spec"]["workerGroupSpecs"]


def test_a_manifest_becomes_objects_that_go_with_it_but_for_the_weights(kubectl):
    settle(kubectl, EVERYTHING)
    owned = {
        f"{body['kind']}/{body['metadata']['name']}": "ownerReferences" in body["metadata"]
        for body in kubectl.items(KINDS)
    }
    assert owned == {
        "RayCluster/everything": True,
        "StatefulSet/everything-gateway": True,
        "Service/everything": True,
        "Secret/everything-token": True,
        "ConfigMap/everything-fleet": True,
        "PersistentVolumeClaim/everything-models": True,
        "PersistentVolumeClaim/everything-weights": False,
        "NetworkPolicy/everything": True,
        "PodDisruptionBudget/everything.judge": True,
        "PodDisruptionBudget/everything.policy": True,
    }
    cluster = kubectl.get("rolloutcluster", "everything")
    assert cluster["status"]["url"] == f"http://everything.{kubectl.namespace}.svc:8000"
    assert "finalizers" not in cluster["metadata"]


def test_every_pod_is_admitted_at_the_restricted_level(kubectl):
    for name, template in templates(Fleet(parse_cluster(EVERYTHING))).items():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": name}}
        assert "created" in kubectl.apply(pod | {"spec": template["spec"]}, flags=["--dry-run=server"])


def test_a_settled_fleet_is_not_written_to_however_often_it_is_looked_at(plane, kubectl):
    settle(kubectl, EVERYTHING)
    eventually(lambda: kubectl.items("events"))
    writes = len(plane.operator_writes(kubectl.namespace))
    for poke in range(3):
        kubectl("annotate", "rolloutcluster/everything", f"poke={poke}", "--overwrite")
        time.sleep(0.5)
    assert plane.operator_writes(kubectl.namespace)[writes:] == []


def test_edited_and_deleted_objects_are_put_back(kubectl):
    settle(kubectl, manifest())
    kubectl("scale", "statefulset/fleet-gateway", "--replicas=3")
    kubectl("delete", "service/fleet")
    assert eventually(lambda: kubectl.get("service", "fleet"))
    assert eventually(lambda: kubectl.get("statefulset", "fleet-gateway")["spec"]["replicas"] == 1)


def test_what_leaves_the_manifest_leaves_the_cluster(kubectl):
    judge = {"name": "judge", "model": "org/judge"}
    settle(kubectl, manifest(auxiliary=[judge], podTemplate={"spec": {"nodeSelector": {"a": "b"}}}))
    change(kubectl, auxiliary=None, podTemplate=None, replicas=5)
    (group,) = groups(kubectl)
    assert (group["replicas"], group["template"]["spec"].get("nodeSelector")) == (5, None)
    assert [budget["metadata"]["name"] for budget in kubectl.items("pdb")] == ["fleet.policy"]


def test_trainers_get_a_receiver_and_the_job_port_only_while_the_manifest_says_so(kubectl):
    def policies():
        return {body["metadata"]["name"]: body["spec"] for body in kubectl.items("networkpolicies")}

    access = {"trainerPods": {"app": "trainer"}}
    settle(kubectl, manifest(tensorParallelSize=4, nccl=access, colocate=access))
    receiver = groups(kubectl)[1]["template"]
    assert receiver["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert policies()["fleet.receiver"]["podSelector"]["matchLabels"].items() < receiver["metadata"]["labels"].items()
    trainers = [{"podSelector": {"matchLabels": {"app": "trainer"}}}]
    assert policies()["fleet.head"]["ingress"] == [{"from": trainers, "ports": [{"protocol": "TCP", "port": 8265}]}]
    change(kubectl, nccl={"trainerPods": None}, colocate=None)
    assert list(policies()) == ["fleet"]


def test_suspend_and_resume(kubectl):
    settle(kubectl, manifest())
    for suspend, reason, gateways in ((True, "Suspended", 0), (False, "Starting", 1)):
        change(kubectl, reason, suspend=suspend)
        assert kubectl.get("raycluster", "fleet")["spec"]["suspend"] is suspend
        assert kubectl.get("statefulset", "fleet-gateway")["spec"]["replicas"] == gateways


def test_the_annotation_pauses_reconciliation(kubectl):
    settle(kubectl, manifest())
    kubectl("annotate", "rolloutcluster/fleet", "rollfleet.dev/paused=true")
    change(kubectl, "Paused", replicas=3)
    assert groups(kubectl)[0]["replicas"] == 1
    kubectl("annotate", "rolloutcluster/fleet", "rollfleet.dev/paused-")
    assert eventually(lambda: groups(kubectl)[0]["replicas"] == 3)


def test_a_retained_volume_is_taken_back_and_goes_only_when_asked(kubectl):
    settle(kubectl, manifest())
    claim = kubectl.get("pvc", "fleet-weights")["metadata"]["uid"]
    kubectl("delete", "rolloutcluster/fleet")
    # No garbage collector runs here.
    kubectl("delete", KINDS.replace("pvc,", ""), "--all")
    settle(kubectl, manifest(weightStore={"whenDeleted": "Delete"}))
    metadata = kubectl.get("pvc", "fleet-weights")["metadata"]
    assert (metadata["uid"], len(metadata["ownerReferences"])) == (claim, 1)
    change(kubectl, weightStore={"whenDeleted": "Retain"})
    assert "ownerReferences" not in kubectl.get("pvc", "fleet-weights")["metadata"]


def test_a_strangers_object_is_left_alone(kubectl):
    kubectl("create", "service", "clusterip", "fleet", "--tcp=80")
    before = kubectl.get("service", "fleet")
    kubectl.apply(manifest())
    assert "Service fleet" in kubectl.wait_for_reason("fleet", "NameTaken")["message"]
    assert kubectl.get("service", "fleet") == before
    assert kubectl.get("raycluster", "fleet") is None


def test_a_refused_object_is_named_and_does_not_stop_scaling(kubectl):
    settle(kubectl, manifest())
    refusal = change(kubectl, "ObjectRefused", weightStore={"size": "1Gi"}, replicas=2)
    assert "PersistentVolumeClaim fleet-weights" in refusal["message"]
    assert groups(kubectl)[0]["replicas"] == 2
    assert eventually(lambda: kubectl.items("events", "--field-selector=type=Warning,reason=ObjectRefused"))
    misspelt = {"podTemplate": {"spec": {"nodeSelecter": {"a": "b"}}}}
    assert "nodeSelecter" in change(kubectl, "ObjectRefused", weightStore=None, gateway=misspelt)["message"]


def test_a_quota_that_refuses_the_token_secret_is_named(kubectl):
    kubectl("create", "quota", "none", "--hard=secrets=0")
    # No quota controller runs here.
    kubectl.patch("quota", "none", {"status": {"hard": {"secrets": 0}, "used": {"secrets": 0}}}, "--subresource=status")
    kubectl.apply(manifest())
    assert "exceeded quota: none" in kubectl.wait_for_reason("fleet", "ObjectRefused")["message"]


def test_a_spec_that_only_the_operator_can_fault_is_reported(kubectl):
    kubectl.apply(manifest(engineArgs={"max_num_seqs": 1, "max-num-seqs": 2}))
    assert "max_num_seqs is given twice" in kubectl.wait_for_reason("fleet", "InvalidSpec")["message"]


def test_kueues_edits_are_kept(plane, kubectl):
    ours = {"spec": {"nodeSelector": {"ours": "1"}}}
    settle(kubectl, manifest(labels={"kueue.x-k8s.io/queue-name": "research"}, podTemplate=ours))
    ray = kubectl.get("raycluster", "fleet")
    assert ray["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    kubectl.patch("raycluster", "fleet", {"spec": {"suspend": True}})
    kubectl.wait_for_reason("fleet", "Queued")

    admitted = groups(kubectl)
    pod = admitted[0]["template"]["spec"]
    pod["nodeSelector"]["flavor"] = "spot"
    pod["tolerations"].append({"key": "spot", "operator": "Exists"})
    kubectl.patch("raycluster", "fleet", {"spec": {"suspend": False, "workerGroupSpecs": admitted}})
    kubectl.wait_for_reason("fleet", "Starting")
    applies = [w for w in plane.operator_writes(kubectl.namespace) if w["objectRef"]["resource"] == "rayclusters"]
    assert len(applies) == 1

    change(kubectl, replicas=2, podTemplate=None)
    (group,) = groups(kubectl)
    assert (group["replicas"], group["template"]["spec"]["nodeSelector"]) == (2, {"flavor": "spot"})
    assert group["template"]["spec"]["tolerations"] == pod["tolerations"]
    change(kubectl, "Suspended", suspend=True)
    assert kubectl.get("raycluster", "fleet") is None


def test_tokens_are_made_once_and_never_shown(plane, kubectl):
    kubectl.apply(manifest(tokenSecret={"name": "mine"}))
    assert "Secret mine" in kubectl.wait_for_reason("fleet", "TokenMissing")["message"]
    made = kubectl.get("secret", "fleet-token")["data"]
    kubectl("create", "secret", "generic", "mine", "--from-literal=token=open-sesame")
    # The API server quotes this name in its refusal.
    leaky = {"podTemplate": {"spec": {"open-sesame": 1}}}
    assert "***" in change(kubectl, "ObjectRefused", gateway=leaky)["message"]
    eventually(lambda: kubectl.items("events", "--field-selector=reason=ObjectRefused"))
    shown = [
        kubectl.get("rfc", "fleet")["status"],
        kubectl.items("events"),
        (plane.folder / "operator.log").read_text(),
    ]
    tokens = ["open-sesame", *(base64.b64decode(token).decode() for token in made.values())]
    logged = [json.loads(line) for line in shown[-1].splitlines() if kubectl.namespace in line]
    assert ("fleet", "ObjectRefused") in [(line["fleet"], line.get("reason")) for line in logged]
    assert len(set(tokens)) == 4
    assert not [token for token in tokens if token in str(shown)]
    assert kubectl.get("secret", "fleet-token")["data"] == made


def test_probe_and_metrics(operator, kubectl):
    settle(kubectl, manifest())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"{operator.url}/healthz").status == 200

    def series(name, *keys):
        families = text_string_to_metric_families(opener.open(f"{operator.url}/metrics").read().decode())
        samples = [sample for family in families for sample in family.samples]
        ours = [s for s in samples if s.name == name and s.labels.get("fleet_namespace") == kubectl.namespace]
        return {tuple(sample.labels[key] for key in keys): sample.value for sample in ours}

    pod = templates(Fleet(parse_cluster(manifest())))["policy"]
    pod["metadata"] = {"name": "stray", "labels": pod["metadata"]["labels"] | {"ray.io/group": "gone"}}
    kubectl.apply({"apiVersion": "v1", "kind": "Pod"} | pod)
    eventually(lambda: not kubectl.get("pod", "stray"))
    removed = series("rollfleet_operator_pods_removed_total", "cause")
    assert (removed["PoolRemoved",], removed["NodeLost",]) == (1, 0)
    change(kubectl, "Suspended", suspend=True)
    assert series("rollfleet_operator_fleet_condition", "condition", "status", "reason") == {
        ("Ready", "False", "Suspended"): 1,
        ("Available", "False", "Suspended"): 1,
        ("Stalled", "False", "NoFault"): 1,
    }
    kubectl("delete", "rolloutcluster/fleet")
    assert eventually(lambda: not series("rollfleet_operator_fleet_condition"))
