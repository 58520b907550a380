"""A RolloutCluster with everything resolved that the builders need: names, images and revisions.

Revisions are digests of the manifest, never of the objects built from it, and leave out fields at their defaults.
A new release of the operator therefore finds every running pod up to date.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Any

from rollfleet.manifest import POLICY, PoolSpec, RolloutCluster, RolloutClusterSpec
from rollfleet.manifest.pods import as_written
from rollfleet.manifest.pools import NCCL
from rollfleet_operator import labels

Object = dict[str, Any]

GATEWAY_PORT = 8000
_RELEASE = version("rollfleet")


@dataclass(frozen=True)
class Defaults:
    """What the operator's installation decides."""

    gpu_image: str = f"localhost/rollfleet-runtime:{_RELEASE}-gpu"
    cpu_image: str = f"localhost/rollfleet-runtime:{_RELEASE}-cpu"
    prometheus_namespace: str = "monitoring"
    # None: fleets get no PodMonitor.
    pod_monitor_labels: Mapping[str, str] | None = None


@dataclass(frozen=True)
class GroupSize:
    replicas: int
    workers_to_delete: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fleet:
    cluster: RolloutCluster
    defaults: Defaults = field(default_factory=Defaults)
    # Changes when a token does, since running pods keep the old one.
    token_fingerprint: str = ""
    # By pool, where a group must stay larger than its pool until its pods have drained.
    sizes: Mapping[str, GroupSize] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.cluster.metadata.name

    @property
    def namespace(self) -> str:
        return self.cluster.metadata.namespace or "default"

    @property
    def spec(self) -> RolloutClusterSpec:
        return self.cluster.spec

    @property
    def url(self) -> str:
        return f"http://{self.name}.{self.namespace}.svc:{GATEWAY_PORT}"

    @property
    def secret_name(self) -> str:
        return f"{self.name}-token"

    @property
    def config_name(self) -> str:
        return f"{self.name}-fleet"

    @property
    def weights_claim(self) -> str | None:
        store = self.spec.weight_store
        return None if store.url else store.existing_claim or f"{self.name}-weights"

    @property
    def models_claim(self) -> str | None:
        cache = self.spec.model_cache
        return (cache.existing_claim or f"{self.name}-models") if cache else None

    @property
    def queued(self) -> bool:
        return labels.KUEUE_QUEUE in self.cluster.metadata.labels

    @cached_property
    def pools(self) -> list[PoolSpec]:
        return [pool.model_copy(update={"device": pool.device or "gpu"}) for pool in self.spec.pools()]

    @property
    def default_images(self) -> dict[str, str]:
        return self.cluster.status.default_images or {"gpu": self.defaults.gpu_image, "cpu": self.defaults.cpu_image}

    def image(self, pool: PoolSpec) -> str:
        return self.spec.image or self.default_images[str(pool.device)]

    @cached_property
    def epoch(self) -> str:
        head = as_written(self.spec.head) | ({"jobs": True} if self.spec.colocate else {})
        return digest(self.image(self.pools[0]), head, self.token_fingerprint)

    @cached_property
    def revisions(self) -> dict[str, str]:
        return {pool.name: self.revision(pool) for pool in self.pools}

    @cached_property
    def receiver(self) -> PoolSpec | None:
        """The NCCL receiver's pod is made like that of a one-rank engine, placed as the policy's are."""
        policy = self.pools[0]
        placement = {name: getattr(policy, name) for name in ("device", "gpu_resource_name", "pod_template")}
        return PoolSpec(name=NCCL, model=policy.model, **placement) if self.spec.nccl else None

    def revision(self, pool: PoolSpec) -> str:
        shared = {"env", "volumes", "volume_mounts", "hub_token_secret", "image_pull_secrets"}
        trained = [as_written(self.spec.lora), bool(self.spec.lora), self.spec.rollout.on_weight_update]
        return digest(
            pool.model_dump(exclude={"replicas"}, exclude_defaults=True),
            self.spec.model_dump(include=shared, exclude_defaults=True),
            self.models_claim,
            trained if pool.name == POLICY else None,
        )

    def selector(self, role: str | None = None, pool: str | None = None) -> dict[str, str]:
        chosen = {labels.FLEET: self.name, labels.ROLE: role, labels.POOL: pool}
        return {key: value for key, value in chosen.items() if value}

    def new_object(self, api_version: str, kind: str, name: str, *, owned: bool = True, **body: Any) -> Object:
        """An owned object is deleted with its RolloutCluster by Kubernetes itself, so the operator need not be up."""
        metadata: Object = {"name": name, "labels": self.selector() | {"app.kubernetes.io/managed-by": "rollfleet"}}
        if self.cluster.metadata.namespace:
            metadata["namespace"] = self.namespace
        if owned and self.cluster.metadata.uid:
            metadata["ownerReferences"] = [self.reference | {"controller": True}]
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    @property
    def reference(self) -> Object:
        cluster = self.cluster
        return {"apiVersion": cluster.api_version, "kind": cluster.kind, "name": self.name, "uid": cluster.metadata.uid}


def gpu_resource(pool: PoolSpec) -> str:
    return pool.gpu_resource_name or "nvidia.com/gpu"


def group_name(pool: PoolSpec) -> str:
    """KubeRay cannot change the number of hosts of a group that has pods, so each number has a group of its own."""
    return pool.name if pool.hosts_per_engine == 1 else f"{pool.hosts_per_engine}x-{pool.name}"


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
