"""What the loss of a node costs, on a real cluster set up as for tests/e2e.

    E2E_STOP_NODE=... E2E_START_NODE=... python -m benchmarks.node_loss

Two CPU engines are sampling when the node of one is cut off. Times count from just before that.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.e2e.deployment import HOSTNAME, installed
from tests.e2e.fleets import PATIENCE, LiveFleet
from tests.operator.kubectl import eventually

_SPREAD = {
    "topologyKey": HOSTNAME,
    "maxSkew": 1,
    "whenUnsatisfiable": "DoNotSchedule",
    "nodeTaintsPolicy": "Honor",
    "labelSelector": {"matchLabels": {"rollfleet.dev/role": "engine"}},
}
ONE_ON_EACH_NODE = {"spec": {"topologySpreadConstraints": [_SPREAD]}}


def lose_a_node(fleet, client):
    pod, node = fleet.engine_on_a_spare_node()
    before = fleet.pods()
    assert len({found["spec"]["nodeName"] for found in before.values()}) == 2, "one engine must survive"

    def samples_there():
        return sum(engine.samples for engine in client.status().engines if pod in engine.pods)

    def node_is_not_ready():
        conditions = fleet.kubectl.get("node", node)["status"]["conditions"]
        return any(found["type"] == "Ready" and found["status"] != "True" for found in conditions)

    def replaced():
        return any(found["spec"].get("nodeName") for name, found in fleet.pods().items() if name not in before)

    def serving_again():
        return [engine.state for engine in client.status().engines if pod not in engine.pods] == ["ready"] * 2

    def seconds_until(check):
        eventually(check, PATIENCE, pause=0.5)
        return time.monotonic() - started

    with ThreadPoolExecutor(8) as threads:
        batch = threads.submit(fleet.check_sample, client, tokens=480, n=8)
        held = eventually(samples_there, pause=0.01)
        started = time.monotonic()
        with fleet.installation.node_lost(node):
            milestones = {
                f"its {held} samples run elsewhere": lambda: not samples_there(),
                "the batch is whole and checked": batch.done,
                "Kubernetes marks the node NotReady": node_is_not_ready,
                "a replacement pod is scheduled": replaced,
                "the replacement serves": serving_again,
            }
            for title, seconds in zip(milestones, threads.map(seconds_until, milestones.values()), strict=True):
                print(f"{title}: {seconds:.1f} s", flush=True)
            batch.result()


def main():
    with tempfile.TemporaryDirectory() as folder, installed(Path(folder)) as installation:
        fleet = LiveFleet(installation, "node-loss", replicas=2, podTemplate=ONE_ON_EACH_NODE)
        fleet.wait_ready()
        fleet.publish()
        with fleet.client() as client:
            lose_a_node(fleet, client)
        fleet.delete()


if __name__ == "__main__":
    main()
