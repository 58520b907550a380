"""A pool: engines that serve one model with one set of settings."""

from typing import Annotated, Literal

from pydantic import Field

from rollfleet.manifest.engine_args import EngineArgs
from rollfleet.manifest.pods import EngineTemplate, Resources
from rollfleet.manifest.rules import Rule, Section, between
from rollfleet.manifest.values import Model, ResourceName, Size, label_of

POLICY = "policy"
# The NCCL receiver's Ray node carries this in place of a pool's name.
NCCL = "nccl"


class PoolSettings(Section):
    """What the policy and the auxiliary pools have in common."""

    model: Model
    """The model to serve: a Hugging Face hub id, or a folder that the engines and the gateway can read."""
    replicas: Annotated[int, between(0, 4096)] = 1
    """The number of engines."""
    tensor_parallel_size: Annotated[int, between(1, 64)] = 1
    """The number of ranks that share each layer. They stay on one host."""
    pipeline_parallel_size: Annotated[int, between(1, 64)] = 1
    """The number of stages that the layers are divided into."""
    hosts_per_engine: Annotated[int, between(1, 64)] = 1
    """The number of hosts (pods) that one engine spans. Each holds an equal share of the pipeline's stages."""
    device: Literal["gpu", "cpu"] | None = None
    """What the engines run on. Unset: gpu on Kubernetes, and whatever is there under `rollfleet up`."""
    engine_args: EngineArgs = {}
    """Any vLLM engine argument, spelled max_model_len or max-model-len."""
    gpu_resource_name: ResourceName | None = None
    """The Kubernetes resource that stands for one GPU. Unset: nvidia.com/gpu."""
    shared_memory: Size | None = None
    """The size of /dev/shm in each engine pod. Unset: 2Gi for each rank in the pod."""
    resources: Resources | None = None
    """CPU and memory `requests` and `limits` of each engine pod. GPUs are added to them."""
    pod_template: EngineTemplate | None = None
    """A pod template merged over that of the engine pods, whose container is named `engine`."""

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.hosts_per_engine


class PoolSpec(PoolSettings):
    """A pool and its name."""

    name: Annotated[str, Field(max_length=63), label_of(20)]
    """The name that clients pass as `pool`."""


STAGES_FILL_HOSTS = Rule(
    "pipelineParallelSize must be a multiple of hostsPerEngine, because tensor-parallel ranks stay on one host",
    "self.hostsPerEngine < 1 || self.pipelineParallelSize % self.hostsPerEngine == 0",
    lambda pool: pool.pipeline_parallel_size % pool.hosts_per_engine == 0,
)
_NOT_THE_POLICY = Rule(
    f"the name {POLICY} belongs to the pool that is trained",
    f"self.name != '{POLICY}'",
    lambda pool: pool.name != POLICY,
)
_NOT_THE_RECEIVER = Rule(
    f"the name {NCCL} belongs to the NCCL receiver", f"self.name != '{NCCL}'", lambda pool: pool.name != NCCL
)
_DISTINCT_NAMES = Rule(
    "each pool needs a name of its own",
    "self.all(pool, self.exists_one(other, other.name == pool.name))",
    lambda pools: len({pool.name for pool in pools}) == len(pools),
)

AuxiliaryPools = Annotated[
    list[Annotated[PoolSpec, STAGES_FILL_HOSTS, _NOT_THE_POLICY, _NOT_THE_RECEIVER]],
    Field(max_length=16),
    _DISTINCT_NAMES,
]
