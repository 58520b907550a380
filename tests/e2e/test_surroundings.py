"""One fleet among what surrounds it in production: a private hub, a bucket, a laptop, Prometheus and an autoscaler."""

import json
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlencode

import psutil
import pytest
from safetensors.torch import load_file

from rollfleet import AuthenticationError
from rollfleet.transport import Transport
from tests.e2e import private_hub
from tests.e2e.fleets import fleet_at_version_1
from tests.operator.kubectl import eventually
from tests.support.minio import BUCKET, minio_server

SAMPLES_ACROSS_A_RESTART = """
import subprocess, sys
from rollfleet import Client

with Client() as fleet:
    for restart in (sys.argv[1:], None):
        print(fleet.generate([[5, 6]], max_tokens=3, ignore_eos=True)[0].samples[0].versions)
        if restart:
            subprocess.run(restart, check=True, stdout=sys.stderr)
"""


@pytest.fixture(scope="module")
def hub(installation):
    with private_hub.private_hub(installation.model, installation.own_address) as hub:
        installation.kubectl("create", "secret", "generic", "hub", f"--from-literal=token={private_hub.TOKEN}")
        yield hub


@pytest.fixture(scope="module")
def store(installation, tmp_path_factory):
    with minio_server(tmp_path_factory.mktemp("store"), installation.own_address) as variables:
        literals = [f"--from-literal={name}={value}" for name, value in variables.items()]
        installation.kubectl("create", "secret", "generic", "store", *literals)
        yield {"url": f"{BUCKET}/run", "secretName": "store"}


@pytest.fixture(scope="module")
def fleet(installation, hub, store):
    with fleet_at_version_1(
        installation,
        "surrounded",
        model=private_hub.MODEL,
        env=[{"name": "HF_ENDPOINT", "value": hub.url}],
        hubTokenSecret={"name": "hub"},
        modelCache={"size": "1Gi"},
        weightStore=store,
    ) as fleet:
        yield fleet


def test_a_private_model_is_downloaded_once_and_weights_go_to_the_bucket(fleet, hub):
    fleet.check_sample()
    assert hub.downloads["model.safetensors"] == 1
    assert [name for name in fleet.leftovers() if "claim" in name] == [f"persistentvolumeclaim/{fleet.name}-models"]
    logs = fleet.kubectl("logs", f"-l=rollfleet.dev/fleet={fleet.name}", "--tail=-1", "--all-containers")
    assert not [secret for secret in (private_hub.TOKEN, "store-password", *fleet.tokens.values()) if secret in logs]


def test_the_clients_token_cannot_change_the_engines(fleet):
    wanted = {"spec": {"model": private_hub.MODEL, "replicas": 0}}
    with closing(Transport(fleet.url, fleet.token)) as transport, pytest.raises(AuthenticationError):
        transport.run(transport.request("PUT", "/v1/fleet", json.dumps(wanted).encode()))
    assert [engine.state for engine in fleet.engines()] == ["ready"]


def test_the_plugin_serves_every_command_by_name(fleet, tmp_path):
    plugin = fleet.kubectl.plugin
    (engine,) = json.loads(plugin("status", fleet.name, "--json"))["engines"]
    assert plugin("token", fleet.name).strip() == fleet.token
    shown = plugin("status", fleet.name) + plugin("export", fleet.name, 1, tmp_path / "one")
    assert engine["name"] in shown
    norm = load_file(next((tmp_path / "one").glob("*.safetensors")))["model.norm.weight"]
    assert norm.float().equal(fleet.models[1].model.norm.weight)
    assert "version 2" in plugin("rollback", fleet.name, 0)
    assert "version 3" in plugin("publish", fleet.name, tmp_path / "one")
    fleet.models += fleet.models[:2]
    with fleet.under_load():
        shown += plugin("profile", fleet.name, engine["name"], "--output", tmp_path / "trace")
    assert list((tmp_path / "trace").iterdir())
    assert fleet.token not in shown


