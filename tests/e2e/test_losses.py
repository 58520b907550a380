"""What a cluster does to a running fleet. None of it loses a sample or a version."""

import json

import pytest

from tests.e2e.deployment import CAN_LOSE_NODES
from tests.operator.kubectl import CommandError, eventually


def evict(fleet, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{fleet.kubectl.namespace}/pods/{pod}/eviction"
    fleet.kubectl("create", f"--raw={path}", "-f-", stdin=json.dumps(eviction))


def test_an_eviction_drains_the_pod_and_the_budget_holds_back_the_next(fleet):
    first, second = fleet.pods()
    with fleet.under_load():
        evict(fleet, first)
        with pytest.raises(CommandError, match="disruption budget"):
            evict(fleet, second)
        fleet.wait_ready(without=[first])
    log = fleet.kubectl("logs", f"statefulset/{fleet.name}-gateway")
    assert "has stopped" in log
    assert "is lost" not in log


def test_an_engine_pod_is_replaced_while_the_operator_is_down(fleet):
    lost, _ = fleet.pods()
    with fleet.under_load(), fleet.installation.operator_down():
        fleet.kubectl("delete", "pod", lost, "--force", "--grace-period=0")
        eventually(lambda: [e.state for e in fleet.engines() if lost not in e.pods] == ["ready"] * 2, 400, pause=2)


def test_a_new_gateway_adopts_the_engines(fleet):
    before, gateway = [engine.pid for engine in fleet.engines()], fleet.identities("gateway")
    with fleet.under_load():
        fleet.kubectl("delete", "pod", f"{fleet.name}-gateway-0", "--grace-period=1")
        fleet.wait_ready(without=gateway)
    assert [engine.pid for engine in fleet.engines()] == before


def test_losing_the_head_rebuilds_the_fleet_at_its_version(fleet):
    (head,) = fleet.pods("head")
    with fleet.under_load():
        fleet.kubectl("delete", "pod", head, "--grace-period=1")
        eventually(lambda: fleet.kubectl.condition(fleet.name)["status"] == "False", 180)
        fleet.wait_ready(without=[head])


@pytest.mark.skipif(not CAN_LOSE_NODES, reason="E2E_STOP_NODE and E2E_START_NODE are not set")
def test_a_lost_nodes_engine_is_replaced_elsewhere(fleet):
    pod, node = fleet.engine_on_a_spare_node()
    with fleet.under_load(), fleet.installation.node_lost(node):
        fleet.wait_ready(without=[pod])
        assert node not in {found["spec"]["nodeName"] for found in fleet.pods().values()}


def test_a_node_can_be_drained(fleet):
    pod, node = fleet.engine_on_a_spare_node()
    try:
        with fleet.under_load():
            fleet.kubectl("drain", node, "--delete-emptydir-data", f"--pod-selector=rollfleet.dev/fleet={fleet.name}")
            fleet.wait_ready(without=[pod])
    finally:
        fleet.kubectl("uncordon", node)
