"""A private Ray cluster of two hosts on this machine. Each claims three GPUs, which only Ray's books ever see."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager

from rollfleet_runtime.local.embedded_ray import private_ray_home, ray_access


@contextmanager
def ray_hosts():
    """Gives the cluster's address, the environment that joins it, and what `reserve_gpus` found."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], **pipes) as process:
        yield json.loads(next(line for line in process.stdout if line.startswith("[")))


async def reserve_gpus():
    """The host and GPUs of each engine that fits, of three with two ranks each."""
    from rollfleet.manifest import RolloutClusterSpec
    from rollfleet_runtime.fleet.placement import plan
    from rollfleet_runtime.fleet.ray_cluster import RayCluster

    cluster = RayCluster()
    pools = RolloutClusterSpec(model="any", replicas=3, tensor_parallel_size=2).pools()
    places = plan(pools, None, await cluster.nodes(), [], set()).add
    await asyncio.gather(*map(cluster.reserve, places))
    found = [(place.nodes[0].id, cluster._gpus[place.name][0]) for place in places]
    await asyncio.gather(*map(cluster.release, places))
    return found


def main():
    os.environ.update(ray_access())
    with private_ray_home() as home:
        import ray
        from ray.cluster_utils import Cluster

        (home / "ray").mkdir()
        os.environ["RAY_TMPDIR"] = str(home)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        cluster = Cluster()
        try:
            host = {"num_cpus": 1, "num_gpus": 3, "object_store_memory": 100 << 20}
            cluster.add_node(include_dashboard=False, **host)
            cluster.add_node(**host)
            ray.init(cluster.address, namespace="rollfleet", log_to_driver=False)
            print(json.dumps([cluster.address, dict(os.environ), asyncio.run(reserve_gpus())]), flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    main()
