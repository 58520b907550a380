"""The operator against a real API server: how quickly it acts, what it holds, and whether it then keeps quiet.

    python -m benchmarks.operator_scale

No kubelet or KubeRay runs, so a fleet has converged once all its objects exist and its status is of its latest spec.
The baseline is kubectl applying the same objects, already rendered. Set KUBERAY_CRD to KubeRay's RayCluster CRD, so
that the API server does the work that it would in a real cluster.
"""

import argparse
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

import psutil

from rollfleet.manifest import parse_cluster
from rollfleet_operator.objects import preview_objects
from tests.operator.control_plane import control_plane
from tests.operator.kubectl import eventually, manifest

CREATE = ["--server-side"]


def ray_cluster_created(plane, kubectl, name):
    """Seconds from the start of `kubectl apply` to the API server's answer to the operator, by its audit log."""
    started = time.time()
    kubectl.apply(manifest(name), flags=CREATE)
    kubectl.wait_for_reason(name, "Starting")
    writes = plane.operator_writes(kubectl.namespace)
    (write,) = (w for w in writes if (w["objectRef"]["resource"], w["objectRef"].get("name")) == ("rayclusters", name))
    return datetime.fromisoformat(write["stageTimestamp"]).timestamp() - started


def converge(kubectl, manifests):
    started = time.monotonic()
    kubectl.apply(*manifests, flags=CREATE)
    eventually(lambda: kubectl("get", "rfc", "--no-headers").count("Starting") == len(manifests), 300, pause=0.5)
    return time.monotonic() - started


def megabytes(process):
    """Its peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def quiet_spell(plane, process, seconds):
    writes, cpu = len(plane.operator_writes()), sum(psutil.Process(process.pid).cpu_times()[:2])
    time.sleep(seconds)
    share = (sum(psutil.Process(process.pid).cpu_times()[:2]) - cpu) / seconds
    return f"{len(plane.operator_writes()) - writes} writes in {seconds} s, {share:.0%} of a core"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fleets", type=int, default=200)
    parser.add_argument("--quiet-seconds", type=int, default=65, help="longer than the operator's resync")
    options = parser.parse_args()
    manifests = [manifest(f"fleet-{n}", replicas=4, tensorParallelSize=2) for n in range(options.fleets)]

    with tempfile.TemporaryDirectory() as folder, control_plane(Path(folder)) as plane:
        plane.install_ray_cluster_crd()
        plane.install_chart()
        with plane.operator() as process:
            single = plane.kubectl.new_namespace("single")
            _, *times = (ray_cluster_created(plane, single, f"fleet-{n}") for n in range(11))
            print(f"apply to RayCluster: median {statistics.median(times):.2f} s, worst of 10 {max(times):.2f} s")
            seconds = converge(plane.kubectl.new_namespace("many"), manifests)
            print(f"{options.fleets} fleets converge: {seconds:.1f} s")
            # With no KubeRay here, each fleet says so after 30 s, and only then has nothing more to report.
            eventually(lambda: "Starting" not in plane.kubectl("get", "rfc", "--all-namespaces"), 120, pause=2)
            time.sleep(2)
            print(f"settled: {quiet_spell(plane, process, options.quiet_seconds)}")
            print(f"operator's peak memory: {megabytes(process):.0f} MB")
        with plane.operator("--gpu-image=example.com/next:2") as process:
            print(f"restarted with a new default image: {quiet_spell(plane, process, 20)}")

        objects = [body for document in manifests for body in preview_objects(parse_cluster(document))]
        baseline, started = plane.kubectl.new_namespace("baseline"), time.monotonic()
        baseline.apply(*objects, flags=CREATE)
        print(f"kubectl applying the same {len(objects)} objects: {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main()
