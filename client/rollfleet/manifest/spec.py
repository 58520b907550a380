"""The spec of a RolloutCluster. Each field is documented here, once; the CRD and the manual are generated."""

import re
from typing import Annotated, Literal

from pydantic import Field

from rollfleet.manifest.pods import EnvVar, GatewayTemplate, HeadTemplate, PodVolume, Reference, Resources, VolumeMount
from rollfleet.manifest.pools import POLICY, AuxiliaryPools, PoolSettings, PoolSpec
from rollfleet.manifest.rules import Rule, Section, between, matching
from rollfleet.manifest.values import Folder, Image, ObjectName, Size

_INHERITED = ("device", "gpu_resource_name", "pod_template")
_PASSWORD = r"://[^/@]*:[^/@]*@"
_StoreUrl = Annotated[
    str,
    Field(max_length=1024),
    matching(r"[a-z][a-z0-9+]*://.+", "must be a URL such as s3://bucket/run"),
    Rule(
        "must not hold a password: put credentials in a Secret and set secretName",
        f"!self.matches(r'{_PASSWORD}')",
        lambda url: not re.search(_PASSWORD, url),
    ),
]


class Lora(Section):
    max_rank: Annotated[int, between(1, 512)] = 16
    """The highest adapter rank that can be published."""


class Rollout(Section):
    on_weight_update: Literal["recompute", "keep", "drain"] = "recompute"
    """What running samples do when weights change: continue with their KV cache rebuilt (recompute), continue on their
    old cache (keep), or finish on the version that they started with (drain)."""
    tokens_per_chunk: Annotated[int, between(0, 1_048_576)] = 0
    """A sample goes back to the queue after this many tokens, so that long samples spread out. 0: no chunking."""


class Volume(Section):
    size: Size = "200Gi"
    """The size of the volume that the operator claims."""
    storage_class_name: ObjectName | None = None
    """The class of the volume that the operator claims. Unset: the cluster's default."""
    existing_claim: ObjectName | None = None
    """A PersistentVolumeClaim of yours to use instead. The operator never changes or deletes it."""


class WeightStore(Volume):
    url: _StoreUrl | None = None
    """An fsspec URL, such as s3://bucket/run, to use instead of a volume."""
    secret_name: ObjectName | None = None
    """A Secret whose keys become the gateway's environment, such as AWS_ACCESS_KEY_ID for `url`."""
    keep_versions: Annotated[int, between(1, 1_000_000)] = 64
    """How many of the latest versions can be rolled back to or exported."""
    when_deleted: Literal["Retain", "Delete"] = "Retain"
    """What happens to the claimed volume when the RolloutCluster is deleted. A new RolloutCluster of the same name
    resumes from a retained one."""


class SecretKey(Section):
    name: ObjectName
    """The Secret's name."""
    key: Annotated[str, Field(max_length=253), matching(r"[-._A-Za-z0-9]+", "must be a Secret's key")] = "token"
    """The key that holds the token."""


class Head(Section):
    resources: Resources | None = None
    """CPU and memory of Ray's head."""
    pod_template: HeadTemplate | None = None
    """A pod template merged over that of the head, whose container is named `head`."""


class Gateway(Section):
    resources: Resources | None = None
    """CPU and memory of the gateway."""
    pod_template: GatewayTemplate | None = None
    """A pod template merged over that of the gateway, whose container is named `gateway`."""


class TrainerAccess(Section):
    trainer_pods: dict[str, str] = {}
    """The labels of the pods in this namespace that may connect. Empty: none may."""


_CLAIM_OR_CLASS = Rule(
    "set existingClaim or storageClassName, not both",
    "!(has(self.existingClaim) && has(self.storageClassName))",
    lambda volume: not (volume.existing_claim and volume.storage_class_name),
)
_URL_OR_VOLUME = Rule(
    "url replaces the volume, so it cannot be set with existingClaim or storageClassName",
    "!(has(self.url) && (has(self.existingClaim) || has(self.storageClassName)))",
    lambda store: not (store.url and (store.existing_claim or store.storage_class_name)),
)


class RolloutClusterSpec(PoolSettings):
    """The fleet that you want. Fields about pods, volumes and Secrets do not apply to `rollfleet up`."""

    lora: Lora | None = None
    """Lets trainers publish LoRA adapters. Unset: a PEFT model publishes merged weights."""
    sleep_mode: bool = False
    """Lets a client put engines to sleep, which frees their GPU memory."""
    rollout: Rollout = Rollout()
    """How samples are run."""
    auxiliary: AuxiliaryPools = []
    """Frozen pools beside the policy: judges, reward models, teachers. Where one sets no device, gpuResourceName or
    podTemplate, it takes the policy's."""
    weight_store: Annotated[WeightStore, _CLAIM_OR_CLASS, _URL_OR_VOLUME] = WeightStore()
    """Where published versions are kept."""
    shared_paths: Annotated[list[Folder], Field(max_length=64)] = []
    """Folders that a client may name in a request."""
    suspend: bool = False
    """Removes every pod and keeps the weights. Set it back to resume at the same version."""
    image: Image | None = None
    """The runtime image of every pod. Unset: the operator's default when the fleet was created, so that upgrading the
    operator restarts no engine. Changing it restarts the whole fleet, since Ray needs one version on all nodes."""
    image_pull_secrets: Annotated[list[Reference], Field(max_length=16)] = []
    """Secrets for pulling the image."""
    env: list[EnvVar] = []
    """Environment variables of the engines and the gateway, as in a container."""
    volumes: list[PodVolume] = []
    """Volumes of the engine pods and the gateway pod, as in a pod. Use them for a model folder or sharedPaths."""
    volume_mounts: Annotated[list[VolumeMount], Field(max_length=64)] = []
    """Where the engines and the gateway see `volumes`, as in a container."""
    model_cache: Annotated[Volume, _CLAIM_OR_CLASS] | None = None
    """A ReadWriteMany volume for hub downloads, shared by the fleet's pods. Unset: each pod downloads its own copy."""
    hub_token_secret: SecretKey | None = None
    """The Hugging Face token, for gated or private models."""
    token_secret: SecretKey | None = None
    """The token that clients must send. Unset: the operator makes one, in the Secret NAME-token."""
    nccl: TrainerAccess | None = None
    """Adds a receiver for trainers that broadcast weights over NCCL. It takes one GPU, apart from the engines."""
    colocate: TrainerAccess | None = None
    """Lets a trainer run as a Ray job on the engines' GPUs. Setting or removing it restarts the whole fleet."""
    head: Head = Head()
    """Ray's head pod. Changing it restarts the whole fleet."""
    gateway: Gateway = Gateway()
    """The gateway's pod. Changing it restarts the gateway and no engine."""

    def pools(self) -> list[PoolSpec]:
        """The policy, then each auxiliary pool with what it inherits filled in."""
        policy = PoolSpec(name=POLICY, **{field: getattr(self, field) for field in PoolSettings.model_fields})
        pools = [policy, *(_inherit(pool, policy) for pool in self.auxiliary)]
        sleeping = {"enable_sleep_mode": True} if self.sleep_mode else {}
        return [pool.model_copy(update={"engine_args": pool.engine_args | sleeping}) for pool in pools]


def _inherit(pool: PoolSpec, policy: PoolSpec) -> PoolSpec:
    return pool.model_copy(update={name: getattr(policy, name) for name in _INHERITED if getattr(pool, name) is None})