def test_a_watch_leaves_no_port_forward_behind(fleet):
    command = ["kubectl", "rollfleet", "status", fleet.name, "-n", fleet.kubectl.namespace, "--watch", "--json"]
    with subprocess.Popen(command, env=fleet.kubectl.plugin_environment, stdout=subprocess.PIPE) as watch:
        try:
            assert [json.loads(watch.stdout.readline())["ready"] for _ in range(2)] == [True, True]
            (forward,) = psutil.Process(watch.pid).children()
        finally:
            watch.terminate()
    assert not forward.is_running()


def test_a_program_run_by_the_plugin_outlasts_the_gateway_which_resumes_from_the_bucket(fleet):
    restart = ["kubectl", "delete", "pod", f"--namespace={fleet.kubectl.namespace}", f"{fleet.name}-gateway-0"]
    printed = fleet.kubectl.plugin("run", fleet.name, "--", sys.executable, "-c", SAMPLES_ACROSS_A_RESTART, *restart)
    assert printed.splitlines() == [str([len(fleet.models) - 1] * 3)] * 2
    fleet.check_sample()


def test_prometheus_scrapes_the_operator_ray_and_the_gateway(installation, fleet):
    if not installation.monitored:
        pytest.skip("the cluster has no Prometheus operator")

    def ask(route, **query):
        proxy = "/api/v1/namespaces/monitoring/services/prometheus-operated:web/proxy"
        return json.loads(fleet.kubectl("get", f"--raw={proxy}/api/v1/{route}?{urlencode(query)}"))["data"]

    def values(query):
        return [found["value"][1] for found in ask("query", query=query)["result"]]

    def alert_health():
        groups = [group for group in ask("rules")["groups"] if installation.system.namespace in group["file"]]
        return {rule["health"] for group in groups for rule in group["rules"]}

    fleet.check_sample()
    ours = f'namespace="{fleet.kubectl.namespace}"'
    for query in (
        f'max(rollfleet_generated_tokens_total{{{ours}, fleet="{fleet.name}"}}) > bool 0',
        f'min(up{{{ours}, rollfleet_dev_role=~"engine|head"}})',
        f'rollfleet_operator_fleet_condition{{fleet_{ours}, fleet="{fleet.name}", condition="Ready", status="True"}}',
    ):
        eventually(lambda query=query: values(query) == ["1"], 90, pause=2)
    assert eventually(lambda: alert_health() == {"ok"}, 90, pause=2)


def test_an_autoscaler_follows_the_load_and_takes_over_after_a_spell_at_zero(installation, fleet, hub):
    if not installation.serves("metrics.k8s.io/v1beta1"):
        pytest.skip("the cluster has no metrics-server")
    busy = {"name": "cpu", "target": {"type": "AverageValue", "averageValue": "250m"}}
    spec = {
        "scaleTargetRef": {"apiVersion": "rollfleet.dev/v1alpha1", "kind": "RolloutCluster", "name": fleet.name},
        "maxReplicas": 2,
        "metrics": [{"type": "Resource", "resource": busy}],
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
    }
    autoscaler = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "spec": spec}
    with fleet.under_load():
        # An autoscaler leaves a fleet at zero alone.
        fleet.kubectl("scale", f"rolloutcluster/{fleet.name}", "--replicas=0")
        fleet.kubectl.apply(autoscaler | {"metadata": {"name": fleet.name}})
        eventually(lambda: not fleet.pods(), pause=1)
        fleet.kubectl("scale", f"rolloutcluster/{fleet.name}", "--replicas=1")
        eventually(lambda: fleet.status["readyReplicas"] == 2, 300, pause=2)
    eventually(lambda: len(fleet.pods()) == 1, 300, pause=2)
    assert "below target" in fleet.kubectl("describe", "hpa", fleet.name)
    fleet.check_sample()
    assert hub.downloads["model.safetensors"] == 1
