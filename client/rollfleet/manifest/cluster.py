"""The RolloutCluster resource as a whole."""

from typing import Annotated, Literal

from pydantic import ConfigDict

from rollfleet.manifest.pools import STAGES_FILL_HOSTS
from rollfleet.manifest.rules import Section
from rollfleet.manifest.spec import RolloutClusterSpec
from rollfleet.manifest.status import RolloutClusterStatus
from rollfleet.manifest.values import label_of

GROUP = "rollfleet.dev"
VERSION = "v1alpha1"
KIND = "RolloutCluster"
PLURAL = "rolloutclusters"

# KubeRay builds longer names from this one, and stops healing a RayCluster whose name is too long.
NAME_RULE = label_of(40)


class Metadata(Section):
    model_config = ConfigDict(extra="ignore")

    name: Annotated[str, NAME_RULE]
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class RolloutCluster(Section):
    """A fleet of vLLM engines behind one URL that always samples from the trainer's weights."""

    api_version: Literal["rollfleet.dev/v1alpha1"]
    kind: Literal["RolloutCluster"]
    metadata: Metadata
    spec: Annotated[RolloutClusterSpec, STAGES_FILL_HOSTS]
    status: RolloutClusterStatus = RolloutClusterStatus()
