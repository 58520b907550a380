"""The RolloutCluster manifest: one model for `rollfleet up`, the operator and the CRD."""

from rollfleet.manifest.cluster import RolloutCluster
from rollfleet.manifest.pools import POLICY, PoolSpec
from rollfleet.manifest.reader import parse_cluster, read_manifest, read_manifests
from rollfleet.manifest.spec import RolloutClusterSpec

__all__ = [
    "POLICY",
    "PoolSpec",
    "RolloutCluster",
    "RolloutClusterSpec",
    "parse_cluster",
    "read_manifest",
    "read_manifests",
]
