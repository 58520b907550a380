"""Kubernetes' own types, as a manifest holds them.

Only the fields where people slip are declared. The rest pass through, and the API server checks them when the
operator applies them.
"""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema

from rollfleet.manifest.rules import Rule, Section
from rollfleet.manifest.values import Folder, KubernetesObject, ObjectName

_Quantity = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
    WithJsonSchema({"x-kubernetes-int-or-string": True}),
]


class Passed(Section):
    model_config = ConfigDict(extra="allow")


class Resources(Section):
    requests: dict[str, _Quantity] = {}
    """What the scheduler reserves, such as `{cpu: 8, memory: 64Gi}`."""
    limits: dict[str, _Quantity] = {}
    """The most that the container may use."""


class Reference(Section):
    name: ObjectName
    """The Secret's name."""


class EnvVar(Section):
    name: str
    """The variable's name."""
    value: str | None = None
    """Its value. Quote numbers and booleans."""
    value_from: KubernetesObject | None = None
    """Where to read its value, such as `secretKeyRef`."""


class PodVolume(Passed):
    name: str
    """The volume's name. Its source, such as `persistentVolumeClaim`, goes beside it."""


class VolumeMount(Passed):
    name: str
    """The name of one of `volumes`."""
    mount_path: Folder
    """Where it is mounted."""


class Container(Passed):
    name: Annotated[str, Field(max_length=63)]
    """The name of the operator's container, to change it, or of a sidecar."""
    image: str | None = None
    """The container's image."""
    command: list[str] | None = None
    """A sidecar's command."""
    args: list[str] | None = None
    """A sidecar's arguments."""


class PodSpec(Passed):
    containers: Annotated[list[Container], Field(max_length=16)] = []
    """Containers, merged by name."""


class PodTemplate(Section):
    metadata: KubernetesObject | None = None
    """Labels and annotations for the pod."""
    spec: PodSpec = PodSpec()
    """Any field of a pod's spec, such as nodeSelector or tolerations."""


def starts_itself(container: str) -> Rule:
    """KubeRay would paste a command into a shell line."""
    return Rule(
        f"the {container} container's command and args cannot be set",
        f"self.spec.containers.all(c, c.name != '{container}' || !(has(c.command) || has(c.args)))",
        lambda pod: all(c.name != container or (c.command, c.args) == (None, None) for c in pod.spec.containers),
    )


def sidecars_have_images(container: str) -> Rule:
    return Rule(
        f"a container must be named {container}, or be a sidecar with an image",
        f"self.spec.containers.all(c, c.name == '{container}' || has(c.image))",
        lambda pod: all(c.name == container or c.image is not None for c in pod.spec.containers),
    )


def as_written(section: Section | None) -> dict[str, Any]:
    return section.model_dump(exclude_defaults=True) if section else {}


EngineTemplate = Annotated[PodTemplate, starts_itself("engine"), sidecars_have_images("engine")]
HeadTemplate = Annotated[PodTemplate, starts_itself("head"), sidecars_have_images("head")]
GatewayTemplate = Annotated[PodTemplate, starts_itself("gateway"), sidecars_have_images("gateway")]
